"""What a profile's times are measured against: the model's bytes and the memory's speed."""

import re
import time
from typing import Any

import psutil
import torch

from hf_dsplugin.distributed.world import World
from hf_dsplugin.profiling.report import ModelFacts
from hf_dsplugin.settings import parse_size
from hf_dsplugin.sharding.memory import available_bytes
from hf_dsplugin.sharding.workspace import Workload, working_bytes

_PROMPT_ONLY = re.compile(r"(^|\.)(encoder|visual|vision_\w+|audio_\w+)\.")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_BEYOND_CACHES = 256 << 20


def describe(model: Any, world: World) -> ModelFacts:
    engine, config = model.ds_engine, model.config.get_text_config(decoder=True)
    plan, on_gpu = engine.plan, world.device.type == "cuda"
    experts = next(filter(None, (getattr(config, name, None) for name in _EXPERT_COUNTS)), None)
    chosen = getattr(config, "num_experts_per_tok", None)
    active = chosen / experts if isinstance(experts, int) and isinstance(chosen, int) else 1
    step_bytes = sum(
        tensor.nbytes * (active if ".experts." in name else 1)
        for name, tensor in plan.tensors.items()
        if not (tensor.tied_to or tensor.is_table or _PROMPT_ONLY.search(name))
    )
    capacity = available_bytes(world.device, world.ranks_on_device) + plan.weight_bytes
    return ModelFacts(
        tp_size=plan.tp_size,
        weight_bytes=plan.weight_bytes,
        step_bytes=int(step_bytes),
        working_bytes=sum(working_bytes(model, plan, Workload.default_for(model), on_gpu)),
        capacity=min(capacity, parse_size(engine.settings.max_memory or capacity)),
        paged=engine.pager is not None,
        quantized=any(tensor.format for tensor in plan.tensors.values()),
    )


def memory_bandwidth(world: World) -> float:
    """Collective. A GPU's rated figure; on CPUs, what this rank reads while the others read too."""
    if world.device.type == "cuda":
        card = torch.cuda.get_device_properties(world.device)
        return 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8
    data = torch.ones(min(_BEYOND_CACHES, psutil.virtual_memory().available // (4 * world.ranks_on_host)) // 4)
    seconds = []
    for _ in range(3):
        world.channel.share(None)
        started = time.perf_counter()
        data.sum()
        seconds.append(time.perf_counter() - started)
    return data.nbytes / min(seconds)
