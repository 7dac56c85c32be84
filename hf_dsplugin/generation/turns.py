"""A request that can't join a batch: every rank runs stock Transformers on it, while its owner makes the decisions."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteriaList,
    cache_utils,
    modeling_outputs,
)
from transformers.generation import SynthIDTextWatermarkingConfig, WatermarkingConfig
from transformers.generation.streamers import BaseStreamer

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import DisagreementError, UnsupportedError
from hf_dsplugin.generation.heads import caches_in
from hf_dsplugin.sharding.scope import Scope, entering, set_scope

_PORTABLE = [
    GenerationConfig,
    SynthIDTextWatermarkingConfig,
    WatermarkingConfig,
    *(
        value
        for name, value in vars(cache_utils).items()
        if isinstance(value, type) and value.__module__ == cache_utils.__name__ and "Quantized" not in name
    ),
]


def pack(arguments: dict[str, Any]) -> bytes:
    """Tensors, plain data, generation configs and caches. Anything else is refused by name."""
    # Such as `encoder_outputs`. A safe load can't rebuild a subclass of dict.
    outputs = {
        name: type(value).__name__
        for name, value in arguments["kwargs"].items()
        if type(value).__module__ == modeling_outputs.__name__
    }
    kwargs = {name: dict(value) if name in outputs else value for name, value in arguments["kwargs"].items()}
    try:
        return _dumps((arguments | {"kwargs": kwargs}, outputs))
    except (pickle.PickleError, TypeError, AttributeError) as error:
        reason = str(error)
    for name, value in kwargs.items():
        try:
            _dumps(value)
        except (pickle.PickleError, TypeError, AttributeError):
            reason = f"`{name}` ({type(value).__name__})"
            break
    raise UnsupportedError(f"{reason} can't be sent to other ranks, so it needs the same call on all of a TP group.")


def _dumps(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    buffer.seek(0)
    with torch.serialization.safe_globals(_PORTABLE):
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
            raise pickle.PicklingError(", ".join(unsafe))
    return buffer.getvalue()


def unpack(payload: bytes, device: torch.device) -> dict[str, Any]:
    with torch.serialization.safe_globals(_PORTABLE):
        arguments, outputs = torch.load(io.BytesIO(payload), map_location=device, weights_only=True)
    for name, kind in outputs.items():
        arguments["kwargs"][name] = getattr(modeling_outputs, kind)(**arguments["kwargs"][name])
    for cache in caches_in(arguments["kwargs"].values()):
        for layer in cache.layers:
            layer.device = device  # it recorded the sender's
    return dict(arguments)


@dataclass
class Turn:
    """Keeps the ranks' copies of one stock `generate` on the same course."""

    group: Group
    members: list[int]  # the ranks that made the request
    has_own_processors: bool

    @property
    def is_member(self) -> bool:
        return self.group.rank in self.members

    def guard_processors(self, processors: LogitsProcessorList, config: GenerationConfig) -> LogitsProcessorList:
        shared = int(config.guidance_scale not in (None, 1))  # guidance comes first, and runs the model on every rank
        return LogitsProcessorList([*processors[:shared], _Before(self), *processors[shared:], _After(self)])

    def guard_criteria(self, criteria: StoppingCriteriaList) -> StoppingCriteriaList:
        return _GroupCriteria(criteria, self)

    def guard_streamer(self, streamer: Any) -> BaseStreamer:
        return _PrivateStreamer(streamer, self.group)


class _Before(LogitsProcessor):
    def __init__(self, turn: Turn) -> None:
        self._group = turn.group

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._group.settle()  # sampling from an aborted collective's garbage would wreck the CUDA context
        set_scope(self._group, Scope.PRIVATE)
        return scores


class _After(LogitsProcessor):
    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        turn, group = self._turn, self._turn.group
        set_scope(group, Scope.SHARED)
        if not turn.has_own_processors:
            return scores
        owners = group.all_gather(scores)[turn.members[0]]
        group.settle()
        if turn.is_member and not torch.allclose(scores, owners, rtol=1e-4, atol=1e-4, equal_nan=True):
            raise DisagreementError(
                "These ranks pass logits processors that look the same but give different scores. "
                "Keep what differs in an attribute of the processor."
            )
        return owners


class _GroupCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, turn: Turn) -> None:
        super().__init__(criteria)
        self._turn = turn

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        turn, group = self._turn, self._turn.group
        stops = torch.zeros_like(input_ids[:, -1])
        if turn.is_member:
            with entering(group, Scope.PRIVATE):
                stops = super().__call__(input_ids, scores, **kwargs)
        everyone = group.all_gather(torch.stack([stops.long(), input_ids[:, -1].long()]))
        group.settle()
        if not (everyone[:, 1] == input_ids[:, -1]).all():
            raise DisagreementError(
                "The ranks chose different tokens for one request: their devices round or draw differently."
            )
        return everyone[:, 0].any(0)


class _PrivateStreamer(BaseStreamer):
    def __init__(self, streamer: Any, group: Group) -> None:
        self._streamer, self._group = streamer, group

    def put(self, value: Tensor) -> None:
        with entering(self._group, Scope.PRIVATE):
            self._streamer.put(value)

    def end(self) -> None:
        with entering(self._group, Scope.PRIVATE):
            self._streamer.end()
