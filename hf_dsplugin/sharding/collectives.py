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

_in_backward: ContextVar[Group | None] = ContextVar("in_backward", default=None)


def summed(group: Group, partial: Tensor) -> Tensor:
    """The sum of the ranks' tensors. It may overwrite `partial`."""
    realign()
    return _Sum.apply(partial, group, True) if partial.requires_grad else group.all_reduce(partial.contiguous())


def joined(group: Group, part: Tensor, shard: Shard, dim: int) -> Tensor:
    """The whole of a tensor whose `dim` is split as `shard` is."""
    realign()
    padded = shard.padded(part, dim)
    return shard.join(_Stack.apply(padded, group) if part.requires_grad else group.all_gather(padded), dim)


def with_summed_gradient(group: Group, whole: Tensor) -> Tensor:
    """A copy, through which each rank's part of the gradient comes back as all of it."""
    return _Sum.apply(whole, group, False)


@contextlib.contextmanager
def running_backward(group: Group) -> Iterator[None]:
    """Says that every rank of the group is in the same backward, inside a call."""
    token = _in_backward.set(group)
    try:
        yield
    finally:
        _in_backward.reset(token)


def is_in_backward(group: Group) -> bool:
    return _in_backward.get() is group


def _checked(group: Group) -> Group:
    if not is_in_backward(group):
        raise UnsupportedError(
            "With tp_size > 1, backward must start from what the model returned, not from an activation that a hook "
            "kept. Pass output_hidden_states=True."
        )
    return group


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Group, sums: bool) -> Tensor:
        ctx.group, total = group, partial.clone(memory_format=torch.contiguous_format)
        return group.all_reduce(total) if sums else total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _checked(ctx.group).all_reduce(gradients[0].clone(memory_format=torch.contiguous_format)), None, None


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_gather(part)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        stacked = gradients[0].contiguous()
        return _checked(ctx.group).reduce_scatter(stacked.new_empty(stacked.shape[1:]), stacked), None
