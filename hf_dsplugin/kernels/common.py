"""What the kernels share: overlapped launches, and the layout of the KV cache."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# A graph replays with fixed arguments, so the kernels find the cache through a table of int64 on the device: its
# capacity; for each token, its position and the address of its row's list of pages; then each layer's address. Rows
# can then come and go, and the cache grow, under a captured graph. A token with a negative position is padding.
# A layer is [KV heads of keys then of values, capacity, head width].


@cache
def _can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)


def overlap(tensor: Tensor) -> dict[str, Any]:
    """Launch options that let a kernel start while the one before it drains (programmatic dependent launch)."""
    return {"OVERLAP": True, "launch_pdl": True} if _can_overlap(tensor.device) else {"OVERLAP": False}


def has_large_tiles(device: torch.device) -> bool:
    """Whether a program may take 200 KB of shared memory, as on an H100. Many cards give it half of that."""
    return _can_overlap(device) and _shared_memory(device) > 200_000


@cache
def _shared_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Before this, a kernel may read only weights, and what was there before the previous kernel started."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def cache_layer(table, entry, like):
    """A layer's address, and the cache's capacity."""
    return tl.multiple_of(tl.load(table + entry).to(tl.pointer_type(like.dtype.element_ty)), 16), tl.load(table)


@triton.jit
def place_of(table, token):
    """A token's position, and its row's pages."""
    return tl.load(table + 1 + 2 * token).to(tl.int32), tl.load(table + 2 + 2 * token).to(tl.pointer_type(tl.int32))
