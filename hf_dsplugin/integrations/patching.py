"""The ways in which we get between a library and its callers."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper, wraps
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from transformers.utils import logging as hf_logging

from hf_dsplugin.integrations.versions import blame_library

Stock = Callable[..., Any]  # what a patch stands in for

_made: list[tuple[str, Callable[[], None]]] = []  # for each patch, our module that made it, and how to take it back


def _set(ours: Callable[..., Any], owner: object, **values: Any) -> None:
    for name, value in values.items():
        _made.append((ours.__module__, partial(setattr, owner, name, getattr(owner, name))))
        setattr(owner, name, value)


def undo(applies: Callable[[str], bool]) -> None:
    """Takes back the patches of some of our modules, which must be the latest ones on their targets."""
    for entry in [entry for entry in reversed(_made) if applies(entry[0])]:
        _made.remove(entry)
        entry[1]()


def override(target: type, applies: Callable[[Any], object]) -> Callable[[type], type]:
    """Decorates a class of methods `(self, stock, ...)`, which stand in for `target`'s on the instances concerned.

    Unlike a mixin, they come after the methods of a user's subclass, whose `super()` reaches them.
    """

    def diverted(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stock)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not applies(self):
                return stock(self, *args, **kwargs)
            try:
                return ours(self, partial(stock, self), *args, **kwargs)
            except AttributeError as error:
                blame_library(f"{target.__name__}.{ours.__name__}", error)
                raise

        return method

    def decorate(overrides: type) -> type:
        for name, ours in vars(overrides).items():
            if isinstance(ours, FunctionType):
                stock = getattr(target, name)
                is_property = isinstance(stock, property)
                method = property(diverted(stock.fget, ours)) if is_property else diverted(stock, ours)
                _set(ours, target, **{name: method})
        return overrides

    return decorate


def _trampoline(*args: Any, _ds_call: Any, **kwargs: Any) -> Any:
    return _ds_call(*args, **kwargs)


def replace_in_place(function: Any, ours: Callable[..., Any]) -> None:
    """Makes `function` call `ours(stock, ...)`, also for those who have already imported it by name."""
    stock = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    stock.__kwdefaults__ = function.__kwdefaults__
    function.__wrapped__ = update_wrapper(stock, function)  # keeps the signature
    del stock.__wrapped__  # type: ignore[attr-defined]
    code = _trampoline.__code__.replace(co_name=function.__name__)
    _set(ours, function, __code__=code, __defaults__=None, __kwdefaults__={"_ds_call": partial(ours, stock)})


@contextlib.contextmanager
def replaced(owner: object, **values: Any) -> Iterator[None]:
    """Attributes of one instance, for the length of a block."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def replaced_for(user: ModuleType, name: str, **values: Any) -> contextlib.AbstractContextManager[None]:
    """Functions of the module that `user` has imported as `name`, for `user` alone and for the length of a block."""
    return replaced(user, **{name: SimpleNamespace(**vars(getattr(user, name)) | values)})


@contextlib.contextmanager
def no_progress_bars() -> Iterator[None]:
    enabled = hf_logging.is_progress_bar_enabled()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            hf_logging.enable_progress_bar()
