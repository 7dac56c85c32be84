"""Caches and attention weights, split by head inside a call and whole, as stock has them, outside it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, QuantizedCache
from transformers.utils import ModelOutput

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.plan import Plan
from hf_dsplugin.sharding.shard import distinct_widths


def _map_layers(cache: Cache, change: Callable[[Tensor], Tensor]) -> None:
    for layer in cache.layers:
        if layer.keys is not None and layer.keys.ndim == 4:
            layer.keys, layer.values = change(layer.keys), change(layer.values)


class Heads:
    def __init__(self, plan: Plan, group: Group) -> None:
        self._plan, self._group = plan, group

    def join_kv(self, tensor: Tensor) -> Tensor:
        """Collective. [rows, this rank's KV heads, ...] -> [rows, all KV heads, ...]"""
        on_device = tensor.detach().to(self._group.device)  # an offloaded layer rests on the CPU
        return self._group.concatenate(on_device, 1, distinct_widths(self._plan.kv_heads)).to(tensor.device)

    def around(self, call: Callable[[], Any], arguments: Iterable[Any]) -> Any:
        """Collective. Runs `call` with this rank's heads of the caches in `arguments`, and completes its output."""
        caches = [value for value in arguments if isinstance(value, Cache)]
        if any(isinstance(cache, QuantizedCache) for cache in caches):
            raise UnsupportedError("A QuantizedCache can't be passed to a model with tp_size > 1.")
        own = self._plan.kv_heads[self._plan.tp_rank]
        before = [(cache, [(layer, dict(vars(layer))) for layer in cache.layers]) for cache in caches]
        try:
            for cache in caches:
                _map_layers(cache, lambda tensor: tensor[:, own.start : own.stop])
            output = call()
            fields = dict(output) if isinstance(output, ModelOutput) else {}
            for cache in {
                id(value): value for value in (*caches, *fields.values()) if isinstance(value, Cache)
            }.values():
                self._join_cache(cache)
            if "attentions" in fields:
                output["attentions"] = self._join_attentions(fields["attentions"])
            return output
        except BaseException:
            for cache, layers in before:  # a failed call must not leave the caller a slice
                cache.layers[:] = [layer for layer, _ in layers]
                for layer, state in layers:
                    layer.__dict__ = state
            raise

    def _join_cache(self, cache: Cache) -> None:
        if isinstance(cache, QuantizedCache):
            raise UnsupportedError("A model with tp_size > 1 can't return a quantized cache.")
        with torch.no_grad():
            _map_layers(cache, self.join_kv)

    def _join_attentions(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self._join_attentions(item) for item in value)
        widths = distinct_widths(self._plan.query_heads)
        return None if value is None else self._group.concatenate(value.detach(), 1, widths)
