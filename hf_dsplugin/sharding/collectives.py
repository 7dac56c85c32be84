"""The collectives of a split model's forward, as autograd sees them."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.shard import Shard


def summed(group: Group, partial: Tensor) -> Tensor:
    """The sum of the ranks' tensors. It may overwrite `partial`."""
    if not partial.requires_grad:
        return group.all_reduce(partial.contiguous())
    return _NoBackward.apply(group.all_reduce(partial.detach().clone()), partial)


def joined(group: Group, part: Tensor, shard: Shard, dim: int) -> Tensor:
    """The whole of a tensor whose `dim` is split as `shard` is."""
    whole = shard.join(group.all_gather(shard.padded(part.detach(), dim)), dim)
    return _NoBackward.apply(whole, part) if part.requires_grad else whole


class _NoBackward(torch.autograd.Function):
    """Autograd doesn't see our collectives, and would return each rank's partial gradient as if it were whole."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, partial: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError("A model split with tp_size > 1 is for inference: backward is not supported.")
