"""Brings one model's blocks to the device as they are used, keeping as many there as the budget allows."""

import contextlib
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from hf_dsplugin.checkpoint.buffers import BufferPool, new_buffer, pinned_buffer
from hf_dsplugin.settings import Settings
from hf_dsplugin.sharding.blocks import Block, Slot
from hf_dsplugin.sharding.memory import available_bytes, streaming_buffers
from hf_dsplugin.sharding.tensor.history import Histories
from hf_dsplugin.sharding.tensor.host_memory import file_buffer
from hf_dsplugin.zero3.gathering import Gatherer
from hf_dsplugin.zero3.gradients import Gradients
from hf_dsplugin.zero3.recall import Recall
from hf_dsplugin.zero3.shares import Share, own_bytes

USABLE = 0.99  # of a budget: the allocators round up


class State(Enum):
    RESTING = auto()  # this rank has only its share
    ARRIVING = auto()  # the side stream is filling a buffer
    READY = auto()


@dataclass
class _Arrival:
    buffer: Tensor
    filled: torch.cuda.Event | None

    def wait(self) -> Tensor:
        """Also comes before the buffer is dropped: the allocator would hand it to the main stream at once."""
        if self.filled:
            self.filled.wait()
            self.filled = None
        return self.buffer


@dataclass(frozen=True)
class Budget:
    """The same on every rank, so that all keep the same blocks and their rounds line up."""

    room: int  # what is left beside the shares
    costs: Sequence[int]  # by block
    ranks_on_device: int


