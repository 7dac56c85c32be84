"""Whether a model, as it is now, runs only the libraries' own code.

Every shortcut rests on that: the fused decoder, a graph of the model's own step, and a batch that merges requests.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hf_dsplugin.fast.provenance import Reach, has_own_forward, is_from_a_library, reach_of
from hf_dsplugin.sharding.architectures import family_of
from hf_dsplugin.sharding.traits import WINDOWED

_CALL = ("__call__", "_call_impl", "forward")
_CACHES = (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer)
_SCALARS = (bool, int, float, str)
_IMPLEMENTATIONS = ("_attn_implementation", "_experts_implementation")


def modules_of(root: nn.Module) -> list[nn.Module]:
    """`root.modules()`, several times faster: this runs on every call."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def is_users_hook(hook: Any) -> bool:
    """Transformers leaves its own recorders behind after `output_hidden_states`; they do nothing unless asked."""
    return getattr(hook, "__name__", "") != "output_capturing_hook"


def why_not_stock(model: nn.Module, may_train: bool = False) -> str | None:
    """What makes a forward of this model do more, or other, than the libraries' code does in evaluation mode."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a hook is registered for all modules"
    modes = (mode for mode in _get_current_function_mode_stack() if type(mode) is not DeviceContext)
    if any(modes) or torch._C._len_torch_dispatch_stack():
        return "a torch function or dispatch mode is active"
    modules = modules_of(model)
    reaches = _reaches(modules)
    for module in modules:
        if change := _change_to(module, reaches[type(module)], may_train):
            path = next(path for path, candidate in model.named_modules() if candidate is module)
            return f"{path or 'the model'} {change}"
    return why_patched(_CACHES, "update")


def why_not_at_length(model: Any, length: int) -> str | None:
    """What makes a token's result depend on how the call is run, once a row is this long."""
    for module in modules_of(model):
        if kinds := module.__dict__.get("rope_type"):
            for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
                is_short = kind is kinds and length <= _original_length(module.config)
                if "dynamic" in kind or (kind == "longrope" and not is_short):
                    return f"{kind} RoPE depends on the longest row of a batch"
    config = model.config.get_text_config()
    is_masked = family_of(type(model)) in WINDOWED and getattr(config, "sliding_window", None)
    for name in () if is_masked else ("sliding_window", "attention_chunk_size"):
        if (getattr(config, name, None) or length) < length:
            return f"the config's {name} shortens stock's cache, but not the model's mask"
    return None


def _original_length(config: Any) -> int:
    return (getattr(config, "rope_parameters", None) or {}).get("original_max_position_embeddings", 0)


def why_patched(kinds: Iterable[type], method: str) -> str | None:
    """What is patched of the code that this method of these classes runs."""
    names = (reach_of(kind, (method,)).patched for kind in kinds)
    return next((f"`{name}` is patched" for name in names if name), None)


def why_overridden(model: nn.Module, methods: tuple[str, ...]) -> str | None:
    """What is patched of the code that these methods of the model run, on its class or on itself."""
    change = _override_on(model, reach_of(type(model), methods))
    return change and f"the model {change}"


def constants_of(model: nn.Module) -> int:
    """A hash of what can steer the libraries' code: each module's type, its plain attributes and its config."""
    modules = modules_of(model)
    reaches = _reaches(modules)
    settings = (value for config in _configs(modules) for value in vars(config).values())
    facts: list[Any] = [repr([value for value in settings if type(value) in (*_SCALARS, list, dict)])]
    for module in modules:
        values = map(vars(module).get, ("rope_type", *reaches[type(module)].attributes))  # a decorator reads the first
        facts += (type(module), *(value for value in values if type(value) in _SCALARS))
    return hash(tuple(facts))


def _configs(modules: Sequence[nn.Module]) -> list[Any]:
    configs = {id(config): config for module in modules if (config := module.__dict__.get("config")) is not None}
    return [config for config in configs.values() if hasattr(config, "__dict__")]


def _reaches(modules: Sequence[nn.Module]) -> dict[type, Reach]:
    chosen = (getattr(config, name, None) for config in _configs(modules) for name in _IMPLEMENTATIONS)
    implementations = frozenset(name for name in chosen if isinstance(name, str))
    return {kind: reach_of(kind, _CALL, implementations) for kind in set(map(type, modules))}


def _change_to(module: nn.Module, reach: Reach, may_train: bool) -> str | None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        if hooks and any(map(is_users_hook, hooks.values())):
            return "has a hook"
    if module.training and "training" in reach.attributes and not may_train:
        return "is in training mode"
    return _override_on(module, reach)


def _override_on(module: nn.Module, reach: Reach) -> str | None:
    if reach.patched:
        return f"runs `{reach.patched}`, which is patched or not from the libraries"
    own = module.__dict__
    if "_kernel_funcs" in own and any(map(has_own_forward, own["_kernel_funcs"].values())):
        return "runs a Hub kernel"
    for name in reach.attributes:
        if name not in own or not callable(value := own[name]):
            continue
        if name in reach.methods:  # undoing a patch often leaves the class's own method on the instance
            is_stock = getattr(value, "__self__", None) is module and value.__func__ is getattr(type(module), name)
        else:
            is_stock = is_from_a_library(value)
        if not is_stock:
            return f"has a replaced `{name}`"
    return None
