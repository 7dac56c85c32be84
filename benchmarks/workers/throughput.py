"""One contender: its load, its first call, and then some cells of the grid."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..contenders import CONTENDERS
from .cells import Cells
from .loaders import loader
from .memory import MB, HostPeak
from .timing import timed


def run(
    name: str,
    path: str,
    device: str,
    dtype: str,
    cells: list[str],
    folder: str,
    prompt_tokens: int,
    new_tokens: int,
    repeats: int,
    is_sparse: bool = False,
) -> Iterator[dict]:
    contender = CONTENDERS[name]
    load = loader(contender.library, path, device, dtype, contender.quantization)
    with HostPeak() as host:
        model, seconds = timed(load)
    if is_sparse:
        _randomize(model)
    else:
        yield {"load s": seconds, "host peak MB": host.bytes / MB, "share MB": _share(model) / MB}

    bench = Cells(model, contender, Path(folder), prompt_tokens, new_tokens, repeats)
    for cell in cells:
        kind, *sizes = cell.split("-")
        yield getattr(bench, kind)(*map(int, sizes))

    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


@torch.no_grad()
def _randomize(model: PreTrainedModel) -> None:
    """A checkpoint of holes reads as zeros, on which a GPU runs faster than on real weights.

    The values are small beside the embedding: otherwise 80 random layers amplify rounding until the check fails.
    """
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.dtype == torch.int8:
            tensor.random_(-127, 128)
        elif name.endswith("SCB"):
            tensor.fill_(0.01)
        elif name.endswith("weight"):
            tensor.normal_(float("norm" in name), 1.0 if "embed" in name else 0.02)


def _share(model: PreTrainedModel) -> int:
    """The bytes that this rank holds. Transformers' footprint counts a DTensor at its global size."""
    split = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
    elsewhere = sum((weight.numel() - weight.to_local().numel()) * weight.element_size() for weight in split)
    return model.get_memory_footprint() - elsewhere
