"""Many tokens times an int8 matrix, or a few times a 16-bit one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_dsplugin.kernels.common import await_inputs, has_fast_dot, has_large_tiles, launcher, multiprocessors, overlap

_DEQUANTIZED_BYTES = 128 << 20
_MAX_SPLITS = 8
_STREAMED_TOKENS = 512  # past this, converting the matrix once and calling cuBLAS is faster


@triton.jit
def _finish(total, row, at, live, scales, bias, residual, out):
    if scales is not None:
        total *= tl.load(scales + row) / 127
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + at, live).to(tl.float32)
    tl.store(out + at, total, live)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x, weight, scales, bias, residual, out, tokens, N, K,
    EVEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    row = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    held, columns = tl.minimum(row, N - 1), tl.arange(0, BLOCK_K)
    weights = weight + held.to(tl.int64) * K + columns[None, :]
    inputs = x + token * K + columns[:, None]
    split, share = tl.program_id(2), tl.cdiv(tl.cdiv(K, BLOCK_K), tl.num_programs(2)) * BLOCK_K
    await_inputs(OVERLAP)
    # The weights are the left operand: the matrix units take that one from registers, where it is converted.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k in range(split * share, tl.minimum(K, split * share + share), BLOCK_K):
        if EVEN:
            left, right = tl.load(weights + k), tl.load(inputs + k, token < tokens, 0.0)
        else:
            left = tl.load(weights + k, columns[None, :] < K - k, 0)
            right = tl.load(inputs + k, (token < tokens) & (columns[:, None] < K - k), 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    _finish(total, held, (split * tokens + token) * N + row, (token < tokens) & (row < N), scales, bias, residual, out)


@triton.jit(do_not_specialize=["splits"])
def _add_parts(
    parts, scales, bias, residual, out, splits, N, BLOCK_S: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    row, split = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_S)[:, None]
    at = tl.program_id(0) * N + row
    await_inputs(OVERLAP)
    values = tl.load(parts + split * tl.num_programs(0) * N + at[None, :], (split < splits) & (row[None, :] < N), 0.0)
    _finish(tl.sum(values, 0), tl.minimum(row, N - 1), at, row < N, scales, bias, residual, out)


def _tile(x: Tensor, weight: Tensor) -> tuple[int, int, int, int, int]:
    """Tokens, rows and columns of a program, its warps and its pipeline stages. From a sweep on an H100."""
    if x.itemsize == 4:
        return 16, 32, 32, 4, 2
    if weight.itemsize == 2:
        return 16 if len(x) <= 16 else 32, 64, 128, 4, 4
    if len(x) <= 32:
        return (16, 32, 256, 2, 4) if len(x) <= 16 else (32, 32, 256, 4, 3)
    return 64 if len(x) <= 64 else 128, 64, 128, 4, 3 if has_large_tiles(x.device) else 2


def beats_cublas(x: Tensor) -> bool:
    """On a 16-bit matrix. Chiefly because it starts while the kernel before it ends."""
    return len(x) <= 32 and x.itemsize == 2 and has_large_tiles(x.device)


@launcher
def matmul(
    x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    """[tokens, in] -> [tokens, out]. It may overwrite the residual."""
    if scales is None or (len(x) <= _STREAMED_TOKENS and has_fast_dot(x.device)):
        return _streamed(x, weight, scales, bias, residual)
    product = _dequantized(x, weight, scales, bias)
    return product if residual is None else residual.add_(product)


def _streamed(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    """Reads the weights once, as they are stored: for batches that memory still limits."""
    tokens, (outputs, inputs) = len(x), weight.shape
    block_m, block_n, block_k, warps, stages = _tile(x, weight)
    grid = triton.cdiv(tokens, block_m), triton.cdiv(outputs, block_n)
    # A small matrix has too few rows to fill a GPU, so programs share its columns too.
    room = (1 if scales is None else 2 if block_m > 64 else 4) * multiprocessors(x.device) // (grid[0] * grid[1])
    splits = 1 << max(1, min(_MAX_SPLITS, inputs // block_k // 4, room)).bit_length() - 1
    out = x.new_empty(tokens, outputs)
    parts = x.new_empty(splits, tokens, outputs, dtype=torch.float32) if splits > 1 else None
    ending = (scales, bias, residual, out)
    _matmul[(*grid, splits)](
        x.contiguous(), weight, *(ending if parts is None else (None, None, None, parts)), tokens, outputs, inputs,
        inputs % block_k == 0, block_m, block_n, block_k, num_warps=warps, num_stages=stages, **overlap(x),
    )  # fmt: skip
    if parts is not None:
        _add_parts[(tokens, triton.cdiv(outputs, 512))](parts, *ending, splits, outputs, _MAX_SPLITS, 512, **overlap(x))
    return out


@triton.jit
def _dequantize(weight, scales, out, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(weight + row * width + columns, columns < width).to(tl.float32)
    tl.store(out + row * width + columns, values * (tl.load(scales + row) / 127), columns < width)


def _dequantized(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Converts some rows at a time and hands them to cuBLAS: where arithmetic limits the product."""
    outputs, inputs = weight.shape
    step = min(outputs, max(1, _DEQUANTIZED_BYTES // (inputs * x.itemsize) // 256) * 256)
    out, scratch = x.new_empty(len(x), outputs), x.new_empty(step, inputs)
    for start in range(0, outputs, step):
        rows, count = slice(start, start + step), min(step, outputs - start)
        _dequantize[(count, triton.cdiv(inputs, 2048))](weight[rows], scales[rows], scratch, inputs, 2048)
        torch.mm(x, scratch[:count].T, out=out[:, rows])
    return out if bias is None else out.add_(bias)
