"""Tries a route in child processes, under a deadline, so that its crash or hang is only news."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hf_dsplugin.distributed.rendezvous import serve_store
from hf_dsplugin.distributed.routes import Route
from hf_dsplugin.machine.privacy import scrub

# Without progress on any rank. Imports may come over a slow network, and the driver may compile NCCL's kernels.
DEADLINES = {"starting": 120.0, "connecting": 60.0, "a collective": 30.0}
_POLL_SECONDS = 0.05
_SETTLE_SECONDS = 0.3  # a crash can reach the peers, as an error, before it reaches the parent
_BLAME = ("wrong values", "crash", "error")
_DETAIL_CHARACTERS = 300
# The package's own __init__ would import Transformers, which takes longer than the trial.
_CHILD = """
import sys, types
sys.modules["hf_dsplugin"] = types.ModuleType("hf_dsplugin")
sys.modules["hf_dsplugin"].__path__ = [sys.argv[1]]
from hf_dsplugin.distributed.probe import main
main()
"""


@dataclass(frozen=True)
class Seat:
    rank: int
    device: str
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Party:
    """Who takes part. A job's rank fills its own seat; `doctor` alone fills them all."""

    seats: Sequence[Seat]  # this process's
    size: int
    share: Callable[[Any], list[Any]] = lambda own: [own]  # among the processes that fill seats
    address: str = "127.0.0.1"  # this process's
    one_node: bool = True


@dataclass(frozen=True)
class Outcome:
    route: str
    failure: str | None = None  # what happened, and at which step
    untried: bool = False  # the failure says nothing about the route
    speeds: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # by collective


class _Child:
    def __init__(self, seat: Seat, route: Route, order: dict[str, Any], cleanup: contextlib.ExitStack) -> None:
        self._rank = seat.rank
        # Files without names, so that a job which is killed leaves nothing behind.
        self._progress, self._log = (cleanup.enter_context(tempfile.TemporaryFile()).fileno() for _ in range(2))  # noqa: SIM115
        os.write(self._progress, b'{"number": 0, "step": "starting"}\n')
        order = order | {"rank": seat.rank, "device": seat.device, "progress": self._progress}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD, Path(__file__).parents[1], json.dumps(order)],
            env={**os.environ, **seat.environment, **route.environment, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[self._progress],
        )
        cleanup.callback(self._end)

    def state(self) -> dict[str, Any]:
        status = self._process.poll()
        state = json.loads(_text(self._progress).split("\n")[-2]) | {"rank": self._rank}
        if status is not None and "failure" not in state:
            last_words = _text(self._log).strip().rpartition("\n")[2]
            how = signal.strsignal(-status) if status < 0 else f"status {status}: {last_words}"
            state |= {"failure": "crash", "detail": how}
        if "detail" in state:  # the first line names the error, and with NCCL the last one gives its cause
            first, *others = scrub(state["detail"]).strip().splitlines()
            cause = others[-1:] if "Last error:" in others else []
            state["detail"] = " ".join([first, *cause])[:_DETAIL_CHARACTERS].rstrip(".: ")
        return state

    def _end(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver, it can't even be killed
            self._process.communicate(timeout=10)


def _text(descriptor: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def try_route(route: Route, party: Party, timed: bool = False) -> Outcome:
    """Collective over the party's processes, which all get the same outcome."""
    store = serve_store(party.address) if party.seats[0].rank == 0 else None
    order = {
        "route": asdict(route),
        "store": party.share(store and [party.address, store.port])[0],
        "size": party.size,
        "one_node": party.one_node,
        "timed": timed,
        "lifetime": int(2 * max(DEADLINES.values())),
    }
    with contextlib.ExitStack() as cleanup:
        return _watch(route, [_Child(seat, route, order, cleanup) for seat in party.seats], party.share)


def _watch(route: Route, children: Sequence[_Child], share: Callable[[Any], list[Any]]) -> Outcome:
    seen: list[dict[str, Any]] = []
    changed = time.monotonic()

    def look() -> tuple[list[dict[str, Any]], float]:
        groups, waits = zip(*share([[child.state() for child in children], time.monotonic() - changed]), strict=True)
        return [state for group in groups for state in group], min(waits)

    while True:
        states, waited = look()
        if any("failure" in state for state in states):
            time.sleep(_SETTLE_SECONDS)
            return _blame(route, [state for state in look()[0] if "failure" in state])
        if all("speeds" in state for state in states):
            return Outcome(route.name, speeds=states[0]["speeds"])
        step = min(states, key=lambda state: state["number"])["step"]
        if states != seen:
            seen, changed = states, time.monotonic()
        elif waited > (deadline := DEADLINES.get(step, DEADLINES["a collective"])):
            return Outcome(route.name, f"{step} hung for {deadline:g} s", untried=step == "starting")
        time.sleep(_POLL_SECONDS)


def _blame(route: Route, failed: list[dict[str, Any]]) -> Outcome:
    first = min(failed, key=lambda state: (state["number"] > 0, _BLAME.index(state["failure"]), state["number"]))
    verb = {"wrong values": "gave wrong values", "crash": "crashed", "error": "failed"}[first["failure"]]
    untried = first["step"] == "starting" or "out of memory" in first["detail"]
    return Outcome(route.name, f"{first['step']} {verb} on rank {first['rank']} ({first['detail']})", untried)
