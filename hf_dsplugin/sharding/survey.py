"""Holds a family's roles against one model, and decides how each module is split, whatever the number of ranks.

Attention and MLPs are split as units, with one sum at the end. A unit that holds anything its family's roles don't
explain has its linear layers gathered instead, which can't be wrong.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_dsplugin.errors import SettingError
from hf_dsplugin.sharding.architectures import ATTENTION_IN, MLP_IN, SUMMED, Architecture, Role, family_of
from hf_dsplugin.sharding.families import architecture_of, registered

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
class Survey:
    architecture: Architecture | None = None  # of the first model that is split
    roles: dict[str, Role] = field(default_factory=dict)  # by the path of a module, or of a lone parameter
    attention: dict[str, Attention] = field(default_factory=dict)  # by the path of each of its members
    max_tp_size: int = 1
    refusal: str | None = None


def is_linear(module: Any) -> bool:
    """A subclass may compute something of its own. Falcon's does not."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear"


def features(linear: Any) -> tuple[int, int]:
    """Outputs and inputs."""
    return (linear.nf, linear.nx) if isinstance(linear, Conv1D) else (linear.out_features, linear.in_features)


def expert_width(experts: Any) -> int:
    return int(experts.down_proj.shape[1 if is_transposed(experts) else 2])


def is_transposed(experts: Any) -> bool:
    return getattr(experts, "is_transposed", True)  # Llama 4's stack is, and does not say


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def survey(model: PreTrainedModel) -> Survey:
    if not (family_of(type(model)) or registered(model)):
        return Survey()
    if own := registered(model):
        _check_names(model, own)
    found, modules = Survey(), dict(model.named_modules())
    widths: list[int] = []
    parts = list(_described_parts(modules))
    for owner, architecture, paths in parts:
        found.architecture = found.architecture or architecture
        if setting := next((name for name in architecture.refused_settings if getattr(owner.config, name, 0)), None):
            found.refusal = f"its config sets {setting}"
        roles = {path: role for path in paths if (role := architecture.role_of(path))}
        widths += _add_units(found, roles, modules, architecture)
        for path in paths:
            if _is_stack_of_experts(module := modules[path]):
                found.roles[path] = Role.EXPERTS
                widths.append(expert_width(module))
    if not found.roles:
        return Survey()
    if not any(architecture.whole_vocabulary for _, architecture, _ in parts):
        _add_vocabulary(found, model, [owner for owner, _, _ in parts], modules)
    found.max_tp_size = 1 if found.refusal else min(widths, default=1 << 10)
    return found


def _described_parts(modules: dict[str, Any]) -> Iterator[tuple[Any, Architecture, list[str]]]:
    """Each model inside the model that we know, with its own modules. Vision and audio towers stay whole."""
    owners: dict[str, str] = {}
    members: dict[str, list[str]] = {}
    for path, module in modules.items():
        owners[path] = path if isinstance(module, PreTrainedModel) else owners[parent_of(path)]
        members.setdefault(owners[path], []).append(path)
    for path, paths in members.items():
        owner = modules[path]
        is_wanted = hasattr(owner.config, "vocab_size") or owner.config is modules[""].config
        if is_wanted and (architecture := architecture_of(owner)):
            yield owner, architecture, paths


def _check_names(owner: Any, architecture: Architecture) -> None:
    """A misspelt name would leave its layer whole, in silence."""
    for name in architecture.required:
        alone = Architecture({name: architecture.roles[name]})
        if not any(alone.role_of(path) for path, _ in (*owner.named_modules(), *owner.named_parameters())):
            raise SettingError(f"register_family names {name!r}, but {type(owner).__name__} has no such module.")


def _is_stack_of_experts(module: Any) -> bool:
    """Behind Transformers' experts interface. A norm on each expert's result would need that result whole."""
    has_interface = hasattr(module, "is_concatenated") or type(module).__name__ == "Llama4TextExperts"
    stacks = {f"{name}{end}" for name in ("gate_up_proj", "up_proj", "down_proj") for end in ("", "_bias")}
    is_plain = has_interface and not getattr(module, "has_post_expert_norm", False)
    return is_plain and {name for name, _ in module.named_parameters()} <= stacks


def _add_units(found: Survey, roles: dict[str, Role], modules: dict[str, Any], architecture: Architecture) -> list[int]:
    """Returns how many ways each unit can be split."""
    by_parent: dict[str, dict[str, Role]] = {}
    for path, role in roles.items():
        by_parent.setdefault(parent_of(path), {})[path] = role
    units: list[tuple[str, dict[str, Role], Attention | int | None]] = []
    for out, role in roles.items():
        if role in SUMMED:
            kinds = ATTENTION_IN if role is Role.ATTENTION_OUT else MLP_IN
            if (body := _body_of(out, role, kinds, by_parent)) is not None:
                members = {path: kind for path, kind in by_parent[body].items() if kind in kinds} | {out: role}
                measure = _measure_attention if role is Role.ATTENTION_OUT else _measure_mlp
                units.append((body, members, measure(body, members, modules, architecture)))

    # Layers of one class may hand each other keys or position biases, so they are split alike.
    doubtful = {(type(modules[body]), [*members.values()][-1]) for body, members, size in units if size is None}
    widths = []
    for body, members, size in units:
        if size is None or (type(modules[body]), [*members.values()][-1]) in doubtful:
            for member in members:
                roles |= {path: Role.GATHERED for path, _ in modules_under(member, modules)}
            continue
        found.roles |= members
        if isinstance(size, Attention):
            found.attention |= dict.fromkeys(members, size)
        widths.append(size.heads if isinstance(size, Attention) else size)
    for path, role in roles.items():
        if role is Role.EMBEDDING and _is_table(modules[path]):
            found.roles[path] = role
        elif path not in found.roles and role is not Role.WHOLE and is_linear(modules[path]):
            found.roles[path] = Role.GATHERED
    return widths


