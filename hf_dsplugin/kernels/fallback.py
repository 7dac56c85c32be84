"""Carries on without a kernel that can't run: there may be no Triton, no C compiler for it, or no room on the card.

This file does not import Triton, and whoever uses it imports the kernel inside the attempt.
"""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

logger = logging.getLogger("hf_dsplugin")

T = TypeVar("T")

_failed: set[tuple[str, torch.device, torch.dtype]] = set()


def attempt(work: str, like: Tensor, launch: Callable[[], T]) -> T | None:
    """What `launch` gives, or None if the caller must do the work in PyTorch. Only for work with no collective in it.

    A failure is logged once, and stands for this work on tensors of this device and dtype.
    """
    if (key := (work, like.device, like.dtype)) in _failed:
        return None
    try:
        return launch()
    except torch.OutOfMemoryError:
        raise
    except Exception as cause:
        _failed.add(key)
        logger.warning(f"Using PyTorch for {work}: its Triton kernel can't run here ({describe(cause)}).")
        return None


def describe(cause: Exception) -> str:
    """In one line. A compiler's error starts with the source, and ends with what is wrong."""
    lines = str(cause).strip().splitlines() or [""]
    return f"{type(cause).__name__}: {lines[-1].strip().rstrip('.')}"


def why_no_kernels(device: torch.device) -> str | None:
    """Compiles and launches two kernels, and says what went wrong."""
    try:
        from hf_dsplugin.kernels.gemv import gemv
        from hf_dsplugin.kernels.matmul import matmul

        x = torch.full((128, 256), 1 / 256, dtype=torch.float16, device=device)
        weight, scales = x.new_full((64, 256), 127, dtype=torch.int8), x.new_ones(64, dtype=torch.float32)
        products = torch.cat([gemv(x[:1], weight, scales), matmul(x, weight, scales, None)])
        return None if (products - 1).abs().max() < 0.01 else "they give wrong values"
    except Exception as cause:
        return describe(cause)
