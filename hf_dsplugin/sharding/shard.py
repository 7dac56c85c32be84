"""Slice arithmetic."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

_TILE = 64

Spans = tuple[range, ...]  # by rank; a span that repeats the one before it is a replicated KV head


@dataclass(frozen=True)
class Shard:
    """One rank's part of a tensor, and where the other ranks' parts lie.

    A fused weight has several sections, such as queries, keys and values. A rank holds its span of each, in order.
    """

    shape: tuple[int, ...]  # of the whole tensor
    dim: int = 0
    sections: tuple[Spans, ...] = ()  # along `dim`; none: not split
    rank: int = 0

    @classmethod
    def of_widths(cls, widths: Iterable[int]) -> "Shard":
        """For joining a vector of which the ranks hold so many elements each, in their order."""
        spans = _end_to_end(widths)
        return cls((spans[-1].stop,), 0, (spans,))

    @property
    def is_split(self) -> bool:
        return any(len(set(spans)) > 1 for spans in self.sections)

    @property
    def is_repeated(self) -> bool:
        """Whether several ranks of a group hold some element."""
        return not self.is_split or any(len(set(spans)) < len(spans) for spans in self.sections)

    @property
    def spans(self) -> Spans:
        """Of a tensor that has at most one section."""
        (spans,) = self.sections or ((),)
        return spans

    def ranges(self, dim: int) -> tuple[range, ...]:
        """The indices that this rank holds along any dimension."""
        if self.sections and dim == self.dim:
            return tuple(spans[self.rank] for spans in self.sections)
        return (range(self.shape[dim]),)

    def span(self, dim: int) -> range:
        """`ranges`, where there is only one."""
        (span,) = self.ranges(dim)
        return span

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, self.ranges(dim))) for dim in range(len(self.shape)))

    @property
    def widths(self) -> tuple[int, ...]:
        """Each rank's length along `dim`."""
        return tuple(sum(map(len, held)) for held in zip(*self.sections, strict=True))

    def cut(self, whole: Tensor, dim: int | None = None) -> Tensor:
        """This rank's part. Here and below, `dim` is for another tensor that is split alike, such as an activation."""
        dim = self.dim if dim is None else dim
        pieces = [whole.narrow(dim, spans[self.rank].start, len(spans[self.rank])) for spans in self.sections]
        return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0] if pieces else whole

    def window(self, rows: range) -> tuple["Shard", Spans]:
        """How some rows of the whole are split, and which rows of this rank's part they are."""
        shape = (len(rows), *self.shape[1:])
        if self.dim or not self.sections:
            return replace(self, shape=shape), (rows,)
        sections = tuple(tuple(_clip(span, rows) for span in spans) for spans in self.sections)
        own = self.ranges(0)
        places = zip(own, accumulate(map(len, own), initial=0), strict=False)
        return Shard(shape, 0, sections, self.rank), tuple(_clip(rows, span, start) for span, start in places)

    def padded(self, part: Tensor, dim: int | None = None) -> Tensor:
        """As long as the longest rank's part, for a collective."""
        dim = self.dim if dim is None else dim
        shape = list(part.shape)
        shape[dim] = max(self.widths) - part.shape[dim]
        return torch.cat([part, part.new_zeros(shape)], dim) if shape[dim] else part

    def join(self, parts: Iterable[Tensor], dim: int | None = None) -> Tensor:
        """The whole, from every rank's part, padded or not."""
        dim, parts = self.dim if dim is None else dim, list(parts)
        held = [
            (span, rank, offset)
            for rank, spans in enumerate(zip(*self.sections, strict=True))
            for span, offset in zip(spans, accumulate(map(len, spans), initial=0), strict=False)
        ]
        pieces, end = [], 0
        for span, rank, offset in sorted(held, key=lambda entry: entry[0].start):
            if span.stop > end:  # spans repeat for a KV head, and overlap where 4-bit blocks widen them
                pieces.append(parts[rank].narrow(dim, offset + end - span.start, span.stop - end))
                end = span.stop
        return torch.cat(pieces, dim) if pieces else parts[0]


def _clip(span: range, window: range, start: int = 0) -> range:
    """The part of `span` inside `window`, counted from the window's first index, which is `start`."""
    return range(*(start + min(max(edge - window.start, 0), len(window)) for edge in (span.start, span.stop)))


def _end_to_end(lengths: Iterable[int]) -> Spans:
    return tuple(range(*bounds) for bounds in pairwise(accumulate(lengths, initial=0)))


def split_evenly(size: int, parts: int) -> tuple[range, ...]:
    """Consecutive ranges whose lengths differ by at most one, the longer ones first."""
    return _end_to_end(size // parts + (part < size % parts) for part in range(parts))


def scale(spans: tuple[range, ...], unit: int) -> tuple[range, ...]:
    return tuple(range(span.start * unit, span.stop * unit) for span in spans)


def shift(spans: tuple[range, ...], offset: int) -> tuple[range, ...]:
    return tuple(range(span.start + offset, span.stop + offset) for span in spans)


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
