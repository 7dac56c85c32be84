"""Whole training steps, under the plugin's ZeRO-3 or under FSDP2 with a unit for each layer."""

import contextlib
from collections.abc import Iterator
from statistics import median

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from hf_dsplugin import DSPlugin

from .memory import MB, HostPeak
from .timing import random_prompts, timed


def prepared(name: str, path: str, dtype: str) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    plugin = DSPlugin(1, zero_stage=3)
    device = plugin.world().device  # it also lets FSDP2's ranks share a GPU
    if name == "dsplugin":
        model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, ds_plugin=plugin)
        return Accelerator(ds_plugin=plugin).prepare(model.train(), torch.optim.AdamW(model.parameters(), fused=True))
    model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype).train()
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def run(name: str, path: str, dtype: str, rows: int, tokens: int, repeats: int) -> Iterator[dict]:
    on_gpu = DSPlugin().world().device.type == "cuda"
    with contextlib.nullcontext() if on_gpu else HostPeak() as host:
        model, optimizer = prepared(name, path, dtype)
        ids = random_prompts(model, rows, tokens, seed=dist.get_rank())

        def step() -> float:
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        step()
        if host:  # the load doesn't count
            host.bytes = 0
        else:
            torch.cuda.reset_peak_memory_stats()
        losses, seconds = zip(*(timed(step) for _ in range(repeats)), strict=True)
    peak = host.bytes if host else torch.cuda.max_memory_allocated()
    yield {"seconds a step": median(seconds), "peak MB": peak / MB, "last loss": losses[-1]}
