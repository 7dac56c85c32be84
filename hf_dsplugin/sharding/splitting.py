"""From a module's role to one rank's shards of its tensors."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_dsplugin.sharding.architectures import SUMMED, Role
from hf_dsplugin.sharding.shard import Shard, Spans, scale, shift, split_features, split_heads
from hf_dsplugin.sharding.units import Attention, expert_unit, expert_width, features, is_linear, is_transposed

Sections = tuple[Spans, ...]


def shards_of(
    model: nn.Module, path: str, role: Role, attention: Attention | None, tp_size: int, tp_rank: int
) -> Iterator[tuple[str, Shard]]:
    """By tensor. A norm that spans the ranks stays whole, and gives the shard of its input under its own path."""

    def shard(tensor: Any, dim: int, sections: Sections | None = None) -> Shard:
        return Shard(
            tuple(tensor.shape), dim, sections or _sections(role, tensor.shape[dim], attention, tp_size), tp_rank
        )

    parent, _, name = path.rpartition(".")
    module = getattr(model.get_submodule(parent), name)
    if isinstance(module, nn.Parameter):
        yield path, shard(module, 0)
    elif role is Role.EXPERTS:
        for name, dim, sections in _expert_sections(module, tp_size):
            yield f"{path}.{name}", shard(getattr(module, name), dim, sections)
    elif isinstance(module, nn.Embedding):
        yield f"{path}.weight", shard(module.weight, int(role is not Role.EMBEDDING))
    elif is_linear(module):
        if role is Role.GATHERED and features(module)[0] < tp_size:
            return
        yield f"{path}.weight", shard(module.weight, int((role in SUMMED) != isinstance(module, Conv1D)))
        if role not in SUMMED and module.bias is not None:  # a bias after a sum stays whole
            yield f"{path}.bias", shard(module.bias, 0)
    else:
        for name, gain in module.named_parameters():
            if gain.ndim > 1:  # a row for each head
                yield f"{path}.{name}", shard(gain, 0)
            elif attention is None or attention.width < len(gain) == _count(role, attention) * attention.width:
                yield path, shard(gain, 0)


def _count(role: Role, attention: Attention) -> int:
    return attention.kv_heads if role is Role.KEY_VALUE else attention.heads


def _sections(role: Role, size: int, attention: Attention | None, tp_size: int) -> Sections:
    if role is Role.GATE_UP:
        gates = split_features(size // 2, tp_size)
        return gates, shift(gates, size // 2)
    if attention is None:
        return (split_features(size, tp_size),)
    if role in (Role.QKV, Role.QKV_BY_GROUP):
        sections = fused_heads(attention.heads, attention.kv_heads, tp_size, by_group=role is Role.QKV_BY_GROUP)
        return tuple(scale(spans, attention.width) for spans in sections)
    queries, keys = split_heads(attention.heads, attention.kv_heads, tp_size)
    return (scale(keys if role is Role.KEY_VALUE else queries, size // _count(role, attention)),)


def fused_heads(heads: int, kv_heads: int, parts: int, by_group: bool) -> Sections:
    """Each rank's heads of a fused QKV projection. They keep its layout, which the model's own code takes apart."""
    (queries, keys), group = split_heads(heads, kv_heads, parts), heads // kv_heads
    if not by_group:
        return queries, shift(keys, heads), shift(keys, heads + kv_heads)
    groups = scale(keys, group + 2)
    if parts <= kv_heads:
        return (groups,)
    moved = tuple(range(q.start + 2 * kv.start, q.stop + 2 * kv.start) for q, kv in zip(queries, keys, strict=True))
    return moved, tuple(span[-2:] for span in groups)


def _expert_sections(experts: Any, tp_size: int) -> Iterator[tuple[str, int, Sections]]:
    width, (outputs, inputs) = expert_width(experts), (2, 1) if is_transposed(experts) else (1, 2)
    unit = expert_unit(experts)
    spans = scale(split_features(width // unit, tp_size), unit)
    yield "down_proj", inputs, (spans,)
    up, sections = "up_proj", (spans,)
    if getattr(experts, "has_gate", True):
        is_concatenated = getattr(experts, "is_concatenated", True)
        up, sections = "gate_up_proj", (spans, shift(spans, width)) if is_concatenated else (scale(spans, 2),)  # type: ignore[assignment]
    yield up, outputs, sections
    if getattr(experts, "has_bias", False):
        yield f"{up}_bias", 1, sections
