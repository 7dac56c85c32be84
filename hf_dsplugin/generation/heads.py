"""Caches and attention weights, split by head inside a call and whole, as stock has them, outside it."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from transformers import Cache, EncoderDecoderCache, QuantizedCache
from transformers.utils import ModelOutput

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.collectives import joined
from hf_dsplugin.sharding.plan import Plan
from hf_dsplugin.sharding.shard import Shard, split_heads
from hf_dsplugin.sharding.units import Attention


def caches_in(values: Iterable[Any]) -> list[Any]:
    found: dict[int, Cache] = {}
    for value in values:
        is_pair = isinstance(value, EncoderDecoderCache)
        for cache in (value.self_attention_cache, value.cross_attention_cache) if is_pair else (value,):
            if isinstance(cache, QuantizedCache):
                raise UnsupportedError("A model with tp_size > 1 can't take or return a quantized cache.")
            if isinstance(cache, Cache):
                found[id(cache)] = cache
    return list(found.values())


class Heads:
    def __init__(self, plan: Plan, group: Group) -> None:
        self._plan, self._group = plan, group
        self._by_layer = {attention.layer: attention for attention in plan.attention}  # a decoder's come last
        self._queries = {shard.widths: shard for a in plan.attention for shard in self._shards(a)[1:]}

    def join_kv(self, tensor: Tensor) -> Tensor:
        """Collective. [rows, this rank's KV heads, ...] -> [rows, all KV heads, ...]"""
        return self._join(tensor, self._shards(self._plan.attention[-1])[0]) if self._plan.attention else tensor

    def around(self, call: Callable[[], Any], arguments: Iterable[Any]) -> Any:
        """Collective. Runs `call` with this rank's heads of the caches in `arguments`, and completes its caches."""
        caches = caches_in(arguments)
        before = [(cache, [(layer, dict(vars(layer))) for layer in cache.layers]) for cache in caches]
        try:
            for layer, shards in self._split_layers(caches):
                if shard := next((shard for shard in shards if shard.shape[0] == layer.keys.shape[1]), None):
                    layer.keys, layer.values = shard.cut(layer.keys, 1), shard.cut(layer.values, 1)
            output = call()
            self._join_caches(caches_in([*caches, *(output.values() if isinstance(output, ModelOutput) else ())]))
            return output
        except BaseException:
            for cache, layers in before:  # a failed call must not leave the caller a slice
                cache.layers[:] = [layer for layer, _ in layers]
                for layer, state in layers:
                    layer.__dict__ = state
            raise

    def with_own_mask(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A caller may give each head a mask of its own."""
        mask, last = kwargs.get("attention_mask"), self._plan.attention[-1] if self._plan.attention else None
        is_by_head = last and isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] == last.heads
        if not (last and is_by_head) or "attention_mask" in last.arguments:
            return kwargs
        return kwargs | {"attention_mask": self._shards(last)[1].cut(kwargs["attention_mask"], 1)}

    def join_attentions(self, output: Any) -> Any:
        """Collective. Those of an attention that isn't split by heads are told by their sizes, and left alone."""
        for name, weights in list(output.items()) if isinstance(output, ModelOutput) else ():
            if name.endswith("attentions") and isinstance(weights, tuple | list) and weights:
                sizes = self._sizes([each.shape[1] if isinstance(each, Tensor) else 0 for each in weights])
                output[name] = type(weights)(
                    joined(self._group, each, self._queries[size], 1) if size in self._queries else each
                    for each, size in zip(weights, sizes, strict=True)
                )
        return output

    def _shards(self, attention: Attention) -> tuple[Shard, Shard]:
        """Of the KV heads, and of the query heads: some families repeat the former before they cache them."""
        queries, keys = split_heads(attention.heads, attention.kv_heads, self._group.size)
        rank = self._group.rank
        return Shard((attention.kv_heads,), 0, (keys,), rank), Shard((attention.heads,), 0, (queries,), rank)

    def _split_layers(self, caches: list[Cache]) -> list[tuple[Any, tuple[Shard, Shard]]]:
        """Not the states of recurrent layers, nor a latent that all heads share."""
        found = []
        for cache in caches if self._plan.attention else ():
            for index, layer in enumerate(cache.layers):
                last = self._plan.attention[-1]  # also for the further entries of a model that loops over its layers
                attention = last if last.layer is None or index > last.layer else self._by_layer.get(index)
                values = getattr(layer, "values", None)
                if attention and isinstance(values, Tensor) and values.ndim == 4 and values.shape[3] == attention.width:
                    found.append((layer, self._shards(attention)))
        return found

    def _join_caches(self, caches: list[Cache]) -> None:
        layers = self._split_layers(caches)
        for (layer, shards), sizes in zip(layers, self._sizes([x.keys.shape[1] for x, _ in layers]), strict=True):
            if shard := next((shard for shard in shards if shard.widths == sizes), None):
                layer.keys, layer.values = self._join(layer.keys, shard), self._join(layer.values, shard)

    def _sizes(self, own: list[int]) -> list[tuple[int, ...]]:
        """Collective. Each tensor's number of heads on each rank."""
        return list(zip(*self._group.channel.share(own), strict=True)) if own else []

    def _join(self, tensor: Tensor, shard: Shard) -> Tensor:
        if not shard.is_split:
            return tensor
        on_device = tensor.to(self._group.device)  # an offloaded layer rests on the CPU
        return joined(self._group, on_device, shard, 1).to(tensor.device)
