"""A TP or DP group: collectives inside numbered calls, on a transport that is replaced after a fault."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from hf_dsplugin.distributed import timeline
from hf_dsplugin.distributed.channel import Channel
from hf_dsplugin.distributed.routes import Route, Transport
from hf_dsplugin.distributed.timeline import Traffic
from hf_dsplugin.distributed.waiting import Patience
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.machine.devices import on_device


class GraphOwner(Protocol):
    def drop_graphs(self) -> None: ...


class Group:
    def __init__(
        self,
        channel: Channel,
        store: dist.Store | None,
        device: torch.device,
        dp_rank: int,
        one_node: bool,
        route: Route,
    ) -> None:
        self.channel, self.device, self.dp_rank = channel, device, dp_rank
        self.rank, self.size = channel.ranks.index(channel.rank), len(channel.ranks)
        self.transport: Transport | None = None
        self.graph_owners: weakref.WeakSet[GraphOwner] = weakref.WeakSet()  # their graphs capture the transport
        self._store, self._one_node, self._route = store, one_node, route
        self._captured: Traffic | None = None
        self._collectives = 0
        self._closing: list[threading.Thread] = []
        self._swapping = threading.Lock()
        if device.type == "cuda":
            channel.on_stuck = self._close_transport

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A model that is split across ranks can't be copied or pickled. Load it again.")

    @property
    def can_capture(self) -> bool:
        """Whether a CUDA graph can hold this group's collectives. The same on all its ranks."""
        return self.device.type == "cuda" and (self.size == 1 or self._route.can_capture)

    @contextlib.contextmanager
    def call(self, timeout: float, patience: Patience = Patience.TIMEOUT) -> Iterator[None]:
        with self.channel.call(timeout, patience), on_device(self.device):
            before = self._collectives
            try:
                yield
                self.settle()
            except BaseException as error:
                if self._collectives > before:  # one of them may wait for a rank that will never join it
                    self.channel.fail_with(error)
                    self.disconnect()
                raise

    def meet(self, offer: Any) -> list[Any]:
        """Opens a call's work: swaps a JSON offer, and reconnects if any rank has lost its transport."""
        offers, connected = zip(*self.channel.share([offer, self.transport is not None]), strict=True)
        if self.size > 1 and not all(connected):
            self.disconnect()
            self.transport = self._connect()
        return list(offers)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums a contiguous tensor in place."""
        if self.size > 1:
            self._run("all_reduce", tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[...] -> [size, ...]"""
        if self.size == 1:
            return tensor[None]
        gathered = tensor.new_empty(self.size, *tensor.shape)
        self.gather_into(gathered, tensor.contiguous())
        return gathered

    def gather_into(self, gathered: Tensor, tensor: Tensor) -> None:
        """`tensor` may be this rank's row of `gathered`; in a group of one it must be."""
        if self.size > 1:
            self._run("all_gather", gathered, tensor)

    def reduce_scatter(self, own: Tensor, stacked: Tensor) -> Tensor:
        """Fills `own` with the sum of the ranks' `stacked[rank]`, and may overwrite `stacked`. Both are contiguous."""
        if self.size == 1:
            return own.copy_(stacked[0])
        self._run("reduce_scatter", own, stacked)
        return own

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Traffic]:
        """Goes around the capture of a graph, and tallies its collectives for `count_replay`."""
        self._captured = Traffic()
        try:
            yield self._captured
        finally:
            self._captured = None

    def count_replay(self, captured: Traffic) -> None:
        """Comes just before each replay of a graph, whose collectives run without Python."""
        self.count_collective()
        if captured.collectives and (start := timeline.now()):
            timeline.met(start, "graph", self.channel.position, captured)

    def count_collective(self) -> None:
        self.channel.advance()
        self._collectives += 1

    def settle(self) -> None:
        """Waits for the device. After this, results are sound: an aborted collective leaves garbage."""
        if self.device.type == "cuda" and self.size > 1:
            self.wait_for(torch.cuda.current_stream(self.device).record_event())

    def wait_for(self, event: torch.cuda.Event) -> None:
        if self.size == 1:
            event.synchronize()
        else:
            self.channel.wait_until(timeline.paced(event.query))
            self.channel.check()

    def disconnect(self, wait: bool = False) -> None:
        self._close_transport()
        for owner in self.graph_owners:
            owner.drop_graphs()
        # NCCL must be done with the old communicator before it makes a new one, or the process exits.
        while (wait or self.device.type == "cuda") and self._closing:
            self._closing.pop().join(3)

    def _close_transport(self) -> None:
        with self._swapping:
            transport, self.transport = self.transport, None
            if transport is not None:
                closing = threading.Thread(target=transport.close, daemon=True, name="dsplugin-close")
                closing.start()
                self._closing = [*filter(threading.Thread.is_alive, self._closing), closing]

    def _connect(self) -> Transport:
        assert self._store is not None
        store = dist.PrefixStore(f"{self.channel.name}/{self.channel.number}", self._store)
        return self._route.open(self.channel, store, self.device, self._one_node)

    def _run(self, collective: str, *tensors: Tensor) -> None:
        transport = self.transport  # only a fault takes it away, and the next line raises that
        self.count_collective()
        assert transport is not None
        start = timeline.now()
        try:
            getattr(transport, collective)(*tensors)
        except RuntimeError:
            self.channel.explain_failure()
            raise
        if captured := self._captured:
            captured.collectives += 1
            captured.nbytes += max(tensor.nbytes for tensor in tensors)
        elif start:
            traffic = Traffic(1, max(tensor.nbytes for tensor in tensors))
            timeline.met(start, collective, self.channel.position, traffic)
