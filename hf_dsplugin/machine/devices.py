"""CUDA's current device belongs to a thread, and a new thread starts on the first card whatever the model is on."""

import contextlib
from typing import Any

import torch


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes it this thread's current device for a block."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
