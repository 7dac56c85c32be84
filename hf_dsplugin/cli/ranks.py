"""Starts a command's own ranks on this machine."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
import typer

from hf_dsplugin.distributed.rendezvous import serve_store
from hf_dsplugin.errors import DSPluginError, RankError
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.quantization.config import resolve_config, weight_formats
from hf_dsplugin.recipes.fitting import Fit
from hf_dsplugin.recipes.hardware import Hardware
from hf_dsplugin.settings import Settings
from hf_dsplugin.sharding.plan import make_plan, max_tp_size

_STARTED_BY_US = "HF_DSPLUGIN_OWN_RANK"
_REPORT_SECONDS = 5


def needed(model: Any, requested: int | None, settings: dict[str, Any]) -> int:
    """The fewest of this machine's devices that hold the empty model."""
    formats = weight_formats(model, resolve_config(model.config, None, settings.get("quantization")))
    if requested:
        make_plan(model, formats, requested)  # refuse here, once, a size that the model can't take
        return requested
    most = min(max(torch.cuda.device_count(), 1), max_tp_size(model))
    for count in range(1, most):
        # Asking what is free would leave this process a CUDA context on every card.
        budgets = tuple(int(0.95 * torch.cuda.get_device_properties(index).total_memory) for index in range(count))
        fit = Fit(model, Hardware(budgets), Settings.parse(settings | {"tp_size": count}))
        if fit.weights_fit and fit.context_fits is not False:
            return count
    return most


def launch(count: int) -> int:
    """Runs this command again in `count` processes. Unlike torchrun, it adds nothing to their output."""
    store = serve_store("127.0.0.1")
    shared = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)),
        **os.environ,
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": store.host,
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


@contextlib.contextmanager
def one_error_message(plugin: DSPlugin) -> Iterator[None]:
    try:
        yield
    except (DSPluginError, OSError, ValueError):
        if plugin.is_main_process:
            raise
        raise typer.Exit(1) from None  # rank 0 prints the cause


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
