"""Backward through a split or paged model, as one call of its ranks.

To the caller's graph, a forward is a single node. That node's backward runs the model's own graph inside a call, so
its collectives have a deadline, and a failure on one rank ends it on all.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from hf_dsplugin.distributed.buckets import sum_each
from hf_dsplugin.distributed.following import together
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import DisagreementError, UnsupportedError
from hf_dsplugin.fast.backends import without_cudnn_attention
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.service import service_of
from hf_dsplugin.sharding import dropout
from hf_dsplugin.sharding.collectives import running_backward
from hf_dsplugin.sharding.scope import Scope, entering
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.sharding.tensor.gradients import check_same_loss, pass_on
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor, full_tensor, local_shard


def differentiably(engine: Engine, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`forward` is a call of `module` from outside, which the ranks make together."""
    args, kwargs = tree_map_only(ShardedTensor, full_tensor, (args, kwargs))  # such as some rows of the embedding
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    group = engine.group
    arguments, structure = tree_flatten((args, kwargs))
    inputs = {id(value): value for value in arguments if _is_followed(value)}
    copies = {key: value.detach().requires_grad_() for key, value in inputs.items()}
    args, kwargs = tree_unflatten([copies.get(id(value), value) for value in arguments], structure)
    with engine.pager.recall.saving_notes() if engine.pager else contextlib.nullcontext():
        output = forward(*args, **kwargs)

    values, structure = tree_flatten(output)
    results = {id(value): value for value in values if _is_followed(value)}
    if not results:
        return output
    edges = [get_gradient_edge(result) for result in results.values()]
    found = (*module.parameters(), *(_leaves_under(edges) if group.size > 1 else ()))
    sharded = [weight for weight in module.parameters() if isinstance(weight, ShardedTensor)]
    slices = {id(weight.slice()) for weight in sharded if weight.store.placement.shard.is_split}
    others = {id(leaf): leaf for leaf in found if leaf.requires_grad and id(leaf) not in slices}
    leaves = {id(copy): copy for copy in copies.values()} | others
    graph = _Graph(
        engine,
        edges,
        list(leaves.values()),
        len(copies),
        service_of(group).latest if group.size > 1 else None,
    )
    sources = [*inputs.values(), *graph.leaves[len(copies) :], torch.empty(0, requires_grad=True)]
    attached = dict(zip(results, _Boundary.apply(graph, list(results.values()), *sources), strict=True))
    return tree_unflatten([attached.get(id(value), value) for value in values], structure)


