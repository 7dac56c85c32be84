"""One rank with a cap on its device memory loads in 8 bits and generates. The plugin chooses `tp_size`."""

import os
from collections.abc import Iterator

import torch

from hf_dsplugin import DSPlugin, why_not_fast

from .loaders import pretrained
from .memory import MB, HostPeak, bytes_read, planned_peak
from .timing import generate_seconds, random_prompts, timed


def run(path: str, gib: float, prompt_tokens: int, new_tokens: int) -> Iterator[dict]:
    load = pretrained(path, quantization="int8")
    if torch.cuda.is_available():
        _cap_device(gib * 2**30)

    before = bytes_read()
    with HostPeak() as host:
        plugin = DSPlugin(max_memory=f"{gib:g}GiB")
        model, seconds = timed(lambda: load(ds_plugin=plugin))
    yield {
        "tp_size": plugin.tp_size,
        "load s": seconds,
        "read MB": (bytes_read() - before - host.bytes_read) / MB,
        "host peak MB": host.bytes / MB,
        "footprint MB": model.get_memory_footprint() / MB,
    }

    prompts = random_prompts(model, 1, prompt_tokens)
    yield {"generate s": generate_seconds(model, prompts, new_tokens), "path": why_not_fast(model, prompts) or "fast"}
    if torch.cuda.is_available():
        yield {
            "planned peak MB": planned_peak(model, 1, prompt_tokens + new_tokens) / MB,
            "peak allocated MB": torch.cuda.max_memory_allocated() / MB,
            "peak reserved MB": torch.cuda.max_memory_reserved() / MB,
        }


def _cap_device(limit: float) -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / torch.cuda.mem_get_info()[1]))
    torch.ones(1, device="cuda").item()  # Creates the context, whose host memory is not the load's.
