"""One token times a matrix, at the speed of memory, with the work around the product folded in."""

import triton
import triton.language as tl
from torch import Tensor

from hf_dsplugin.kernels.common import await_inputs, overlap
from hf_dsplugin.kernels.pointwise import Rotation, rotate_and_store, swiglu


@triton.jit
def _load_columns(pointer, columns, K: tl.constexpr, BLOCK_K: tl.constexpr, POLICY: tl.constexpr):
    # A thread takes 8 values of any dtype. Otherwise int8 weights and their inputs would meet through shared memory.
    at = tl.max_contiguous(pointer + columns, [1, 8])
    if K % BLOCK_K == 0:
        return tl.load(at, eviction_policy=POLICY)
    else:
        return tl.load(at, columns < K, 0, eviction_policy=POLICY)


@triton.jit
def _to_float(weights):
    if weights.dtype == tl.int8:
        # The conversion instruction is too slow to keep up with memory. Near 1.5 x 2^23, floats count in integers.
        return (weights.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        return weights.to(tl.float32)


@triton.jit(do_not_specialize=["slot"])
def _gemv(
    x, weight, scales, bias, gain, eps, residual, out, cos, sin, table, slot,
    N: tl.constexpr, K: tl.constexpr, SPAN: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(index, N - 1)
    if SPAN:  # outputs combine in pairs SPAN apart (gate and up, or a head's halves), so a program takes both
        rows = rows // 2 // SPAN * 2 * SPAN + rows // 2 % SPAN + rows % 2 * SPAN
    tile = weight + rows[:, None].to(tl.int64) * K
    columns = tl.arange(0, BLOCK_K)[None, :]

    weights = _load_columns(tile, columns, K, BLOCK_K, "evict_first")
    await_inputs(OVERLAP)
    products = tl.zeros((BLOCK_N, BLOCK_K // 8), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for k in tl.static_range(0, K, BLOCK_K):
        if k > 0:
            weights = _load_columns(tile, k + columns, K, BLOCK_K, "evict_first")
        inputs = _load_columns(x, k + columns, K, BLOCK_K, "").to(tl.float32)
        if gain is not None:
            squares += inputs * inputs
            inputs *= _load_columns(gain, k + columns, K, BLOCK_K, "").to(tl.float32)
        products += tl.sum(tl.reshape(_to_float(weights) * inputs, (BLOCK_N, BLOCK_K // 8, 8)), 2)

    result = tl.sum(products, 1)
    if gain is not None:  # RMS norm divides the input by one number, so it can divide the output instead
        result *= tl.rsqrt(tl.sum(squares) / K + eps)
    if scales is not None:
        result *= tl.load(scales + rows) / 127
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if residual is not None:
        result += tl.load(residual + rows).to(tl.float32)

    if SPAN:
        low, high = tl.split(tl.reshape(result, (BLOCK_N // 2, 2)))
        pair = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        if cos is None:
            tl.store(out + pair, swiglu(low, high), pair < N // 2)
        else:
            rotate_and_store(low, high, pair, pair < N // 2, 0, 0, 0, out, cos, sin, table, slot, HEADS, KV_HEADS, SPAN)
    else:
        tl.store(out + index, result, index < N)


def _tile(outputs: int, inputs: int, itemsize: int) -> tuple[int, int, int]:
    """Rows, columns and warps of a program. From a sweep on an H100: autotuning would cost a minute at start-up."""
    if inputs * itemsize >= 8192:
        return 4, 2048, 8
    if itemsize == 1 and inputs >= 2048 and outputs > 4096:
        return 8, 2048, 4
    return 4, min(1024, max(16, triton.next_power_of_2(inputs))), 4


def gemv(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    norm: tuple[Tensor, float] | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
    rotation: Rotation | None = None,
) -> Tensor:
    """[1, in] -> [1, out]: RMS norm, the product (int8 with `scales`), bias, then residual, SwiGLU or RoPE."""
    outputs, inputs = weight.shape
    span, width = (outputs // 2, outputs // 2) if gated else (0, outputs)
    if rotation:
        span = rotation.cos.shape[1]
        width = rotation.heads * 2 * span
    cos, sin, table, slot, heads, kv_heads = rotation or (None, None, None, 0, 0, 0)
    out = x.new_empty(1, width)
    block_n, block_k, warps = _tile(outputs, inputs, weight.itemsize)
    _gemv[(triton.cdiv(outputs, block_n),)](
        x, weight, scales, bias, *(norm or (None, 0.0)), residual, out, cos, sin, table, slot,
        outputs, inputs, span, heads, kv_heads, block_n, block_k, num_warps=warps, **overlap(x),
    )  # fmt: skip
    return out
