"""One token times a matrix, at the speed of memory, with the work around the product folded in."""

import triton
import triton.language as tl
from torch import Tensor

from hf_dsplugin.kernels.common import await_inputs, launcher, overlap, runs_ptx
from hf_dsplugin.kernels.pointwise import Rotation, gated_unit, rotate_and_store


@triton.jit
def _load_columns(pointer, columns, K: tl.constexpr, BLOCK_K: tl.constexpr, POLICY: tl.constexpr):
    # A thread takes 8 values of any dtype. Otherwise int8 weights and their inputs would meet through shared memory.
    at = tl.max_contiguous(pointer + columns, [1, 8])
    if K % BLOCK_K == 0:
        return tl.load(at, eviction_policy=POLICY)
    else:
        return tl.load(at, columns < K, 0, eviction_policy=POLICY)


@triton.jit
def _by_thread(values):
    """Sums what each thread holds, which spares registers."""
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 8, 8)), 2)


@triton.jit
def _to_subnormal(weights, PTX: tl.constexpr):
    """int8 -> (weight + 128) x 2^-149, which only moves bytes. A real conversion can't keep up with memory."""
    if PTX:
        return tl.inline_asm_elementwise(
            """{ .reg .b32 u; xor.b32 u, $4, 0x80808080; prmt.b32 $0, u, 0, 0x4440; prmt.b32 $1, u, 0, 0x4441;
            prmt.b32 $2, u, 0, 0x4442; prmt.b32 $3, u, 0, 0x4443; }""",
            "=r,=r,=r,=r,r", [weights], tl.int32, True, 4,
        ).to(tl.float32, bitcast=True)  # fmt: skip
    else:
        return (weights.to(tl.int32) + 128).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["entry"])
def _gemv(
    x, weight, scales, bias, gain, eps, OFFSET: tl.constexpr, residual, out, cos, sin, table, entry,
    N: tl.constexpr, K: tl.constexpr, SPAN: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr, GATE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, AHEAD: tl.constexpr,
    PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(index, N - 1)
    if SPAN:  # outputs combine in pairs SPAN apart (gate and up, or a head's halves), so a program takes both
        rows = rows // 2 // SPAN * 2 * SPAN + rows // 2 % SPAN + rows % 2 * SPAN
    tile = weight + rows[:, None].to(tl.int64) * K
    columns = tl.arange(0, BLOCK_K)[None, :]

    early = ()
    for k in tl.static_range(0, AHEAD * BLOCK_K, BLOCK_K):
        early += (_load_columns(tile, k + columns, K, BLOCK_K, "evict_first"),)  # type: ignore
    if scales is not None:
        factors = tl.load(scales + rows) / 127
    await_inputs(OVERLAP)
    products = tl.zeros((BLOCK_N, BLOCK_K // 8), tl.float32)
    squares, sums = tl.zeros((1, BLOCK_K // 8), tl.float32), tl.zeros((1, BLOCK_K // 8), tl.float32)
    for k in tl.static_range(0, K, BLOCK_K):
        if k < AHEAD * BLOCK_K:
            weights = early[k // BLOCK_K]  # type: ignore
        else:
            weights = _load_columns(tile, k + columns, K, BLOCK_K, "evict_first")
        inputs = _load_columns(x, k + columns, K, BLOCK_K, "").to(tl.float32)
        if gain is not None:
            squares += _by_thread(inputs * inputs)
            gains = _load_columns(gain, k + columns, K, BLOCK_K, "").to(tl.float32)
            inputs *= gains + OFFSET if OFFSET != 0 else gains
        if scales is None:
            products += _by_thread(weights.to(tl.float32) * inputs)
        else:
            inputs *= 2.0**80  # which makes the products normal numbers
            sums += _by_thread(inputs)
            products += _by_thread(_to_subnormal(weights, PTX) * inputs)
    if scales is not None:
        products = products * 2.0**69 - sums * (128 / 2.0**80)

    result = tl.sum(products, 1)
    if gain is not None:  # RMS norm divides the input by one number, so it can divide the output instead
        result *= tl.rsqrt(tl.sum(squares) / K + eps)
    if scales is not None:
        result *= factors
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if residual is not None:
        result += tl.load(residual + rows).to(tl.float32)

    if SPAN:
        low, high = tl.split(tl.reshape(result, (BLOCK_N // 2, 2)))
        pair = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        if cos is None:
            tl.store(out + pair, gated_unit(low, high, GATE), pair < N // 2)
        else:
            rotate_and_store(
                low, high, pair // SPAN, pair % SPAN, pair < N // 2, 0, out, cos, sin, table, entry,
                HEADS, KV_HEADS, 2 * SPAN, SPAN, PAGE,
            )  # fmt: skip
    else:
        tl.store(out + index, result, index < N)


def _tile(outputs: int, inputs: int, itemsize: int) -> tuple[int, int, int, int]:
    """Rows and columns of a tile, the tiles to fetch before the input is there, and the warps of a program.

    From a sweep on an H100: autotuning would cost a minute at start-up.
    """
    if inputs * itemsize >= 8192:
        return 4, 2048, 1, 8
    if itemsize == 1 and inputs >= 2048:
        return (8, 1024, 2, 4) if outputs > 8192 else (16, 1024, 1, 4) if outputs > 4096 else (4, 1024, 2, 4)
    return 4, min(1024, max(16, triton.next_power_of_2(inputs))), 1, 4


@launcher
def gemv(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    norm: tuple[Tensor, float, float] | None = None,
    residual: Tensor | None = None,
    gate: str | None = None,
    rotation: Rotation | None = None,
) -> Tensor:
    """[1, in] -> [1, out]: RMS norm, the product (int8 with `scales`), bias, then residual, gate or RoPE."""
    outputs, inputs = weight.shape
    span, width = (outputs // 2, outputs // 2) if gate else (0, outputs)
    if rotation:
        span = rotation.cos.shape[1]
        width = rotation.heads * 2 * span
    cos, sin, table, entry, heads, kv_heads, page = rotation or (None, None, None, 0, 0, 0, 0)
    out = x.new_empty(1, width)
    block_n, block_k, ahead, warps = _tile(outputs, inputs, weight.itemsize)
    _gemv[(triton.cdiv(outputs, block_n),)](
        x, weight, scales, bias, *(norm or (None, 0.0, 0.0)), residual, out, cos, sin, table, entry,
        outputs, inputs, span, heads, kv_heads, page, gate, block_n, block_k, ahead,
        runs_ptx(x.device), num_warps=warps, **overlap(x),
    )  # fmt: skip
    return out
