"""Slice arithmetic."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

_TILE = 64


@dataclass(frozen=True)
class Shard:
    """One rank's part of a tensor, and where the other ranks' parts lie."""

    shape: tuple[int, ...]  # of the whole tensor
    dim: int = 0
    spans: tuple[range, ...] = ()  # along `dim`, by rank; a repeated span is a replicated KV head; none: not split
    rank: int = 0

    @property
    def is_split(self) -> bool:
        return len(set(self.spans)) > 1

    def span(self, dim: int) -> range:
        """The indices that this rank holds along any dimension."""
        return self.spans[self.rank] if self.spans and dim == self.dim else range(self.shape[dim])

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(len(self.span(dim)) for dim in range(len(self.shape)))


def split_evenly(size: int, parts: int) -> tuple[range, ...]:
    """Consecutive ranges whose lengths differ by at most one, the longer ones first."""
    lengths = (size // parts + (part < size % parts) for part in range(parts))
    return tuple(range(*bounds) for bounds in pairwise(accumulate(lengths, initial=0)))


def scale(spans: tuple[range, ...], unit: int) -> tuple[range, ...]:
    return tuple(range(span.start * unit, span.stop * unit) for span in spans)


def split_features(size: int, parts: int) -> tuple[range, ...]:
    """Cuts at multiples of 64, which matrix kernels run fastest on, where that costs little balance."""
    unit = _TILE if size % _TILE == 0 and size >= 4 * _TILE * parts else 1
    return scale(split_evenly(size // unit, parts), unit)


def split_heads(heads: int, kv_heads: int, parts: int) -> tuple[tuple[range, ...], tuple[range, ...]]:
    """Each rank's query heads and KV heads.

    On every rank, each KV head serves the same number of query heads, as attention kernels require. So ranks take
    whole KV groups while there are enough, and otherwise divide one group's query heads and each hold its KV head.
    """
    group = heads // kv_heads
    if parts <= kv_heads:
        kv = split_evenly(kv_heads, parts)
        return scale(kv, group), kv
    pairs = [
        (range(head * group + span.start, head * group + span.stop), range(head, head + 1))
        for head, ranks in enumerate(split_evenly(parts, kv_heads))
        for span in split_evenly(group, len(ranks))
    ]
    return tuple(query for query, _ in pairs), tuple(kv for _, kv in pairs)


def distinct_widths(spans: tuple[range, ...]) -> tuple[int, ...]:
    """How much each rank adds when the parts are joined: nothing, if it repeats the rank before it."""
    return tuple(0 if rank and span == spans[rank - 1] else len(span) for rank, span in enumerate(spans))
