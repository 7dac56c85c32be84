"""Runs a worker in processes of its own, under a deadline, and collects what each rank reports."""

import contextlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from .workers import serve

Figures = dict[str, float | str]
Launch = Callable[..., list[Figures]]


def launch(
    worker: str, arguments: dict, *, deadline: float, ranks: int = 1, nodes: int = 1, env: dict[str, str] | None = None
) -> list[Figures]:
    """Calls `workers.<worker>.run(**arguments)` on `ranks` ranks a node, and returns each rank's figures.

    A rank that fails keeps the figures that it had reported, and gains an "error".
    """
    with tempfile.TemporaryDirectory() as scratch:
        log, reports = Path(scratch, "log"), Path(scratch, "reports")
        reports.touch()
        program = ["-m", "benchmarks.workers", worker, json.dumps(arguments), str(reports)]
        with log.open("ab") as output:
            processes = [
                psutil.Popen(
                    [sys.executable, *launcher, *program],
                    env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"} | (env or {}),
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
                for launcher in _launchers(ranks, nodes)
            ]
        try:
            failure = _wait(processes, deadline)
        finally:
            _kill(processes)

        if failure:
            print(*log.read_text(errors="replace").splitlines()[-80:], sep="\n", file=sys.stderr, flush=True)
        return _collect(reports, ranks * nodes, failure)


def fork(worker: str, arguments: dict, *, deadline: float, env: dict[str, str] | None = None) -> list[Figures]:
    """`launch` for one rank, which starts with this process's imports. This process must not have used CUDA."""
    with tempfile.NamedTemporaryFile() as reports:

        def work() -> None:
            os.environ.update(env or {})
            serve(worker, arguments, reports.name)

        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        try:
            process.join(deadline)
            status = process.exitcode
        finally:
            process.kill()
            process.join()
        failure = f"not finished after {deadline:g} s" if status is None else status and f"exit status {status}"
        return _collect(Path(reports.name), 1, failure or None)


def _collect(reports: Path, ranks: int, failure: str | None) -> list[Figures]:
    figures: list[Figures] = [{} for _ in range(ranks)]
    for rank, reported in map(json.loads, reports.read_text().splitlines()):
        figures[rank] |= reported
    if failure:  # A rank that knows why it failed speaks for those that were only stopped.
        cause = next((rank["error"] for rank in figures if "error" in rank), failure)
        for rank in figures:
            rank.setdefault("error", cause)
    return figures


def _launchers(ranks: int, nodes: int) -> list[list[str]]:
    if ranks * nodes == 1:
        return [[]]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nproc-per-node {ranks}"
    return [f"{torchrun} --nnodes {nodes} --node-rank {node}".split() for node in range(nodes)]


def _wait(processes: list[psutil.Popen], deadline: float) -> str | None:
    """Waits until all succeed or one fails, and says what went wrong."""
    end = time.monotonic() + deadline
    while time.monotonic() < end:
        statuses = [process.poll() for process in processes]
        if any(statuses):
            return f"exit status {next(filter(None, statuses))}"
        if None not in statuses:
            return None
        time.sleep(0.1)
    return f"not finished after {deadline:g} s"


def _kill(processes: list[psutil.Popen]) -> None:
    # By descent, not by process group: torchrun gives each rank a session of its own.
    running = [process for process in processes if process.poll() is None]
    family = [member for process in running for member in (*process.children(recursive=True), process)]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, timeout=5)
