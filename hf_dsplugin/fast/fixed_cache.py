"""A cache at fixed addresses, for a graph, that keeps one of Transformers' growing caches up to date."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer
from transformers.generation import GenerateDecoderOnlyOutput

# Transformers renamed it between the releases that we support.
CACHE_FIELD = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


def _parts(cache: Any) -> list[Any]:
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]


def is_plain(cache: Any) -> bool:
    """Whether it holds keys and values, and nothing else."""
    return all(
        type(part) is DynamicCache
        and not part.offloading
        and part.layers
        and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized for layer in part.layers
        )
        for part in _parts(cache)
    )


class _FixedLayer(StaticLayer):
    """Has a column for every position, also with a sliding window: the mask applies that."""

    def __init__(self, like: Any, columns: int, position: Tensor) -> None:
        super().__init__(columns)
        self.keys, self.values = (p.new_zeros(*p.shape[:2], columns, p.shape[3]) for p in (like.keys, like.values))
        self.cumulative_length, self.is_sliding, self.is_initialized = position, like.is_sliding, True
        self.dtype, self.device = like.keys.dtype, like.keys.device

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        position = self.cumulative_length.view(1)
        return self.keys.index_copy_(2, position, keys), self.values.index_copy_(2, position, values)


class FixedCache:
    def __init__(self, growing: Any, columns: int) -> None:
        self._growing, *crossed = _parts(growing)
        self._columns, layers = columns, self._growing.layers
        self._position = torch.zeros((), dtype=torch.long, device=layers[0].keys.device)
        self._layers = [_FixedLayer(layer, columns, self._position) for layer in layers]
        self._views: list[Tensor | None] = [None] * len(layers)  # the keys that each growing layer was last given
        self.cache = Cache(layers=self._layers)
        self._crossed = [(layer, layer.keys, layer.values) for part in crossed for layer in part.layers]
        if crossed:
            self.cache = EncoderDecoderCache(self.cache, *crossed)

    def has_room(self) -> bool:
        return self._growing.get_seq_length() < self._columns

    def catch_up(self) -> int:
        """Takes over what has happened to the growing cache, such as a new order of beams. Gives its length."""
        length = self._growing.get_seq_length()
        self._position.fill_(length)
        for growing, fixed, view in zip(self._growing.layers, self._layers, self._views, strict=True):
            if growing.keys is not view:
                columns = slice(length - growing.keys.shape[2], length)
                fixed.keys[:, :, columns], fixed.values[:, :, columns] = growing.keys, growing.values
        for layer, keys, values in self._crossed:
            if layer.keys is not keys:
                layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
        return length

    def publish(self) -> None:
        """Shows the growing cache the step that the graph has made."""
        length = self._growing.get_seq_length() + 1
        for index, (growing, fixed) in enumerate(zip(self._growing.layers, self._layers, strict=True)):
            count = length
            if growing.is_sliding:
                growing.cumulative_length, count = length, min(growing.keys.shape[2] + 1, growing.sliding_window - 1)
            growing.keys = self._views[index] = fixed.keys.narrow(2, length - count, count)
            growing.values = fixed.values.narrow(2, length - count, count)
