"""One contender: its load, its first call, and its rate at each batch size."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import CompileConfig, PreTrainedModel

from ..contenders import CONTENDERS
from .loaders import loader
from .memory import MB, HostPeak, planned_peak
from .timing import generate_seconds, random_prompts, timed

TOP_P = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}  # Llama 3's own settings


def run(
    name: str,
    path: str,
    device: str,
    dtype: str,
    batches: list[int],
    prompt_tokens: int,
    new_tokens: int,
    repeats: int,
    sampling: bool = False,
) -> Iterator[dict]:
    contender = CONTENDERS[name]
    load = loader(contender.library, path, device, dtype, contender.quantization)
    with HostPeak() as host:
        model, seconds = timed(load)
    yield {"load s": seconds, "host peak MB": host.bytes / MB, "share MB": _share(model) / MB}

    # Without dynamic=False, a second batch size would get slower kernels, made for any size.
    static = {"cache_implementation": "static", "compile_config": CompileConfig(dynamic=False)}
    generate = partial(generate_seconds, model, **(static if contender.compiled else {}))
    cases = [(f"batch {batch}", batch, {}) for batch in batches]
    if sampling and batches:
        cases.insert(1, (f"top-p batch {batches[0]}", batches[0], TOP_P))
    for index, (label, batch, settings) in enumerate(cases):
        call = partial(generate, random_prompts(model, batch, prompt_tokens), new_tokens, **settings)
        warm_up = call()
        if index == 0:
            yield {"first call s": warm_up}
        if plans := device == "cuda" and contender.library == "dsplugin" and not settings:
            torch.cuda.reset_peak_memory_stats()
        yield {f"{label} tokens/s": batch * new_tokens / statistics.median(call() for _ in range(repeats))}
        if plans:
            planned = planned_peak(model, batch, prompt_tokens + new_tokens)
            yield {f"{label} planned / peak": planned / torch.cuda.max_memory_allocated()}

    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _share(model: PreTrainedModel) -> int:
    """The bytes that this rank holds. Transformers' footprint counts a DTensor at its global size."""
    split = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
    elsewhere = sum((weight.numel() - weight.to_local().numel()) * weight.element_size() for weight in split)
    return model.get_memory_footprint() - elsewhere
