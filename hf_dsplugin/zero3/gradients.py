"""ZeRO-3's backward: each block's gradients are averaged over the replicas, and each keeps its share."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hf_dsplugin.sharding.blocks import Slot

if TYPE_CHECKING:
    from hf_dsplugin.zero3.pager import Pager

Completion = Callable[[dict[str, Tensor]], None]  # makes a TP group's partial gradients whole, in place, by name


class Gradients:
    """Collects one block's gradients at a time, laid out as its weights are, and has the replicas reduce them.

    A sum can be taken in any number of goes, so the order in which backward reaches the weights changes only the cost.
    """

    def __init__(self, pager: "Pager") -> None:
        self._pager: Pager = weakref.proxy(pager)
        self.anchor = torch.empty(0, requires_grad=True)  # what makes autograd follow a fetched weight
        self._complete: Completion | None = None
        self._block: int | None = None
        self._buffer: Tensor | None = None
        self._collected: dict[str, Tensor] = {}  # views of the buffer
        self._in_flight: tuple[torch.cuda.Event, list[Tensor]] | None = None

    @contextlib.contextmanager
    def collecting(self, complete: Completion | None = None) -> Iterator[None]:
        """Inside a session. Inside another such block, it adds nothing."""
        if self._complete:
            yield
            return
        self._complete = complete or (lambda gradients: None)
        try:
            yield
            self._flush()
        finally:
            self._complete, self._block, self._buffer, self._collected = None, None, None, {}
            self._land()

    def add(self, name: str, index: int, gradient: Tensor) -> None:
        if index != self._block:
            self._flush()
        if self._buffer is None:
            self._block, self._buffer = index, self._pager.spare_buffer(index)
        if name in self._collected:
            self._collected[name].add_(gradient)
        else:
            self._collected[name] = self._slot(index, name).view(self._buffer).copy_(gradient)

    def reduce(self, index: int, names: Collection[str], is_own: bool) -> None:
        """Collective. `names` have a gradient on some replica; `is_own` says that this one offers what it collected."""
        pager, group = self._pager, self._pager.gatherer.group
        self._land()
        buffer = self._buffer if is_own and self._buffer is not None else pager.spare_buffer(index)
        targets: dict[torch.dtype, list[tuple[Tensor, slice]]] = {}
        for name in names:
            if not (is_own and name in self._collected):
                self._slot(index, name).view(buffer).zero_()
            values, stretch = (pages := pager.pages[name]).trained(), pages.stretch_in(index)
            if values.grad is None:
                values.grad = torch.zeros_like(values)
            targets.setdefault(values.dtype, []).append((values.grad[stretch.in_values], stretch.in_share))
        total = pager.spare_buffer(index)[: len(buffer) // group.size]
        with pager.on_side_stream():
            for dtype, pairs in targets.items():  # the bytes of other dtypes add up to rubbish, which nobody reads
                stacked = (buffer if len(targets) == 1 else buffer.clone()).view(dtype).view(group.size, -1)
                own = group.reduce_scatter(total.view(dtype), stacked)
                for gradient, stretch in pairs:
                    gradient.add_(own[stretch].to(gradient.device), alpha=1 / group.size)
            if buffer.is_cuda:
                self._in_flight = torch.cuda.current_stream(buffer.device).record_event(), [buffer, total]

    def _flush(self) -> None:
        if self._block is not None and self._complete:
            self._complete(dict(sorted(self._collected.items())))
            self._pager.request_reduction(self._block, list(self._collected))
        self._block, self._buffer, self._collected = None, None, {}

    def _land(self) -> None:
        """The allocator would hand the last reduction's buffers to the main stream as soon as they are dropped."""
        if self._in_flight:
            self._in_flight[0].wait()
            self._in_flight = None

    def _slot(self, index: int, name: str) -> Slot:
        (slot,) = self._pager.blocks[index].slots[name].values()
        return slot
