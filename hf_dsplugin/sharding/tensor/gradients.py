"""How a gradient gets from a sharded weight, where autograd puts it, to the local tensor, where layers put theirs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.distributed.waiting import name_ranks
from hf_dsplugin.errors import DisagreementError
from hf_dsplugin.sharding.sketch import ranks_that_differ, rounding, sketch
from hf_dsplugin.sharding.tensor.view import ShardedView

_slot: Any = torch._C.TensorBase.grad


def check_same_loss(peers: Group, gradients: Sequence[Tensor | None]) -> None:
    """Collective. Each rank trains its own slices, so with different losses they would train a mixture."""
    given = [gradient for gradient in gradients if gradient is not None]
    if odd := ranks_that_differ(peers, sketch(given), rounding(given)):
        raise DisagreementError(
            f"The loss on {name_ranks(odd)} has another gradient than on rank {peers.channel.ranks[0]}. The ranks of a "
            "TP group train one model, so they need the same labels and loss, and the same seed for what it draws."
        )


def pass_on(weight: Tensor) -> None:
    """Runs after autograd has accumulated a gradient for a sharded weight."""
    gradient = _slot.__get__(weight)
    _slot.__set__(weight, None)
    if gradient is not None:
        add_gradient(weight, gradient)


@torch.no_grad()
def add_gradient(leaf: Any, gradient: Tensor) -> None:
    """Adds to a leaf's `.grad`. Collective if that is sharded, and the gradient is not."""
    if not getattr(leaf, "trains_locally", False):
        _accumulate(leaf, gradient)
        return
    store, placement = leaf.store, leaf.store.placement
    if isinstance(gradient, ShardedView) and gradient.is_entire and gradient.store.placement == placement:
        _accumulate(store.local, gradient.store.local)
        leaf.grad.store.histories.update(gradient.store.histories)
        return
    if isinstance(gradient, ShardedView) or gradient.is_sparse:
        gradient = torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device).add_(gradient)
    if peers := placement.peers:
        with placement.call(f"backward through {store.name}", [peers]):
            check_same_loss(peers, [gradient])
        gradient = placement.shard.cut(gradient)
    if store.pages is None:
        _accumulate(store.local, gradient)
    else:
        store.pages.add_gradient(placement.slice_without_repeats(gradient) if store.pages.sums_repeats else gradient)


def _accumulate(local: Tensor, gradient: Tensor) -> None:
    if local.grad is None:
        local.grad = gradient.to(local.device, copy=True, memory_format=torch.contiguous_format)
    else:
        local.grad.add_(gradient.to(local.device))
    for hook in list((local._post_accumulate_grad_hooks or {}).values()):  # as if autograd had added it
        hook(local)
