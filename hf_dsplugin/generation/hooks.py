"""A user's hooks on a split model. They run for their own rank's requests alone, and see whole activations.

At a module where an owner of the request has one, all ranks join the slices that go in and come out. The owners run
their hooks on those, and the group goes on with what the hooks left.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_flatten, tree_unflatten

from hf_dsplugin.distributed import parcels
from hf_dsplugin.errors import DisagreementError
from hf_dsplugin.fast.checks import is_users_hook
from hf_dsplugin.generation.activations import Activations, whole_gradients
from hf_dsplugin.generation.constants import is_users_code, own_forward
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.sharding.layers import SlicedLinear, SummedLinear, called_as_whole
from hf_dsplugin.sharding.scope import Scope, current_scope, entering
from hf_dsplugin.sharding.sketch import Sketch, rounding, sketch

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_PLAIN = (Tensor, bool, int, float, str, type(None))


def hooked_paths(modules: Sequence[tuple[str, nn.Module]]) -> list[str]:
    """Where this rank's own code runs beside the model's."""
    if any(getattr(torch_module, f"_global{table}") for table in _TABLES):
        return [path for path, _ in modules]
    return [
        path
        for path, module in modules
        if any(is_users_hook(hook) for table in _TABLES for hook in vars(module)[table].values())
    ]


def wrapped_paths(modules: Sequence[tuple[str, nn.Module]]) -> list[str]:
    """The layers whose forward the user has replaced, and that could be given or give back a slice."""
    return [path for path, module in modules if _is_wrapped(module)]


def _is_wrapped(module: Any) -> bool:
    forward = own_forward(module)
    if forward is None or module._modules or not is_users_code(forward):
        return False
    return isinstance(module, SlicedLinear | SummedLinear) or not vars(module).get("ds_shards")


@dataclass(frozen=True)
class Hooks:
    """Where the ranks of a group have hooks on one model."""

    by_rank: Sequence[Sequence[str]]
    wrapped: Sequence[str]  # the same on every rank
    serve: Callable[[list[Any]], object]  # the model calls that a hook makes

    @contextlib.contextmanager
    def running_for(self, engine: Engine, owners: Sequence[int]) -> Iterator[None]:
        """Collective. Goes around the computation of a request of these ranks."""
        sites = {*self.wrapped, *(path for rank in owners for path in self.by_rank[rank])}
        before: list[tuple[nn.Module, Any]] = []
        try:
            for path in {*sites, *self.by_rank[engine.group.rank]}:
                module = engine.module().get_submodule(path)
                before.append((module, vars(module).get("_call_impl")))
                site = _Site(engine, path, module, owners, self.serve)
                vars(module)["_call_impl"] = partial(site.call, site.with_wholes if path in sites else module.forward)
            yield
        finally:
            for module, outer in before:
                _set(module, "_call_impl", outer)


def _set(module: nn.Module, name: str, value: Any) -> None:
    vars(module).pop(name, None)
    if value is not None:
        vars(module)[name] = value


class _Site:
    def __init__(
        self, engine: Engine, path: str, module: Any, owners: Sequence[int], serve: Callable[[list[Any]], object]
    ) -> None:
        self._group, self._path, self._module, self._owners, self._serve = engine.group, path, module, owners, serve
        self._activations, self._is_owner = Activations(engine, module), engine.group.rank in owners

    def call(self, as_group: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A hook or another thread may call the module by itself."""
        if current_scope(self._group) is Scope.SHARED:
            return as_group(*args, **kwargs)
        return type(self._module)._call_impl(self._module, *args, **kwargs)

    def with_wholes(self, *args: Any, **kwargs: Any) -> Any:
        module, group, activations = self._module, self._group, self._activations
        own, forward = own_forward(module), module.forward
        inputs, input_cuts = activations.join((args, kwargs), is_output=False)
        visit, output_cuts = _Visit(inputs), []

        def between_hooks(*args: Any, **kwargs: Any) -> Any:
            nonlocal visit, output_cuts
            _set(module, "forward", own)
            with entering(group, Scope.SHARED):
                args, kwargs = self._agree(visit, (args, kwargs))
                if _is_wrapped(module):
                    with called_as_whole(module):
                        output = forward(*args, **kwargs)
                    output_cuts = activations.cuts_of_whole(input_cuts)
                else:
                    args, kwargs = activations.cut((args, kwargs), input_cuts)
                    output, output_cuts = activations.join(forward(*args, **kwargs), is_output=True)
            visit = _Visit(output)
            return visit.values

        args, kwargs = visit.values
        if not self._is_owner:
            output = between_hooks(*args, **kwargs)
            return activations.cut(self._agree(visit, output), output_cuts)
        between_hooks.ds_own = own  # type: ignore[attr-defined]
        try:
            _set(module, "forward", between_hooks)
            with entering(group, Scope.OUTSIDE):
                output = type(module)._call_impl(module, *args, **kwargs)
        finally:
            _set(module, "forward", own)
        return activations.cut(self._agree(visit, output), output_cuts)

    def _agree(self, visit: "_Visit", values: Any) -> Any:
        """Collective. What the owners' hooks have made of the values, on every rank."""
        group, channel = self._group, self._group.channel
        while any(offers := group.meet(None)):
            self._serve(offers)
        leaves, structure = tree_flatten(values)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_changed, follows = visit.is_changed(leaves), [tensor.requires_grad for tensor in tensors]
        reports = channel.share([is_changed, [follows, [tensor.shape for tensor in tensors]]])
        is_alike = all(reports[rank][1] == reports[self._owners[0]][1] for rank in self._owners)
        if is_changed := any(changed for changed, _ in reports):
            sketches = [Sketch(*found) for found in channel.share(sketch(tensors))]
            first = sketches[self._owners[0]]
            is_alike &= all(first.is_close(sketches[rank], rounding(tensors) / 10) for rank in self._owners)
        if not is_alike:
            raise DisagreementError(
                f"A hook on {self._path or 'the model'} changes activations in one way on some of the ranks that make "
                "this call, and in another way or not at all on others. Register the same hooks on all of them."
            )
        if is_changed and len(self._owners) < group.size:
            portable = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, _PLAIN)}
            is_sender = group.rank == self._owners[0]
            sent = parcels.pack((len(leaves), portable), "What a hook returns") if is_sender else b""
            count, theirs = parcels.unpack(channel.exchange(sent)[self._owners[0]], group.device)
            if count != len(leaves):
                raise DisagreementError(f"A hook on {self._path} changes the number of values, so all ranks need it.")
            leaves = leaves if self._is_owner else [theirs.get(index, leaf) for index, leaf in enumerate(leaves)]
        return tree_unflatten(whole_gradients(group, leaves, visit.first_node), structure)


class _Visit:
    """Values on their way through hooks, which get copies, so that a change in place shows."""

    def __init__(self, values: Any) -> None:
        self.first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        self._originals, structure = tree_flatten(values)
        copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in self._originals]
        self.values = tree_unflatten(copies, structure)

    def is_changed(self, leaves: list[Any]) -> bool:
        return len(leaves) != len(self._originals) or not all(map(_is_same, leaves, self._originals))


def _is_same(now: Any, before: Any) -> bool:
    if not (isinstance(now, Tensor) and isinstance(before, Tensor)):
        return now is before
    return (now.shape, now.dtype) == (before.shape, before.dtype) and now.allclose(before, 0, 0, equal_nan=True)
