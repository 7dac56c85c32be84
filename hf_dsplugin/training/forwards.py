"""What a sharded model's forward leaves on the autograd graph, so that backward can be a call of its ranks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.heads import caches_in
from hf_dsplugin.generation.service import Forward, service_of
from hf_dsplugin.sharding.collectives import shown_to_hooks
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor, full_tensor
from hf_dsplugin.training import parts

Collected = dict[int, tuple[Tensor, Shard, Tensor]]  # a leaf, its shard and this rank's part of its gradient, by `id`
collected: ContextVar[dict[Any, Collected]] = ContextVar("collected")  # in the running backward, by group


@dataclass(eq=False)
class Recorded:
    """One forward."""

    engine: Engine
    turn: Forward | None  # how the TP group ran it
    earlier: list[Any] = field(default_factory=list)  # the nodes that its own lead to
    leaves: list[Tensor] = field(default_factory=list)  # whose gradients the group has to sum


def differentiably(engine: Engine, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`forward` is a call of the model or one of its layers from outside, which the ranks make together."""
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError("torch.func's transforms are not supported on a sharded model: use torch.autograd.grad.")
    args, kwargs = tree_map_only(ShardedTensor, full_tensor, (args, kwargs))  # such as some rows of the embedding
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    group, first, given = engine.group, next_node(), _edges((args, kwargs))
    shown: list[Any] = []
    token = shown_to_hooks.set(shown)
    try:
        with engine.pager.recall.saving_notes() if engine.pager else contextlib.nullcontext():
            output = forward(*args, **kwargs)
    finally:
        shown_to_hooks.reset(token)

    results = _edges((output, caches_in(tree_leaves((args, kwargs)))))
    if group.size > 1:
        results += [GradientEdge(node, 0) for node, copy in shown if copy.requires_grad]
        mark(Recorded(engine, service_of(group).latest), results, first)
        return output
    recorded = Recorded(engine, None, [edge.node for edge in given])
    made: set[Any] = {edge.node for edge in results} - set(recorded.earlier)
    for node in made:
        if not hasattr(node, "variable"):
            node.metadata[parts.MARK] = recorded, True
    return output


def next_node() -> int:
    """The sequence number of the next one that this thread makes."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def _edges(values: Any) -> list[GradientEdge]:
    """Of the tensors that take a gradient, those in caches too."""
    leaves = tree_leaves(values)
    leaves += tree_leaves([vars(layer) for cache in caches_in(leaves) for layer in cache.layers])
    return [get_gradient_edge(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]


def mark(
    recorded: Recorded, results: Sequence[GradientEdge], first: int, in_parts: Iterable[Tensor] | None = None
) -> None:
    """For a split model's graph. A checkpoint that runs it again gives the inputs `in_parts`, as it has the results."""
    engine, weights = recorded.engine, _split_weights(recorded.engine)
    kept = {tensor.data_ptr() for tensor in in_parts or ()}

    def collector(leaf: Tensor) -> parts.Collect | None:
        shard = weights.get(id(leaf), Shard(tuple(leaf.shape)))
        is_input = bool(kept) and type(leaf) is Tensor and leaf.data_ptr() in kept
        return partial(_collect, engine.group, leaf, shard) if shard and shard.is_repeated and not is_input else None

    boundary = parts.convert(engine.group, results, first, collector, are_whole=in_parts is None)
    recorded.earlier += boundary.outside
    recorded.leaves += boundary.leaves
    for node, takes_whole in boundary.inside.items():
        node.metadata.setdefault(parts.MARK, (recorded, takes_whole))


def _split_weights(engine: Engine) -> dict[int, Shard | None]:
    """The shards of the leaves that layers compute with, by `id`. None for those whose gradients the pager sums."""
    found: dict[int, Shard | None] = {id(engine.pager.gradients.anchor): None} if engine.pager else {}
    for weight in engine.module().parameters():
        if isinstance(weight, ShardedTensor) and weight.trains_locally and weight.store.placement.shard.is_split:
            found[id(weight.slice())] = None if weight.store.pages else weight.store.placement.shard
    return found


def _collect(group: Any, leaf: Tensor, shard: Shard, gradient: Tensor) -> None:
    own = collected.get()[group]
    if known := own.get(id(leaf)):
        known[2].add_(gradient)
    else:
        own[id(leaf)] = leaf, shard, gradient.to_dense().to(leaf.dtype, copy=True)


def recorded_at(node: Any) -> Recorded | None:
    return node.metadata.get(parts.MARK, (None,))[0] if node is not None else None


def entries_under(roots: Iterable[Any]) -> Iterator[tuple[Any, Recorded, bool]]:
    """The nodes at which a backward from these enters our models, and whether each takes a whole gradient."""
    nodes = list(dict.fromkeys(roots))
    seen = {None, *nodes}
    for node in nodes:
        if found := node.metadata.get(parts.MARK):
            yield node, *found
        following = found[0].earlier if found else [each for each, _ in node.next_functions]
        nodes += (new := [each for each in dict.fromkeys(following) if each not in seen])
        seen.update(new)
