"""Repetition penalty, temperature, top-k, top-p, min-p and the draw, without sorting the vocabulary.

`torch.multinomial` holds a race: the token with the largest probability over exponential noise wins. So does this, on
the same noise. Top-p keeps every token above some score, so it is enough to test the winner: if it falls outside, so
does everything below it, and the race is held again among the rest. One lap over the tokens above a winner does both:
it weighs them, which is the test, and finds the next winner.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_dsplugin.kernels.common import launcher

_GROUP = tl.constexpr(32)  # neighbouring tokens, of which the first kernel notes the best score
_LOWEST = tl.constexpr(-(1 << 31))
_NO_BAR = tl.constexpr(-(1 << 63))
_SPREAD_LAPS = 2  # without top-k, many programs run these; a draw needs another with the probability 1 - top_p


@triton.jit
def _score(logits, seen, scores, peaks, stride, penalty, temperature, V: tl.constexpr, BLOCK: tl.constexpr):
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    values = tl.load(logits + row * stride + token, token < V, -float("inf")).to(tl.float32)
    if seen is not None:
        penalized = tl.where(values < 0, values * penalty, values / penalty)
        values = tl.where(tl.load(seen + row * V + token, token < V, 0) != 0, penalized, values)
    values = tl.where(values == values, values / temperature, float("inf"))
    groups = tl.cdiv(V, _GROUP)
    tl.store(scores + row * groups * _GROUP + token, values, group[:, None] < groups)
    tl.store(peaks + row * groups + group, tl.max(values, 1), group < groups)


@triton.jit
def _ordered(values):
    """Integers in the order of these floats."""
    bits = tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _listed(scores, shortlist, start, count, TILE: tl.constexpr):
    """The tokens of some listed groups, and their scores."""
    index = start + tl.arange(0, TILE)[:, None]
    token = tl.load(shortlist + index, index < count, 0) * _GROUP + tl.arange(0, _GROUP)[None, :]
    return token, tl.load(scores + token, index < count, -float("inf"))


@triton.jit
def _ranks(values, token):
    """Integers in the order of a stable sort by score."""
    return (_ordered(values).to(tl.int64) << 32) + token


@triton.jit
def _race(token, values, noise, peak, bar, log_min_p, V: tl.constexpr):
    """Of these tokens, those that rank above `bar`: their weight, and the rank of the fastest's pace."""
    weights = tl.where(_ranks(values, token) > bar, tl.exp(values - peak), 0.0)
    runs = (weights > 0) & (values - peak >= log_min_p)
    paces = _ranks(weights / tl.load(noise + token, runs, 1.0), V - token)
    return tl.sum(weights), tl.max(tl.where(runs, paces, -1))


@triton.jit
def _winner(scores, pace, V: tl.constexpr):
    """The token with this pace, and the rank of its score."""
    token = tl.where(pace < 0, 0, V - (pace & 0x7FFFFFFF).to(tl.int32))
    return token, _ranks(tl.load(scores + token), token)


