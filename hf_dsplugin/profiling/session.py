"""`profile`: the context manager."""

import contextlib
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from hf_dsplugin.distributed import timeline
from hf_dsplugin.distributed.waiting import Patience
from hf_dsplugin.distributed.world import World
from hf_dsplugin.errors import SettingError, UnsupportedError
from hf_dsplugin.integrations.forwards import marking_forwards
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.profiling import facts
from hf_dsplugin.profiling import trace as trace_file
from hf_dsplugin.profiling.accounting import Spent, account
from hf_dsplugin.profiling.advice import advise
from hf_dsplugin.profiling.report import ModelFacts, Profile, RankProfile
from hf_dsplugin.profiling.work import Work, tracing


@contextlib.contextmanager
def profile(trace: str | os.PathLike[str] | None = None, show: bool = True) -> Iterator[Profile]:
    """Measures where each rank's time goes, in the loads and model calls of a block that every rank enters.

    Args:
        trace: A file for Perfetto, which rank 0 writes. It is compressed if its name ends in ".gz".
        show: Whether rank 0 prints the chart and the advice.
    """
    plugin = DSPlugin()
    world, timeout, report = plugin.world(), plugin.settings.timeout, Profile()
    channel, on_gpu = world.channel, world.device.type == "cuda"
    if world.main_runs_alone:
        raise UnsupportedError("Every rank enters profile: put it around run_on_main, not inside.")
    if timeline.current:
        raise UnsupportedError("profile can't run inside another.")
    with channel.call(timeout):
        channel.agree({"the call": "profile"})
        if trace is not None and world.rank == 0:
            check_trace_path(Path(trace))
        is_traced = channel.share(trace is not None)[0]
        bandwidth = facts.memory_bandwidth(world)
        # Ranks of a node have one clock. Those of different nodes are aligned by this exchange.
        zero = channel.share(time.time_ns())[world.nodes.index(world.nodes[world.rank])]

    models: list[ModelFacts] = []
    seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def on_model(model: Any) -> None:
        if model not in seen and hasattr(model, "ds_engine"):
            seen.add(model)
            models.append(facts.describe(model, world))

    try:
        with tracing(world.device) as work, marking_forwards() as own_forwards:
            with channel.call(timeout):  # the profiler starts sooner on some ranks than on others
                pass
            with timeline.recording(on_model) as recorded:
                timeline.mark("other")
                yield report
                if on_gpu:
                    torch.cuda.synchronize(world.device)
                timeline.mark("other")
    except BaseException:
        with channel.call(timeout):  # fails the call in which the others wait for this rank's figures
            raise

    with channel.call(timeout, Patience.WORK):
        channel.agree({"the call": "the end of profile"})
        if on_gpu:
            _check_complete(recorded.marks, work)
        own = account(recorded.marks, recorded.meetings, work, on_gpu, channel.share)
        shares_gpu, model = on_gpu and world.ranks_on_device > 1, models[0] if len(models) == 1 else None
        entry = RankProfile(world.rank, on_gpu, shares_gpu, own.spent, bandwidth, "decode" in own_forwards, model)
        report.ranks = [_rebuilt(theirs) for theirs in channel.share(asdict(entry))]
        report.advice = advise(report.ranks)
        if show and world.rank == 0:
            report.show()
        if is_traced:
            _write_trace(world, trace, trace_file.pack(world.rank, zero, own, work, on_gpu))


def check_trace_path(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SettingError(f"The trace can't be written to {path}: name a file in a folder that you can write to.")


def _write_trace(world: World, path: Any, own: bytes) -> None:
    packed = world.channel.exchange(own)
    if world.rank == 0:
        trace_file.write(Path(path), packed)


def _check_complete(marks: Sequence[timeline.Mark], work: Sequence[Work]) -> None:
    """Kernels that went unrecorded would pass for the host's time."""
    last_forward = max((mark.time for mark in marks if mark.rows), default=None)
    if last_forward and not any(piece.end > last_forward for piece in work):
        raise UnsupportedError(
            "torch's profiler recorded no kernel of the last forward. Its buffer may be full: profile a shorter "
            "block. It also can't run under Nsight, and sees no model that is not on this rank's GPU."
        )


def _rebuilt(data: dict[str, Any]) -> RankProfile:
    phases = {phase: Spent(**spent) for phase, spent in data["phases"].items()}
    return replace(RankProfile(**data), phases=phases, model=data["model"] and ModelFacts(**data["model"]))
