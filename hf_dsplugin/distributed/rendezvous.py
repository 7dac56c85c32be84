"""How the ranks of a job first meet, through the launcher's key-value store."""

import json
import logging
import os
import socket
import time
import zlib
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import torch.distributed as dist

from hf_dsplugin.distributed import channel
from hf_dsplugin.distributed.backends import in_background
from hf_dsplugin.errors import RankError, SettingError

logger = logging.getLogger("hf_dsplugin")

ALL_MUST_LOAD = "Every rank must call from_pretrained."
_GRACE_SECONDS = 600  # a thread that came back from PyTorch while Python exits would abort the process


def rank_and_size() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def host_identity() -> str:
    """Equal on ranks that share a loopback interface. The name alone won't do: cloned machines share theirs."""
    addresses = sorted(entry.address for entries in psutil.net_if_addrs().values() for entry in entries)
    return f"{socket.gethostname()}-{zlib.crc32(repr(addresses).encode()):x}"


def open_store(rank: int, timeout: float) -> dist.Store:
    store: dist.Store
    if dist.is_initialized():
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    elif not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise SettingError("WORLD_SIZE is set without MASTER_ADDR and MASTER_PORT. Use torchrun or accelerate launch.")
    else:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        try:
            store = _connect(host, port, serves, timeout)
        except (dist.DistError, TimeoutError) as error:
            what = "wait for the others" if serves else "meet rank 0"
            reason = str(error) or f"no job answered there within timeout={timeout:g} s."
            raise RankError(f"Rank {rank} can't {what} at {host}:{port}: {reason}") from None
    return dist.PrefixStore(f"hf_dsplugin/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _connect(host: str, port: int, serves: bool, timeout: float) -> dist.TCPStore:
    """TCPStore overruns its own timeout, and waits for ever on another program's port. So a thread does the waiting."""
    patience = timedelta(seconds=timeout + _GRACE_SECONDS)
    connect = partial(dist.TCPStore, host, port, is_master=serves, timeout=patience, wait_for_workers=False)
    store = in_background(connect).result(timeout)
    store.set_timeout(timedelta(seconds=timeout))
    return store


def serve_store(address: str) -> dist.TCPStore:
    """A new store on a free port of this address. Left to itself, one listens on every interface."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def roll_call(store: dist.Store, topic: str, rank: int, size: int, value: Any, timeout: float) -> list[Any]:
    """Every rank's value. Unlike `init_process_group`, it says who is missing."""
    started, warnings = time.monotonic(), 0
    missing = list(range(size))
    try:
        store.set(f"{topic}/{rank}", json.dumps(value))
        while missing := [peer for peer in missing if not store.check([f"{topic}/{peer}"])]:
            waited, names = time.monotonic() - started, channel.name_ranks(missing)
            if waited > timeout:
                raise RankError(f"Rank {rank} gave up on {names} at timeout={timeout:g} s. {ALL_MUST_LOAD}")
            if waited // channel.LOG_AFTER_SECONDS > warnings:
                warnings += 1
                logger.warning(f"Rank {rank} has waited {waited:.0f} s for {names} to start.")
            time.sleep(0.01)
        return [json.loads(store.get(f"{topic}/{peer}")) for peer in range(size)]
    except dist.DistError as error:
        raise RankError(f"Rank {rank} lost rank 0, which keeps the job's store: {error}") from None


def reachable_address() -> str:
    """The address of the interface that leads to rank 0."""
    master = os.environ.get("MASTER_ADDR", socket.gethostname())
    family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # picks a route and sends nothing
        return str(probe.getsockname()[0])
