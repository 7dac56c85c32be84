"""One rank of a trial, in a process of its own: it checks every collective's values, and may time them.

Before each step it appends a line of JSON to a file, so that its parent knows where it crashed or hung.
"""

import json
import os
import resource
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_dsplugin.distributed.channel import Channel
from hf_dsplugin.distributed.routes import Route

# NCCL changes protocol and buffers with the size, and some builds fail only from 512 KiB up.
SIZES = {"8 bytes": 8, "8 KiB": 8 << 10, "128 KiB": 128 << 10, "512 KiB": 512 << 10, "1 MB": 10**6, "8 MiB": 8 << 20}
SMALL, LARGE = "8 KiB", "8 MiB"  # a token's hidden state, and a prompt's
_TIMING_SECONDS = 0.1

Case = tuple[Callable[[], object], Tensor, Tensor]  # a collective, where its result lands, and what that must be


class WrongValuesError(Exception):
    pass


class _StoreChannel(Channel):
    """All that a transport needs of a channel. The parents keep the deadline."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        super().__init__("probe", rank, (rank,), {})
        self.ranks, self._store = tuple(range(size)), store

    def exchange(self, payload: bytes, closing: bool = False) -> list[bytes]:
        self._round += 1
        self._store.set(f"{self._round}/{self.rank}", payload)  # type: ignore[arg-type]
        return [self._store.get(f"{self._round}/{rank}") for rank in self.ranks]

    def wait_until(self, done: Callable[[], bool]) -> None:
        while not done():
            os.sched_yield()


class Probe:
    def __init__(self, route: Route, channel: Channel, transport: Any, device: torch.device) -> None:
        self._channel, self._transport, self._device = channel, transport, device
        self._rank, self._size = channel.rank, len(channel.ranks)
        self._seeds = count()
        # Sums of small integers are exact, in whatever order they are added.
        self._limit = max(2, 256 // self._size)
        dtypes = (torch.bfloat16, torch.float16, torch.float32) if self._size <= 256 else (torch.float32,)
        self.collectives: dict[str, list[Callable[[int], Case]]] = {
            "all_reduce": [partial(self._all_reduce, dtype) for dtype in dtypes],
            "all_gather": [self._all_gather],
            "reduce_scatter": [partial(self._reduce_scatter, dtype) for dtype in dtypes],
        }
        if hasattr(transport, "_backend"):  # shared memory has no messages
            self.collectives["send/recv"] = [self._send_and_receive]
        if route.can_capture:
            self.collectives["all_reduce in a CUDA graph"] = [partial(self._captured, dtypes[0])]

    def check(self, name: str, nbytes: int) -> None:
        for make in self.collectives[name]:
            run, result, expected = make(nbytes)
            run()
            if wrong := int((result != expected).sum()):
                raise WrongValuesError(f"{wrong:,} of {expected.numel():,}")

    def seconds(self, name: str, nbytes: int) -> float:
        """Of one call in a row of them, on the slowest rank."""
        run = self.collectives[name][0](nbytes)[0]

        def timed(repeats: int) -> float:
            self._channel.share(None)
            started = time.perf_counter()
            for _ in range(repeats):
                run()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            return max(self._channel.share((time.perf_counter() - started) / repeats))

        repeats = min(max(int(_TIMING_SECONDS / 3 / timed(1)), 1), 200)
        return statistics.median(timed(repeats) for _ in range(3))

    def _values(self, *shape: int, dtype: torch.dtype) -> Iterator[Tensor]:
        """Each rank's. They are random by place, rank and call, so a stale or misplaced piece shows."""
        generator = torch.Generator().manual_seed(next(self._seeds))
        for _ in range(self._size):
            yield torch.randint(self._limit, shape, generator=generator, dtype=torch.uint8).to(self._device).to(dtype)

    def _summands(self, *shape: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """This rank's tensor, and the sum."""
        total = torch.zeros(shape, dtype=dtype, device=self._device)
        for rank, values in enumerate(self._values(*shape, dtype=dtype)):
            total += values
            if rank == self._rank:
                own = values
        return own, total

    def _all_reduce(self, dtype: torch.dtype, nbytes: int) -> Case:
        own, total = self._summands(nbytes // dtype.itemsize, dtype=dtype)
        return partial(self._transport.all_reduce, own), own, total

    def _reduce_scatter(self, dtype: torch.dtype, nbytes: int) -> Case:
        stacked, total = self._summands(self._size, max(nbytes // dtype.itemsize // self._size, 1), dtype=dtype)
        own = torch.full_like(stacked[0], -1)
        return partial(self._transport.reduce_scatter, own, stacked), own, total[self._rank]

    def _all_gather(self, nbytes: int) -> Case:
        whole = torch.stack([*self._values(max(nbytes // self._size, 1), dtype=torch.uint8)])
        gathered = torch.full_like(whole, 255)
        return partial(self._transport.all_gather, gathered, whole[self._rank].clone()), gathered, whole

    def _send_and_receive(self, nbytes: int) -> Case:
        """A message each way between every two ranks, in one batch: singly, each pair would build a communicator."""
        theirs = torch.stack([*self._values(max(nbytes // self._size, 1), dtype=torch.uint8)])
        outgoing = theirs[self._rank] + torch.arange(self._size, device=self._device).byte()[:, None]
        incoming, rows = torch.full_like(theirs, 255), [1] * self._size
        options: Any = dist.AllToAllOptions()
        options.asyncOp = False

        def run() -> None:
            if work := self._transport._backend.alltoall_base(incoming, outgoing, rows, rows, options):
                work.wait()  # gloo's: NCCL runs on the stream, and gives none

        return run, incoming, theirs + self._rank % 256

    def _captured(self, dtype: torch.dtype, nbytes: int) -> Case:
        run, own, total = self._all_reduce(dtype, nbytes)
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            run()
            graph.capture_end()
        return graph.replay, own, total


def _run(order: dict[str, Any], begin: Callable[[str], None]) -> dict[str, Any]:
    route, device = Route(**order["route"]), torch.device(order["device"])
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    store = dist.TCPStore(*order["store"])
    channel = _StoreChannel(dist.PrefixStore("channel", store), order["rank"], order["size"])

    begin("connecting")
    probe = Probe(route, channel, route.open(channel, store, device, order["one_node"]), device)
    for size, nbytes in SIZES.items():  # smallest first, so that a failure tells from which size
        for name in probe.collectives:
            begin(f"{name} of {size}")
            probe.check(name, nbytes)
    speeds = {}
    for name in probe.collectives if order["timed"] else ():
        begin(f"{name}, repeated")
        latency, long = probe.seconds(name, SIZES[SMALL]), probe.seconds(name, SIZES[LARGE])
        speeds[name] = {"latency_seconds": latency, "bytes_per_second": SIZES[LARGE] / long}
    return speeds


def main() -> None:
    order, steps = json.loads(sys.argv[-1]), count(1)
    state: dict[str, Any] = {"number": 0, "step": "starting"}

    def report(**changes: Any) -> None:
        state.update(changes)
        signal.alarm(order["lifetime"])  # ends an orphan even if it hangs with the interpreter's lock
        os.write(order["progress"], f"{json.dumps(state)}\n".encode())

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=end_with_parent).start()  # until then it stays, so that no peer fails for its leaving
    try:
        report(speeds=_run(order, lambda step: report(number=next(steps), step=step)))
    except WrongValuesError as error:
        report(failure="wrong values", detail=str(error))
    except Exception as error:
        report(failure="error", detail=f"{type(error).__name__}: {error}")
