"""Starts a command's own ranks on this machine."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import torch.distributed as dist

from hf_dsplugin.errors import RankError

_STARTED_BY_US = "HF_DSPLUGIN_OWN_RANK"
_REPORT_SECONDS = 5


def launch(count: int) -> int:
    """Runs this command again in `count` processes. Unlike torchrun, it adds nothing to their output."""
    listener = socket.create_server(("127.0.0.1", 0))  # left to itself, the store listens on every interface
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)),
        **os.environ,
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        _STARTED_BY_US: "1",
    }
    command = [sys.executable, "-m", "hf_dsplugin.cli", *sys.argv[1:]]
    on_ctrl_c = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the ranks inherit this, and leave Ctrl-C to us
    ranks = [
        subprocess.Popen(command, env=shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)), stdin=subprocess.PIPE)
        for rank in range(count)
    ]
    signal.signal(signal.SIGINT, on_ctrl_c)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        return _wait(ranks)
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.wait()


def end_with_launcher() -> None:
    """In a rank that `launch` started. Its standard input closes when the launcher ends, however that happens."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.get(_STARTED_BY_US):
        threading.Thread(target=watch, daemon=True, name="dsplugin-launcher").start()


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Rank 0 reports any rank's failure, unless it is killed or the ranks have not met yet."""
    while ranks[0].poll() is None and not any(rank.poll() for rank in ranks):
        time.sleep(0.05)
    first = next((number for number, rank in enumerate(ranks) if rank.returncode), 0)
    with contextlib.suppress(subprocess.TimeoutExpired):
        if ranks[0].wait(_REPORT_SECONDS) >= 0:
            return ranks[0].returncode
    status = ranks[first].returncode
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    raise RankError(f"Rank {first} {how}.")
