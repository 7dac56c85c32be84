"""The collectives of a split model's forward, each with its exact adjoint.

The ranks' programs are one graph, in which an activation that all of them hold is several nodes. So each rank's copy
carries a part of the gradient, and the parts add up to what one process would have. No layer needs to know more.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.dropout import realign
from hf_dsplugin.sharding.shard import Shard

_in_backward: ContextVar[tuple[Group, ...]] = ContextVar("in_backward", default=())
shown_to_hooks: ContextVar[list[Any]] = ContextVar("shown_to_hooks")  # this forward's `ToUser` nodes and copies


def summed(group: Group, partial: Tensor) -> Tensor:
    """The sum of the ranks' tensors. It may overwrite `partial`."""
    realign()
    return _Sum.apply(partial, group) if partial.requires_grad else group.all_reduce(partial.contiguous())


def joined(group: Group, part: Tensor, shard: Shard, dim: int) -> Tensor:
    """The whole of a tensor whose `dim` is split as `shard` is."""
    realign()
    padded = shard.padded(part, dim)
    return shard.join(_Stack.apply(padded, group) if part.requires_grad else group.all_gather(padded), dim)


def sum_parts(group: Group, gradient: Tensor) -> Tensor:
    """In backward: the whole of a gradient that each rank has a part of."""
    return _checked(group).all_reduce(gradient.clone(memory_format=torch.contiguous_format))


@contextlib.contextmanager
def running_backward(group: Group) -> Iterator[None]:
    """Says that every rank of the group is in the same backward, inside a call."""
    token = _in_backward.set((*_in_backward.get(), group))
    try:
        yield
    finally:
        _in_backward.reset(token)


def _checked(group: Group) -> Group:
    if group not in _in_backward.get():
        raise UnsupportedError("With tp_size > 1, backward must start from torch.autograd.backward or grad.")
    return group


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_reduce(partial.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return sum_parts(ctx.group, gradients[0]), None


class ToUser(torch.autograd.Function):
    """A copy for the user's hook. It gets the whole gradient, and hands on an equal part."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Group) -> Tensor:
        ctx.size = group.size
        copy = whole.clone()
        shown_to_hooks.get([]).append((ctx, copy))  # in torch 2.11, only the tensor keeps its node alive
        return copy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] / ctx.size, None


class FromUser(torch.autograd.Function):
    """What hooks have left. Their nodes start at the sequence number `first`."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Group, first: int) -> Tensor:
        ctx.group, ctx.first = group, first
        return whole.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return sum_parts(ctx.group, gradients[0]), None, None


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_gather(part)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        stacked = gradients[0].contiguous()
        return _checked(ctx.group).reduce_scatter(stacked.new_empty(stacked.shape[1:]), stacked), None
