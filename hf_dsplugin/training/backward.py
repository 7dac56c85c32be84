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
from torch.utils._pytree import tree_flatten, tree_unflatten

from hf_dsplugin.distributed.buckets import sum_each
from hf_dsplugin.distributed.following import together
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import DisagreementError, UnsupportedError
from hf_dsplugin.fast.backends import without_cudnn_attention
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.scope import Scope, entering
from hf_dsplugin.generation.service import service_of
from hf_dsplugin.sharding import dropout
from hf_dsplugin.sharding.collectives import running_backward
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.training.placement import Placements
from hf_dsplugin.zero3.weights import PagedWeight


def differentiably(engine: Engine, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`forward` is a call of `module` from outside, which the ranks make together."""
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
    others = {id(leaf): leaf for leaf in found if leaf.requires_grad and not isinstance(leaf, PagedWeight)}
    leaves = {id(copy): copy for copy in copies.values()} | others
    graph = _Graph(
        engine,
        edges,
        list(leaves.values()),
        len(copies),
        service_of(group).latest if group.size > 1 else None,
        torch.is_autocast_enabled(group.device.type) and torch.get_autocast_dtype(group.device.type) == torch.float16,
    )
    sources = [*inputs.values(), *graph.leaves[len(copies) :], torch.empty(0, requires_grad=True)]
    attached = dict(zip(results, _Boundary.apply(graph, list(results.values()), *sources), strict=True))
    return tree_unflatten([attached.get(id(value), value) for value in values], structure)


def _is_followed(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not isinstance(value, PagedWeight)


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
    leaves: list[Tensor]  # in the place of its inputs; then the ordinary parameters
    inputs: int
    turn: Any  # how the TP group ran it
    may_overflow: bool

    def backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """For each leaf, what autograd has yet to add to its gradient."""
        engine, group = self.engine, self.engine.group
        with engine.together(), self._with_peers([gradient is not None for gradient in gradients]), engine.weights(0):
            if torch.is_grad_enabled():
                raise UnsupportedError("create_graph=True is not supported with tp_size > 1, zero_stage=3 or offload.")
            placements = Placements([engine])
            shards = [placements[leaf].shard for leaf in self.leaves]
            with self._paging():
                found = self._differentiate(gradients, shards)
            _complete(group, [(new, shard) for new, shard in zip(found, shards, strict=True) if new is not None])
        if self.may_overflow:
            _overflow_together(engine)
        return found

    @contextlib.contextmanager
    def _with_peers(self, followed: list[bool]) -> Iterator[None]:
        group, turn = self.engine.group, self.turn
        if group.size == 1:
            yield
            return
        with together(group, self.engine.timeout, "backward"), contextlib.ExitStack() as stack:
            if not turn.is_unanimous:
                raise DisagreementError(
                    "For backward, the ranks of a TP group must give the model the same batch, as a data loader "
                    "from accelerator.prepare does."
                )
            trainable = sum(parameter.requires_grad for parameter in self.engine.module().parameters())
            facts = {"the forward": turn.number, "the outputs in the loss": followed, "trainable tensors": trainable}
            group.channel.agree(facts)
            # Activation checkpointing runs layers again, as they ran the first time.
            stack.enter_context(entering(group, Scope.SHARED))
            stack.enter_context(without_cudnn_attention())
            if turn.has_dropout:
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

    def _differentiate(self, gradients: Sequence[Tensor | None], shards: list[Shard]) -> list[Tensor | None]:
        size = self.engine.group.size
        # Every rank has the whole gradient of what it was returned, and so carries an equal part of it.
        given = [(edge, new) for edge, new in zip(self.edges, gradients, strict=True) if new is not None]
        edges: Any = [edge for edge, _ in given]
        parts = [new / size if size > 1 else new for _, new in given]
        retains = torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]
        with torch.autograd.set_multithreading_enabled(False):  # the call belongs to this thread
            if not torch.autograd._is_checkpoint_valid():  # `autograd.grad`, which must change no `.grad`
                found = (
                    torch.autograd.grad(edges, self.leaves, parts, retains, allow_unused=True) if self.leaves else ()
                )
                return [None if new is None else new.clone() for new in found]

            # Most gradients are final as they come, and go straight into `.grad`.
            apart = [i for i, shard in enumerate(shards) if i < self.inputs or (size > 1 and _is_repeated(shard))]
            before = {index: self.leaves[index].grad for index in apart}
            try:
                for index in apart:
                    self.leaves[index].grad = None
                torch.autograd.backward(edges, parts, retains)
                return [leaf.grad if index in before else None for index, leaf in enumerate(self.leaves)]
            finally:
                for index, gradient in before.items():
                    self.leaves[index].grad = gradient


def _is_repeated(shard: Shard) -> bool:
    """Whether several ranks hold some element."""
    return not shard.is_split or any(len(set(spans)) < len(spans) for spans in shard.sections)


def _complete(group: Group, gradients: list[tuple[Tensor, Shard]]) -> None:
    """Collective. Sums, in place, the gradient of each element over the ranks that hold it."""
    sums, widened = [], []
    for gradient, shard in gradients if group.size > 1 else ():
        if not shard.is_split:
            sums.append(gradient)
            continue
        sections = (
            gradient.split([len(span) for span in shard.ranges(shard.dim)], shard.dim) if _is_repeated(shard) else ()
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


def _overflow_together(engine: Engine) -> None:
    """A GradScaler looks at one rank's gradients, and every rank must skip the step if any has to."""
    gradients = [found for parameter in engine.module().parameters() if (found := parameter.grad) is not None]
    gradients = [gradient for gradient in gradients if gradient.numel()]
    peaks = [peak.to(engine.group.device) for peak in torch._foreach_norm(gradients, torch.inf)] if gradients else []
    overflows = bool(peaks) and not torch.stack(peaks).isfinite().all().item()
    for group in (engine.group, *([engine.pager.gatherer.group] if engine.pager else [])):
        with together(group, engine.timeout, "backward"):
            overflows = any(group.channel.share(overflows))
    for gradient in gradients if overflows else ():
        gradient.fill_(torch.inf)
