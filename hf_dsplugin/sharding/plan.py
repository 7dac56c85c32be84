"""The one description of what a rank holds. It needs an empty model: no weights and no process group."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.architectures import Architecture, Role, family_of
from hf_dsplugin.sharding.shard import Shard, Spans, split_heads
from hf_dsplugin.sharding.splitting import shards_of
from hf_dsplugin.sharding.survey import Survey, survey
from hf_dsplugin.sharding.units import Attention

_PACKED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # back to back, so one product serves them all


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
    attention: tuple[Attention, ...] = ()  # the modules that are split by heads
    spanning_norms: Mapping[str, Shard] = field(default_factory=dict)  # the shard of each one's input, by module name

    @property
    def query_heads(self) -> Spans:
        """By rank, of the last attention; none if no attention is split by heads."""
        return self._heads[0]

    @property
    def kv_heads(self) -> Spans:
        return self._heads[1]

    @cached_property
    def _heads(self) -> tuple[Spans, Spans]:
        return split_heads(*self.attention[-1][1:3], self.tp_size) if self.attention else ((), ())

    @cached_property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values() if tensor.tied_to is None)

    def packs(self, names: Collection[str]) -> list[list[str]]:
        """The names, grouped by what lies back to back in memory: the fast path sees a pack as one matrix."""
        fused = _PACKED if self.architecture else ()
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
    return survey(model).max_tp_size


def _check_size(model: PreTrainedModel, found: Survey, tp_size: int) -> None:
    name = f"{type(model).__name__} ({model.config.model_type})"
    if tp_size > 1 and (found.refusal or not found.architecture):
        reason = found.refusal or "we don't know its layers, and register_family has not described them"
        bases = [kind.config_class.model_type for kind in type(model).__mro__[1:] if family_of(kind)]  # type: ignore[attr-defined]
        if base := bases[0] if bases and not family_of(type(model)) else None:
            reason += f' (if they are its base class\'s: register_family("{model.config.model_type}", like="{base}"))'
        raise UnsupportedError(
            f"tp_size={tp_size}: {name} can't be split, as {reason}. Use tp_size=1, with zero_stage=3 if it is too big "
            'for one rank; tp_size="auto" chooses between them.'
        )
    if tp_size > found.max_tp_size:
        is_heads = any(attention.heads == found.max_tp_size for attention in found.attention.values())
        what = "attention heads" if is_heads else "parts of its narrowest MLP"
        raise UnsupportedError(f"tp_size={tp_size} exceeds this model's {found.max_tp_size} {what}.")


def make_plan(
    model: PreTrainedModel,
    formats: Mapping[str, Format],
    tp_size: int = 1,
    tp_rank: int = 0,
    found: Survey | None = None,
) -> Plan:
    """`formats` gives the quantized weights, by name. `found` saves surveying the model again."""
    found = found or survey(model)
    _check_size(model, found, tp_size)
    roles: dict[str, Role] = {}
    shards: dict[str, Shard] = {}
    for path, role in found.roles.items():
        if own := dict(shards_of(model, path, role, found.attention.get(path), tp_size, tp_rank)):
            roles[path] = role
            shards |= own

    for name in formats:
        if isinstance(module := model.get_submodule(name.rpartition(".")[0]), Conv1D):  # a load makes it linear
            stored = shards.get(name, Shard(tuple(module.weight.shape), 1))
            shards[name] = replace(stored, shape=stored.shape[::-1], dim=1 - stored.dim)

    ties = model.all_tied_weights_keys
    for target, source in ties.items():  # BERT's head has its bias under a second name
        if shard := shards.get(target) or shards.get(source):
            shards[target] = shards[source] = shard
    tables = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    tables -= {source for target, source in ties.items() if target not in tables}
    tensors = {
        name: TensorPlan(
            name,
            tensor.dtype,
            shards.get(name, Shard(tuple(tensor.shape))),
            formats.get(name),
            ties.get(name),
            layer_of(name) if isinstance(tensor, nn.Parameter) else None,
            name in tables,
        )
        for name, tensor in model.state_dict(keep_vars=True).items()
        if torch.is_tensor(tensor)
    }
    attention = tuple(dict.fromkeys(found.attention.values()))
    spanning = {path: shard for path, shard in shards.items() if path not in tensors}
    return Plan(tp_size, tp_rank, found.architecture, tensors, roles, attention, spanning)


def part_name(name: str, attribute: str) -> str:
    """Of one of a weight's parts, which lie beside it in its module."""
    return f"{name.rpartition('.')[0]}.{attribute}".lstrip(".")


def layer_of(name: str) -> str:
    numbered = re.match(r"(.*?\.\d+)\.", f".{name}")
    return numbered[1] if numbered else f".{name}".rpartition(".")[0] or "."
