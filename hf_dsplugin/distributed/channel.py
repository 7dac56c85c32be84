"""Numbered calls among a set of ranks, which succeed on all of them or fail on all of them.

A call is a `with channel.call(...)` block that every rank enters. Inside it, ranks `exchange` messages and run
collectives. Whatever ends the block on one rank (an exception, death, a missed deadline) becomes the call's fault,
and every wait on the others raises it. Messages carry their call's number, so none can reach another call.
"""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from hf_dsplugin.distributed import progress, timeline, waiting
from hf_dsplugin.distributed.links import Header, Link
from hf_dsplugin.distributed.progress import Idle
from hf_dsplugin.distributed.waiting import Deadline, Missing, Patience, name_ranks
from hf_dsplugin.errors import DisagreementError, RankError, UnsupportedError

T = TypeVar("T")

_REJOIN_SECONDS = 2.0
_SHORTEST_SILENCE = 1.0  # seconds: several heartbeats
_ALL_MUST_CALL = "Every rank must make each call, or use plugin.run_on_main."


class Channel:
    """The calls and messages of one set of ranks. `idle` is by rank, and the job's heartbeats keep it current."""

    def __init__(
        self, name: str, rank: int, ranks: tuple[int, ...], links: Mapping[int, Link], idle: Sequence[Idle] = ()
    ) -> None:
        self.name, self.rank, self.ranks = name, rank, ranks
        self.number = 0  # of the current or latest call
        self.patience = Patience.TIMEOUT
        self.lost: dict[int, str] = {}  # ranks that left for good, and how
        self.given_up: list[int] = []  # ranks that this one stopped waiting for, in the latest call
        self.awaited: list[int] = []  # ranks that this one has been waiting for since the last heartbeat
        self.is_polling = False  # whether a thread is in `wait_until`
        self.on_stuck: Callable[[], None] | None = None  # on a GPU: frees a thread that a faulted collective blocks

        self._links = {peer: links[peer] for peer in ranks if peer != rank}
        self._idle, self._pid = idle, os.getpid()
        self._turn = threading.RLock()
        self._changed = threading.Condition()
        self._open = False
        self._timeout = 0.0
        self._step = 0  # exchanges and collectives so far in this call
        self._round = 0  # exchanges alone
        self._unsent = 0  # messages of exchanges that a link has yet to write
        self._inbox: dict[tuple[int, int, int], bytes] = {}  # by call, round and sender
        self._faults: dict[int, str] = {}  # by call
        self._missed: set[int] = set()  # calls that the others gave up before this rank came
        self._positions = dict.fromkeys(self._links, (0, 0))  # each peer's call and step
        self._finished = dict.fromkeys(self._links, 0)  # the last call that each peer completed
        self._watched = (0, 0)
        self._deadline = Deadline(rank, 0)

    @property
    def position(self) -> str:
        """Names the latest exchange or collective, in the same way on every rank."""
        return f"{self.name}/{self.number}/{self._step}"

    @property
    def waits_for_work(self) -> bool:
        """Whether the open call needs to know which ranks are using the CPU or the disk."""
        return self._open and self.patience is Patience.WORK

    @contextmanager
    def call(self, timeout: float, patience: Patience = Patience.TIMEOUT) -> Iterator[None]:
        """Threads take turns. A call inside a call is part of the outer one."""
        self._take_turn(timeout)
        is_outermost = not self._open
        try:
            if is_outermost:
                self._begin(timeout, patience)
            yield
            if is_outermost:
                self.exchange(b"", closing=True)
        except BaseException as error:
            if is_outermost:
                self.fail_with(error)
            raise
        finally:
            self._open = not is_outermost
            self._turn.release()

    def exchange(self, payload: bytes, closing: bool = False) -> list[bytes]:
        """Every rank's payload, in rank order."""
        if not self._links:
            return [payload]
        progress.advance()
        self._step += 1
        self._round += 1
        start = timeline.now()
        keys = [(self.number, self._round, rank) for rank in self.ranks]
        with self._changed:
            self._unsent += len(self._links)
            self._broadcast({"round": self._round, "closing": closing}, payload, self._count_sent)
            self._inbox[self.number, self._round, self.rank] = payload
            waiting.wait_until(lambda: all(key in self._inbox for key in keys), self.check, self._changed.wait)
            # A CUDA call may next wait for a peer with the interpreter locked, and no other thread could send then.
            waiting.wait_until(lambda: not self._unsent or self.number in self._faults, self.check, self._changed.wait)
            if start:
                timeline.met(start, "messages", self.position, timeline.Traffic())
            return [self._inbox.pop(key) for key in keys]

    def share(self, value: Any) -> list[Any]:
        """`exchange` for JSON values."""
        return [json.loads(payload) for payload in self.exchange(json.dumps(value, default=str).encode())]

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Raises on every rank, naming who differs in what, unless all pass the same facts."""
        first, *others = self.share(facts)
        differences = [
            f"{key} is {theirs.get(key)!r} on rank {rank} but {first.get(key)!r} on rank {self.ranks[0]}"
            for rank, theirs in zip(self.ranks[1:], others, strict=True)
            for key in dict.fromkeys([*first, *theirs])
            if theirs.get(key) != first.get(key)
        ]
        if differences:
            more = f"; and {len(differences) - 6} more" if len(differences) > 6 else ""
            raise DisagreementError(f"The ranks disagree: {'; '.join(differences[:6])}{more}.")

    def advance(self) -> None:
        """Counts a collective, or raises instead of starting one that can't finish."""
        self.check()
        progress.advance()
        self._step += 1

    def check(self) -> None:
        if self.number in self._faults:
            raise RankError(self._faults[self.number])

    def wait_until(self, done: Callable[[], bool]) -> None:
        """Polls a collective until it is `done`, or the call has a fault."""
        self.is_polling = True
        try:
            waiting.wait_until(done, self.check)
        finally:
            self.is_polling = False

    def wait_for(self, blocking: Callable[[], T]) -> T:
        """Runs a collective that blocks in C++ on another thread, so that a fault or Ctrl-C still ends the wait."""
        result = waiting.in_background(blocking)
        self.wait_until(result.done)
        return result.result()

    def explain_failure(self) -> None:
        """A transport may notice a peer's failure before its message arrives. Raises that cause, if one comes."""
        with self._changed:
            self._changed.wait_for(lambda: self.number in self._faults, 2)
        self.check()

    def fail_with(self, error: BaseException) -> None:
        """Ends the current call on the peers. The first cause stands."""
        self._fail(f"Rank {self.rank} failed with {type(error).__name__}: {error}")

    def _take_turn(self, timeout: float) -> None:
        if not self._links:
            self._turn.acquire()
        elif os.getpid() != self._pid:
            raise UnsupportedError(
                f"A process forked from rank {self.rank} can't call the other ranks, as a split or partitioned model "
                "must. Make the call in the rank's own process: num_workers=0 in a DataLoader, no num_proc in map."
            )
        elif not self._turn.acquire(blocking=False):
            own = self._idle[self.rank]
            waiting.wait_outside_call(
                lambda: self._turn.acquire(timeout=0.5),
                lambda: Missing("a call on another of its threads", own.worked),
                self.rank,
                timeout,
            )

    def _begin(self, timeout: float, patience: Patience) -> None:
        with self._changed:
            self._step = self._round = 0
            self.given_up = []
            self.number += 1
            # If the others gave this call up and now wait in a later one, this rank skipped it: catch up.
            while self.number in self._missed and self._changed.wait_for(self._peer_is_ahead, _REJOIN_SECONDS):
                self.number += 1
            self._inbox = {key: payload for key, payload in self._inbox.items() if key[0] >= self.number}
            self._faults = {call: cause for call, cause in self._faults.items() if call >= self.number}
            self._missed = {call for call in self._missed if call >= self.number}
            self._timeout, self.patience, self._open = waiting.timeout_in_force(timeout), patience, True
            for cause in self.lost.values():
                self._faults.setdefault(self.number, cause)

    def _peer_is_ahead(self) -> bool:
        return any(call > self.number for call, _ in self._positions.values())

    def _fail(self, cause: str, absent: Iterable[int] = ()) -> None:
        with self._changed:
            cause = self._faults.setdefault(self.number, cause)
            self._broadcast({"fault": cause, "absent": list(absent)})
            self._changed.notify_all()

    def _broadcast(self, header: Header, payload: bytes = b"", on_sent: Callable[[], None] | None = None) -> None:
        header |= {"channel": self.name, "call": self.number, "step": self._step}
        for link in self._links.values():
            link.send(header, payload, on_sent)

    # The methods below run on background threads.

    def _count_sent(self) -> None:
        with self._changed:
            self._unsent -= 1
            self._changed.notify_all()

    def receive(self, peer: int, header: Header, payload: bytes) -> None:
        call = header["call"]
        with self._changed:
            self._positions[peer] = max(self._positions[peer], (call, header["step"]))
            if "round" in header:
                self._inbox[call, header["round"], peer] = payload
                if header["closing"]:
                    self._finished[peer] = call
            if "fault" in header:
                self._faults.setdefault(call, header["fault"])
                if self.rank in header["absent"]:
                    self._missed.add(call)
            self._changed.notify_all()

    def lose(self, peer: int, cause: str) -> None:
        if peer not in self._links:
            return
        with self._changed:
            self.lost[peer] = cause
            if self._open and self._finished[peer] < self.number:
                self._faults.setdefault(self.number, cause)
            self._changed.notify_all()

    def watch(self, elapsed: float) -> None:
        """Tells the peers where this rank is, and keeps the deadline: the calling thread may be stuck in CUDA."""
        with self._changed:
            self._broadcast({})
            self.awaited, position = [], (self.number, self._step)
            if not self._open or position != self._watched:
                self._watched, self._deadline = position if self._open else (0, 0), Deadline(self.rank, self._timeout)
            elif self.number in self._faults:
                if self.on_stuck:
                    self.on_stuck()
            else:
                self.awaited, missing = self._missing(position)
                try:
                    self._deadline.tick(elapsed, missing)
                except RankError as error:
                    self.given_up = self.awaited
                    self._fail(str(error), [peer for peer in self.awaited if self._positions[peer][0] < self.number])

    def _missing(self, position: tuple[int, int]) -> tuple[list[int], Missing | None]:
        """The ranks that keep this one at its position."""
        idle, pause = self._idle, max(min(self._timeout, waiting.LOG_AFTER_SECONDS) / 2, _SHORTEST_SILENCE)
        if silent := [peer for peer in self._links if idle[peer].heard > pause]:
            return silent, Missing(f"{name_ranks(silent)} (not responding)", max(idle[peer].heard for peer in silent))
        if self.patience is Patience.FOREVER:
            return [], None
        if late := [peer for peer, theirs in self._positions.items() if theirs < position]:
            # The busiest counts: the others may be waiting for it, as for its lock on a download.
            seconds = min(idle[peer].worked if self.waits_for_work else idle[peer].stepped for peer in late)
            if any(self._positions[peer][0] < self.number for peer in late):
                return late, Missing(f"{name_ranks(late)} (not in this call)", seconds, _ALL_MUST_CALL)
            return late, Missing(
                f"{name_ranks(late)} ({'no progress' if seconds > pause else 'still working'})", seconds
            )
        # All have arrived, so only the transport can hang. On a GPU, any read of a result waits for it.
        may_be_in_cuda = self.on_stuck and self._step > self._round and not self.waits_for_work
        if self._links and (self.is_polling or may_be_in_cuda):
            stalled = min(self._deadline.waited, *(idle[rank].stepped for rank in self.ranks))
            # Connecting or a long prompt takes seconds, however short the timeout.
            if (seconds := stalled - waiting.LOG_AFTER_SECONDS) > 0:
                return [], Missing(f"{name_ranks(self._links)} (in a collective that does not finish)", seconds)
        return [], None
