"""Starts a command's own ranks on this machine."""

import os
import signal
import subprocess
import sys

import torch.distributed as dist


def launch(count: int) -> int:
    """Runs this command again in `count` processes. Unlike torchrun, it adds nothing to their output."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)),
        **os.environ,
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    command = [sys.executable, "-m", "hf_dsplugin.cli", *sys.argv[1:]]
    ranks = [
        subprocess.Popen(command, env=shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        for rank in range(count)
    ]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        return ranks[0].wait()  # it hears of every other rank's failure, and reports it
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
