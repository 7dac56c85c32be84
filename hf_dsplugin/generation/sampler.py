"""From logits to a token: the processors, then `argmax` or a draw."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_dsplugin.kernels.fallback import attempt

INVALID = -1  # in the place of a token

# What one kernel can do, in this order.
_FUSABLE = {
    RepetitionPenaltyLogitsProcessor: "penalty",
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}
_MAX_FUSED_TOP_K = 1024  # past this, sorting is faster
_DEFAULTS = {"filter_value": -math.inf, "min_tokens_to_keep": 1}

Noise = Callable[[Tensor], Tensor]  # exponential, in the shape of these scores


def _is_fusable(processor: Any) -> bool:
    has_defaults = all(getattr(processor, name, value) == value for name, value in _DEFAULTS.items())
    has_defaults &= getattr(processor, "prompt_ignore_length", None) is None
    return type(processor) in _FUSABLE and has_defaults and getattr(processor, "top_k", 0) <= _MAX_FUSED_TOP_K


class Sampler:
    """Draws the token that `torch.multinomial` would, which answers NaN by wrecking the CUDA context."""

    def __init__(self, processors: Sequence[Any], samples: bool, keeps_scores: bool) -> None:
        self._processors, self._samples = list(processors), samples
        self.scores: tuple[Tensor, ...] | None = () if keeps_scores else None
        self._last: list[Any] = []  # the processors at the end that a draw can take a shortcut through
        for kind in reversed(_FUSABLE) if samples and not keeps_scores else ():
            if self._processors and type(self._processors[-1]) is kind and _is_fusable(self._processors[-1]):
                self._last.insert(0, self._processors.pop())
        self._settings = {_FUSABLE[type(p)]: getattr(p, _FUSABLE[type(p)]) for p in self._last}
        self.has_kernels = False

    def pick(self, ids: Any, logits: Tensor, noise: Noise) -> Tensor:
        scores = logits
        if self._processors or self.scores is not None:
            scores = _apply(self._processors, ids, logits.to(torch.float32, copy=True))
        if self.scores is not None:
            self.scores += (scores,)
        if not self._samples:
            return scores.argmax(-1)
        draws = noise(scores)
        if self.has_kernels and scores.stride(1) == 1:
            tokens = attempt("sampling", scores, partial(self._pick_in_kernels, ids, scores, draws))
            if tokens is not None:
                return tokens
        if scores.is_cpu and "top_k" in self._settings:  # what follows top-k need not sort the whole vocabulary
            after = list(self._settings).index("top_k") + 1
            scores = _apply(self._last[:after], ids, scores.float())
            columns = (scores != -math.inf).any(0).index_fill_(0, torch.tensor(0), True).nonzero()[:, 0]
            tokens = _race(_apply(self._last[after:], ids, scores[:, columns]), draws[:, columns])
            return torch.where(tokens == INVALID, tokens, columns[tokens])
        scores = _apply(self._last, ids, scores.float())
        return _race(scores, draws)

    def _pick_in_kernels(self, ids: Any, scores: Tensor, draws: Tensor) -> Tensor:
        from hf_dsplugin.kernels.sampling import sample

        seen = torch.zeros_like(scores, dtype=torch.uint8).scatter_(1, ids, 1) if "penalty" in self._settings else None
        return sample(scores, draws, seen, **self._settings)


def _apply(processors: Sequence[Any], ids: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:
        scores = processor(ids, scores)
    return scores


def _race(scores: Tensor, noise: Tensor) -> Tensor:
    best, tokens = scores.softmax(-1).div_(noise).max(-1)
    return tokens.masked_fill_(best.isnan(), INVALID)