@triton.jit(do_not_specialize=["lap"])
def _spread_lap(
    scores, peaks, noise, weights, paces, lap, log_min_p,
    V: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row, groups, group = tl.program_id(0).to(tl.int64), tl.cdiv(V, _GROUP), tl.arange(0, GROUPS)
    scores, results = scores + row * groups * _GROUP, (lap * tl.num_programs(0) + row) * BLOCKS
    peak = tl.max(tl.load(peaks + row * groups + group, group < groups, -float("inf")))
    bar = tl.full((), _NO_BAR, tl.int64)
    if lap > 0:
        earlier = tl.load(paces + results - tl.num_programs(0) * BLOCKS + tl.arange(0, BLOCKS))
        bar = _winner(scores, tl.max(earlier), V)[1]
    token = tl.program_id(1) * (GROUPS * _GROUP // BLOCKS) + tl.arange(0, GROUPS * _GROUP // BLOCKS)
    values = tl.load(scores + token, token < V, -float("inf"))
    weight, pace = _race(token, values, noise + row * V, peak, bar, log_min_p, V)
    tl.store(weights + results + tl.program_id(1), weight)
    tl.store(paces + results + tl.program_id(1), pace)


@triton.jit(do_not_specialize=["top_k", "laps"])
def _draw(
    scores, peaks, shortlist, noise, weights, paces, laps, out, top_k, top_p, log_min_p,
    V: tl.constexpr, HAS_TOP_K: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, groups, group = tl.program_id(0).to(tl.int64), tl.cdiv(V, _GROUP), tl.arange(0, GROUPS)
    scores, shortlist, noise = scores + row * groups * _GROUP, shortlist + row * groups, noise + row * V
    tops = tl.load(peaks + row * groups + group, group < groups, -float("inf"))
    peak, keys = tl.max(tops), _ordered(tops)
    valid = tl.abs(peak) < float("inf")

    # The k-th best score is found bit by bit: first of the groups, which leaves about k of them, then of their tokens.
    floor = tl.full((), _LOWEST, tl.int32)
    if HAS_TOP_K:
        for bit in range(31, 11, -1):
            trial = floor ^ (tl.full((), 1, tl.int32) << bit)
            floor = tl.where(tl.sum((keys >= trial).to(tl.int32)) >= top_k, trial, floor)
    listed = ((keys >= floor) & (tops > -float("inf"))).to(tl.int32)
    tl.store(shortlist + tl.cumsum(listed, 0) - 1, group, listed != 0)
    count = tl.where(valid, tl.sum(listed), 0)
    tl.debug_barrier()
    if HAS_TOP_K:
        floor = tl.full((), _LOWEST, tl.int32)
        nearest = _ordered(_listed(scores, shortlist, 0, count, TILE)[1])
        for bit in range(31, -1, -1):
            trial = floor ^ (tl.full((), 1, tl.int32) << bit)
            reached = tl.sum((nearest >= trial).to(tl.int32))
            for start in range(TILE, count, TILE):
                reached += tl.sum((_ordered(_listed(scores, shortlist, start, count, TILE)[1]) >= trial).to(tl.int32))
            floor = tl.where(reached >= top_k, trial, floor)

    winner, lap, total = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    bar, racing = tl.full((), _NO_BAR, tl.int64), valid
    while racing:
        above, best = tl.zeros((), tl.float32), tl.full((), -1, tl.int64)
        if lap < laps:
            results = (lap * tl.num_programs(0) + row) * BLOCKS + tl.arange(0, BLOCKS)
            above, best = tl.sum(tl.load(weights + results)), tl.max(tl.load(paces + results))
        for start in range(0, tl.where(lap < laps, 0, count), TILE):
            token, values = _listed(scores, shortlist, start, count, TILE)
            values = tl.where(_ordered(values) >= floor, values, -float("inf"))
            weight, pace = _race(token, values, noise, peak, bar, log_min_p, V)
            above, best = above + weight, tl.maximum(best, pace)
        total, lap = tl.where(lap == 0, above, total), lap + 1
        is_outside = (above > 0) & (above >= top_p * total)
        if is_outside:
            winner, bar = _winner(scores, best, V)
        racing = is_outside & (top_p < 1)
    tl.store(out + row, tl.where(valid, winner, -1))


@launcher
def sample(
    logits: Tensor,
    noise: Tensor,
    seen: Tensor | None,
    penalty: float = 1.0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    """[rows, vocabulary] -> each row's token, or -1 if it has no valid scores. `seen` marks what is penalized."""
    rows, vocabulary = logits.shape
    groups = triton.cdiv(vocabulary, _GROUP.value)
    scores = noise.new_empty(rows, groups * _GROUP.value)
    peaks, shortlist = noise.new_empty(rows, groups), noise.new_empty(rows, groups, dtype=torch.int32)
    out = noise.new_empty(rows, dtype=torch.long)
    _score[(rows, triton.cdiv(groups, 32))](
        logits, seen, scores, peaks, logits.stride(0), float(penalty), float(temperature), vocabulary, 32
    )
    padded, log_min_p = triton.next_power_of_2(groups), math.log(min_p) if min_p else -1e30
    laps, blocks = 0 if top_k else _SPREAD_LAPS if top_p < 1 else 1, triton.cdiv(padded, 64)
    weights, paces = (noise.new_empty(_SPREAD_LAPS, rows, blocks, dtype=kind) for kind in (torch.float32, torch.long))
    for lap in range(laps):
        _spread_lap[(rows, blocks)](scores, peaks, noise, weights, paces, lap, log_min_p, vocabulary, padded, blocks)
    _draw[(rows,)](
        scores, peaks, shortlist, noise, weights, paces, laps, out, top_k, float(top_p), log_min_p,
        vocabulary, top_k > 0, padded, blocks, 64 if top_k else 256, num_warps=8 if top_k else 16,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["stride", "count"], do_not_specialize_on_alignment=["logits"])
def _best_of_blocks(logits, ranks, stride, count, BLOCK: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * stride + token, token < count, -float("inf")).to(tl.float32)
    values = tl.where(values == values, values, float("inf"))
    tl.store(ranks + row * tl.num_programs(1) + tl.program_id(1), tl.max(_ranks(values, 0x7FFFFFFF - token)))


@triton.jit(do_not_specialize=["blocks"])
def _best(ranks, out, blocks, BLOCK: tl.constexpr):
    block = tl.minimum(tl.arange(0, BLOCK), blocks - 1)
    best = tl.max(tl.load(ranks + tl.program_id(0) * blocks + block))
    tl.store(out + tl.program_id(0), 0x7FFFFFFF - (best & 0x7FFFFFFF))


@launcher
def argmax(logits: Tensor) -> Tensor:
    """[rows, vocabulary] -> [rows]. PyTorch's gives a row to one multiprocessor, and takes 3% of a 1B model's step."""
    rows, blocks = len(logits), triton.cdiv(logits.shape[1], 2048)
    ranks, out = logits.new_empty(rows, blocks, dtype=torch.long), logits.new_empty(rows, dtype=torch.long)
    _best_of_blocks[(rows, blocks)](logits, ranks, logits.stride(0), logits.shape[1], 2048)
    _best[(rows,)](ranks, out, blocks, max(256, triton.next_power_of_2(blocks)))
    return out
