"""Where a tensor's elements are. Its gradient and its optimizer state are in the same places."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from hf_dsplugin.distributed.following import together
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.scope import Scope, current_scope
from hf_dsplugin.sharding.shard import Shard, distinct_widths, scale


@contextlib.contextmanager
def all_together(groups: Sequence[Group], timeout: float, name: str) -> Iterator[None]:
    """`together`, for each group. All the calls open first, so that every rank hears of a failure in any."""
    with contextlib.ExitStack() as calls:
        for group in groups:
            calls.enter_context(group.call(timeout))
        for group in groups:
            calls.enter_context(together(group, timeout, name))
        yield


class Replicas(Protocol):
    """The ranks that hold one copy of a slice between them. Under offload alone, there is one."""

    group: Group

    def is_open(self) -> bool:
        """Whether this thread is inside a model call, where they only serve each other blocks."""


@dataclass(frozen=True)
class Partition:
    """ZeRO-3's cut of a slice, as a flat vector, among the replicas."""

    replicas: Replicas
    cuts: Hashable  # equal for tensors that are cut alike, whichever replica asks
    held: tuple[range, ...] = field(compare=False)  # this rank's elements, which its share has back to back

    def overlaps(self, span: range) -> Iterator[tuple[slice, slice]]:
        """What this rank holds of a span: where that lies in its share, and where in the span."""
        before = 0
        for own in self.held:
            start, stop = max(own.start, span.start), min(own.stop, span.stop)
            if start < stop:
                in_share = before + start - own.start
                yield slice(in_share, in_share + stop - start), slice(start - span.start, stop - span.start)
            before += len(own)


@dataclass(frozen=True)
class Placement:
    """A tensor is first split by TP into slices, and a rank's slice then partitioned by ZeRO-3 into shares.

    What a rank has of it in the end is its local tensor: the slice, or the flat share.
    """

    shard: Shard
    peers: Group | None  # the TP group, whether or not it splits this tensor
    partition: Partition | None
    timeout: float = field(compare=False)

    @classmethod
    def of(cls, shard: Shard, tp_group: Group, partition: Partition | None, timeout: float) -> "Placement":
        own = shard if shard.is_split else Shard(shard.shape)
        return cls(own, tp_group if tp_group.size > 1 else None, partition, timeout)

    @cached_property
    def writers(self) -> tuple[Group, ...]:
        """The groups whose ranks compute with the tensor together, in the order in which their calls nest."""
        groups = (self.partition and self.partition.replicas.group, self.peers)
        return tuple(group for group in groups if group and group.size > 1)

    @cached_property
    def holders(self) -> tuple[Group, ...]:
        """Those of them whose other ranks have elements that this one lacks."""
        return tuple(group for group in self.writers if group is not self.peers or self.shard.is_split)

    def call(self, name: str, groups: Sequence[Group]) -> contextlib.AbstractContextManager[None]:
        """A call that all the ranks of these groups make."""
        for group in groups:
            is_serving = group is not self.peers and self.partition and self.partition.replicas.is_open()
            if is_serving or current_scope(group) is Scope.PRIVATE:
                raise UnsupportedError(
                    f"The other ranks take part in {name}, which they can't in the middle of this model call. "
                    "Take the tensor's full_tensor() before it."
                )
        return all_together(groups, self.timeout, name)

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor with the whole's shape. It may be a view."""
        return self._share_of(self.shard.cut(whole))

    def window(self, rows: range) -> tuple[Shard, tuple[range, ...]]:
        """How some rows of the whole are split, and which elements of this rank's flattened slice they have."""
        window, own_rows = (self.shard if self.shard.shape else Shard((1,))).window(rows)
        return window, scale(own_rows, math.prod(window.local_shape[1:]))

    def overlaps(self, span: range) -> Iterator[tuple[slice, slice]]:
        """What this rank holds of a span of its flattened slice: where in its local tensor, and where in the span."""
        if self.partition:
            return self.partition.overlaps(span)
        return iter([(slice(span.start, span.stop), slice(len(span)))])

    def without_repeats(self, local: Tensor) -> Tensor:
        """With zeros where a rank before this one has the same elements, as of a replicated KV head."""
        return local if self._firsts is None else local.where(self._share_of(self._mask(local.device)), 0)

    def slice_without_repeats(self, own: Tensor) -> Tensor:
        return own if self._firsts is None else own.where(self._mask(own.device), 0)

    @cached_property
    def _firsts(self) -> list[bool] | None:
        firsts = [bool(distinct_widths(spans)[self.shard.rank]) for spans in self.shard.sections]
        return None if all(firsts) else firsts

    def _mask(self, device: torch.device) -> Tensor:
        shard = self.shard
        widths = torch.tensor([len(span) for span in shard.ranges(shard.dim)])
        mask = torch.tensor(self._firsts).repeat_interleave(widths).view(-1, *[1] * (len(shard.shape) - shard.dim - 1))
        return mask.to(device).expand(shard.local_shape)

    def _share_of(self, own: Tensor) -> Tensor:
        if self.partition is None:
            return own
        flat = own.reshape(-1)
        pieces = [flat[span.start : span.stop] for span in self.partition.held]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
