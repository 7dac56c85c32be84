"""The loop in which a rank waits for others, and the deadline that ends it."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from hf_dsplugin.errors import RankError
from hf_dsplugin.settings import DefaultTimeout

logger = logging.getLogger("hf_dsplugin")

T = TypeVar("T")

LOG_AFTER_SECONDS = 30.0
_SPIN_SECONDS = 0.05

asked_timeout: float | None = None  # through Accelerate's or Trainer's own argument


class Patience(Enum):
    """What a peer that is behind must show within each `timeout`, to be waited for."""

    TIMEOUT = auto()  # a step: of a model, a collective, a load or a save
    WORK = auto()  # or any use of the CPU or the disk, as by a download or the user's own preprocessing
    FOREVER = auto()  # only a heartbeat, and nothing is logged: for the idle ranks of `run_on_main`


def timeout_in_force(timeout: float) -> float:
    """A plugin that was given no timeout follows the one that Accelerate or Trainer was given."""
    return asked_timeout or timeout if isinstance(timeout, DefaultTimeout) else timeout


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in ranks]
    return f"rank{'s' * (len(names) > 1)} {', '.join(names)}"


@dataclass(frozen=True)
class Missing:
    """Whom a rank is waiting for, at one moment."""

    who: str
    idle: float = math.inf  # seconds since they last made progress
    advice: str = ""


class Deadline:
    """Logs who is missing, and raises once they have made no progress for `timeout`."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout_in_force(timeout)
        self.waited = 0.0

    def tick(self, elapsed: float, missing: Missing | None) -> None:
        before, self.waited = self.waited, self.waited + elapsed
        if missing is None:
            return
        if min(self.waited, missing.idle) >= self._timeout:
            cause = f"Rank {self._rank} gave up on {missing.who} at timeout={self._timeout:g} s."
            raise RankError(f"{cause} {missing.advice}".rstrip())
        if self.waited // LOG_AFTER_SECONDS > before // LOG_AFTER_SECONDS:
            logger.warning(f"Rank {self._rank} has waited {self.waited:.0f} s for {missing.who}.")


def stopwatch() -> Callable[[], float]:
    """Gives the seconds since its last reading. Time that this rank spent suspended is no peer's fault."""
    last = time.monotonic()

    def lap() -> float:
        nonlocal last
        before, last = last, time.monotonic()
        return min(last - before, 1.0)

    return lap


def wait_until(done: Callable[[], bool], check: Callable[[], None], sleep: Callable[[], object] | None = None) -> None:
    """Every wait for another rank. `check` raises to end it. With no way to `sleep` until there is news, it polls."""
    started = time.monotonic()
    while not done():
        check()
        if sleep:
            sleep()
        elif time.monotonic() - started < _SPIN_SECONDS:
            os.sched_yield()  # to any rank that needs this core
        else:
            time.sleep(0.0005)


def wait_outside_call(done: Callable[[], bool], missing: Callable[[], Missing], rank: int, timeout: float) -> None:
    """For a wait that no channel watches over, so that the waiting thread keeps the deadline itself."""
    deadline, lap = Deadline(rank, timeout), stopwatch()
    wait_until(done, lambda: deadline.tick(lap(), missing()), lambda: time.sleep(0.002))


def in_background(blocking: Callable[[], T]) -> Future[T]:
    """Makes a call that blocks in C++ into one that can be waited for. Its thread lets the process exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(blocking())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True, name="dsplugin-background").start()
    return result
