"""Optimizers over shards. One that treats each element on its own needs no change, and no other is right."""

import weakref

import torch
from torch import Tensor, optim

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.training.placement import Placements, sharded_engines
from hf_dsplugin.zero3.weights import PagedWeight

ELEMENTWISE = ("AdamW", "Adam", "SGD", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD")

_adopted: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()


def adopt(optimizer: optim.Optimizer) -> None:
    """Gives the optimizer this rank's share of each paged weight, in the place of its stand-in."""
    _adopted.add(optimizer)
    check(optimizer)


def check(optimizer: optim.Optimizer) -> None:
    """Also comes before each step, since parameters can be added or thawed at any time."""
    if not sharded_engines:
        return
    placements = Placements()
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if not parameter.requires_grad or placements[parameter].is_whole:
                continue
            _check_elementwise(optimizer)
            if isinstance(parameter, PagedWeight):
                group["params"][index] = _exchange(optimizer, parameter)


def _check_elementwise(optimizer: optim.Optimizer) -> None:
    owner = next(kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.") or _steps(kind))
    if owner.__name__ not in ELEMENTWISE or owner is not getattr(optim, owner.__name__):
        raise UnsupportedError(
            f"{type(optimizer).__name__} is not supported on weights that are sharded by tp_size, zero_stage=3 or "
            f"offload: each rank has only some of a tensor's elements. Use torch.optim's {', '.join(ELEMENTWISE)}, "
            "or train LoRA adapters, which take any optimizer."
        )


def _steps(kind: type) -> bool:
    """Whether the class has a step of its own. PyTorch gives each class a wrapper around the one that it inherits."""
    step = vars(kind).get("step")
    return step is not None and not step.__module__.startswith("torch.optim")


def _exchange(optimizer: optim.Optimizer, weight: PagedWeight) -> Tensor:
    if optimizer not in _adopted:
        raise UnsupportedError(
            "Under zero_stage=3 or offload, an optimizer must update this rank's share of each weight. Pass it and "
            "the model to Accelerator(ds_plugin=plugin).prepare, or use Trainer."
        )
    values = weight.trained.values
    if weight in optimizer.state:  # Adagrad makes its state at once
        optimizer.state[values] = {
            key: weight.trained.cut(value).to(values.device) if is_per_element(key, value, weight) else value
            for key, value in optimizer.state.pop(weight).items()
        }
    return values


def is_per_element(key: str, value: object, like: Tensor | torch.Size) -> bool:
    """The names tell for a parameter that is itself a scalar."""
    shape = like.shape if isinstance(like, Tensor) else like
    return isinstance(value, Tensor) and value.shape == shape and key not in ("step", "mu_product", "eta", "mu")
