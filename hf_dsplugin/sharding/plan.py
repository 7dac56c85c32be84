"""The one description of what a rank holds. It needs an empty model: no weights and no process group."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.architectures import ARCHITECTURES, Architecture, Role, architecture_of, head_counts
from hf_dsplugin.sharding.shard import Shard, scale, split_features, split_heads

SUMMED = (Role.ATTENTION_OUT, Role.MLP_OUT)


class Part(NamedTuple):
    """One of the tensors that represent a weight: itself a slice of a tensor in a checkpoint."""

    shard: Shard
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shard.local_shape) * self.dtype.itemsize


class Format(Protocol):
    def parts(self, shard: Shard) -> dict[str, Part]:
        """The tensors that represent a quantized slice, by their attribute on the module."""


@dataclass(frozen=True)
class TensorPlan:
    name: str
    dtype: torch.dtype  # before quantization
    shard: Shard
    format: Format | None  # None: not quantized
    tied_to: str | None = None
    parameter_of: str | None = None  # the layer that it belongs to, or else its own module; None for a buffer
    is_table: bool = False  # an embedding that no other module shares

    @property
    def parts(self) -> dict[str, Part]:
        if self.format:
            return self.format.parts(self.shard)
        return {self.name.rpartition(".")[2]: Part(self.shard, self.dtype)}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


@dataclass(frozen=True)
class Plan:
    tp_size: int
    tp_rank: int
    architecture: Architecture | None
    tensors: Mapping[str, TensorPlan]
    roles: Mapping[str, Role] = field(default_factory=dict)  # by module name
    query_heads: tuple[range, ...] = ()  # by rank
    kv_heads: tuple[range, ...] = ()

    @cached_property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values() if tensor.tied_to is None)

    def packs(self, names: Collection[str]) -> list[list[str]]:
        """The names, grouped by what lies back to back in memory: the fast path sees a pack as one matrix."""
        fused = self.architecture.fused if self.architecture else ()
        groups: dict[tuple[str, ...], None] = {}
        for name in names:
            *parent, module, attribute = f".{name}".split(".")
            siblings = next((group for group in fused if module in group), (module,))
            groups[tuple(".".join((*parent, sibling, attribute))[1:] for sibling in siblings)] = None
        return [
            list(alike)
            for group in groups
            for _, alike in groupby(
                (name for name in group if name in names), lambda n: (self.tensors[n].format, self.tensors[n].dtype)
            )
        ]


def max_tp_size(model: PreTrainedModel) -> int:
    return head_counts(model.config)[0] if architecture_of(type(model)) else 1


def make_plan(model: PreTrainedModel, formats: Mapping[str, Format], tp_size: int = 1, tp_rank: int = 0) -> Plan:
    """`formats` gives the quantized weights, by name."""
    architecture = architecture_of(type(model))
    if architecture is None and tp_size > 1:
        raise UnsupportedError(
            f"tp_size={tp_size}: {type(model).__name__} ({model.config.model_type}) can't be split. Tensor parallelism "
            f"covers Transformers' own {', '.join(ARCHITECTURES)}. Any other model runs with tp_size=1, "
            "and with zero_stage=3 if it is too big for one rank."
        )
    if tp_size > max_tp_size(model):
        raise UnsupportedError(f"tp_size={tp_size} exceeds this model's {max_tp_size(model)} attention heads.")

    roles: dict[str, Role] = {}
    query_heads: tuple[range, ...] = ()
    kv_heads: tuple[range, ...] = ()
    shards: dict[str, Shard] = {}
    if architecture:
        heads, kv_count, head_dim = head_counts(model.config)
        query_heads, kv_heads = split_heads(heads, kv_count, tp_size)
        by_head = {Role.QUERY: query_heads, Role.ATTENTION_OUT: query_heads, Role.KEY_VALUE: kv_heads}
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding) and (role := architecture.role_of(name)):
                roles[name] = role
                shape, dim = tuple(module.weight.shape), int(role in SUMMED)
                spans = scale(by_head[role], head_dim) if role in by_head else split_features(shape[dim], tp_size)
                shards[f"{name}.weight"] = Shard(shape, dim, (spans,), tp_rank)
                if role not in SUMMED:  # a bias after a sum stays whole
                    shards[f"{name}.bias"] = Shard(shape[:1], 0, (spans,), tp_rank)

    ties = model.all_tied_weights_keys
    tables = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    tables -= {source for target, source in ties.items() if target not in tables}
    tensors = {
        name: TensorPlan(
            name,
            tensor.dtype,
            shards.get(name, Shard(tuple(tensor.shape))),
            formats.get(name),
            ties.get(name),
            _layer_of(name) if isinstance(tensor, nn.Parameter) else None,
            name in tables,
        )
        for name, tensor in model.state_dict(keep_vars=True).items()
        if torch.is_tensor(tensor)
    }
    return Plan(tp_size, tp_rank, architecture, tensors, roles, query_heads, kv_heads)


def _layer_of(name: str) -> str:
    numbered = re.match(r"(.*?\.\d+)\.", f".{name}")
    return numbered[1] if numbered else f".{name}".rpartition(".")[0] or "."
