"""Numbered calls among a set of ranks, which succeed on all of them or fail on all of them.

A call is a `with channel.call(...)` block that every rank enters. Inside it, ranks `exchange` messages and run
collectives. Whatever ends the block on one rank (an exception, death, a missed deadline) becomes the call's fault,
and every wait on the others raises it. Messages carry their call's number, so none can reach another call.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from hf_dsplugin.distributed import timeline
from hf_dsplugin.distributed.links import Header, Link
from hf_dsplugin.errors import DisagreementError, RankError

logger = logging.getLogger("hf_dsplugin")

LOG_AFTER_SECONDS = 30.0
_REJOIN_SECONDS = 2.0
_SPIN_SECONDS = 0.05


class Patience(Enum):
    """How long a rank waits for a peer that is behind it but alive. A silent peer gets `timeout` in every case."""

    TIMEOUT = auto()
    UNLIMITED = auto()  # and says for whom it waits: a download may take hours
    IDLE = auto()  # and says nothing: waiting is its job


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in ranks]
    return f"rank{'s' * (len(names) > 1)} {', '.join(names)}"


class Channel:
    def __init__(self, name: str, rank: int, ranks: tuple[int, ...], links: Mapping[int, Link]) -> None:
        self.name, self.rank, self.ranks = name, rank, ranks
        self.number = 0  # of the current or latest call
        self.patience = Patience.TIMEOUT
        self.lost: dict[int, str] = {}  # ranks that left for good, and how
        self.given_up: list[int] = []  # ranks that this one stopped waiting for, in the latest call
        self.on_stuck: Callable[[], None] = lambda: None  # frees a thread that a faulted collective blocks

        self._links = {peer: links[peer] for peer in ranks if peer != rank}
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
        self._stalled = 0.0

    @property
    def position(self) -> str:
        """Names the latest exchange or collective, in the same way on every rank."""
        return f"{self.name}/{self.number}/{self._step}"

    @contextmanager
    def call(self, timeout: float, patience: Patience = Patience.TIMEOUT) -> Iterator[None]:
        """Threads take turns. A call inside a call is part of the outer one."""
        with self._turn:
            if self._open:
                yield
                return
            try:
                self._begin(timeout, patience)
                yield
                self.exchange(b"", closing=True)
            except BaseException as error:
                self.fail_with(error)
                raise
            finally:
                self._open = False

    def exchange(self, payload: bytes, closing: bool = False) -> list[bytes]:
        """Every rank's payload, in rank order."""
        if not self._links:
            return [payload]
        self._step += 1
        self._round += 1
        start = timeline.now()
        keys = [(self.number, self._round, rank) for rank in self.ranks]
        with self._changed:
            self._unsent += len(self._links)
            self._broadcast({"round": self._round, "closing": closing}, payload, self._count_sent)
            self._inbox[self.number, self._round, self.rank] = payload
            while not all(key in self._inbox for key in keys):
                self.check()
                self._changed.wait()
            # A CUDA call may next wait for a peer with the interpreter locked, and no other thread could send then.
            self._changed.wait_for(lambda: not self._unsent or self.number in self._faults)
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
        self._step += 1

    def check(self) -> None:
        if self.number in self._faults:
            raise RankError(self._faults[self.number])

    def wait_until(self, done: Callable[[], bool]) -> None:
        """Polls, giving the core to any rank that needs it, until `done` or a fault."""
        started = time.monotonic()
        while not done():
            self.check()
            waited = time.monotonic() - started
            if waited > 2 * self._timeout + LOG_AFTER_SECONDS and self.patience is Patience.TIMEOUT:
                # `watch` blames a late rank long before this. Here all have arrived, and the link itself hangs.
                raise RankError(f"A collective among {name_ranks(self.ranks)} has not finished in {waited:.0f} s.")
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(0.0005)

    def explain_failure(self) -> None:
        """A transport may notice a peer's failure before its message arrives. Raises that cause, if one comes."""
        with self._changed:
            self._changed.wait_for(lambda: self.number in self._faults, 2)
        self.check()

    def fail_with(self, error: BaseException) -> None:
        """Ends the current call on the peers. The first cause stands."""
        self._fail(f"Rank {self.rank} failed with {type(error).__name__}: {error}")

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
            self._timeout, self.patience, self._open = timeout, patience, True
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

    def watch(self, elapsed: float, silence: Mapping[int, float]) -> None:
        """Tells the peers where this rank is, and keeps the deadline: the calling thread may be stuck in CUDA."""
        with self._changed:
            self._broadcast({})
            position = (self.number, self._step)
            before = self._stalled if self._open and position == self._watched else -elapsed
            self._watched, self._stalled = position, before + elapsed
            if self._stalled == 0:
                return
            if self.number in self._faults:
                self.on_stuck()
                return

            waited = self._stalled
            silent = [peer for peer in self._links if silence[peer] > min(self._timeout, LOG_AFTER_SECONDS) / 2]
            late = silent or [peer for peer, theirs in self._positions.items() if theirs < position]
            if not late:
                return
            absent = [peer for peer in late if self._positions[peer][0] < self.number]
            state = "not responding" if silent else "not in this call" if absent else "still working"
            if self.patience is not Patience.TIMEOUT:
                waited = min(waited, max(silence[peer] for peer in late))
            if waited >= self._timeout:
                advice = " Every rank must make each call, or use plugin.run_on_main." if absent and not silent else ""
                cause = f"Rank {self.rank} gave up on {name_ranks(late)} ({state}) at timeout={self._timeout:g} s."
                self.given_up = late
                self._fail(cause + advice, absent)
            elif self._stalled // LOG_AFTER_SECONDS > before // LOG_AFTER_SECONDS and (
                silent or self.patience is not Patience.IDLE
            ):
                logger.warning(f"Rank {self.rank} has waited {self._stalled:.0f} s for {name_ranks(late)} ({state}).")
