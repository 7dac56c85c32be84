"""The norm of gradients that no rank holds whole."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_dsplugin.distributed.following import together
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.training.placement import Placement


def total_norm(gradients: Sequence[tuple[Tensor, Placement | None]], order: float, timeout: float) -> Tensor:
    """Collective. Each element counts once, and every rank gets the same bits."""
    if not order > 0:
        raise UnsupportedError(f"norm_type={order} is not supported on sharded gradients: it must be above 0.")
    by_groups: dict[tuple[Group | None, ...], list[Tensor]] = {}
    for gradient, placement in gradients:
        groups: tuple[Group | None, ...] = (placement.replicas, placement.peers) if placement else ()
        by_groups.setdefault(groups, []).append(placement.without_repeats(gradient) if placement else gradient)

    device, norms = next(group.device for groups in by_groups for group in groups if group), []
    for groups, tensors in by_groups.items():
        norm = _norm([tensor for tensor in tensors if tensor.numel()], order, device)
        for group in filter(None, groups):
            with together(group, timeout, "clip_grad_norm_"):
                norm = torch.linalg.vector_norm(group.all_gather(norm), order)
        norms.append(norm)
    return torch.linalg.vector_norm(torch.stack(norms), order)


def _norm(tensors: list[Tensor], order: float, device: torch.device) -> Tensor:
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    norms = [norm.to(device) for norm in torch._foreach_norm(tensors, order, dtype)] if tensors else []
    return torch.linalg.vector_norm(torch.stack(norms), order).float() if norms else torch.zeros((), device=device)
