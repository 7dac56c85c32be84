"""A rank's own request in the decoding loop: its processors, sampling, stopping criteria and streamer."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    StoppingCriteriaList,
)

from hf_dsplugin.errors import RequestError
from hf_dsplugin.sharding.layers import check_token_ids

STOP, INVALID = 1, 2  # flags that travel with a chosen token


@dataclass
class Prepared:
    """What stock `generate` has made of the arguments by the time it starts to decode."""

    input_ids: Tensor
    attention_mask: Tensor | None
    config: GenerationConfig
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    pad_token: Tensor | None
    streamer: Any


class Chooser:
    """Does what Transformers' own sampling loop does between two forwards, without waiting for the device."""

    def __init__(self, prepared: Prepared, vocab_size: int) -> None:
        self.sequences = prepared.input_ids
        self.config, self._streamer, self._vocab_size = prepared.config, prepared.streamer, vocab_size
        returns = self.config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returns and self.config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returns and self.config.output_logits else None

        # Length and end of sequence are judged on the host, by every rank, from the tokens alone.
        self._lengths = [c for c in prepared.criteria if type(c) is MaxLengthCriteria]
        ends = [c for c in prepared.criteria if type(c) is EosTokenCriteria]
        self.max_length = math.ceil(min(sys.maxsize // 2, *(c.max_length for c in self._lengths or [self.config])))
        self.eos = [token for criterion in ends for token in criterion.eos_token_id.view(-1).tolist()]
        judged = (MaxLengthCriteria, EosTokenCriteria)
        self._criteria = StoppingCriteriaList(c for c in prepared.criteria if type(c) not in judged)
        pads = any(hasattr(criterion, "eos_token_id") for criterion in prepared.criteria)
        self._pad = prepared.pad_token if pads else None
        self._finished: Tensor | None = None  # once any row is
        self._finished_on_host: list[bool] = []
        self._processors = [_lean(processor, vocab_size) for processor in prepared.processors]

    def choose(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary] -> each row's token, and below it its flags, if any can be set: [1 or 2, rows]"""
        scores = logits
        if self._processors or self.config.do_sample or self.scores is not None or self.logits is not None:
            scores = logits.to(torch.float32, copy=True)
        if self.logits is not None:
            self.logits += (scores.clone(),)
        for processor in self._processors:
            scores = processor(self.sequences, scores)
        if self.scores is not None:
            self.scores += (scores,)

        flags = None
        if self.config.do_sample:
            # `torch.multinomial` draws the same token in the same way, but answers NaN by wrecking the CUDA context.
            probabilities = scores.softmax(-1)
            best, tokens = probabilities.div_(torch.empty_like(probabilities).exponential_()).max(-1)
            flags = best.isnan() * INVALID
        else:
            tokens = scores.argmax(-1)
        if self._finished is not None:
            tokens = torch.where(self._finished, self._pad, tokens)  # type: ignore[arg-type]
        if self._criteria:
            stops = self._criteria(torch.cat([self.sequences, tokens[:, None]], dim=1), self.scores) * STOP
            flags = stops if flags is None else flags | stops
        return tokens[None] if flags is None else torch.stack([tokens, flags])

    def commit(self, tokens: Tensor, on_host: list[int], flags: list[int], finished: list[bool]) -> None:
        """Takes the group's decision for this step."""
        if any(flag & INVALID for flag in flags):
            raise RequestError("Can't sample: the scores hold NaN or inf, or the processors left no token.")
        self.sequences = torch.cat([self.sequences, tokens[:, None]], dim=1)
        if self._streamer is not None:
            self._streamer.put(torch.tensor(on_host))
        if all(finished):
            for criterion in self._lengths:
                criterion(self.sequences[:, :-1], self.scores)  # it warns of a sequence past the model's limit
            if self._streamer is not None:
                self._streamer.end()
        elif self._pad is not None and any(finished) and finished != self._finished_on_host:
            if self._finished is None:
                check_token_ids(self._pad, self._vocab_size)
            self._finished_on_host = list(finished)
            self._finished = torch.tensor(finished).to(tokens.device, non_blocking=True)


def _lean(processor: Any, vocab_size: int) -> Any:
    """The minimum-length processors take six kernels a step to mask a token or two. This takes one."""
    if type(processor) is MinLengthLogitsProcessor:
        until = processor.min_length
    elif type(processor) is MinNewTokensLengthLogitsProcessor:
        until = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return processor
    ends = processor.eos_token_id.view(-1)
    ends = ends[(ends >= 0) & (ends < vocab_size)]
    return lambda ids, scores: (
        scores.index_fill(1, ends.to(scores.device), -math.inf) if ids.shape[1] < until else scores
    )
