"""The ways in which we get between a library and its callers."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper, wraps
from types import FunctionType
from typing import Any

from transformers.utils import logging as hf_logging

Stock = Callable[..., Any]  # what a patch stands in for


def override(target: type, applies: Callable[[Any], object]) -> Callable[[type], type]:
    """Decorates a class of methods `(self, stock, ...)`, which stand in for `target`'s on the instances concerned.

    Unlike a mixin, they come after the methods of a user's subclass, whose `super()` reaches them.
    """

    def diverted(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stock)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if applies(self):
                return ours(self, partial(stock, self), *args, **kwargs)
            return stock(self, *args, **kwargs)

        return method

    def decorate(overrides: type) -> type:
        for name, ours in vars(overrides).items():
            if isinstance(ours, FunctionType):
                stock = getattr(target, name)
                is_property = isinstance(stock, property)
                setattr(target, name, property(diverted(stock.fget, ours)) if is_property else diverted(stock, ours))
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
    function.__code__, function.__defaults__ = _trampoline.__code__.replace(co_name=function.__name__), None
    function.__kwdefaults__ = {"_ds_call": partial(ours, stock)}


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


@contextlib.contextmanager
def no_progress_bars() -> Iterator[None]:
    enabled = hf_logging.is_progress_bar_enabled()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            hf_logging.enable_progress_bar()
