"""Finds and measures a model's units: each attention and MLP, from its first projections to the one that is summed."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_dsplugin.sharding.architectures import ATTENTION_IN, MLP_IN, SUMMED, Architecture, Role

Modules = dict[str, Any]  # by path

_HEAD_WIDTH = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "depth")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_heads")


class Attention(NamedTuple):
    path: str  # of the module that holds the queries' projection
    heads: int
    kv_heads: int
    width: int  # of a head's values
    layer: int | None  # in the cache
    arguments: tuple[str, ...]  # of its forward, that have something for each head


@dataclass
class Unit:
    body: str  # the module that holds its first projections
    out: str
    members: dict[str, Role]
    size: int | None = None  # its heads, or its width; None if the roles don't explain it
    attention: Attention | None = None


def is_linear(module: Any) -> bool:
    """A subclass may compute something of its own. Falcon's does not."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear"


def features(linear: Any) -> tuple[int, int]:
    """Outputs and inputs."""
    return (linear.nf, linear.nx) if isinstance(linear, Conv1D) else (linear.out_features, linear.in_features)


def expert_width(experts: Any) -> int:
    return int(experts.down_proj.shape[1 if is_transposed(experts) else 2])


def expert_unit(experts: Any) -> int:
    """Grouped matrix products need rows that start at multiples of 16 bytes."""
    return math.gcd(expert_width(experts), 8)


def is_transposed(experts: Any) -> bool:
    return getattr(experts, "is_transposed", True)  # Llama 4's stack is, and does not say


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def find_units(roles: dict[str, Role], modules: Modules, architecture: Architecture) -> list[Unit]:
    by_parent: dict[str, dict[str, Role]] = defaultdict(dict)
    for path, role in roles.items():
        by_parent[parent_of(path)][path] = role
    alike: dict[tuple[type, Role], list[Unit]] = defaultdict(list)
    for out, role in roles.items():
        kinds = ATTENTION_IN if role is Role.ATTENTION_OUT else MLP_IN
        if role in SUMMED and (body := _body_of(out, kinds, by_parent)) is not None:
            unit = Unit(
                body, out, {path: kind for path, kind in by_parent[body].items() if kind in kinds} | {out: role}
            )
            if is_linear(modules[out]):
                (_measure_attention if role is Role.ATTENTION_OUT else _measure_mlp)(unit, modules, architecture)
            alike[type(modules[body]), role].append(unit)

    for units in alike.values():  # they may hand each other keys or position biases, so all are split or none
        if any(unit.size is None for unit in units):
            for unit in units:
                unit.size = None
    order = {path: index for index, path in enumerate(roles)}
    return sorted((unit for units in alike.values() for unit in units), key=lambda unit: order[unit.out])


def _body_of(out: str, kinds: tuple[Role, ...], by_parent: dict[str, dict[str, Role]]) -> str | None:
    """The parent of `out`; or, as in BERT, a sibling of it that has no such projection of its own."""
    parent = parent_of(out)
    if any(kind in kinds for kind in by_parent[parent].values()):
        return parent
    for other, members in by_parent.items():
        is_open = parent_of(other) == parent_of(parent) and by_parent[parent][out] not in members.values()
        if is_open and any(kind in kinds for kind in members.values()):
            return other
    return None


def _measure_mlp(unit: Unit, modules: Modules, architecture: Architecture) -> None:
    width = features(modules[unit.out])[1]
    for path, role in unit.members.items():
        outputs = width * (2 if role is Role.GATE_UP else 1)
        fits = features(modules[path])[0] == outputs if is_linear(modules[path]) else _is_norm(modules[path])
        if path != unit.out and not fits:
            return
    # The body may be a whole layer, as in OPT. Of its other weights, only a vector of the MLP's width acts inside it.
    hidden = features(modules[unit.out])[0]
    for name, weight in modules[unit.body].named_parameters(unit.body):
        is_explained = architecture.role_of(parent_of(name)) or architecture.role_of(name) is Role.WHOLE
        if not is_explained and weight.shape in ((width,), (2 * width,)) and len(weight) != hidden:
            return
    unit.size = width


def _measure_attention(unit: Unit, modules: Modules, architecture: Architecture) -> None:
    body, inputs = modules[unit.body], features(modules[unit.out])[1]
    width = next(filter(None, (getattr(body, name, None) for name in _HEAD_WIDTH)), None)
    if not width or inputs % width:
        return
    heads = inputs // width
    if not (kv_heads := _kv_heads(unit, modules, heads, width)) or heads % kv_heads:
        return
    for name, _ in body.named_parameters():
        path = f"{unit.body}.{name.partition('.')[0]}"
        role = architecture.role_of(path)
        if path not in modules and role in (Role.QUERY, Role.KEY_VALUE):  # a lone parameter, such as sinks
            unit.members[path] = role
        elif path not in unit.members and role is not Role.WHOLE:
            return
    for path, role in unit.members.items():
        member = modules.get(path)
        if member is None or path == unit.out or _is_norm(member):
            continue
        if not is_linear(member):
            return
        outputs, count = features(member)[0], kv_heads if role is Role.KEY_VALUE else heads
        if outputs != (heads + 2 * kv_heads) * width if role in (Role.QKV, Role.QKV_BY_GROUP) else outputs % count:
            return
    layer = getattr(body, "layer_idx", None)
    unit.size, unit.attention = (
        heads,
        Attention(unit.body, heads, kv_heads, width, layer, architecture.per_head_arguments),
    )


def _kv_heads(unit: Unit, modules: Modules, heads: int, width: int) -> int:
    body = modules[unit.body]
    if groups := getattr(body, "num_key_value_groups", None):
        return int(heads // groups)
    keys = [modules[path] for path, role in unit.members.items() if role is Role.KEY_VALUE]
    by_size = (features(module)[0] // width for module in keys if is_linear(module))
    return next(filter(None, (*(getattr(body, name, None) for name in KV_HEADS), *by_size)), heads)


def _is_norm(module: Any) -> bool:
    """Or a table: anything but a linear layer that has at most a weight and a bias."""
    own = {name for name, _ in module.named_parameters()}
    return own <= {"weight", "bias"} and not isinstance(module, nn.Linear | Conv1D)
