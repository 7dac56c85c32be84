"""Causal attention over the paged KV cache, for packed prompts or a decode step.

A program takes one KV head and a tile of its queries: consecutive tokens of one row, times the heads that share the KV
head. A decode step has too few of those to fill a GPU, so it also splits the keys, and a second kernel joins the parts.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_dsplugin.kernels.common import (
    await_inputs,
    cache_layer,
    has_fast_dot,
    has_large_tiles,
    launcher,
    multiprocessors,
    overlap,
    place_of,
)
from hf_dsplugin.kernels.pointwise import Rotation

_MAX_SPLITS = 32
_NO_WINDOW = 1 << 30
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _product(left, right, onto):
    """A matrix product. `tl.dot` needs 16 rows, and a tile has fewer where it would be slow."""
    if left.shape[0] >= 16:
        return tl.dot(left, right, onto, input_precision="ieee")
    else:
        result = tl.sum(left[:, :, None].to(tl.float32) * right[None, :, :].to(tl.float32), 1)
        return result if onto is None else result + onto


@triton.jit
def _absorb(
    peak, total, result, q, keys, values, pages, start, end, positions, window, scale, cap,
    MASKED: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Adds a block of keys, which lies within one page, to a running softmax."""
    n, d = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
    at = (tl.load(pages + start // PAGE).to(tl.int64) * PAGE + start % PAGE) * D + (n[:, None] * D + d)
    if MASKED or D != BLOCK_D:
        cached = (start + n < end)[:, None] & (d < D)
        k, v = tl.load(keys + at, cached, 0.0), tl.load(values + at, cached, 0.0)
    else:
        k, v = tl.load(keys + at), tl.load(values + at)
    scores = _product(q, tl.trans(k), None)
    if cap is None:
        scores *= scale * _LOG2_E
    else:
        scores = (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1) * (cap * _LOG2_E)
    if MASKED:
        age = positions[:, None] - (start + n)[None, :]
        scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    fade, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
    result = _product(weights.to(v.dtype), v, result * fade[:, None])
    return new_peak, total * fade + tl.sum(weights, 1), result


@triton.jit(do_not_specialize=["entry", "window"])
def _attend(
    queries, out, parts, part_sums, tiles, table, entry, window, scale, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    if tiles is None:
        token, count = tile, 1
    else:
        token, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    head = ((token + m // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + m % GROUP
    asked = m // GROUP < count
    live = asked[:, None] & (d < D)
    position, pages = place_of(table, token)
    positions = position + m // GROUP
    layer, capacity = cache_layer(table, entry, queries)
    keys, values = layer + kv_head * capacity * D, layer + (KV_HEADS + kv_head) * capacity * D
    first, end = tl.maximum(position - window + 1, 0) // BLOCK_N * BLOCK_N, tl.maximum(position + count, 0)

    await_inputs(OVERLAP)
    q = tl.load(queries + head[:, None] * D + d, live, 0.0)
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, so that a query which sees no key gives 0
    total = tl.zeros((BLOCK_M,), tl.float32)
    result = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    if tiles is None:
        share = tl.cdiv(tl.cdiv(end - first, splits), BLOCK_N) * BLOCK_N
        first += split * share
        end = tl.minimum(end, first + share)
        clear, cleared = 0, 0
    else:  # every query of the tile sees the keys in between, which need no mask
        clear = tl.cdiv(tl.maximum(end - window, 0), BLOCK_N) * BLOCK_N
        cleared = tl.maximum((position + 1) // BLOCK_N * BLOCK_N - clear, 0)
        for start in range(clear, clear + cleared, BLOCK_N):
            peak, total, result = _absorb(
                peak, total, result, q, keys, values, pages, start, end, positions, window, scale, cap,
                False, D, PAGE, BLOCK_N, BLOCK_D,
            )  # fmt: skip
    for edge in range(first, end - cleared, BLOCK_N):
        peak, total, result = _absorb(
            peak, total, result, q, keys, values, pages, edge + (edge >= clear) * cleared, end, positions, window,
            scale, cap, True, D, PAGE, BLOCK_N, BLOCK_D,
        )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    result /= total[:, None]
    if splits == 1:
        tl.store(out + head[:, None] * D + d, result, live)
    elif tiles is None:
        tl.store(parts + (head[:, None] * splits + split) * D + d, result, live)
        tl.store(part_sums + head * splits + split, peak + tl.log2(total), asked)


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts,
    part_sums,
    out,
    splits,
    D: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    head, split, d = tl.program_id(0), tl.arange(0, BLOCK_S)[:, None], tl.arange(0, BLOCK_D)
    if OVERLAP:  # attention leaves memory idle, so the next product may fetch its weights meanwhile
        tl.extra.cuda.gdc_launch_dependents()
    await_inputs(OVERLAP)
    sums = tl.load(part_sums + head * splits + split, split < splits, -float("inf"))
    values = tl.load(parts + (head * splits + split) * D + d[None, :], (split < splits) & (d[None, :] < D), 0.0)
    weights = tl.exp2(sums - tl.max(sums))
    tl.store(out + head * D + d, tl.sum(values * weights, 0) / tl.sum(weights), d < D)


def _tile(queries: Tensor, cache: Rotation, is_prompt: bool) -> tuple[int, int, int, int]:
    """Queries and keys of a program, its warps and its pipeline stages."""
    least, width = triton.next_power_of_2(cache.heads // cache.kv_heads), queries.shape[1] // cache.heads
    if not has_fast_dot(queries.device):  # only steps come here, and a tile's products must fit in registers
        return least, min(64, max(16, 8192 // least // triton.next_power_of_2(width))), 8, 1
    if width * queries.itemsize > 512 and not has_large_tiles(queries.device):  # wide heads in fp32
        return max(least, 16), 16, 4, 2
    if width * queries.itemsize > 256:  # wide heads, or fp32
        return max(least, 32 if is_prompt else 16), 32, 4, 2
    if is_prompt:
        return max(least, 64), 64, 4, 3 if has_large_tiles(queries.device) else 2
    return max(least, 16), 64, 2, 2


def tiles_of(counts: Sequence[int], queries: Tensor, cache: Rotation) -> list[tuple[int, int]]:
    """The first token and the length of each tile, for packed runs of these lengths. Those with most keys go first."""
    size, tiles, end = _tile(queries, cache, True)[0] // (cache.heads // cache.kv_heads), [], 0
    for count in counts:
        start, end = end, end + count
        tiles += [(token, min(size, end - token)) for token in range(start, end, size)]
    return tiles[::-1]


@launcher
def attend(
    queries: Tensor, cache: Rotation, tiles: Tensor | None, scale: float, window: int | None, cap: float | None
) -> Tensor:
    """[tokens, heads x width] -> the same. Their own keys are in the cache. Without `tiles`, each token is one."""
    width = queries.shape[1] // cache.heads
    block_d = max(16, triton.next_power_of_2(width))
    block_m, block_n, warps, stages = _tile(queries, cache, tiles is not None)
    programs = len(queries if tiles is None else tiles) * cache.kv_heads
    out, parts, part_sums, splits = torch.empty_like(queries), None, None, 1
    if tiles is None:
        splits = max(1, min(_MAX_SPLITS, 2 * multiprocessors(queries.device) // programs))
        parts = queries.new_empty(len(queries) * cache.heads if splits > 1 else 1, splits, width, dtype=torch.float32)
        part_sums = parts.new_empty(parts.shape[:2])
    _attend[(programs, splits)](
        queries, out, parts, part_sums, tiles, cache.table, cache.entry, window or _NO_WINDOW, scale, cap,
        cache.kv_heads, cache.heads // cache.kv_heads, width, cache.page, block_m, block_n, block_d,
        num_warps=warps, num_stages=stages, **overlap(queries),
    )  # fmt: skip
    if splits > 1:
        heads = len(queries) * cache.heads
        _join[(heads,)](parts, part_sums, out, splits, width, _MAX_SPLITS, block_d, **overlap(queries))
    return out
