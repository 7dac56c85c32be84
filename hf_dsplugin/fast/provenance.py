"""Whether the code that a method runs is the libraries' own, or has been patched.

A function is judged by where it was compiled, not against an earlier look at it. So a patch is found whether it came
before our import or after, and whatever `functools.wraps` makes it say of itself.
"""

import dis
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache, cached_property, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from transformers.utils.generic import GeneralInterface

from hf_dsplugin.sharding.mixins import unmixed

_OURS = "hf_dsplugin"
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = {"torch", "transformers", "peft", "kernels", _OURS}
_TRUSTED = _LIBRARIES | (sys.stdlib_module_names - {"unittest"})  # a mock is a patch
# Past the file of a method itself, only this one is searched. The others hold logging, checks and optional kernels.
_MASKS = "transformers.masking_utils"
_UNUSED_IN_GENERATION = {"loss_function"}


class Reach:
    """The functions that some methods of a class lead to. Use `reach_of`, which keeps the result while it holds."""

    def __init__(self, kind: type, methods: tuple[str, ...], implementations: frozenset[str]) -> None:
        self.patched: str | None = None  # the first name that leads out of the libraries
        self.attributes: set[str] = set()  # what the code reads from `self`
        self.methods: set[str] = set()  # those of them that the class defines
        self._owners = [owner for owner in kind.__mro__[:-1] if not _is_our_mixin(owner)]
        self._implementations = implementations
        self._bindings: list[tuple[Mapping[str, Any], str, Any]] = []
        self._codes: dict[FunctionType, CodeType] = {}
        self._searched: set[FunctionType] = set()
        for name in methods:
            self._visit_attribute(name)

    def is_current(self) -> bool:
        """Whether every name on the way still means what it did."""
        return all(space.get(name) is value for space, name, value in self._bindings) and all(
            function.__code__ is code for function, code in self._codes.items()
        )

    def _look_up(self, space: Mapping[str, Any], name: str) -> Any:
        self._bindings.append((space, name, value := space.get(name)))
        return value

    def _unwrap(self, value: Any) -> Any:
        """What lies under its decorators; None if that, or one of them, is not a library's."""
        layers = list(_layers(value))
        self._codes |= {layer: layer.__code__ for layer in layers if type(layer) is FunctionType}
        for layer in layers:
            if isinstance(layer, nn.Module):
                self._look_up(vars(layer), "forward")
        return layers[-1] if all(map(_is_trusted, layers)) else None

    def _visit_attribute(self, name: str) -> None:
        """Looks in every base class, since `super()` may lead to any."""
        if name in self.attributes or name in _UNUSED_IN_GENERATION or name in ("__class__", "__dict__"):
            return
        self.attributes.add(name)
        for owner in self._owners:
            value = self._look_up(vars(owner), name)
            if not hasattr(type(value), "__get__"):
                continue
            self.methods.add(name)
            function = self._unwrap(value)
            if type(function) is FunctionType and _package_of(function) == _OURS:
                continue
            home = function.__globals__["__name__"] if type(function) is FunctionType else None
            # Undoing a patch by assignment may leave a base class's method on this one.
            if home not in [base.__module__ for base in owner.__mro__]:
                self.patched = self.patched or f"{owner.__name__}.{name}"
            elif home != nn.Module.__module__:
                self._search(function)

    def _search(self, function: FunctionType) -> None:
        if function in self._searched or self.patched:
            return
        self._searched.add(function)
        for first, *others in _names_in(function.__code__):
            if first != "self":
                self._visit_global(function.__globals__, first, others)
            elif others:
                self._visit_attribute(others[0])

    def _visit_global(self, space: dict[str, Any], name: str, attributes: list[str]) -> None:
        home, value = space["__name__"], self._look_up(space, name)
        for attribute in attributes:  # as in `nn.functional.linear`
            if not (isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _LIBRARIES):
                break
            name, value = attribute, self._look_up(vars(value), attribute)
        if isinstance(value, GeneralInterface):
            for key in self._implementations:  # "sdpa" stands for `sdpa_mask`, or `sdpa_attention_forward`
                entry = self._look_up(value, key)
                if entry is not None and not self._visit_function(entry, key.partition("_")[0], None):
                    self.patched = self.patched or f'{name}["{key}"]'
        elif callable(value) and not self._visit_function(value, name, home):
            self.patched = self.patched or name

    def _visit_function(self, value: Any, name: str, caller: str | None) -> bool:
        """Whether it is what this name should stand for: not another of a library's functions, or another family's."""
        function = self._unwrap(value)
        if function is None or _letters(name) not in _letters(getattr(function, "__name__", type(function).__name__)):
            return False
        if type(function) is FunctionType:
            home = function.__globals__["__name__"]
            if caller is None or home in (caller, _MASKS):
                self._search(function)
            elif home.startswith("transformers.models.") and home.split(".")[:3] != caller.split(".")[:3]:
                return False
        return True


