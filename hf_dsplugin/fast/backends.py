"""PyTorch backends that are slower than the alternative when decoding, and are switched off meanwhile."""

import contextlib
from collections.abc import Callable, Iterator

import torch


@contextlib.contextmanager
def switched_off(enabled: bool, switch: Callable[[bool], None]) -> Iterator[None]:
    switch(False)
    try:
        yield
    finally:
        if enabled:  # the switch is global: never "restore" what another thread has turned off for a moment
            switch(True)


def without_onednn() -> contextlib.AbstractContextManager[None]:
    """For a single row, PyTorch's own 16-bit GEMV takes 60% of oneDNN's time."""
    return switched_off(bool(torch.backends.mkldnn.enabled), lambda on: setattr(torch.backends.mkldnn, "enabled", on))


def without_cudnn_attention() -> contextlib.AbstractContextManager[None]:
    """cuDNN builds a plan for each new number of keys, which takes longer than a whole step."""
    return switched_off(torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.enable_cudnn_sdp)
