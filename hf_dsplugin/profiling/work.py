"""What the device did, from torch's profiler, which also sees inside CUDA graphs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.autograd import DeviceType, profiler
from torch.profiler import _ExperimentalConfig

from hf_dsplugin.errors import UnsupportedError

_COPIES = ("Memcpy HtoD", "Memcpy DtoH", "Memcpy PtoP")
_NOT_ARITHMETIC = ("autograd::", "c10d::")  # these enclose Python, or a wait


class Work(NamedTuple):
    """A kernel or a copy on a GPU; an operator on a CPU. Times are Unix nanoseconds."""

    start: int
    end: int
    name: str
    kind: Literal["compute", "copy", "collective"]
    launched: int  # when the host asked for it
    lane: int  # its stream or thread


@contextlib.contextmanager
def tracing(device: torch.device) -> Iterator[list[Work]]:
    """The list is filled at the end. For a GPU it records no operators, which would slow the host down."""
    if torch.autograd._profiler_enabled():
        raise UnsupportedError("profile can't run inside torch's profiler.")
    work: list[Work] = []
    if on_gpu := device.type == "cuda":
        tracer = profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
    else:
        tracer = profiler.profile(use_kineto=True, experimental_config=_ExperimentalConfig(profile_all_threads=True))
    with tracer:
        yield work
    assert tracer.kineto_results is not None
    events = [event for event in tracer.kineto_results.events() if not event.is_user_annotation()]
    work += sorted(_kernels(events) if on_gpu else _operators(events))


def _kernels(events: Sequence[Any]) -> Iterator[Work]:
    launches = {
        event.correlation_id(): event.start_ns() + event.duration_ns() // 2
        for event in events
        if event.device_type() == DeviceType.CPU and event.name().startswith("cu")
    }
    for event in events:
        if event.device_type() == DeviceType.CUDA:
            name, start = event.name(), event.start_ns()
            kind: Any = "collective" if name.startswith("nccl") else "copy" if name.startswith(_COPIES) else "compute"
            launched = launches.get(event.correlation_id(), start)
            yield Work(start, event.end_ns(), name, kind, launched, event.device_resource_id())


def _operators(events: Sequence[Any]) -> Iterator[Work]:
    """Only the outermost of each thread."""
    busy_until: dict[int, int] = {}
    for event in sorted(events, key=lambda event: event.start_ns()):
        start, thread = event.start_ns(), event.start_thread_id()
        if (
            start >= busy_until.get(thread, 0)
            and "::" in (name := event.name())
            and not name.startswith(_NOT_ARITHMETIC)
        ):
            busy_until[thread] = event.end_ns()
            yield Work(start, event.end_ns(), name, "compute", start, thread)
