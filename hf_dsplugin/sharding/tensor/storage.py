"""The elements behind a sharded tensor and its views, and the collectives that read and write some rows of them."""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_dsplugin.distributed.buckets import copy_from_first
from hf_dsplugin.distributed.waiting import name_ranks
from hf_dsplugin.distributed.world import join
from hf_dsplugin.errors import DisagreementError, UnsupportedError
from hf_dsplugin.sharding.sketch import ranks_that_differ, sketch
from hf_dsplugin.sharding.tensor.history import TOLERANCE, Histories, compare
from hf_dsplugin.sharding.tensor.placement import Placement


class Pages(Protocol):
    """A slice that lies in ZeRO-3's blocks, from which any replica can fetch it without the others' asking for it."""

    resident: Tensor | None  # the slice, for the length of a call in which all weights fit
    histories: Histories
    version: int  # counts the writes that autograd is to notice
    stored_dtype: torch.dtype  # it may be widened as it is fetched

    @property
    def is_in_memory(self) -> bool:
        """If not, `share` first copies it from the checkpoint."""

    @property
    def share(self) -> Tensor: ...

    @property
    def gradient(self) -> Tensor | None: ...

    @property
    def sums_repeats(self) -> bool:
        """Whether the TP group will sum the gradient of each element that several of its ranks hold."""

    def read(self, spans: Sequence[range]) -> Tensor:
        """Collective. These elements of the flattened slice, back to back."""

    def add_gradient(self, gradient: Tensor) -> None:
        """Collective. Adds the replicas' mean of a slice's gradient to the share's."""

    def trained(self) -> Tensor:
        """`share`, if it can be trained."""

    def before_write(self) -> None: ...


def quantized_write(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is quantized, so it holds codes and not the weight's values, and can't take this write. "
        "Edit the 16-bit model, save it and load that quantized; or add a LoRA adapter."
    )


