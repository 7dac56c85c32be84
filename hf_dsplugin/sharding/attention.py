"""Makes a model's own attention code compute this rank's heads."""

import inspect
from functools import cache, wraps
from typing import Any

from torch import Tensor

from hf_dsplugin.sharding.mixins import mix_in
from hf_dsplugin.sharding.shard import split_heads
from hf_dsplugin.sharding.units import KV_HEADS, Attention

_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_ALL_HEADS_WIDTH = ("embed_dim", "hidden_size", "split_size", "all_head_size", "inner_dim", "d_model_size")


class _LocalConfig:
    """The model's config, but for the numbers of heads."""

    def __init__(self, config: Any, **local: int) -> None:
        vars(self).update(local, _whole=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a copy asks, before it has any attribute
            raise AttributeError(name)
        return getattr(self._whole, name)


def keep_own_heads(module: Any, attention: Attention, tp_size: int, tp_rank: int) -> None:
    """`ds_whole` then has the attributes that this changes, as they were."""
    queries, keys = (spans[tp_rank] for spans in split_heads(attention.heads, attention.kv_heads, tp_size))
    own: dict[str, Any] = {}
    for names, whole, local in [
        (_HEADS, attention.heads, len(queries)),
        (KV_HEADS, attention.kv_heads, len(keys)),
        (_ALL_HEADS_WIDTH, attention.heads * attention.width, len(queries) * attention.width),
        (("kv_dim",), attention.kv_heads * attention.width, len(keys) * attention.width),
        (("num_key_value_groups",), attention.heads // attention.kv_heads, len(queries) // len(keys)),
    ]:
        own |= {name: local for name in names if vars(module).get(name) == whole}
    counts = {"num_attention_heads": len(queries), "num_key_value_heads": len(keys)}
    if hasattr(module, "config") and counts.keys() & inspect.unwrap(type(module).forward).__code__.co_names:
        own["config"] = _LocalConfig(module.config, **counts)
    vars(module).update(own, ds_whole={name: vars(module)[name] for name in own})
    if attention.arguments:
        mix_in(module, _cutting(type(module)))  # type: ignore[arg-type]
        module.ds_attention, module.ds_heads = attention, queries


@cache
def _cutting(base: Any) -> type:
    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name in self.ds_attention.arguments:
            if kwargs.get(name) is not None:
                kwargs[name] = _own_heads(kwargs[name], self.ds_attention.heads, self.ds_heads)
        return base.forward(self, *args, **kwargs)

    return type("OwnHeads", (), {"forward": forward})


def _own_heads(bias: Tensor, heads: int, own: range) -> Tensor:
    """Of [rows x heads, queries, keys] or [rows, heads, queries, keys]. A plain mask has one head for all."""
    if bias.ndim == 3:
        return bias.unflatten(0, (-1, heads))[:, own.start : own.stop].flatten(0, 1)
    return bias[:, own.start : own.stop] if bias.ndim == 4 and bias.shape[1] == heads else bias
