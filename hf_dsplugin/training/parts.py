"""Joins a split model's autograd graph to the user's.

Inside the model each rank carries a part of a gradient, so that no layer needs to know its family (see `collectives`).
The user's code, and every tensor that it can see, has whole gradients. An edge between the two gets a hook: parts are
summed on their way to a whole gradient, and a whole one is divided equally on its way to parts.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.sharding.collectives import FromUser, ToUser, sum_parts

MARK = "hf_dsplugin"  # in the metadata of a node that belongs to one of our forwards

Collect = Callable[[Tensor], None]  # takes this rank's part of a leaf's gradient, to be summed as backward ends
Conversion = Callable[[Tensor], Tensor | None]


@dataclass
class Boundary:
    """Where one stretch of the graph meets the rest."""

    inside: dict[Any, bool] = field(default_factory=dict)  # each node, and whether it takes a whole gradient
    outside: list[Any] = field(default_factory=list)  # the earlier nodes that it leads to
    leaves: list[Tensor] = field(default_factory=list)


def convert(
    group: Group,
    results: Iterable[GradientEdge],
    first: int,
    collector: Callable[[Tensor], Collect | None],
    are_whole: bool = True,
) -> Boundary:
    """Hooks the nodes under `results` that were made since the sequence number `first`.

    `collector` gives what takes a leaf's parts; None for a leaf that keeps them, as a slice of a weight does.
    """
    found, shown = Boundary(), {edge.node for edge in results if _is_inside(edge.node, first)}
    nodes, gets_parts = _latest_first(shown, first), set() if are_whole else set(shown)
    users_from, gives_whole = float("inf"), {}
    for node in nodes:
        kind = getattr(node, "_forward_cls", None)
        is_users = kind is ToUser or (node._sequence_nr() >= users_from and kind is not FromUser)
        is_opaque = isinstance(node, BackwardCFunction)  # a collective, or a checkpoint that has some inside
        takes_whole = is_users or (are_whole and node in shown) or not (is_opaque or node in gets_parts)
        found.inside[node] = takes_whole
        gives_whole[node] = kind is FromUser or (kind is not ToUser if is_users else takes_whole and not is_opaque)
        users_from = node.first if kind is FromUser else users_from
        if takes_whole and is_opaque and not is_users:
            node.register_prehook(partial(_divide_all, group.size))
        if not gives_whole[node]:
            gets_parts.update(following for following, _ in node.next_functions)

    for node in (node for node in nodes if MARK not in node.metadata):  # the others are of a call that a hook made
        conversions = [_conversion(group, gives_whole[node], to, found, collector) for to, _ in node.next_functions]
        if any(conversions):
            node.register_hook(partial(_convert_all, conversions))
    return found


def _is_inside(node: Any, first: int) -> bool:
    return node is not None and not hasattr(node, "variable") and node._sequence_nr() >= first


def _latest_first(last: set[Any], first: int) -> list[Any]:
    """So each node comes after all that use its result."""
    nodes, seen = list(last), set(last)
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen and _is_inside(following, first):
                seen.add(following)
                nodes.append(following)
    return sorted(nodes, key=lambda node: -node._sequence_nr())


def _conversion(
    group: Group, is_whole: bool, target: Any, found: Boundary, collector: Callable[[Tensor], Collect | None]
) -> Conversion | None:
    if target is None:
        return None
    if (takes_whole := found.inside.get(target)) is None:
        if (leaf := getattr(target, "variable", None)) is None:
            found.outside.append(target)
        elif collect := collector(leaf):
            found.leaves.append(leaf)
            return None if is_whole else collect
        else:
            takes_whole = False
    if is_whole == (takes_whole is not False):
        return None
    return partial(torch.div, other=group.size) if is_whole else partial(sum_parts, group)


def _convert_all(conversions: Sequence[Conversion | None], gradients: Sequence[Tensor | None], _: Any) -> Any:
    pairs = zip(conversions, gradients, strict=True)
    return tuple(change(gradient) if change and gradient is not None else gradient for change, gradient in pairs)


def _divide_all(size: int, gradients: Sequence[Tensor | None]) -> Any:
    return tuple(gradient if gradient is None else gradient / size for gradient in gradients)
