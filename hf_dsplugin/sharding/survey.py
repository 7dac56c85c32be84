"""Holds a family's roles against one model, and decides how each module is split, whatever the number of ranks.

Attention and MLPs are split as units, with one sum at the end. A unit that holds anything its family's roles don't
explain has its linear layers gathered instead, which can't be wrong.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_dsplugin.errors import SettingError
from hf_dsplugin.sharding.architectures import Architecture, Role, family_of
from hf_dsplugin.sharding.families import architecture_of, registered
from hf_dsplugin.sharding.units import Attention, Modules, expert_unit, expert_width, find_units, is_linear, parent_of


@dataclass
class Survey:
    architecture: Architecture | None = None  # of the first model that is split
    roles: dict[str, Role] = field(default_factory=dict)  # by the path of a module, or of a lone parameter
    attention: dict[str, Attention] = field(default_factory=dict)  # by the path of each of its members
    max_tp_size: int = 1
    refusal: str | None = None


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
        widths += _add_layers(found, roles, modules, architecture)
        for path in paths:
            if _is_stack_of_experts(module := modules[path]):
                found.roles[path] = Role.EXPERTS
                widths.append(expert_width(module) // expert_unit(module))
    if not found.roles:
        return Survey()
    if not any(architecture.whole_vocabulary for _, architecture, _ in parts):
        _add_vocabulary(found, model, [owner for owner, _, _ in parts], modules)
    found.max_tp_size = 1 if found.refusal else min(widths, default=1 << 10)
    return found


def _described_parts(modules: Modules) -> Iterator[tuple[Any, Architecture, list[str]]]:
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


def _add_layers(found: Survey, roles: dict[str, Role], modules: Modules, architecture: Architecture) -> list[int]:
    """Returns how many ways each unit can be split."""
    sizes = []
    for unit in find_units(roles, modules, architecture):
        if unit.size is None:
            inside = (modules[member].named_modules(prefix=member) for member in unit.members if member in modules)
            roles |= {path: Role.GATHERED for members in inside for path, _ in members}
            continue
        found.roles |= unit.members
        found.attention |= dict.fromkeys(unit.members, unit.attention) if unit.attention else {}
        sizes.append(unit.size)
    for path, role in roles.items():
        if role is Role.EMBEDDING and _is_table(modules[path]):
            found.roles[path] = role
        elif path not in found.roles and role is not Role.WHOLE and is_linear(modules[path]):
            found.roles[path] = Role.GATHERED
    return sizes


def _is_table(module: Any) -> bool:
    """Our lookup goes underneath the module's own forward, which must therefore call its parent's."""
    forward = type(module).forward
    looks_up = forward is nn.Embedding.forward or "super" in forward.__code__.co_names
    return isinstance(module, nn.Embedding) and looks_up and module.max_norm is None


def _add_vocabulary(found: Survey, model: Any, owners: list[Any], modules: Modules) -> None:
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
