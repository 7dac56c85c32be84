"""What decides a model's result besides its tensors: its modules' code and constants, and its configs.

They are described as plain data, for the ranks of a TP group to compare.
"""

import sys
import zlib
from collections.abc import Iterator, Sequence
from functools import cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_dsplugin.sharding.sketch import sketch
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor

_SCALARS = {bool, int, float, str, type(None)}
_LIBRARIES = {"torch", "transformers", "accelerate", "peft", "kernels", "hf_dsplugin", *sys.stdlib_module_names}
# They say where the model came from, or a save on one rank sets them.
_LOCAL = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version", "architectures", "dtype", "auto_map"}


def constants(modules: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """By a name that the user would know."""
    found: dict[str, Any] = {}
    kinds: dict[Any, None] = {}
    configs: dict[int, tuple[str, PreTrainedConfig]] = {}
    for path, module in modules:
        own, prefix = vars(module), f"{path}.".lstrip(".")
        kinds[type(module)], found[f"the class of {path or 'the model'}"] = None, type(module).__name__
        for name in own.keys() & _attributes_read(module.__class__):
            if type(value := own[name]) in _SCALARS and name not in own.get("ds_whole", ()):
                found[prefix + name] = value
            elif isinstance(value, FunctionType | MethodType | partial) and name != "forward":
                found[prefix + name] = _describe(value)
            elif isinstance(value, PreTrainedConfig):
                configs.setdefault(id(value), (prefix + name, value))
        if (forward := own_forward(module)) is not None:
            found[f"{prefix}forward"] = _describe(forward)
    for index, kind in enumerate(kinds):
        found[f"the forward of {kind.__name__} (class {index})"] = _describe_forward(kind)
    for name, config in configs.values():
        settings = (item for item in vars(config).items() if not isinstance(item[1], PreTrainedConfig))
        found |= {f"{name}.{key}": str(value) for key, value in settings if key not in _LOCAL}
        found[f"the attention function of {name}"] = _describe(ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation))
    return found


def own_forward(module: nn.Module) -> Any:
    """What the instance has in the place of its class's forward, apart from what we put there around its hooks."""
    forward = vars(module).get("forward")
    return getattr(forward, "ds_own", forward)


@cache
def _attributes_read(kind: type) -> frozenset[str]:
    """Those that the class's own code names. What a user keeps on a module besides may differ."""
    bases = (base for base in kind.__mro__ if base not in (nn.Module, object))
    methods = (value for base in bases for value in vars(base).values() if isinstance(value, FunctionType))
    names = {name for method in methods for function in _wrapped(method) for name in function.__code__.co_names}
    return frozenset(name for name in names - _LOCAL if not name.startswith(("ds_", "_is_", "_call_", "training")))


def _wrapped(function: Any) -> Iterator[FunctionType]:
    """A function, and those that it wraps."""
    while function is not None:
        function = function.func if isinstance(function, partial) else getattr(function, "__func__", function)
        if isinstance(function, FunctionType):
            yield function
        function = function if isinstance(function, partial) else getattr(function, "__wrapped__", None)


def _is_library(function: FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES


def is_users_code(function: Any) -> bool:
    return not all(map(_is_library, found := list(_wrapped(function)))) or not found


def _describe_forward(kind: type) -> str:
    """With the functions that it calls by name, as a patch of `apply_rotary_pos_emb` would change."""
    forwards = [vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base) and base is not nn.Module]
    functions = (function for forward in forwards for function in _wrapped(forward))
    called = [function.__globals__.get(name) for function in functions for name in function.__code__.co_names]
    return _digest([_describe(each) for each in (*forwards, *called) if isinstance(each, FunctionType | partial)])


def _describe(value: Any, depth: int = 3) -> str:
    """A library's function goes by its name; a user's also by its code, and the numbers and tensors that it uses."""
    if type(value) in _SCALARS:
        return repr(value)
    if isinstance(value, Tensor) and not isinstance(value, ShardedTensor):
        return "{:.3g} {:.3g}".format(*sketch([value]))
    parts = [] if isinstance(value, FunctionType | MethodType) else [type(value).__name__]
    used = [*value.args, *value.keywords.values()] if isinstance(value, partial) else []
    for function in _wrapped(value) if callable(value) and not isinstance(value, nn.Module | type) else ():
        parts.append(function.__code__.co_qualname)
        if not _is_library(function):
            parts.append(_digest(_instructions(function.__code__)))
            used += [*(function.__defaults__ or ()), *map(function.__globals__.get, function.__code__.co_names)]
            used += [_contents(cell) for cell in function.__closure__ or ()]
    return " ".join([*parts, *([_digest([_describe(each, depth - 1) for each in used])] if used and depth else [])])


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


def _instructions(code: CodeType) -> list[Any]:
    constants = [each for each in code.co_consts if type(each) in _SCALARS or isinstance(each, CodeType)]
    return [code.co_code, code.co_names, *(_instructions(c) if isinstance(c, CodeType) else c for c in constants)]


def _digest(value: Any) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"
