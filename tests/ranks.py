"""Real rank processes for tests. They are forked from a server that has done the imports, and reused."""

import atexit
import contextlib
import faulthandler
import importlib
import inspect
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import time
import traceback
from functools import wraps
from pathlib import Path

import pytest
import torch

from tests.models import ON_GPU

DEADLINE = 240 if ON_GPU else 120

_context = multiprocessing.get_context("forkserver")
# Importing the trainers starts CUDA, which a fork would then have lost.
_context.set_forkserver_preload(["tests.models", "pytest", *([] if ON_GPU else ["transformers.trainer_seq2seq"])])
_pools = {}


def free_port():
    """Below the range of outgoing connections, one of which could take it before its server starts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _work(pipe, environment, stacks):
    os.environ.update(environment)
    torch.set_num_threads(1)
    faulthandler.register(signal.SIGUSR1, open(stacks, "w"))  # noqa: SIM115  (it works with the interpreter locked too)
    while task := pipe.recv():
        module, name, kwargs = task
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            pipe.send((True, function(rank=int(environment["RANK"]), **kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
    atexit._run_exitfuncs()  # multiprocessing would skip them


class Ranks:
    def __init__(self, size, nodes=1):
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.pipes, self.processes, self._stacks = [], [], tempfile.TemporaryDirectory()
        for rank in range(size):
            own = {"RANK": rank, "LOCAL_RANK": rank % (size // nodes), "GROUP_RANK": rank // (size // nodes)}
            ours, theirs = _context.Pipe()
            environment = {**os.environ, **{key: str(value) for key, value in (shared | own).items()}}
            arguments = (theirs, environment, Path(self._stacks.name, str(rank)))
            self.processes.append(_context.Process(target=_work, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def start(self, function, **kwargs):
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, kwargs))

    def results(self, ranks=None):
        deadline, outcomes = time.monotonic() + DEADLINE, {}
        for rank in range(len(self.pipes)) if ranks is None else ranks:
            arrived = self.pipes[rank].poll(max(0, deadline - time.monotonic()))
            outcomes[rank] = self.pipes[rank].recv() if arrived else (False, self._where(rank))
            if not outcomes[rank][0]:
                deadline = min(deadline, time.monotonic() + 3)
        if failures := [f"rank {rank}: {value}" for rank, (passed, value) in outcomes.items() if not passed]:
            pytest.fail("\n".join(failures), pytrace=False)
        return [value for _, value in outcomes.values()]

    def _where(self, rank):
        os.kill(self.processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.5)
        stacks = Path(self._stacks.name, str(rank))
        return f"still running at the deadline\n{stacks.read_text() if stacks.exists() else ''}"

    def run(self, function, **kwargs):
        self.start(function, **kwargs)
        return self.results()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self._stacks.cleanup()


def close_pools():
    while _pools:
        _pools.popitem()[1].__exit__()


def on_ranks(size=None, nodes=1):
    """Runs the test's body, with its `rank`, on each of `size` ranks: by default, the `world` or `tp_size` parameter.

    Ranks on separate `nodes` use gloo where others use shared memory.
    """

    def decorate(body):
        @wraps(body)
        def test(**kwargs):
            key = (size or kwargs.get("world") or kwargs["tp_size"], kwargs.get("nodes", nodes))
            if key not in _pools:
                _pools[key] = Ranks(*key)
            try:
                _pools[key].run(body, **kwargs)
            except BaseException:
                _pools.pop(key).__exit__()
                raise

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(
            parameters=[p for p in signature.parameters.values() if p.name != "rank"]
        )
        return test

    return decorate
