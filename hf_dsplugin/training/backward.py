"""Backward through split or paged models, as one call of their ranks: its collectives have a deadline, and a failure
on one rank ends it on all. The graph is the user's own, so any tensor in it has the gradient that stock would give."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from hf_dsplugin.distributed.buckets import sum_each
from hf_dsplugin.distributed.following import together
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import DisagreementError, UnsupportedError
from hf_dsplugin.fast.backends import without_cudnn_attention
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.sharding import dropout
from hf_dsplugin.sharding.collectives import running_backward
from hf_dsplugin.sharding.scope import Scope, entering
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.sharding.tensor.gradients import add_gradient, check_same_loss, pass_on
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor
from hf_dsplugin.training import forwards
from hf_dsplugin.training.forwards import Recorded

Entry = tuple[Any, Recorded, bool]

_first_node: ContextVar[int | None] = ContextVar("first_node", default=None)  # that the running backward has made


@dataclass(frozen=True)
class Backward:
    """What `torch.autograd.backward` or `grad` asks of PyTorch's engine."""

    engine: Callable[..., Any]
    roots: Sequence[Any]  # tensors, or their edges
    gradients: Sequence[Any]
    keeps_graph: bool
    creates_graph: bool
    inputs: Sequence[Any]
    allows_unused: bool
    accumulates: bool  # into `.grad`; otherwise it returns the gradients of `inputs`

    def run(self) -> Any:
        given = self.roots, self.gradients, self.keeps_graph, self.creates_graph, tuple(self.inputs)
        return self.engine(*given, allow_unreachable=self.allows_unused, accumulate_grad=self.accumulates)

    def edges(self) -> list[GradientEdge]:
        roots = (root for root in self.roots if isinstance(root, GradientEdge) or root.requires_grad)
        return [root if isinstance(root, GradientEdge) else get_gradient_edge(root) for root in roots]


def run_backward(backward: Backward) -> Any:
    if (first := _first_node.get()) is not None:
        _mark_checkpointed(backward, first)
        return backward.run()
    entries = list(forwards.entries_under(edge.node for edge in backward.edges()))
    if not entries:
        return backward.run()
    if backward.creates_graph:
        raise UnsupportedError("create_graph=True is not supported with tp_size > 1, zero_stage=3 or offload.")
    token = _first_node.set(forwards.next_node())
    try:
        found, late = _as_a_call(backward, entries)
    finally:
        _first_node.reset(token)
    if late:  # through autograd, so that hooks see each gradient once, and whole
        leaves, gradients = zip(*late, strict=True)
        replace(backward, roots=leaves, gradients=gradients, inputs=()).run()
    return found


def _mark_checkpointed(backward: Backward, first: int) -> None:
    """Reentrant checkpointing has run some layers again, inside a node, and now makes a backward of its own."""
    node: Any = torch._C._current_autograd_node()
    if (recorded := forwards.recorded_at(node)) and recorded.turn and hasattr(node, "run_function"):
        forwards.mark(Recorded(recorded.engine, recorded.turn), backward.edges(), first, node.saved_tensors)


def _as_a_call(backward: Backward, entries: list[Entry]) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
    """Gives PyTorch's result, and the gradients that have yet to be added to their leaves'."""
    records = list(dict.fromkeys(recorded for _, recorded, _ in entries))
    engines = sorted({recorded.engine for recorded in records}, key=lambda engine: engine.number)
    groups = list(dict.fromkeys(engine.group for engine in engines if engine.group.size > 1))
    leaves = _leaves_of(engines, records)
    asked = [leaf for leaf in backward.inputs if isinstance(leaf, Tensor) and leaf.is_leaf]
    apart = [leaf for leaf in leaves if _hooks_of(leaf)] if backward.accumulates else asked
    widened, unasked = _reaching_layers(backward, asked)

    with contextlib.ExitStack() as stack:
        stack.callback(forwards.collected.reset, forwards.collected.set({group: {} for group in groups}))
        for engine in engines:
            stack.enter_context(engine.together())
        for group in groups:
            stack.enter_context(_with_peers(group, [entry for entry in entries if entry[1].engine.group is group]))
        stack.enter_context(_set_apart([*apart, *unasked]))
        with contextlib.ExitStack() as sessions, torch.autograd.set_multithreading_enabled(False):  # the call's thread
            for engine in engines:
                sessions.enter_context(engine.weights(0))
                sessions.enter_context(_paging(engine))
            found = widened.run()
            for target, gradient in zip(widened.inputs, found or (), strict=False):
                if gradient is not None and isinstance(target, Tensor) and target.is_leaf:
                    add_gradient(target, gradient)
            for group in groups:
                _sum_collected(group, asked if backward.inputs else leaves, takes_others=not backward.inputs)
        totals = {id(leaf): leaf.grad for leaf in apart}

    if backward.accumulates:
        return found, [(leaf, total) for leaf in apart if (total := totals[id(leaf)]) is not None]
    found = tuple(totals.get(id(target), own) for target, own in zip(backward.inputs, found, strict=False))
    if not backward.allows_unused and any(gradient is None for gradient in found):
        raise RuntimeError("One of the differentiated Tensors was not used in the graph. Set allow_unused=True.")
    return found, []


