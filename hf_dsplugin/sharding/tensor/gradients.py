"""How a gradient gets from a sharded weight, where autograd puts it, to the local tensor, where layers put theirs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_dsplugin.distributed.channel import name_ranks
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import DisagreementError
from hf_dsplugin.sharding.collectives import is_in_backward
from hf_dsplugin.sharding.sketch import ranks_that_differ, rounding, sketch
from hf_dsplugin.sharding.tensor.view import ShardedView

_slot: Any = torch._C.TensorBase.grad


def check_same_loss(peers: Group, gradients: Sequence[Tensor]) -> None:
    """Collective. Each rank trains its own slices, so with different losses they would train a mixture."""
    if odd := ranks_that_differ(peers, sketch(gradients), rounding(gradients)):
        raise DisagreementError(
            f"The loss on {name_ranks(odd)} has another gradient than on rank {peers.channel.ranks[0]}. The ranks of a "
            "TP group train one model, so they need the same labels and loss, and the same seed for what it draws."
        )


@torch.no_grad()
def pass_on(weight: Any) -> None:
    """Collective, unless the gradient is already sharded. Runs after autograd has accumulated one."""
    gradient, store, placement = _slot.__get__(weight), weight.store, weight.store.placement
    _slot.__set__(weight, None)
    if gradient is None:
        return
    if isinstance(gradient, ShardedView) and gradient.is_entire and gradient.store.placement == placement:
        _accumulate(store.local, gradient.store.local)
        weight.grad.store.histories.update(gradient.store.histories)
        return
    if isinstance(gradient, ShardedView) or gradient.is_sparse:
        gradient = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device).add_(gradient)

    if (peers := placement.peers) and is_in_backward(peers):  # each rank has a part, and repeats are summed later
        if placement.shard.is_split:
            total = peers.all_reduce(gradient.clone(memory_format=torch.contiguous_format))
            gradient = placement.slice_without_repeats(placement.shard.cut(total))
    elif peers:
        with placement.call(f"backward through {store.name}", [peers]):
            check_same_loss(peers, [gradient])
        gradient = placement.shard.cut(gradient)
    if store.pages:
        store.pages.add_gradient(gradient)
    else:
        _accumulate(store.local, gradient)


def _accumulate(local: Tensor, gradient: Tensor) -> None:
    if local.grad is None:
        local.grad = gradient.to(local.device, copy=True, memory_format=torch.contiguous_format)
    else:
        local.grad.add_(gradient.to(local.device))
    for hook in list((local._post_accumulate_grad_hooks or {}).values()):  # as if a layer had computed it
        hook(local)
