"""Every ATen operation on sharded tensors. Autograd sits above this, so gradients need nothing of their own.

A view only takes note of its strides. An elementwise operation between equal placements runs on the local tensors, and
so does a norm, but for one small collective. Anything else gathers the rows that it touches, and writes them back.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.tensor.history import Histories, History, compare
from hf_dsplugin.sharding.tensor.placement import Placement
from hf_dsplugin.sharding.tensor.storage import ShardedStorage
from hf_dsplugin.sharding.tensor.view import ShardedView

aten = torch.ops.aten

_LIKE = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
_OVERWRITES = {aten.copy_, aten.fill_, aten.zero_, aten._foreach_copy_, aten._foreach_zero_}
_ELEMENTWISE = {*_LIKE, *_OVERWRITES, aten.clone, aten._to_copy, aten.masked_fill_}  # that PyTorch doesn't tag so
_SHAPE_ONLY = {*_LIKE, aten.rand_like, aten.randn_like, aten.randint_like, aten.new_empty, aten.new_empty_strided}
_SHAPE_ONLY |= {aten.new_zeros, aten.new_ones, aten.new_full}
_LIST_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")


class Call:
    """An operation with its arguments, by name."""

    def __init__(self, func: Any, arguments: dict[str, Any]) -> None:
        self.func, self.arguments = func, arguments
        self.packet = func.overloadpacket

    def tensors(self, written: bool | None = None) -> Iterator[Tensor]:
        """All of them, or only those that the operation does or does not write to."""
        for name, value in self.arguments.items():
            if written is None or written == (name in _written(self.func)):
                yield from (each for each in _listed(value) if isinstance(each, Tensor))

    def sharded(self, written: bool | None = None) -> list[ShardedView]:
        return [tensor for tensor in self.tensors(written) if isinstance(tensor, ShardedView)]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Call":
        def each(value: Any) -> Any:
            changed = [change(item) if isinstance(item, Tensor) else item for item in _listed(value)]
            return changed if isinstance(value, list | tuple) else changed[0]

        return Call(self.func, {name: each(value) for name, value in self.arguments.items()})

    def run(self) -> Any:
        positional = [self.arguments[name] for name in _positional(self.func) if name in self.arguments]
        named = {name: value for name, value in self.arguments.items() if name not in _positional(self.func)}
        return self.func(*positional, **named)

    def before_writes(self) -> None:
        source = _listed(self.arguments.get("src"))
        for target in self.sharded(written=True):
            target.store.before_write(bool(source) and getattr(source[0], "dtype", None) == target.store.dtype)

    def returning_written(self, result: Any) -> Any:
        """An operation that writes returns its targets, if anything."""
        if result is None or not _written(self.func) or not self.func._schema.returns[0].alias_info:
            return result
        targets = tuple(self.arguments[name] for name in _written(self.func))
        return targets if isinstance(result, tuple) else targets[0]


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else (value,)


@cache
def _positional(func: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in func._schema.arguments if not argument.kwarg_only)


@cache
def _written(func: Any) -> tuple[str, ...]:
    return tuple(each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write)


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # In inference mode, operations such as `reshape` and `linear` arrive before they are taken apart.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if func.is_view:
        return _view(func, args[0], args[1:], kwargs)
    call = Call(func, dict(zip(_positional(func), args, strict=False)) | kwargs)
    if torch.Tag.inplace_view in func.tags and (targets := call.sharded(written=True)):
        raise UnsupportedError(f"{func} would change the shape of {targets[0].store.name}, which is sharded.")
    name = call.packet.__name__
    if call.packet is aten._amp_foreach_non_finite_check_and_unscale_:
        return _unscale(*args)
    if call.packet in (aten._foreach_norm, aten.linalg_vector_norm) and (norms := _norms(call)) is not None:
        return norms if call.packet is aten._foreach_norm else norms[0]
    if name.startswith(("_foreach_", "_fused_ada", "_fused_sgd")) and not name.startswith(_LIST_REDUCTIONS):
        return _for_each(call)
    if name.startswith("_foreach_"):
        return [_on_whole(item)[0] for item in _items(call)]
    is_elementwise = torch.Tag.pointwise in func.tags or call.packet in _ELEMENTWISE
    if is_elementwise and torch.Tag.nondeterministic_seeded not in func.tags and _is_local(call):
        return _on_local(call, {})
    if call.packet in _SHAPE_ONLY:
        return call.mapped(lambda like: torch.empty((), dtype=like.dtype, device=like.device).expand(like.shape)).run()
    return _on_whole(call)


def _view(func: Any, base: ShardedView, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if base.is_entire and func.overloadpacket in (aten.detach, aten.alias):
        return type(base).over(base.store)
    found = func(base.as_meta(), *args, **kwargs)
    if isinstance(found, Tensor):
        return type(base).over(base.store, found)
    return [type(base).over(base.store, each) for each in found]


def _on_whole(call: Call) -> Any:
    call.before_writes()
    targets, gathered = {id(target) for target in call.sharded(written=True)}, {}
    for view in {id(view): view for view in call.sharded()}.values():
        rows = view.covered_rows()
        flat = view.store.read(rows) if rows else torch.empty(0, device=view.device)
        flat = flat.clone() if id(view) in targets else flat
        gathered[id(view)] = view.within(flat, rows), view, rows, flat
    result = call.mapped(lambda tensor: gathered[id(tensor)][0] if id(tensor) in gathered else tensor).run()
    for key, (plain, view, rows, flat) in gathered.items():
        if key in targets and plain.shape != view.shape:
            raise UnsupportedError(f"{call.func} would change the shape of {view.store.name}, which is sharded.")
        if key in targets and rows:
            view.store.write(rows, flat, torch.Tag.nondeterministic_seeded in call.func.tags)
    return call.returning_written(result)


def _is_local(call: Call) -> bool:
    """Whether an elementwise operation can run on this rank's parts alone."""
    views, targets = call.sharded(), list(call.tensors(written=True))
    store = views[0].store
    if not all(view.is_entire and view.store.placement == store.placement for view in views):
        return False
    if not all(view.store.has_local(is_written=any(view is target for target in targets)) for view in views):
        return False
    if targets:
        return all(isinstance(target, ShardedView) for target in targets)
    # The result is this rank's own if an operand may be, in a model call, and where backward goes on to fill it.
    partition = store.placement.partition
    is_own = store.is_alone or bool(partition and partition.replicas.is_open())
    is_own |= call.packet in _LIKE and torch._C._current_graph_task_id() != -1
    stays = call.arguments.get("device", store.device) in (None, store.device) and not call.arguments.get("pin_memory")
    return stays and not is_own and len(views) == len(list(call.tensors()))