def modules_under(path: str, modules: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return modules[path].named_modules(prefix=path) if path in modules else iter(())


def _body_of(out: str, role: Role, kinds: tuple[Role, ...], by_parent: dict[str, dict[str, Role]]) -> str | None:
    """The module that holds the projections which feed `out`: its parent, or as in BERT a sibling of that."""
    parent = parent_of(out)
    if any(kind in kinds for kind in by_parent[parent].values()):
        return parent
    for other, members in by_parent.items():
        is_sibling = parent_of(other) == parent_of(parent)
        if is_sibling and role not in members.values() and any(kind in kinds for kind in members.values()):
            return other
    return None


def _measure_mlp(
    body: str, members: dict[str, Role], modules: dict[str, Any], architecture: Architecture
) -> int | None:
    *ins, out = members
    if not is_linear(modules[out]):
        return None
    width = features(modules[out])[1]
    for path in ins:
        expected = width * (2 if members[path] is Role.GATE_UP else 1)
        if not (features(modules[path])[0] == expected if is_linear(modules[path]) else _is_norm(modules[path])):
            return None
    # The module may be a whole layer, as in OPT, so only what has the MLP's own width is suspect.
    for name, parameter in modules[body].named_parameters(body):
        is_explained = parent_of(name) in members or architecture.role_of(parent_of(name))
        if not is_explained and (width in parameter.shape or "norm" not in name.lower()) and parameter.numel() > 1:
            is_layer = any(architecture.role_of(path) in ATTENTION_IN for path, _ in modules_under(body, modules))
            if not (is_layer or "LayerNorm" in name):
                return None
    return width


def _measure_attention(
    body: str, members: dict[str, Role], modules: dict[str, Any], architecture: Architecture
) -> Attention | None:
    """Adds the body's lone parameters to `members`."""
    module, (*_, out) = modules[body], members
    width = next((getattr(module, name) for name in _HEAD_WIDTH if getattr(module, name, None)), None)
    if not (width and is_linear(modules[out])) or features(modules[out])[1] % width:
        return None
    heads = features(modules[out])[1] // width
    keys = next((modules[p] for p, role in members.items() if role is Role.KEY_VALUE and is_linear(modules[p])), None)
    stated = [getattr(module, name, None) for name in KV_HEADS]
    if groups := getattr(module, "num_key_value_groups", None):
        stated.insert(0, heads // groups)
    kv_heads = next(filter(None, stated), features(keys)[0] // width if keys else heads)
    if not kv_heads or heads % kv_heads:
        return None

    for name, _ in module.named_parameters():
        path = f"{body}.{name.partition('.')[0]}"
        role = members.get(path) or architecture.role_of(path)
        if path not in modules and role in (Role.QUERY, Role.KEY_VALUE):
            members[path], members[out] = role, members.pop(out)
        elif path not in members and role is not Role.WHOLE:
            return None
    for path, role in members.items():
        member, count = modules.get(path), kv_heads if role is Role.KEY_VALUE else heads
        if member is None or path == out or _is_norm(member) or isinstance(member, nn.Embedding):
            continue
        if not is_linear(member):
            return None
        outputs = features(member)[0]
        if outputs != (heads + 2 * kv_heads) * width if role in (Role.QKV, Role.QKV_BY_GROUP) else outputs % count:
            return None
    return Attention(body, heads, kv_heads, width, getattr(module, "layer_idx", None), architecture.per_head_arguments)


def _is_norm(module: Any) -> bool:
    """Or anything else that has no parts, and at most a gain and a bias."""
    return {name for name, _ in module.named_parameters()} <= {"weight", "bias"} and not isinstance(module, nn.Linear)


def _is_table(module: Any) -> bool:
    """Our lookup goes underneath the module's own forward, which must therefore call its parent's."""
    forward = type(module).forward
    looks_up = forward is nn.Embedding.forward or "super" in forward.__code__.co_names
    return isinstance(module, nn.Embedding) and looks_up and module.max_norm is None


def _add_vocabulary(found: Survey, model: Any, owners: list[Any], modules: dict[str, Any]) -> None:
    """Embeddings and heads, each with all the modules that share its weight."""
    wanted = []
    for owner in (model, *owners):
        for getter in (owner.get_input_embeddings, owner.get_output_embeddings):
            with contextlib.suppress(NotImplementedError, AttributeError):
                wanted.append(getter())
    ties = model.all_tied_weights_keys
    for path in [path for path, module in modules.items() if any(module is other for other in wanted)]:
        source = ties.get(f"{path}.weight", f"{path}.weight")
        sharers = [parent_of(name) for name in (source, *(target for target in ties if ties[target] == source))]
        if all(name in modules and (_is_table(modules[name]) or is_linear(modules[name])) for name in sharers):
            found.roles |= {name: Role.GATHERED if is_linear(modules[name]) else Role.EMBEDDING for name in sharers}
