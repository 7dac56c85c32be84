"""How the ranks of a job first meet, through the launcher's key-value store."""

import concurrent.futures
import contextlib
import json
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from hf_dsplugin.distributed import launchers
from hf_dsplugin.distributed.network import listen
from hf_dsplugin.distributed.waiting import Missing, in_background, name_ranks, timeout_in_force, wait_outside_call
from hf_dsplugin.errors import DSPluginError, RankError, SettingError

ALL_MUST_LOAD = "Every rank must call from_pretrained."
_FAILURE = "failure"
_GRACE_SECONDS = 600  # a thread that came back from PyTorch while Python exits would abort the process


def rank_and_size() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    launchers.adopt_variables()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def open_store(rank: int, timeout: float) -> dist.Store:
    store: dist.Store
    if dist.is_initialized():
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    elif not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise SettingError("WORLD_SIZE is set without MASTER_ADDR and MASTER_PORT. Use torchrun or accelerate launch.")
    else:
        store = _connect(rank, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout_in_force(timeout))
    return dist.PrefixStore(f"hf_dsplugin/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _connect(rank: int, host: str, port: int, timeout: float) -> dist.TCPStore:
    """TCPStore overruns its own timeout, and waits for ever on another program's port. So a thread does the waiting."""
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    patience = timedelta(seconds=timeout + _GRACE_SECONDS)
    connect = partial(dist.TCPStore, host, port, is_master=serves, timeout=patience, wait_for_workers=False)
    connecting = in_background(connect)
    try:
        wait_outside_call(connecting.done, lambda: Missing(f"rank 0 at {host}:{port}"), rank, timeout)
        return connecting.result()
    except (dist.DistError, RankError) as error:
        what = "wait for the others" if serves else "meet rank 0"
        reason = f"no job answered there within timeout={timeout:g} s." if isinstance(error, RankError) else error
        raise RankError(f"Rank {rank} can't {what} at {host}:{port}: {reason}") from None


def serve_store(address: str) -> dist.TCPStore:
    """A new store on a free port of this address. Left to itself, one listens on every interface."""
    listener = listen(address)
    port = listener.getsockname()[1]
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def roll_call(store: dist.Store, topic: str, rank: int, size: int, value: Any, timeout: float) -> list[Any]:
    """Every rank's value. Unlike `init_process_group`, it says who is missing."""
    absent, is_over = [peer for peer in range(size) if peer != rank], threading.Event()

    def collect() -> list[Any]:
        """Blocks for as long as the process that keeps the store is frozen."""
        nonlocal absent
        store.set(f"{topic}/{rank}", json.dumps(value))
        while still_absent := [peer for peer in absent if not store.check([f"{topic}/{peer}"])]:
            absent = still_absent
            if store.check([_FAILURE]):
                raise RankError(store.get(_FAILURE).decode())
            if is_over.wait(0.01):
                return []
        return [json.loads(store.get(f"{topic}/{peer}")) for peer in range(size)]

    def missing() -> Missing:
        return Missing(name_ranks(absent), advice=ALL_MUST_LOAD)

    collecting = in_background(collect)
    try:
        wait_outside_call(collecting.done, missing, rank, timeout)
        return collecting.result()
    except dist.DistError as error:
        raise RankError(f"Rank {rank} lost rank 0, which keeps the job's store: {error}") from None
    finally:
        is_over.set()
        concurrent.futures.wait([collecting], 1)


@contextlib.contextmanager
def reporting_failure(store: dist.Store, rank: int) -> Iterator[None]:
    """Ends the other ranks' roll call with this one's error, before there are links to carry it."""
    try:
        yield
    except DSPluginError as error:
        with contextlib.suppress(dist.DistError):
            store.set(_FAILURE, f"Rank {rank} failed with {type(error).__name__}: {error}")
        raise
