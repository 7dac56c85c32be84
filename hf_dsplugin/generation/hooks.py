"""Forward hooks on a split model. Each rank's activations feed every rank's answer, so a hook that only one has may
look, but not touch."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.fast.path import is_users_hook


class Hook(NamedTuple):
    path: str
    table: dict[int, Any]
    key: int
    function: Callable[..., Any]


def users_hooks(modules: list[tuple[str, nn.Module]]) -> list[Hook]:
    return [
        Hook(path, table, key, hook)
        for path, module in modules
        for table in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in table.items()
        if is_users_hook(hook)
    ]


@contextlib.contextmanager
def looking_only(hooks: list[Hook]) -> Iterator[None]:
    try:
        for path, table, key, hook in hooks:
            table[key] = partial(_look_only, path, hook)
        yield
    finally:
        for _, table, key, hook in hooks:
            if key in table:  # it may have removed itself
                table[key] = hook


def _look_only(path: str, hook: Callable[..., Any], module: nn.Module, *values: Any) -> Any:
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    before = [tensor.detach().clone() for tensor in tensors]
    result = hook(module, *values)
    replaced = any(isinstance(v, Tensor) and not any(v is tensor for tensor in tensors) for v in tree_leaves(result))
    if replaced or not all(now.allclose(then, 0, 0, equal_nan=True) for now, then in zip(tensors, before, strict=True)):
        raise UnsupportedError(
            f"A hook on {path or 'the model'} changes activations, which the ranks of a TP group compute together. "
            "Register the same hooks on all of them."
        )
    return result
