"""Two ways to advance a left-padded batch a token at a time: the fused decoder, and the model's own forward."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from hf_dsplugin.fast.backends import without_onednn
from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.fast.graphs import StepGraphs
from hf_dsplugin.sharding.workspace import PREFILL_TOKENS

# Transformers renamed it between the releases that we support.
CACHE_FIELD = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


class Stepper(Protocol):
    runs_ahead: bool  # whether `step` returns long before the device has done it

    def start(self, ids: Tensor, starts: Sequence[int], max_length: int) -> Tensor:
        """[rows, tokens] -> logits, [rows, vocabulary]. `starts` is each row's padding."""

    def step(self, tokens: Tensor) -> Tensor:
        """[rows] -> logits"""

    def keep(self, rows: Sequence[int]) -> None:
        """Goes on with these rows, which may repeat."""

    def keys_and_values(self) -> list[tuple[Tensor, Tensor]]:
        """By layer: [rows, this rank's KV heads, columns, width]."""


class FusedStepper:
    def __init__(self, decoder: Decoder, graphs: StepGraphs | None) -> None:
        self._decoder, self._graphs = decoder, graphs
        self.runs_ahead = graphs is not None
        self._table: Tensor

    @torch.inference_mode()
    def start(self, ids: Tensor, starts: Sequence[int], max_length: int) -> Tensor:
        self._cache = self._decoder.new_cache(starts, max_length)
        self._cache.reserve(ids.shape[1])
        self._publish()
        for piece in ids.split(max(1, PREFILL_TOKENS // len(ids)), dim=1):
            logits = self._decoder.forward(piece, self._cache, self._table)
            self._cache.length += piece.shape[1]
        return logits

    @torch.inference_mode()
    def step(self, tokens: Tensor) -> Tensor:
        if self._cache.reserve(1):
            self._publish()
        if self._graphs:
            logits, self._table = self._graphs.step(tokens, self._cache, self._table)
        else:
            with without_onednn() if len(tokens) == 1 else contextlib.nullcontext():
                logits = self._decoder.forward(tokens[:, None], self._cache, self._table)
        self._cache.length += 1
        return logits

    @torch.inference_mode()
    def keep(self, rows: Sequence[int]) -> None:
        self._cache.keep(rows)
        self._publish()

    def keys_and_values(self) -> list[tuple[Tensor, Tensor]]:
        halves = (layer[:, :, : self._cache.length].chunk(2, dim=1) for layer in self._cache.layers)
        return [(keys, values) for keys, values in halves]

    def _publish(self) -> None:
        self._table = self._cache.table().to(self._decoder.embedding.device, non_blocking=True)


class OwnStepper:
    runs_ahead = False

    def __init__(self, model: Any) -> None:
        self._model = model

    def start(self, ids: Tensor, starts: Sequence[int], max_length: int) -> Tensor:
        self._cache = DynamicCache()  # with no config it keeps every column, also those outside a sliding window
        self._starts, self._padded = torch.tensor(starts, device=ids.device)[:, None], any(starts)
        self._length = 0
        return self._forward(ids)

    def step(self, tokens: Tensor) -> Tensor:
        return self._forward(tokens[:, None])

    def keep(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, device=self._starts.device)
        self._cache.batch_select_indices(index)
        self._starts = self._starts[index]

    def keys_and_values(self) -> list[tuple[Tensor, Tensor]]:
        return [(layer.keys, layer.values) for layer in self._cache.layers]

    def _forward(self, ids: Tensor) -> Tensor:
        self._length += ids.shape[1]
        positions = torch.arange(self._length, device=ids.device) - self._starts
        mask = (positions >= 0).long() if self._padded else None
        cache = {CACHE_FIELD: self._cache}
        position_ids = positions[:, -ids.shape[1] :].clamp(min=0)
        output = self._model(
            ids, mask, position_ids=position_ids, use_cache=True, logits_to_keep=1, return_dict=True, **cache
        )
        return output.logits[:, -1]