@dataclass(eq=False)
class ShardedStorage:
    name: str  # for errors
    placement: Placement
    dtype: torch.dtype
    device: torch.device  # that computes with it. An offloaded local tensor is on the host
    memory: Any  # the local tensor, unless it lies in `pages`
    pages: Pages | None = None
    is_quantized: bool = False
    histories: Histories = field(default_factory=dict)
    _whole: Tensor | None = None

    @property
    def local(self) -> Tensor:
        return self.pages.share if self.pages else self.memory

    @property
    def rows(self) -> range:
        return range(math.prod(self.placement.shard.shape[:1]))

    @property
    def nbytes(self) -> int:
        """Of the whole."""
        return math.prod(self.placement.shard.shape) * self.dtype.itemsize

    @property
    def is_alone(self) -> bool:
        """Whether this rank now runs code that the others don't, so that their parts would not follow a change."""
        return bool(self.placement.writers) and join(self.placement.timeout).main_runs_alone

    def has_local(self, is_written: bool) -> bool:
        """Whether to compute on `local`, rather than on what is fetched."""
        return not self.pages or (self.pages.stored_dtype == self.dtype and (is_written or self.pages.is_in_memory))

    def like(self, local: Tensor, name: str | None = None) -> "ShardedStorage":
        """Another tensor with the same placement."""
        return ShardedStorage(name or self.name, self.placement, local.dtype, self.device, local)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedStorage":
        twin = copy.copy(self)
        twin.pages = copy.deepcopy(self.pages, memo)
        twin.histories = twin.pages.histories if twin.pages else dict(self.histories)
        twin.memory = None if twin.pages else self.local.detach().to(self.dtype, copy=True)
        return twin

    def count_write(self) -> None:
        """So that a backward which needs the old values fails, as in stock."""
        if self.pages:
            self.pages.version += 1
        else:
            torch.autograd.graph.increment_version(self.memory)

    def remember(self, histories: Histories) -> None:
        """In place, as ZeRO-3 has the same table."""
        histories = dict(histories)
        self.histories.clear()
        self.histories.update(histories)

    def read(self, rows: range) -> Tensor:
        """Collective. Some rows of the whole, flat. They may be the model's own memory."""
        if self._whole is not None:
            return self._whole.view(len(self.rows), -1)[rows.start : rows.stop].view(-1)
        placement, (window, spans) = self.placement, self.placement.window(rows)
        groups = [group for group in placement.holders if self.pages is None or group is placement.peers]
        fetching = [group for group in placement.holders if group not in groups]
        with contextlib.ExitStack() as calls:
            for group in fetching:
                calls.enter_context(group.call(placement.timeout))
            calls.enter_context(placement.call(f"a use of {self._describe(rows)}", groups))
            for group in groups:
                compare(group, {self.name: self.histories})
            own = self.pages.read(spans) if self.pages else self._join_shares(spans)
            if placement.peers and placement.shard.is_split:
                own = window.join(placement.peers.all_gather(window.padded(own.view(window.local_shape))))
        return own.reshape(-1)

    def read_slice(self) -> Tensor:
        """Collective over the replicas. This rank's slice."""
        shard = self.placement.shard
        if self.placement.partition is None:
            return self.local.detach()
        if self.pages is None:
            return shard.cut(self.read(self.rows).view(shard.shape))
        return self.pages.read([range(math.prod(shard.local_shape))]).view(shard.local_shape)

    def leave_pages(self) -> None:
        """Keeps the present values, in memory of its own, for those who still hold it when its weight is replaced."""
        self.memory = self.local.detach().to(self.dtype, copy=self.pages is not None)
        self.pages, self.histories = None, dict(self.histories)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Collective. For code that reads the tensor in many pieces, or in another number of them on each rank."""
        before, self._whole = self._whole, self.read(self.rows)
        try:
            yield
        finally:
            self._whole = before

    def before_write(self, is_same_format: bool = False) -> None:
        """`is_same_format` says that the write copies values of the tensor's own dtype."""
        if self.is_quantized and not is_same_format:
            raise quantized_write(self.name)
        if self.is_alone:
            raise UnsupportedError(f"Other ranks hold parts of {self.name}, so change it outside run_on_main.")
        if self.pages:
            self.pages.before_write()
        self._whole = None

    def write(self, rows: range, values: Tensor, is_random: bool) -> None:
        """Collective. The inverse of `read`. Nothing changes unless all ranks write the same, or draw it at random."""
        placement, (window, spans) = self.placement, self.placement.window(rows)
        with placement.call(f"a write to {self._describe(rows)}", placement.writers):
            for group in placement.writers:
                if is_random:
                    copy_from_first(group, [values])
                elif odd := ranks_that_differ(group, sketch([values]), TOLERANCE):
                    raise DisagreementError(
                        f"What is written to {self._describe(rows)} differs on {name_ranks(odd)} from rank "
                        f"{group.channel.ranks[0]}'s. These ranks hold parts of one tensor: seed them alike."
                    )
        local, own = self.local.data.view(-1), window.cut(values.view(window.shape)).reshape(-1)
        for span, piece in zip(spans, own.split(list(map(len, spans))), strict=True):
            for in_local, in_span in placement.overlaps(span):
                local[in_local] = piece[in_span]

    def _join_shares(self, spans: Sequence[range]) -> Tensor:
        local, partition = self.local.detach().view(-1), self.placement.partition
        own = torch.zeros(sum(map(len, spans)), dtype=self.dtype, device=self.device)
        for span, piece in zip(spans, own.split(list(map(len, spans))), strict=True):
            for in_local, in_span in self.placement.overlaps(span):
                piece[in_span] = local[in_local]
        if partition and len(own):
            partition.replicas.group.all_reduce(own.view(torch.uint8))  # each byte comes from one rank
        return own

    def _describe(self, rows: range) -> str:
        return self.name if rows == self.rows else f"{self.name}[{rows.start}:{rows.stop}]"