_reaches: dict[tuple[type, tuple[str, ...], frozenset[str]], Reach] = {}


def reach_of(kind: type, methods: tuple[str, ...], implementations: frozenset[str] = frozenset()) -> Reach:
    """`implementations` are the keys, such as "sdpa", under which the code looks up attention, masks and experts."""
    key = kind, methods, implementations
    if (reach := _reaches.get(key)) and reach.is_current():
        return reach
    reach, stock = Reach(*key), unmixed(kind)
    # A patch, or a class that was made for one module, may hold a model, which must not live on in here.
    if not reach.patched and getattr(sys.modules.get(stock.__module__), stock.__name__, None) is stock:
        _reaches[key] = reach
    return reach


def is_from_a_library(function: Any) -> bool:
    """For a callable that a module keeps as an attribute, such as its activation."""
    return all(map(_is_trusted, _layers(function.func if type(function) is partial else function)))


def _layers(value: Any) -> Iterator[Any]:
    """A callable's decorators from the outside in, and then the callable."""
    while value is not None:
        if type(value) in (MethodType, staticmethod, classmethod):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        elif type(value) is cached_property:
            value = value.func
        elif isinstance(value, nn.Module) and _package_of(type(value).forward) == "kernels":
            yield value  # where that package is installed, it puts a module around each function that has a Hub kernel
            value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
        else:
            yield value
            value = None if isinstance(value, type) else getattr(value, "__wrapped__", None)


def has_own_forward(module: nn.Module) -> bool:
    """Whether something, such as a Hub kernel, has taken the place of its class's."""
    return getattr(module.forward, "__func__", None) is not type(module).forward


def _is_trusted(value: Any) -> bool:
    if isinstance(value, nn.Module):  # outside the model's tree, it passes only if it is a mere function
        is_bare = not (value._modules or value._forward_hooks or value._forward_pre_hooks or has_own_forward(value))
        return is_bare and _package_of(type(value).forward) in _LIBRARIES
    return type(value) is BuiltinFunctionType or _package_of(value) in _TRUSTED


def _package_of(value: Any) -> str:
    if type(value) is not FunctionType:
        return (value if isinstance(value, type) else type(value)).__module__.partition(".")[0]
    file, space = value.__code__.co_filename, value.__globals__
    if file.startswith(_OUR_FOLDER):
        return _OURS
    # Edited source that is run by `exec` has the library's globals, but not its file.
    is_at_home = file.startswith("<frozen ") or _stem(file) == _stem(space.get("__file__") or "")
    return space.get("__name__", "").partition(".")[0] if is_at_home else ""


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".")[0]


def _is_our_mixin(kind: type) -> bool:
    return _package_of(kind) == _OURS


@cache
def _names_in(code: CodeType) -> list[tuple[str, ...]]:
    """The dotted names that the code reads, where they start at `self` or at a global."""
    names: list[list[str]] = []
    name: list[str] = []
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            name.append(argument)
        elif operation == "LOAD_GLOBAL":
            names.append(name := [argument])
        elif "LOAD_FAST" in operation or operation == "LOAD_DEREF":
            name = [argument[-1] if isinstance(argument, tuple) else argument]  # one instruction may name two
            if name == ["self"]:
                names.append(name)
        elif operation != "EXTENDED_ARG":
            name = []
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return list(dict.fromkeys((*map(tuple, names), *inner)))
