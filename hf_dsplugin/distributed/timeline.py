"""What a rank tells `profile` about itself: its phases, and its dealings with other ranks.

Nothing is kept outside a recording, where these functions cost next to nothing.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hf_dsplugin.distributed import progress

Phase = Literal["load", "warm-up", "prefill", "decode", "other"]

_POLL_SECONDS = 2e-5


@dataclass
class Traffic:
    collectives: int = 0
    nbytes: int = 0  # of the whole tensors: a sum's operand, or all that is gathered


class Mark(NamedTuple):
    """A phase lasts from its mark to the next."""

    time: int  # Unix nanoseconds, as in torch.profiler
    phase: Phase
    rows: int  # of the forward that starts here, if one does


class Meeting(NamedTuple):
    """A collective, a replay of a graph that holds some, or with no traffic an exchange of messages."""

    start: int
    end: int
    name: str
    key: str  # the same on every rank that takes part
    traffic: Traffic


@dataclass
class Timeline:
    on_model: Callable[[Any], None]
    marks: list[Mark] = field(default_factory=list)
    meetings: list[Meeting] = field(default_factory=list)
    open_phases: list[Phase] = field(default_factory=list)


current: Timeline | None = None


@contextlib.contextmanager
def recording(on_model: Callable[[Any], None]) -> Iterator[Timeline]:
    global current
    current = Timeline(on_model)
    try:
        yield current
    finally:
        current = None


@contextlib.contextmanager
def phase(name: Phase, model: Any = None) -> Iterator[None]:
    """Goes around a load or a call of `model`. Inside another such block, it adds nothing."""
    if (timeline := current) is None:
        yield
        return
    if not timeline.open_phases:
        mark(name)
    if model is not None:
        timeline.on_model(model)
    timeline.open_phases.append(name)
    try:
        yield
    finally:
        timeline.open_phases.remove(name)
        if not timeline.open_phases:
            mark("other")


def mark(name: Phase, rows: int = 0) -> None:
    """Comes just before a forward over `rows` sequences is run, or its graph replayed."""
    progress.advance()
    if (timeline := current) and "warm-up" not in timeline.open_phases:
        timeline.marks.append(Mark(time.time_ns(), name, rows))


def now() -> int:
    return time.time_ns() if current else 0


def met(start: int, name: str, key: str, traffic: Traffic) -> None:
    """Ends a meeting that began at a `now()` other than 0."""
    if timeline := current:
        timeline.meetings.append(Meeting(start, time.time_ns(), name, key, traffic))


def paced(poll: Callable[[], bool]) -> Callable[[], bool]:
    """The profiler keeps a record of every CUDA call, and a spinning poll would fill its buffer in seconds."""

    def slowly() -> bool:
        if not (done := poll()):
            time.sleep(_POLL_SECONDS)
        return done

    return slowly if current else poll
