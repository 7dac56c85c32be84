"""What the kernels share: the card's limits, how they are launched, and the layout of the KV cache."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch
import triton
import triton.language as tl
from torch import Tensor

P = ParamSpec("P")

# A graph replays with fixed arguments, so the kernels find the cache through a table of int64 on the device: its
# capacity; for each token, its position and the address of its row's list of pages; then each layer's address. Rows
# can then come and go, and the cache grow, under a captured graph. A token with a negative position is padding.
# A layer is [KV heads of keys then of values, capacity, head width].


class Card(NamedTuple):
    """What a launch depends on."""

    architecture: int  # 90 for sm_90; 0 for Triton's interpreter, and for AMD's cards
    shared_memory: int  # the most bytes that a program may take
    multiprocessors: int


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(0, 0, 8)
    facts: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(0, 0, facts.multi_processor_count)
    return Card(10 * facts.major + facts.minor, facts.shared_memory_per_block_optin, facts.multi_processor_count)


def launcher(launch: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Goes on every function that starts kernels. Triton launches on the thread's device, whatever the tensors' is."""

    @wraps(launch)
    def on_its_device(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        with torch.cuda.device_of(first):
            return launch(first, *args, **kwargs)

    return on_its_device


def overlap(tensor: Tensor) -> dict[str, Any]:
    """Launch options that let a kernel start while the one before it drains (programmatic dependent launch)."""
    return {"OVERLAP": True, "launch_pdl": True} if card_of(tensor.device).architecture >= 90 else {"OVERLAP": False}


def has_large_tiles(device: torch.device) -> bool:
    """Whether a program may take 200 KB of shared memory, as on an H100. Many cards give it half of that."""
    return card_of(device).shared_memory > 200_000


def has_fast_dot(device: torch.device) -> bool:
    """Whether `tl.dot` runs on tensor cores. Below sm_80 Triton uses none, though cuBLAS and SDPA do."""
    return not 0 < card_of(device).architecture < 80


def runs_ptx(device: torch.device) -> bool:
    return card_of(device).architecture > 0


def multiprocessors(device: torch.device) -> int:
    return card_of(device).multiprocessors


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
