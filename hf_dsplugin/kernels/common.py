"""What the kernels share: overlapped launches, and the layout of the KV cache."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# A graph replays with fixed arguments, so the kernels find the cache through a table of int64 on the device:
# its length, its capacity, each row's first column, then each layer's address. A cache can then grow or be replaced
# under a captured graph. A layer is [rows, KV heads of keys then of values, capacity, head width].
LENGTH = tl.constexpr(0)
CAPACITY = tl.constexpr(1)
STARTS = tl.constexpr(2)


@cache
def _can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)


def overlap(tensor: Tensor) -> dict[str, Any]:
    """Launch options that let a kernel start while the one before it drains (programmatic dependent launch)."""
    return {"OVERLAP": True, "launch_pdl": True} if _can_overlap(tensor.device) else {"OVERLAP": False}


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Before this, a kernel may read weights and nothing else."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def cache_layer(table, slot, like):
    return tl.multiple_of(tl.load(table + slot).to(tl.pointer_type(like.dtype.element_ty)), 16)
