"""What comes before and after a matrix product. `gemv` folds the same functions into the product itself."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_dsplugin.kernels.common import await_inputs, cache_layer, launcher, overlap, place_of

Norm = tuple[Tensor, float, float]  # of an RMS norm: its gain, its epsilon, and what is added to the gain


class Rotation(NamedTuple):
    """Where the fused QKV output of one layer goes."""

    cos: Tensor  # [tokens, rotated features / 2]
    sin: Tensor
    table: Tensor
    entry: int  # of the layer's address in the table
    heads: int
    kv_heads: int
    page: int  # in tokens


@triton.jit
def gated_unit(gate, up, GATE: tl.constexpr):
    if GATE == "silu":
        return gate * tl.sigmoid(gate) * up
    else:  # GELU's tanh form
        return gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up


@triton.jit
def _partners(pair, WIDTH: tl.constexpr, TURNED: tl.constexpr):
    """A pair's two features. RoPE turns the first TURNED pairs, and the others only travel together."""
    if 2 * TURNED == WIDTH:
        return pair, pair + TURNED
    else:
        return tl.where(pair < TURNED, pair, pair + TURNED), pair + tl.where(pair < TURNED, TURNED, WIDTH // 2)


@triton.jit
def rotate_and_store(
    low, high, head, pair, live, token, queries, cos, sin, table, entry,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, TURNED: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Takes pairs of features of a token's heads. Applies RoPE; keys and values go into the cache."""
    turns = live & (head < HEADS + KV_HEADS) & (pair < TURNED)
    c = tl.load(cos + token * TURNED + pair + 0 * head, turns, 1.0)
    s = tl.load(sin + token * TURNED + pair + 0 * head, turns, 0.0)
    low, high = low * c - high * s, high * c + low * s
    first, second = _partners(pair, WIDTH, TURNED)

    query = queries + (token * HEADS + head) * WIDTH
    tl.store(query + first, low, live & (head < HEADS))
    tl.store(query + second, high, live & (head < HEADS))
    position, pages = place_of(table, token)
    layer, capacity = cache_layer(table, entry, queries)
    if position >= 0:
        slot = tl.load(pages + position // PAGE) * PAGE + position % PAGE
        cached = layer + ((head - HEADS) * capacity + slot) * WIDTH
        tl.store(cached + first, low, live & (head >= HEADS))
        tl.store(cached + second, high, live & (head >= HEADS))


@triton.jit
def _rms_norm(x, gain, eps, offset, residual, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    live, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(gain + columns, live, 0.0).to(tl.float32) + offset
    await_inputs(OVERLAP)
    values = tl.load(x + at, live, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains
    if residual is not None:
        values += tl.load(residual + at, live, 0.0).to(tl.float32)
    tl.store(out + at, values, live)


@launcher
def rms_norm(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    block = triton.next_power_of_2(width)
    warps = 8 if block > 2048 else 4
    _rms_norm[(x.numel() // width,)](x, *norm, residual, out, width, block, num_warps=warps, **overlap(x))
    return out


@triton.jit
def _gate(x, out, GATE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, at = columns < WIDTH, x + token * 2 * WIDTH + columns
    await_inputs(OVERLAP)
    gate, up = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + WIDTH, live, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gated_unit(gate, up, GATE), live)


@launcher
def gate(x: Tensor, kind: str) -> Tensor:
    """[tokens, gate then up] -> [tokens, width]"""
    width = x.shape[1] // 2
    out = x.new_empty(len(x), width)
    _gate[(len(x), triton.cdiv(width, 1024))](x, out, kind, width, 1024, **overlap(x))
    return out


@triton.jit(do_not_specialize=["entry"])
def _rotate(
    x, queries, cos, sin, table, entry, query_gain, key_gain, eps, offset,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, TURNED: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_PAIRS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_PAIRS)[None, :]
    first, second = _partners(pair, WIDTH, TURNED)
    live = (head < HEADS + 2 * KV_HEADS) & (pair < WIDTH // 2)
    at = x + (token * (HEADS + 2 * KV_HEADS) + head) * WIDTH
    await_inputs(OVERLAP)
    low, high = tl.load(at + first, live, 0.0).to(tl.float32), tl.load(at + second, live, 0.0).to(tl.float32)
    if query_gain is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / WIDTH + eps)
        gain, normed = tl.where(head < HEADS, query_gain, key_gain), head < HEADS + KV_HEADS
        low = tl.where(normed, low * factor * (tl.load(gain + first, live, 0.0).to(tl.float32) + offset), low)
        high = tl.where(normed, high * factor * (tl.load(gain + second, live, 0.0).to(tl.float32) + offset), high)
    rotate_and_store(
        low, high, head, pair, live, token, queries, cos, sin, table, entry, HEADS, KV_HEADS, WIDTH, TURNED, PAGE
    )


@launcher
def rotate(x: Tensor, to: Rotation, norms: tuple[Norm, Norm] | None) -> Tensor:
    """[tokens, QKV] -> the queries. `norms` apply to each query and key head first."""
    heads = to.heads + 2 * to.kv_heads
    width = x.shape[1] // heads
    queries = x.new_empty(len(x), to.heads * width)
    gains = (norms[0][0], *norms[1]) if norms else (None, None, 0.0, 0.0)
    _rotate[(len(x), triton.cdiv(heads, 16))](
        x, queries, to.cos, to.sin, to.table, to.entry, *gains,
        to.heads, to.kv_heads, width, to.cos.shape[1], to.page, 16, triton.next_power_of_2(width // 2), **overlap(x),
    )  # fmt: skip
    return queries
