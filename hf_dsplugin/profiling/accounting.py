"""Gives each instant of a rank's time one phase and one part.

A collective ends at about the same moment on all its ranks, so the last to arrive spends the least time in it. That
least time is the transfer, and what any other rank spends beyond it is waiting. No two ranks' clocks are compared.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from hf_dsplugin.distributed.timeline import Mark, Meeting
from hf_dsplugin.profiling.work import Work

PARTS = ("compute", "transfer", "waiting", "host")


@dataclass
class Spent:
    """One rank's time in one phase, in seconds, and what it did in that time."""

    wall: float = 0.0
    compute: float = 0.0
    transfer: float = 0.0
    waiting: float = 0.0
    host: float = 0.0
    forwards: int = 0
    rows: int = 0  # over all forwards: in decoding, the new tokens
    collectives: int = 0
    collective_bytes: int = 0


class Span(NamedTuple):
    start: int
    end: int
    name: str


class Account(NamedTuple):
    spent: dict[str, Spent]  # by phase
    phases: list[Span]
    dealings: list[Span]  # each a wait or a transfer


class _Dealing(NamedTuple):
    span: Span
    moves_tensors: bool


def account(
    marks: Sequence[Mark],
    meetings: Sequence[Meeting],
    work: Sequence[Work],
    on_gpu: bool,
    share: Callable[[Any], list[Any]],
) -> Account:
    """Collective, through `share`. The first and last marks are the ends of the recording."""
    caught_up = _catching_up(work if on_gpu else ())
    times = [min(caught_up(mark.time), marks[-1].time) for mark in marks]
    phases = [Span(start, end, mark.phase) for start, end, mark in zip(times, times[1:], marks, strict=False)]

    dealings = _dealings(meetings, work, caught_up)
    durations = share({key: span.end - span.start for key, (span, _) in dealings.items()})
    waits, transfers = [], []
    for key, (span, moves_tensors) in dealings.items():
        all_arrived = span.end - min(theirs[key] for theirs in durations if key in theirs)
        waits.append(Span(span.start, all_arrived, "waiting"))
        if moves_tensors:
            transfers.append(span._replace(start=all_arrived))

    computing, copying = ([piece for piece in work if piece.kind == kind] for kind in ("compute", "copy"))
    claims: dict[str, Sequence[Any]] = {"transfer": [*transfers, *copying], "waiting": waits}
    # On a GPU, a transfer beside a kernel costs nothing. On a CPU, the operators inside a collective are part of it.
    claims = {"compute": computing} | claims if on_gpu else claims | {"compute": computing}
    spent = _divide(phases, claims)

    for mark in marks:
        if mark.rows:
            spent[mark.phase].forwards += 1
            spent[mark.phase].rows += mark.rows
    issued = [mark.time for mark in marks[:-1]]
    for meeting in meetings:
        during = spent[marks[bisect_right(issued, meeting.start) - 1].phase]
        during.collectives += meeting.traffic.collectives
        during.collective_bytes += meeting.traffic.nbytes
    return Account(spent, phases, [span for span in (*waits, *transfers) if span.end > span.start])


def _catching_up(work: Sequence[Work]) -> Callable[[int], int]:
    """The host runs ahead of a GPU. This gives the time at which the GPU had done all that was asked before a time."""
    ordered = sorted((piece.launched, piece.end) for piece in work)
    launched, done = [time for time, _ in ordered], [0, *accumulate((end for _, end in ordered), max)]
    return lambda time: max(time, done[bisect_left(launched, time)])


def _dealings(
    meetings: Sequence[Meeting], work: Sequence[Work], caught_up: Callable[[int], int]
) -> dict[str, _Dealing]:
    """By a key that the ranks have in common. NCCL's kernels take the place of the call that only launched them."""
    calls = sorted((meeting for meeting in meetings if meeting.traffic.collectives), key=lambda meeting: meeting.start)
    starts, kernels = [call.start for call in calls], Counter[str]()
    dealings = {}
    for piece in work:
        if piece.kind == "collective":
            key = calls[index - 1].key if (index := bisect_right(starts, piece.launched)) else ""
            kernels[key] += 1
            dealings[f"{key}#{kernels[key]}"] = _Dealing(Span(piece.start, piece.end, "transfer"), True)
    for meeting in meetings:
        if meeting.key not in kernels:
            span = Span(min(caught_up(meeting.start), meeting.end), meeting.end, meeting.name)
            dealings[meeting.key] = _Dealing(span, meeting.traffic.collectives > 0)
    return dealings


def _divide(phases: Sequence[Span], claims: Mapping[str, Sequence[Any]]) -> dict[str, Spent]:
    """An instant goes to the first part that claims it. The host gets those in which nothing else happens."""
    bounds = {
        part: np.sort(np.array([span[:2] for span in spans], dtype=np.int64).reshape(-1, 2), axis=0)
        for part, spans in {"phases": phases, **claims}.items()
    }
    cuts = np.unique(np.concatenate([*bounds.values()]).clip(phases[0].start, phases[-1].end))
    instants, seconds = cuts[:-1], np.diff(cuts) / 1e9
    phase_at = np.array([span.name for span in phases])[bounds["phases"][:, 0].searchsorted(instants, "right") - 1]
    claimed = [
        bounds[part][:, 0].searchsorted(instants, "right") > bounds[part][:, 1].searchsorted(instants, "right")
        for part in claims
    ]
    part_at = np.select(claimed, list(claims), "host")

    spent = {span.name: Spent() for span in phases}
    for span in phases:
        spent[span.name].wall += (span.end - span.start) / 1e9
    for name, during in spent.items():
        for part in PARTS:
            setattr(during, part, float(seconds[(phase_at == name) & (part_at == part)].sum()))
    return spent
