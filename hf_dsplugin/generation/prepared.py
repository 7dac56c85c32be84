"""What stock `generate` has made of the arguments by the time it starts to decode, and what the loop makes of that."""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import transformers
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    StoppingCriteriaList,
    StopStringCriteria,
)

_Penalty = transformers.RepetitionPenaltyLogitsProcessor
_MINIMUMS = (MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor)
# These treat each row by itself, and alike at every step.
_ROWWISE = (
    transformers.SuppressTokensLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.LogitNormalization,
)
# The loop or its kernels compute these themselves, or rely on what they do.
KNOWN_CALLABLES = (
    *(LogitsProcessorList, _Penalty, *_MINIMUMS, *_ROWWISE),
    *(StoppingCriteriaList, MaxLengthCriteria, EosTokenCriteria, StopStringCriteria),
)


def sets_a_length(processor_or_criterion: Any) -> bool:
    return type(processor_or_criterion) in (MaxLengthCriteria, *_MINIMUMS)


@dataclass
class Prepared:
    input_ids: Tensor
    attention_mask: Tensor | None
    config: GenerationConfig
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    pad_token: Tensor | None
    streamer: Any
    is_list: bool = False

    # Length and end of sequence are judged on the host, by every rank, from the tokens alone.

    @cached_property
    def lengths(self) -> list[MaxLengthCriteria]:
        return [criterion for criterion in self.criteria if type(criterion) is MaxLengthCriteria]

    @cached_property
    def eos(self) -> list[int]:
        ends = (criterion.eos_token_id for criterion in self.criteria if type(criterion) is EosTokenCriteria)
        return [token for tokens in ends for token in tokens.view(-1).tolist()]

    @cached_property
    def other_criteria(self) -> StoppingCriteriaList:
        return StoppingCriteriaList(c for c in self.criteria if type(c) not in (MaxLengthCriteria, EosTokenCriteria))

    @cached_property
    def pad(self) -> Tensor | None:
        """What a finished row gets. With none, it goes on until all are finished."""
        return self.pad_token if any(hasattr(criterion, "eos_token_id") for criterion in self.criteria) else None

    @cached_property
    def is_rowwise(self) -> bool:
        """Whether nothing can tell if a finished row is still computed, or if a row starts after the others."""
        together = self.config.num_return_sequences if self.is_list else len(self.input_ids)
        if self.config.return_dict_in_generate or (self.other_criteria and self.pad is None and together > 1):
            return False
        # The loop applies a minimum length first, and a penalty is all that may come before it.
        rest = [p for p in self.processors if type(p) is not _Penalty]
        while rest and type(rest[0]) in _MINIMUMS and rest[0].eos_token_id.view(-1).tolist() == self.eos:
            rest.pop(0)
        return (
            all(type(processor) in _ROWWISE for processor in rest)
            and (self.ignores_padding or all(length is None for length in self._unpenalized))
            and all(type(criterion) is StopStringCriteria for criterion in self.other_criteria)
        )

    @cached_property
    def other_processors(self) -> list[Any]:
        """Those that are left to the request's own rank."""
        if not self.is_rowwise:
            return list(self.processors)
        return [_Penalty(p.penalty) if type(p) is _Penalty else p for p in self.processors if type(p) not in _MINIMUMS]

    @cached_property
    def ignores_padding(self) -> bool:
        """Whether a repetition penalty does, as in newer releases of Transformers."""
        padding = [len(row) - len(prompt) for row, prompt in zip(self.padded, self.prompts, strict=True)]
        lengths = self._unpenalized
        return bool(lengths) and all(isinstance(each, Tensor) and each.tolist() == padding for each in lengths)

    @property
    def _unpenalized(self) -> list[Any]:
        return [processor.prompt_ignore_length for processor in self.processors if type(processor) is _Penalty]

    @cached_property
    def padded(self) -> list[list[int]]:
        return self.input_ids.tolist()

    @cached_property
    def prompts(self) -> list[list[int]]:
        if self.attention_mask is None:
            return self.padded
        starts = (self.attention_mask == 0).sum(1).tolist()
        return [row[start:] for row, start in zip(self.padded, starts, strict=True)]

    def most_tokens(self) -> list[int]:
        length = math.ceil(min(sys.maxsize // 2, *(c.max_length for c in self.lengths or [self.config])))
        return self._by_row(length, self.config.max_new_tokens is None)

    def least_tokens(self) -> list[int]:
        minimums = [p for p in self.processors if self.is_rowwise and type(p) in _MINIMUMS]
        lengths = (
            p.min_length if hasattr(p, "min_length") else p.prompt_length_to_skip + p.min_new_tokens for p in minimums
        )
        return self._by_row(max(lengths, default=0), self.config.min_new_tokens is None)

    def _by_row(self, length: int, counts_prompt: bool) -> list[int]:
        """New tokens up to this length. In a list, a row's padding does not count towards it."""
        width = self.input_ids.shape[1]
        return [length - (len(prompt) if self.is_list and counts_prompt else width) for prompt in self.prompts]
