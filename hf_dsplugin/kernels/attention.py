"""Causal attention over the KV cache, for a prompt or a decode step.

A program takes one KV head and a tile of its queries: tokens times the heads that share it. A decode step has too
few of those to fill a GPU, so it also splits the keys, and a second kernel joins the parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_dsplugin.kernels.common import CAPACITY, LENGTH, STARTS, await_inputs, cache_layer, multiprocessors, overlap
from hf_dsplugin.kernels.pointwise import Rotation

_MAX_SPLITS = 32
_NO_WINDOW = 1 << 30


@triton.jit(do_not_specialize=["slot", "row_tokens", "window"])
def _attend(
    queries, out, part_sums, table, slot, row_tokens, window, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # the longest first
    split, splits = tl.program_id(2), tl.num_programs(2)
    m, d = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token = m // GROUP
    head = ((row * row_tokens + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + m % GROUP
    live = (token < row_tokens)[:, None] & (d < D)

    await_inputs(OVERLAP)
    q = tl.load(queries + head[:, None] * D + d, live, 0.0)
    length, capacity = tl.load(table + LENGTH).to(tl.int32), tl.load(table + CAPACITY)
    keys = cache_layer(table, slot, queries) + (row * 2 * KV_HEADS + kv_head) * capacity * D
    values = keys + KV_HEADS * capacity * D
    first = tl.maximum(tl.load(table + STARTS + row).to(tl.int32), length + tile * BLOCK_M // GROUP - window + 1)
    end = length + tl.minimum(row_tokens, (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1)
    share = tl.cdiv(tl.cdiv(tl.maximum(end - first, 0), splits), BLOCK_N) * BLOCK_N
    first += split * share
    end = tl.minimum(end, first + share)

    peak = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, so that a padding query, which sees no key, gives 0
    total = tl.zeros((BLOCK_M,), tl.float32)
    result = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(first, end, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        at, cached = n[:, None] * D + d, (n < end)[:, None] & (d < D)
        k, v = tl.load(keys + at, cached, 0.0), tl.load(values + at, cached, 0.0)
        age = (length + token)[:, None] - n[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        total = total * fade + tl.sum(weights, 1)
        result = tl.dot(weights.to(v.dtype), v, result * fade[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    tl.store(out + (head[:, None] * splits + split) * D + d, result / total[:, None], live)
    if part_sums is not None:
        tl.store(part_sums + head * splits + split, peak + tl.log2(total), token < row_tokens)


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts, part_sums, out, splits, D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr
):
    head, split, d = tl.program_id(0), tl.arange(0, BLOCK_S)[:, None], tl.arange(0, BLOCK_D)
    await_inputs(OVERLAP)
    sums = tl.load(part_sums + head * splits + split, split < splits, -float("inf"))
    values = tl.load(parts + (head * splits + split) * D + d[None, :], (split < splits) & (d[None, :] < D), 0.0)
    weights = tl.exp2(sums - tl.max(sums))
    tl.store(out + head * D + d, tl.sum(values * weights, 0) / tl.sum(weights), d < D)


def attend(queries: Tensor, cache: Rotation, row_tokens: int, scale: float, window: int | None) -> Tensor:
    """[rows x row_tokens, heads x width] -> the same. The new tokens' keys are in the cache, past its length."""
    width, group = queries.shape[1] // cache.heads, cache.heads // cache.kv_heads
    block_d = max(16, triton.next_power_of_2(width))
    programs = len(queries) // row_tokens * cache.kv_heads
    roomy = block_d * queries.itemsize <= 256  # larger tiles would exceed small cards' shared memory
    block_m, block_n = (16 if row_tokens == 1 else 64), (64 if roomy else 32)
    splits = max(1, min(_MAX_SPLITS, 2 * multiprocessors(queries.device) // programs)) if row_tokens == 1 else 1

    out = parts = torch.empty_like(queries)
    part_sums = None
    if splits > 1:
        parts = queries.new_empty(len(queries) * cache.heads, splits, width, dtype=torch.float32)
        part_sums = parts.new_empty(parts.shape[:2])
    _attend[(programs, triton.cdiv(row_tokens * group, block_m), splits)](
        queries, parts, part_sums, cache.table, cache.slot, row_tokens, window or _NO_WINDOW, scale * math.log2(math.e),
        cache.kv_heads, group, width, block_m, block_n, block_d, num_stages=2, **overlap(queries),
    )  # fmt: skip
    if splits > 1:
        _join[(len(parts),)](parts, part_sums, out, splits, width, _MAX_SPLITS, block_d, **overlap(queries))
    return out
