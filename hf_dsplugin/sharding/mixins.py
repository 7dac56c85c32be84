"""Gives a module our behaviour by swapping its class for a subclass. A copy that leaves its model is stock again."""

from contextvars import ContextVar
from functools import cache
from typing import Any

from torch import nn

from hf_dsplugin.sharding.shard import Shard

copying_model: ContextVar[bool] = ContextVar("copying_model", default=False)  # whole, so its parts stay sharded


def mix_in(module: Any, mixin: type) -> None:
    """Puts `mixin` before the module's class. Transformers looks classes up by name, so the name stays."""
    module.__class__ = _mixed(mixin, module.__class__, named_after=module.__class__)


def mix_under(table: nn.Embedding, mixin: type) -> None:
    """Puts `mixin` in the place of `nn.Embedding`, so that a subclass still scales or offsets what it looks up."""
    own: Any = type(table)
    table.__class__ = _mixed(*(() if own is nn.Embedding else (own,)), mixin, named_after=own)


def unmixed(kind: type) -> type:
    """The class that a module had before any mixin."""
    return getattr(kind, "ds_unmixed", kind)


@cache
def _mixed(*bases: Any, named_after: Any) -> type:
    names = {name: getattr(named_after, name) for name in ("__module__", "__qualname__", "__doc__")}
    copying = {"__copy__": shallow_copy, "__reduce_ex__": _reduce} if named_after is unmixed(named_after) else {}
    own = {name: method for name, method in copying.items() if not any(name in vars(base) for base in bases)}
    return type(named_after.__name__, bases, names | own | {"ds_unmixed": unmixed(named_after)})


def shallow_copy(module: Any) -> Any:
    """It shares the original's tensors and children, so it keeps the mixins."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def stock_state(module: Any) -> dict[str, Any]:
    """A module's attributes as they were before it was split."""
    state = module.__getstate__()
    state |= state.get("ds_whole", {})
    ours = ("group", "shard") if "group" in state and "shard" in state else ()
    return {name: value for name, value in state.items() if not name.startswith("ds_") and name not in ours}


def _reduce(module: Any, protocol: int) -> Any:
    """For `copy` and `pickle`."""
    kind = type(module)
    if copying_model.get():
        return object.__new__, (kind,), module.__getstate__()
    state = stock_state(module)
    if format := next((base for base in reversed(kind.__mro__) if "affine" in vars(base)), None):
        return _new_quantized, (unmixed(kind), format), state | {"whole": Shard(state["whole"].shape)}
    return object.__new__, (unmixed(kind),), state


def _new_quantized(kind: type, format: type) -> Any:
    """No stock class computes on these tensors."""
    return object.__new__(_mixed(format, kind, named_after=kind))
