"""`torch.distributed`'s default process group, for Accelerate and the user's own collectives. We run nothing on it."""

import os
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from hf_dsplugin.distributed import waiting
from hf_dsplugin.distributed.channel import Channel
from hf_dsplugin.errors import RankError

_made: weakref.WeakSet[Any] = weakref.WeakSet()  # the user may destroy ours, and make another


def is_expected() -> bool:
    """Whether a launcher has provided for one, and nobody has made it."""
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and not dist.is_initialized()


def make(channel: Channel, store: dist.Store, backend: str) -> None:
    """Collective, inside a call of the whole job."""
    rank, size = channel.rank, len(channel.ranks)
    timeout = dist.default_pg_timeout  # while it connects: a shorter one would fail before ours, and name no rank
    try:
        channel.wait_for(lambda: dist.init_process_group(backend, None, timeout, size, rank, store))
    except RuntimeError as error:
        cause = f"Rank {rank} can't start its process group: {error}"
        raise RankError(f"{cause}\n`hf-dsplugin doctor` checks the network's settings.") from None
    _made.add(dist.group.WORLD)
    if waiting.asked_timeout:
        set_timeout(timedelta(seconds=waiting.asked_timeout))


def set_timeout(timeout: timedelta) -> None:
    """Honours a timeout that Accelerate or Trainer would have given the group, had they been the ones to make it."""
    waiting.asked_timeout = timeout.total_seconds()
    if _is_ours():
        dist.distributed_c10d._set_pg_timeout(timeout)


def destroy() -> None:
    if _is_ours():
        dist.destroy_process_group()


def _is_ours() -> bool:
    return dist.is_initialized() and dist.group.WORLD in _made
