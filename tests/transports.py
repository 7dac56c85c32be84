"""Real transports with a fault planted on rank 1. Preflight's children import this file, so it imports little."""

import os
import signal
import time
from dataclasses import replace
from functools import partial

from hf_dsplugin.distributed.routes import GLOO, NCCL, NCCL_WITHOUT_P2P

LARGE = 512 << 10


def _open(fault, channel, store, device, one_node, collective="all_reduce", from_bytes=0):
    transport = (NCCL if device.type == "cuda" else GLOO).open(channel, store, device, one_node)
    sound = getattr(transport, collective)

    def faulty(result, *others):
        sound(result, *others)
        if channel.rank == 1 and result.nbytes >= from_bytes:
            fault(result)

    setattr(transport, collective, faulty)
    return transport


def _corrupt(result):
    result.view(-1)[-1] += 1


def _illegal_access(result):
    if result.is_cuda:  # a real one, which ruins the process's CUDA context
        result.view(-1)[result.new_full((1,), 2**14).long() ** 3] = 0
    else:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


def _refuse(result):
    raise OSError(f"no route to 10.1.2.3:29500 from {os.uname().nodename}, see {os.path.expanduser('~')}/log")


hangs = partial(_open, lambda result: time.sleep(3600))
crashes = partial(_open, lambda result: os.kill(os.getpid(), signal.SIGSEGV))
corrupts = partial(_open, _corrupt, collective="all_gather")
refuses = partial(_open, _refuse)
fails_when_large = partial(_open, _illegal_access, from_bytes=LARGE)
corrupts_peer_to_peer = partial(_open, lambda result: os.environ.get("NCCL_P2P_DISABLE") == "1" or _corrupt(result))


def nccl_that(fault, can_capture=False):
    """The routes of a GPU job whose NCCL has this fault. On CPUs, gloo plays NCCL."""
    opener = f"{__name__}:{fault}"
    return [*(replace(route, opener=opener, can_capture=can_capture) for route in (NCCL, NCCL_WITHOUT_P2P)), GLOO]
