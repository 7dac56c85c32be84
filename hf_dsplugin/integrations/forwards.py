"""Puts the forwards of Transformers' models on the timeline. A hook would keep a model off the fast path."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_dsplugin.distributed import timeline

_INPUTS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_inside: ContextVar[bool] = ContextVar("inside a forward", default=False)


@contextlib.contextmanager
def marking_forwards() -> Iterator[set[str]]:
    """A forward over one token of each sequence is decoding, and any other is prefill. Gives those that it has seen."""
    seen: set[str] = set()

    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _inside.get() or _is_capturing():
            return nn.Module.__call__(model, *args, **kwargs)
        candidates = (*map(kwargs.get, _INPUTS), *args, *kwargs.values())
        rows, width = next((x.shape[:2] for x in candidates if isinstance(x, Tensor) and x.ndim > 1), (0, 0))
        phase: timeline.Phase = "decode" if width == 1 else "prefill"
        seen.add(phase)
        token = _inside.set(True)
        try:
            with timeline.phase(phase, model):
                timeline.mark(phase, rows)
                return nn.Module.__call__(model, *args, **kwargs)
        finally:
            _inside.reset(token)

    PreTrainedModel.__call__ = call
    try:
        yield seen
    finally:
        del PreTrainedModel.__call__


def _is_capturing() -> bool:
    """Such a forward computes nothing. Its replays are marked."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