class Pager:
    """Holds this rank's share of each block of one model, and gathers blocks inside a session."""

    def __init__(
        self,
        number: int,
        blocks: Sequence[Block],
        shares: Sequence[Share],
        budget: Budget,
        gatherer: Gatherer,
        settings: Settings,
        folder: str | None,
    ) -> None:
        self.gatherer, self.settings, self.timeout, self._folder = gatherer, settings, settings.timeout, folder
        self.device, self.gathers = gatherer.group.device, 0
        self.pages: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # by the tensor's name
        self.ledger: dict[str, Histories] = {}
        self._number, self._budget, self._group = number, budget, gatherer.group
        self._side = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._hold(blocks, shares)
        self._user: int | None = None  # the thread that has a session open
        self._held: dict[int, _Arrival] = {}
        self._kept: set[int] = set()
        self._current: int | None = None  # the streamed block in use
        self._next: dict[int, int] = {}  # the streamed block that followed each one last time
        self.gradients, self.recall = Gradients(self), Recall()
        gatherer.holders[number] = self

    def _hold(self, blocks: Sequence[Block], shares: Sequence[Share]) -> None:
        self.blocks, self.shares = blocks, list(shares)
        self._pool = BufferPool(max(block.nbytes for block in blocks), self.device)
        self.places: dict[str, list[tuple[int, Slot]]] = {}  # a block and a slot; several for a huge matrix's rows
        for index, block in enumerate(blocks):
            for name, slot in block.named_slots():
                self.places.setdefault(name, []).append((index, slot))

    def replace_blocks(self, blocks: Sequence[Block], shares: Sequence[Share], costs: Sequence[int]) -> None:
        growth = 0 if self.settings.offload else (sum(costs) - sum(self._budget.costs)) // self._group.size
        self._budget = replace(self._budget, room=self._budget.room - growth, costs=costs)
        self._hold(blocks, shares)

    def copy(self, number: int) -> "Pager":
        """With shares of its own. What is only on disk is never written there, so both read it."""
        shares = [self.new_share(len(own)).copy_(own) if isinstance(own, Tensor) else own for own in self.shares]
        twin = Pager(number, self.blocks, shares, self._budget, self.gatherer, self.settings, self._folder)
        twin.ledger = {name: dict(histories) for name, histories in self.ledger.items()}
        return twin

    def new_share(self, nbytes: int) -> Tensor:
        """Memory where shares rest."""
        if self.settings.offload == "disk":
            return file_buffer(nbytes, self._folder)
        return pinned_buffer(nbytes) if self.settings.offload and self._side else new_buffer(nbytes, self.device)

    def writable_share(self, index: int) -> Tensor:
        """One that was read from disk at each use moves to a file of this rank's own."""
        if not isinstance(share := self.shares[index], Tensor):
            share(buffer := new_buffer(self.blocks[index].nbytes, self.device))
            own = own_bytes(buffer, self._group)
            share = self.shares[index] = self.new_share(len(own)).copy_(own)
        return share

    def state(self, index: int) -> State:
        if index not in self._held:
            return State.RESTING
        return State.ARRIVING if self._held[index].filled else State.READY

    def shortfall(self) -> int:
        """How much of the room that was free at load has since been taken, by another model for one."""
        free = int(available_bytes(self.device, self._budget.ranks_on_device) * USABLE)
        return max(0, self._budget.room - free)

    def holds_everything(self, need: int) -> bool:
        """A huge matrix is put together from its blocks, so one of them is there twice for a moment."""
        return sum(self._budget.costs) + max(self._budget.costs) + need <= self._budget.room

    @contextlib.contextmanager
    def session(self, need: int = 0) -> Iterator[bool]:
        """Collective. `need` is what a `generate` call takes besides weights; a single forward (0) keeps nothing.

        Gives whether everything fits. However the session ends, every block is RESTING afterwards.
        """
        with self.gatherer.session(self.timeout, need) as largest_need:
            self._user = threading.get_ident()
            try:
                everything = largest_need > 0 and self.holds_everything(largest_need)
                if largest_need:
                    self._kept = set(range(len(self.blocks))) if everything else self._choose(largest_need)
                streamed = [i for i, block in enumerate(self.blocks) if i not in self._kept and not block.is_table]
                self._next = dict(zip(streamed, streamed[1:] + streamed[:1], strict=True))
                for index in () if everything else sorted(self._kept):  # now, so that no later round has to wait
                    self.fetch(index)
                yield everything
            finally:
                if self._side:  # whatever it is still writing, no buffer may be reused before it is done
                    torch.cuda.current_stream(self.device).wait_stream(self._side)
                self._user, self._held, self._kept, self._current = None, {}, set(), None
                self._pool.release()
                self.recall.forget()

    def expect_backward(self) -> None:
        """Inside a session: the blocks will be used from the last to the first."""
        self._next = {following: index for index, following in self._next.items()}

    def is_open(self) -> bool:
        return self._user == threading.get_ident()

    def open(self) -> contextlib.AbstractContextManager[object]:
        """This thread's session, or one for a single use of a weight outside any call."""
        return contextlib.nullcontext() if self.is_open() else self.session()

    def fetch(self, index: int) -> Tensor:
        """The block's bytes on the device. They stay valid for as long as the caller holds them."""
        if index in self._kept or index == self._current:
            if index not in self._held:
                self._held[index] = self._start(index)
            return self._held[index].wait()

        for other in [other for other in self._held if other not in self._kept and other != index]:
            self.drop(other)
        if self._current in self._next and index in self._next:
            self._next[self._current] = index  # type: ignore[index]
        self._current = index
        buffer = self.fetch(index)
        if self._side and (following := self._next.get(index, index)) != index:
            self._held[following] = self._start(following)
        return buffer

    def drop(self, index: int) -> None:
        self._held.pop(index).wait()

    def peek(self, index: int) -> Tensor | None:
        """The block's bytes where they rest, if they are all in this rank's memory."""
        share = self.shares[index]
        return share if self._group.size == 1 and isinstance(share, Tensor) and index not in self._kept else None

    def gather(self, index: int, is_wanted: bool) -> _Arrival | None:
        share, size, group = self.shares[index], self.blocks[index].nbytes, self._group
        self.gathers += 1
        if group.size == 1 and isinstance(share, Tensor) and share.device == self.device:
            return _Arrival(share, None)
        with torch.inference_mode(False):
            buffer = new_buffer(size, self.device) if is_wanted and index in self._kept else self._pool.take(size)
            with self.on_side_stream():
                own = own_bytes(buffer, group)
                if not isinstance(share, Tensor):
                    share(buffer)
                elif share.device != self.device:
                    own.copy_(share, non_blocking=True)
                else:
                    own = share
                group.gather_into(buffer.view(group.size, -1), own)
        arrival = _Arrival(buffer, self._side.record_event() if self._side else None)
        if not is_wanted:
            arrival.wait()
        return arrival if is_wanted else None

    def request_reduction(self, index: int, names: Sequence[str]) -> None:
        self.gatherer.request(self._number, index, names)

    def reduce(self, index: int, names: Collection[str], is_own: bool) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self.gradients.reduce(index, names, is_own)

    def spare_buffer(self, index: int) -> Tensor:
        return self._pool.take(self.blocks[index].nbytes)

    def on_side_stream(self) -> contextlib.AbstractContextManager[object]:
        if self._side is None:
            return contextlib.nullcontext()
        # A new buffer's memory may be that of a block which the main stream is still using.
        self._side.wait_stream(torch.cuda.current_stream(self.device))
        return torch.cuda.stream(self._side)

    def _start(self, index: int) -> _Arrival:
        arrival: _Arrival = self.gatherer.request(self._number, index)
        return arrival

    def _choose(self, need: int) -> set[int]:
        costs = self._budget.costs
        room = self._budget.room - need - streaming_buffers(self._group.size) * max(costs)
        shared = self._group.size > 1

        def priority(index: int) -> tuple[bool, bool, float]:
            # Alone, a table is read where it rests; among replicas, each lookup in it would cost a round. Small
            # blocks would leave the link idle. The rest are spread out, so that their compute overlaps transfers.
            return self.blocks[index].is_table != shared, costs[index] > max(costs) / 8, index * 0.618034 % 1

        kept = set()
        for index in sorted(range(len(costs)), key=priority):
            if costs[index] <= room:
                kept.add(index)
                room -= costs[index]
        return kept
