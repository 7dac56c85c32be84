"""PyTorch's clipping and optimizer steps. They would take one rank's gradients for the whole, and say nothing."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hf_dsplugin.integrations.patching import Stock, replace_in_place
from hf_dsplugin.training import optimizers
from hf_dsplugin.training.averaging import is_any_replicated, settle_gradients
from hf_dsplugin.training.norms import total_norm
from hf_dsplugin.training.placement import Placements, sharded_engines


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _clip(stock: Stock, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    if is_any_replicated():
        settle_gradients(parameters := _listed(parameters))
    return stock(parameters, *args, **kwargs)


def _total_norm(
    stock: Stock,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: Any = None,
) -> Any:
    if sharded_engines:
        known, tensors = Placements().by_gradient(), _listed(tensors)
        gradients = [(tensor, known.get(id(tensor))) for tensor in tensors]
        if any(placement and not placement.is_whole for _, placement in gradients):
            tensors = total_norm(gradients, float(norm_type), max(engine.timeout for engine in sharded_engines))
    return stock(tensors, norm_type, error_if_nonfinite, foreach)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    def settle() -> None:
        settle_gradients(parameter for group in optimizer.param_groups for parameter in group["params"])

    optimizers.check(optimizer)
    settle()
    closure = args[1] if len(args) == 2 else kwargs.get("closure")
    if not (callable(closure) and is_any_replicated()):
        return None

    def settling_closure() -> Any:
        loss = closure()
        settle()
        return loss

    return args[:1], kwargs | {"closure": settling_closure}


_utils: Any = torch.nn.utils
replace_in_place(_utils.get_total_norm.__wrapped__, _total_norm)
replace_in_place(_utils.clip_grad_norm_.__wrapped__, _clip)
replace_in_place(_utils.clip_grad_value_.__wrapped__, _clip)
register_optimizer_step_pre_hook(_before_step)
