"""One contender whose weights don't stay on the device: its rate, and the most memory that it takes there."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from hf_dsplugin import DSPlugin

from .loaders import Load, pretrained
from .memory import MB, HostPeak
from .timing import generate_seconds, random_prompts, timed


def _dsplugin(stock: Load, device: str, budget: int | None) -> PreTrainedModel:
    where = {"offload": "cpu"} if device == "cuda" else {"zero_stage": 3}
    return stock(ds_plugin=DSPlugin(tp_size=1, max_memory=budget, **where))


def _unsharded(stock: Load, device: str, budget: int | None) -> PreTrainedModel:
    return stock(ds_plugin=DSPlugin(tp_size=1))


def _accelerate(stock: Load, device: str, budget: int | None) -> PreTrainedModel:
    return stock(device_map="auto", max_memory={0: budget, "cpu": "1000GiB"})


def _fsdp2(stock: Load, device: str, budget: int | None) -> PreTrainedModel:
    from torch.distributed.fsdp import fully_shard

    model, mesh = stock(), dist.init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def _deepspeed(stock: Load, device: str, budget: int | None) -> PreTrainedModel:
    os.environ.update(DS_ACCELERATOR=device, LOCAL_SIZE=str(dist.get_world_size()))
    os.environ.setdefault("LOCAL_RANK", "0")
    import deepspeed

    model = stock(device_map=device)
    zero = {"stage": 3, "stage3_prefetch_bucket_size": 500_000_000}
    if device == "cuda":
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    config["bf16"] = {"enabled": model.dtype == torch.bfloat16}
    return deepspeed.initialize(model=model, config=config)[0].module.eval()


_LOADERS = {
    "dsplugin": _dsplugin,
    "unsharded": _unsharded,
    "accelerate": _accelerate,
    "fsdp2": _fsdp2,
    "deepspeed": _deepspeed,
}


def _link_bytes_a_second() -> float:
    """Of a plain copy from pinned memory: the limit, which differs from host to host."""
    source = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")
    return source.nbytes / min(timed(lambda: target.copy_(source))[1] for _ in range(5))


def run(
    library: str,
    path: str,
    device: str,
    dtype: str,
    quantization: str | None,
    budget: int | None,
    batches: list[int],
    prompt_tokens: int,
    new_tokens: int,
) -> Iterator[dict]:
    on_gpu, stock = device == "cuda", pretrained(path, dtype, quantization)
    if on_gpu:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group("gloo")
    with contextlib.nullcontext() if on_gpu else HostPeak() as host:
        model, seconds = timed(lambda: _LOADERS[library](stock, device, budget))
        yield {"load s": seconds}
        if on_gpu and library == "deepspeed":
            torch.cuda.reset_peak_memory_stats()  # it starts from the whole model, which no budget would allow
        prompts = [random_prompts(model, batch, prompt_tokens, seed=dist.get_rank()).to(device) for batch in batches]
        for batch in prompts:  # a warm-up at every length, since cuDNN's attention plans for each
            generate_seconds(model, batch, new_tokens)
    for batch in prompts:  # without the memory sampler, which would take its time from the ranks' own cores
        yield {f"batch {len(batch)} tokens/s": len(batch) * new_tokens / generate_seconds(model, batch, new_tokens)}
    yield {"peak MB": (torch.cuda.max_memory_allocated() if on_gpu else host.bytes) / MB}
    if on_gpu:
        yield {"link GB/s": _link_bytes_a_second() / 1e9}
    dist.destroy_process_group()