def _on_local(call: Call, known: dict[int, History]) -> Any:
    """`known` has the histories of plain operands, by identity: each takes a pass over it, and waits for the device."""
    call.before_writes()
    store = call.sharded()[0].store
    place, shape = store.local.device, store.placement.shard.shape

    def local(tensor: Tensor) -> Tensor:
        if isinstance(tensor, ShardedView):
            return tensor.store.local.detach().to(place)
        return (store.placement.cut(tensor.expand(shape)) if tensor.ndim else tensor).to(place)

    on_local = call.mapped(local)
    on_local.arguments.pop("device", None)
    result, histories = on_local.run(), _histories(call, known)
    for target in call.sharded(written=True):
        target.store.remember(histories)
        torch.autograd.graph.increment_version(target.store.local)
    if _written(call.func):
        return call.returning_written(result)

    def wrapped(local: Tensor) -> Tensor:
        made = store.like(local.contiguous(), f"a tensor made from {store.name.removeprefix('a tensor made from ')}")
        made.remember(histories)
        return type(call.sharded()[0]).over(made)

    return wrapped(result) if isinstance(result, Tensor) else type(result)(map(wrapped, result))


def _histories(call: Call, known: dict[int, History]) -> Histories:
    """Of an elementwise operation's result, for each group."""
    ignored = {"device", "out", *(["self"] if call.packet in _OVERWRITES or call.packet in _LIKE else [])}
    operands = [each for name, value in call.arguments.items() if name not in ignored for each in _listed(value)]
    groups = call.sharded()[0].store.placement.writers
    for value in operands if groups else ():
        if not isinstance(value, ShardedView) and id(value) not in known:
            known[id(value)] = History.of(value)

    def of(value: Any, group: Any) -> History:
        return value.store.histories.get(group, History()) if isinstance(value, ShardedView) else known[id(value)]

    name = History.of(call.packet.__name__)
    return {group: History.combine([name, *(of(value, group) for value in operands)]) for group in groups}