def _leaves_of(engines: list[Engine], records: list[Recorded]) -> list[Tensor]:
    """The models' weights, and what else their forwards have used. In the same order on every rank."""
    weights = [weight for engine in engines for weight in engine.module().parameters()]
    slices = {id(weight.store.memory) for weight in weights if isinstance(weight, ShardedTensor)}
    found = (*weights, *(leaf for recorded in records for leaf in recorded.leaves))
    return list({id(leaf): leaf for leaf in found if leaf.requires_grad and id(leaf) not in slices}.values())


def _reaching_layers(backward: Backward, asked: list[Tensor]) -> tuple[Backward, list[Tensor]]:
    """Layers compute with other leaves than a sharded weight itself, so a backward that asks for it must for those too.

    One of them leads to all of a pager's weights. So this also gives the shares that must not keep a gradient.
    """
    weights: list[Any] = [leaf for leaf in asked if isinstance(leaf, ShardedTensor) and leaf.trains_locally]
    slices = [own for weight in weights if (own := weight.slice()) is not weight]
    pagers = {weight.store.pages.pager for weight in weights if weight.store.pages}
    wanted = {weight.store.pages for weight in weights}
    others = [pages for pager in pagers for pages in pager.pages.values() if pages not in wanted]
    inputs = [*backward.inputs, *slices, *(pager.gradients.anchor for pager in pagers)]
    unasked = [pages.share for pages in others if pages.dtype.is_floating_point]
    return replace(backward, inputs=inputs, allows_unused=True), unasked


@contextlib.contextmanager
def _with_peers(group: Group, entries: list[Entry]) -> Iterator[None]:
    records = list(dict.fromkeys(recorded for _, recorded, _ in entries))
    turns = {recorded.engine: recorded.turn for recorded in records if recorded.turn}
    with together(group, records[0].engine.timeout, "backward"), contextlib.ExitStack() as stack:
        if not all(recorded.turn and recorded.turn.is_unanimous for recorded in records):
            raise DisagreementError(
                "For backward, the ranks of a TP group must give the model the same batch, as a data loader "
                "from accelerator.prepare does."
            )
        if not all(takes_whole for _, _, takes_whole in entries):
            raise UnsupportedError(
                "With tp_size > 1, a loss can use what the model returns and what a hook sees, but not an activation "
                "that was taken from inside a layer's forward."
            )
        group.channel.agree(
            {
                "the forward": sorted(recorded.turn.number for recorded in records if recorded.turn),
                "the number of outputs in the loss": len(entries),
                "trainable tensors": sum(p.requires_grad for engine in turns for p in engine.module().parameters()),
            }
        )
        for node, _, _ in entries:
            stack.enter_context(node.register_prehook(partial(check_same_loss, group)))
        # Activation checkpointing runs layers again, as they ran the first time.
        stack.enter_context(entering(group, Scope.BACKWARD))
        stack.enter_context(without_cudnn_attention())
        for engine, turn in turns.items():
            stack.enter_context(turn.mode.hooks.running_for(engine, range(group.size)))
        if any(turn.mode.has_dropout for turn in turns.values()):
            stack.enter_context(dropout.aligned(group.device, 0))
        with running_backward(group):
            yield


def _paging(engine: Engine) -> contextlib.AbstractContextManager[None]:
    if engine.pager is None:
        return contextlib.nullcontext()

    def complete(collected: dict[str, Tensor]) -> None:
        _complete(engine.group, [(new, engine.plan.tensors[name].shard) for name, new in collected.items()])

    engine.pager.expect_backward()
    return engine.pager.gradients.collecting(complete)


def _sum_collected(group: Group, leaves: list[Tensor], takes_others: bool) -> None:
    """Collective. In the order of `leaves`, as the ranks may have met them in different ones."""
    collected = forwards.collected.get()[group]
    slices = [leaf.store.memory for leaf in leaves if isinstance(leaf, ShardedTensor)]
    keys = dict.fromkeys([*map(id, (*leaves, *slices)), *(collected if takes_others else ())])
    found = [collected[key] for key in keys if key in collected]
    group.channel.agree({"the number of tensors with a gradient": len(found)})
    _complete(group, [(gradient, shard) for _, shard, gradient in found])
    for leaf, _, gradient in found:
        add_gradient(leaf, gradient)


def _hooks_of(leaf: Tensor) -> list[tuple[dict[int, Any], int]]:
    tables = (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if leaf.is_leaf else ()
    return [(table, key) for table in tables if table for key, hook in table.items() if hook is not pass_on]


@contextlib.contextmanager
def _set_apart(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Inside, `.grad` collects the new gradient alone, unseen by hooks."""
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
