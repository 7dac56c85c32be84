"""How long each rank has been idle, which tells a slow peer from a stuck one. Heartbeats carry it between ranks."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

# Less than this is what logging, polling and our own heartbeats take.
_BUSY_SHARE_OF_A_CORE = 0.25
_BUSY_BYTES = 64 << 10

steps = 0


def advance() -> None:
    """Counts a step of this rank's work: a forward, a collective, or a piece of a checkpoint."""
    global steps
    steps += 1


@dataclass
class Idle:
    """The seconds since a rank last did each of these."""

    heard: float = 0.0
    stepped: float = 0.0
    worked: float = 0.0  # a step, or any use of the CPU or the disk


class Progress:
    """The idle times of a job's ranks, as one of them knows them."""

    def __init__(self, rank: int, size: int) -> None:
        self.idle = [Idle() for _ in range(size)]
        self.own = self.idle[rank]
        self._steps = steps
        self._usage: tuple[float, int] | None = None

    def tick(self, elapsed: float, measures_work: bool) -> None:
        """Ages every rank's times, and resets this rank's by what it has done since the last tick."""
        for idle in self.idle:
            idle.heard += elapsed
            idle.stepped += elapsed
            idle.worked += elapsed
        before, self._usage = self._usage, None
        if self._steps != steps:
            self._steps, self.own.stepped, self.own.worked = steps, 0.0, 0.0
        elif measures_work:  # only on demand, since finding the child processes is slow
            seconds, nbytes = self._usage = _usage()
            if before and (seconds - before[0] > _BUSY_SHARE_OF_A_CORE * elapsed or nbytes - before[1] > _BUSY_BYTES):
                self.own.worked = 0.0

    def inherit(self, awaited: Iterable[int]) -> None:
        """A rank that waits for a busy one is not stuck. Ranks that wait for each other still grow idle together."""
        for peer in awaited:
            self.own.stepped = min(self.own.stepped, self.idle[peer].stepped)
            self.own.worked = min(self.own.worked, self.idle[peer].worked)


def _usage() -> tuple[float, int]:
    """The CPU seconds and the bytes of I/O of this process and its children, without the calling thread's."""
    seconds, nbytes, own = time.process_time() - time.thread_time(), 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # it has ended, or I/O isn't counted here
            seconds += 0 if process is own else sum(process.cpu_times()[:2])
            counters = process.io_counters()
            nbytes += counters.write_chars + counters.read_bytes
    return seconds, nbytes
