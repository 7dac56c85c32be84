"""What comes before and after a matrix product. `gemv` folds the same functions into the product itself."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_dsplugin.kernels.common import CAPACITY, LENGTH, await_inputs, cache_layer, overlap


class Rotation(NamedTuple):
    """Where the fused QKV output of one layer goes."""

    cos: Tensor  # [tokens, head width / 2]
    sin: Tensor
    table: Tensor
    slot: int  # of the layer's address in the table
    heads: int
    kv_heads: int


@triton.jit
def swiglu(gate, up):
    return gate * tl.sigmoid(gate) * up


@triton.jit
def rotate_and_store(
    low, high, pair, live, token, row, offset, queries, cos, sin, table, slot,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """Takes features d and d + HALF of a token's heads. Applies RoPE; keys and values go into the cache."""
    head, d = pair // HALF, pair % HALF
    turns = live & (head < HEADS + KV_HEADS)
    c = tl.load(cos + token * HALF + d, turns, 1.0)
    s = tl.load(sin + token * HALF + d, turns, 0.0)
    low, high = low * c - high * s, high * c + low * s

    query = queries + (token * HEADS + head) * 2 * HALF + d
    tl.store(query, low, live & (head < HEADS))
    tl.store(query + HALF, high, live & (head < HEADS))
    column = (row * 2 * KV_HEADS + head - HEADS) * tl.load(table + CAPACITY) + tl.load(table + LENGTH) + offset
    cached = cache_layer(table, slot, queries) + column * 2 * HALF + d
    tl.store(cached, low, live & (head >= HEADS))
    tl.store(cached + HALF, high, live & (head >= HEADS))


@triton.jit
def _rms_norm(x, gain, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    live, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(gain + columns, live, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    values = tl.load(x + at, live, 0.0).to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, live)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    block = triton.next_power_of_2(width)
    _rms_norm[(x.numel() // width,)](x, gain, out, eps, width, block, num_warps=8 if block > 2048 else 4, **overlap(x))
    return out


@triton.jit
def _gate(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, gate = columns < WIDTH, x + token * 2 * WIDTH + columns
    await_inputs(OVERLAP)
    result = swiglu(tl.load(gate, live, 0.0).to(tl.float32), tl.load(gate + WIDTH, live, 0.0).to(tl.float32))
    tl.store(out + token * WIDTH + columns, result, live)


def gate(x: Tensor) -> Tensor:
    """[tokens, gate then up] -> [tokens, width]"""
    width = x.shape[1] // 2
    out = x.new_empty(len(x), width)
    _gate[(len(x), triton.cdiv(width, 1024))](x, out, width, 1024, **overlap(x))
    return out


@triton.jit(do_not_specialize=["slot", "row_tokens"])
def _rotate(
    x, queries, cos, sin, table, slot, row_tokens, query_gain, key_gain, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    d = tl.arange(0, BLOCK_HALF)[None, :]
    live = (head < HEADS + 2 * KV_HEADS) & (d < HALF)
    at = x + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + d
    await_inputs(OVERLAP)
    low, high = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + HALF, live, 0.0).to(tl.float32)
    if query_gain is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        gain, normed = tl.where(head < HEADS, query_gain + d, key_gain + d), head < HEADS + KV_HEADS
        low = tl.where(normed, low * factor * tl.load(gain, live, 0.0), low)
        high = tl.where(normed, high * factor * tl.load(gain + HALF, live, 0.0), high)
    rotate_and_store(
        low, high, head * HALF + d, live, token, token // row_tokens, token % row_tokens,
        queries, cos, sin, table, slot, HEADS, KV_HEADS, HALF,
    )  # fmt: skip


def rotate(x: Tensor, to: Rotation, row_tokens: int, gains: tuple[Tensor, Tensor] | None, eps: float) -> Tensor:
    """[tokens, QKV] -> the queries. `gains` norm each query and key head first."""
    half = to.cos.shape[1]
    queries = x.new_empty(len(x), to.heads * 2 * half)
    _rotate[(len(x), triton.cdiv(to.heads + 2 * to.kv_heads, 16))](
        x, queries, to.cos, to.sin, to.table, to.slot, row_tokens, *(gains or (None, None)), eps,
        to.heads, to.kv_heads, half, 16, triton.next_power_of_2(half), **overlap(x),
    )  # fmt: skip
    return queries