def _is_followed(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _leaves_under(edges: Iterable[GradientEdge]) -> Iterator[Tensor]:
    """Not all are parameters of the module: a hook may add a vector of its own, and a prefix comes inside a cache."""
    nodes: list[Any] = [edge.node for edge in edges]
    seen = set(nodes)
    for node in nodes:
        if isinstance(getattr(node, "graph", None), _Graph):
            raise UnsupportedError(
                "With tp_size > 1, the result of one forward can enter another only as an argument that is a tensor. "
                "Detach it, or use torch.no_grad()."
            )
        if (leaf := getattr(node, "variable", None)) is not None:
            yield leaf
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: "_Graph", results: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.graph.backward(gradients), None


@dataclass
class _Graph:
    """What one forward recorded."""

    engine: Engine
    edges: list[GradientEdge]  # of its results
    leaves: list[Tensor]  # in the place of its inputs; then the parameters
    inputs: int
    turn: Any  # how the TP group ran it

    def backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """For each leaf, what autograd has yet to add to its gradient."""
        engine, group = self.engine, self.engine.group
        is_whole_backward = torch.autograd._is_checkpoint_valid()  # not `autograd.grad`, which must change no `.grad`
        # Most gradients are final as they come, and go straight into `.grad`.
        apart = [
            leaf
            for index, leaf in enumerate(self.leaves)
            if index < self.inputs or not is_whole_backward or _needs_sum(leaf, group) or _hooks_of(leaf)
        ]
        with engine.together(), self._with_peers(gradients), _set_apart(apart):
            if torch.is_grad_enabled():
                raise UnsupportedError("create_graph=True is not supported with tp_size > 1, zero_stage=3 or offload.")
            with engine.weights(0), self._paging():
                self._differentiate(gradients, None if is_whole_backward else self._inner_leaves())
            found = {id(leaf): leaf.grad for leaf in apart}
            partial = [(found[id(leaf)], _shard_of(leaf)) for leaf in apart if _needs_sum(leaf, group)]
            _complete(group, [(local_shard(new), shard) for new, shard in partial if new is not None])
        return [found.get(id(leaf)) for leaf in self.leaves]

    @contextlib.contextmanager
    def _with_peers(self, gradients: Sequence[Tensor | None]) -> Iterator[None]:
        engine, group, turn = self.engine, self.engine.group, self.turn
        if group.size == 1:
            yield
            return
        with together(group, engine.timeout, "backward"), contextlib.ExitStack() as stack:
            if not turn.is_unanimous:
                raise DisagreementError(
                    "For backward, the ranks of a TP group must give the model the same batch, as a data loader "
                    "from accelerator.prepare does."
                )
            trainable = sum(parameter.requires_grad for parameter in engine.module().parameters())
            followed = [gradient is not None for gradient in gradients]
            facts = {"the forward": turn.number, "the outputs in the loss": followed, "trainable tensors": trainable}
            group.channel.agree(facts)
            check_same_loss(group, [gradient for gradient in gradients if gradient is not None])
            # Activation checkpointing runs layers again, as they ran the first time.
            stack.enter_context(entering(group, Scope.SHARED))
            stack.enter_context(without_cudnn_attention())
            stack.enter_context(turn.mode.hooks.running_for(engine, range(group.size)))
            if turn.mode.has_dropout:
                stack.enter_context(dropout.aligned(group.device, 0))
            with running_backward(group):
                yield

    def _paging(self) -> contextlib.AbstractContextManager[None]:
        engine = self.engine
        if engine.pager is None:
            return contextlib.nullcontext()

        def complete(collected: dict[str, Tensor]) -> None:
            _complete(engine.group, [(new, engine.plan.tensors[name].shard) for name, new in collected.items()])

        engine.pager.expect_backward()
        return engine.pager.gradients.collecting(complete)

    def _inner_leaves(self) -> list[Tensor]:
        """All that a gradient must reach on its way to `leaves`. Weights on disk take none."""
        pager = self.engine.pager
        if pager and pager.settings.offload == "disk":
            return [leaf for leaf in self.leaves if not isinstance(leaf, ShardedTensor)]
        slices = [leaf.slice() for leaf in self.leaves if isinstance(leaf, ShardedTensor) and leaf.trains_locally]
        return [*self.leaves, *slices, *([pager.gradients.anchor] if pager else [])]

    def _differentiate(self, gradients: Sequence[Tensor | None], only: list[Tensor] | None) -> None:
        size = self.engine.group.size
        # Every rank has the whole gradient of what it was returned, and so carries an equal part of it.
        given = [(edge, new) for edge, new in zip(self.edges, gradients, strict=True) if new is not None]
        edges: Any = [edge for edge, _ in given]
        parts = [new / size if size > 1 else new for _, new in given]
        retains = torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]
        with torch.autograd.set_multithreading_enabled(False):  # the call belongs to this thread
            if only != []:
                torch.autograd.backward(edges, parts, retains, inputs=only)


def _shard_of(leaf: Tensor) -> Shard:
    is_weight = isinstance(leaf, ShardedTensor) and leaf.trains_locally
    return leaf.store.placement.shard if is_weight else Shard(tuple(leaf.shape))  # type: ignore[attr-defined]


def _needs_sum(leaf: Tensor, group: Group) -> bool:
    """Whether this rank gets only a part of some element's gradient. The pager sums a paged weight's on its way."""
    return group.size > 1 and _shard_of(leaf).is_repeated and not (isinstance(leaf, ShardedTensor) and leaf.store.pages)


def _hooks_of(leaf: Tensor) -> list[tuple[dict[int, Any], int]]:
    tables = (leaf._backward_hooks, leaf._post_accumulate_grad_hooks)
    return [(table, key) for table in tables if table for key, hook in table.items() if hook is not pass_on]


@contextlib.contextmanager
def _set_apart(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Inside, `.grad` collects the new gradient alone, unseen by hooks. They see it whole, when autograd adds it."""
    before = [leaf.grad for leaf in leaves]
    slices = [leaf.store.memory for leaf in leaves if isinstance(leaf, ShardedTensor) and not leaf.store.pages]
    hooks = [(table, key, table.pop(key)) for leaf in (*leaves, *slices) for table, key in _hooks_of(leaf)]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, gradient in zip(leaves, before, strict=True):
            leaf.grad = gradient
        for table, key, hook in hooks:
            table[key] = hook


def _complete(group: Group, gradients: list[tuple[Tensor, Shard]]) -> None:
    """Collective. Sums, in place, the gradient of each element over the ranks that hold it."""
    sums, widened = [], []
    for gradient, shard in gradients if group.size > 1 else ():
        if not shard.is_split:
            sums.append(gradient)
            continue
        sections = (
            gradient.split([len(span) for span in shard.ranges(shard.dim)], shard.dim) if shard.is_repeated else ()
        )
        for own, spans in zip(sections, shard.sections, strict=False):
            if len(distinct := list(dict.fromkeys(spans))) < len(spans):
                shape = list(own.shape)
                shape[shard.dim] = sum(map(len, distinct))
                sums.append(wide := own.new_zeros(shape))
                place = wide.split(list(map(len, distinct)), shard.dim)[distinct.index(spans[shard.rank])]
                widened.append((own, place.copy_(own)))
    sum_each(group, sums)
    for own, total in widened:
        own.copy_(total)