def _items(call: Call) -> Iterator[Call]:
    """An operation on lists, as one for each place in them."""
    count = len(call.arguments["self"])

    def item(name: str, value: Any, index: int) -> Any:
        is_listed = isinstance(value, list | tuple) or name == "scalars"  # which may come as one tensor
        return value[index : index + 1] if is_listed else value

    for index in range(count):
        yield Call(call.func, {name: item(name, value, index) for name, value in call.arguments.items()})


def _for_each(call: Call) -> Any:
    known: dict[int, History] = {}
    results = []
    for item in list(_items(call)):
        if not item.sharded():
            results.append(item.run())
        else:
            results.append(_on_local(item, known) if _is_local(item) else _on_whole(item))
    return None if results[0] is None else [result[0] for result in results]


def _by_groups(tensors: Sequence[Tensor]) -> dict[Any, list[int]]:
    """The places of the sharded ones, by the groups that hold them."""
    found: dict[Any, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, ShardedView):
            found.setdefault(tensor.store.placement.holders, []).append(index)
    return found


def _can_reduce(tensor: Tensor) -> bool:
    """A weight in ZeRO-3's blocks is fetched instead, which the other replicas need not ask for too."""
    return not isinstance(tensor, ShardedView) or (tensor.is_entire and tensor.store.pages is None)


def _norms(call: Call) -> list[Tensor] | None:
    """Collective. Each element counts once, and every rank gets the same bits. None if it has to gather."""
    tensors, given = list(call.tensors()), call.arguments
    order = given.get("ord", 2)
    if not (order > 0 and all(map(_can_reduce, tensors))) or given.keys() - {"self", "ord", "dtype"}:
        return None
    norms = [
        tensor if isinstance(tensor, ShardedView) else aten.linalg_vector_norm(tensor, order, dtype=given.get("dtype"))
        for tensor in tensors
    ]
    for places in _by_groups(tensors).values():
        stores: list[ShardedStorage] = [tensors[index].store for index in places]  # type: ignore[attr-defined]
        placement: Placement = stores[0].placement
        parts = _local_norms(stores, order)
        name = f"the norm of {stores[0].name}" + f" and {len(stores) - 1} more" * (len(stores) > 1)
        with placement.call(name, placement.holders):
            for group in placement.holders:
                compare(group, {store.name: store.histories for store in stores})
                parts = torch.linalg.vector_norm(group.all_gather(parts), order, 0)
        for index, norm in zip(places, parts.unbind(), strict=True):
            norms[index] = norm.to(given.get("dtype") or tensors[index].dtype)
    return norms


def _local_norms(stores: Sequence[ShardedStorage], order: float) -> Tensor:
    dtype = torch.float64 if any(store.dtype == torch.float64 for store in stores) else torch.float32
    held = [store.placement.without_repeats(store.local.detach()) for store in stores]
    norms = torch._foreach_norm([local if local.numel() else local.new_zeros(1) for local in held], order, dtype)
    return torch.stack([norm.to(norms[0].device) for norm in norms]).to(stores[0].device)


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Collective. GradScaler's check: every rank skips the step if any has to."""
    held: dict[torch.device, list[Tensor]] = {}
    for gradient in gradients:
        local = gradient.store.local if isinstance(gradient, ShardedView) else gradient
        held.setdefault(local.device, []).append(local)
    for device, tensors in held.items():
        aten._amp_foreach_non_finite_check_and_unscale_(
            tensors, found := found_inf.to(device), inverse_scale.to(device)
        )
        found_inf.copy_(found)
    for places in _by_groups(gradients).values():
        placement = gradients[places[0]].store.placement  # type: ignore[attr-defined]
        with placement.call("GradScaler's check for overflow", placement.holders):
            for group in placement.holders:
                found_inf.fill_(max(group.channel.share(found_inf.item())))
