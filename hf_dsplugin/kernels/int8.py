"""Many tokens times an int8 matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_dsplugin.kernels.common import await_inputs, overlap

_DEQUANTIZED_BYTES = 128 << 20


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x, weight, scales, bias, out, tokens, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    held, columns = tl.minimum(row, N - 1), tl.arange(0, BLOCK_K)
    weights = weight + held[:, None].to(tl.int64) * K + columns[None, :]
    inputs = x + tl.minimum(token, tokens - 1)[None, :] * K + columns[:, None]
    await_inputs(OVERLAP)
    # The weights are the left operand: the matrix units take that one from registers, where it is converted.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            left, right = tl.load(weights + k), tl.load(inputs + k)
        else:
            left = tl.load(weights + k, columns[None, :] < K - k, 0)
            right = tl.load(inputs + k, columns[:, None] < K - k, 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    total *= tl.load(scales + held)[:, None] / 127
    if bias is not None:
        total += tl.load(bias + held).to(tl.float32)[:, None]
    tl.store(out + token[None, :] * N + row[:, None], total, (token[None, :] < tokens) & (row[:, None] < N))


def _tile(tokens: int, outputs: int, itemsize: int) -> tuple[int, int, int, int, int]:
    """Tokens, rows and columns of a program, its warps and its pipeline stages."""
    if itemsize == 4:
        return 16, 32, 32, 4, 2
    few_rows = outputs <= 4096  # large tiles would leave multiprocessors idle
    if tokens > 64:
        return (64, 64, 128, 4, 3) if few_rows else (128, 64, 64, 4, 4)
    block_m = 16 if tokens <= 16 else 32
    return (block_m, 16, 256, 2, 3) if few_rows else (block_m, 32, 256, 4, 3)


def matmul(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Reads the weights once, as int8: for batches that memory still limits."""
    out = x.new_empty(len(x), len(weight))
    block_m, block_n, block_k, warps, stages = _tile(len(x), len(weight), x.itemsize)
    _matmul[(triton.cdiv(len(x), block_m), triton.cdiv(len(weight), block_n))](
        x.contiguous(), weight, scales, bias, out, len(x), *weight.shape, block_m, block_n, block_k,
        num_warps=warps, num_stages=stages, **overlap(x),
    )  # fmt: skip
    return out


@triton.jit
def _dequantize(weight, scales, out, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(weight + row * width + columns, columns < width).to(tl.float32)
    tl.store(out + row * width + columns, values * (tl.load(scales + row) / 127), columns < width)


def dequantized_matmul(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Converts some rows at a time and hands them to cuBLAS: for prompts that arithmetic limits."""
    outputs, inputs = weight.shape
    step = min(outputs, max(1, _DEQUANTIZED_BYTES // (inputs * x.itemsize) // 256) * 256)
    out, scratch = x.new_empty(len(x), outputs), x.new_empty(step, inputs)
    for start in range(0, outputs, step):
        rows, count = slice(start, start + step), min(step, outputs - start)
        _dequantize[(count, triton.cdiv(inputs, 2048))](weight[rows], scales[rows], scratch, inputs, 2048)
        torch.mm(x, scratch[:count].T, out=out[:, rows])
    return out if bias is None else out.add_(bias)
