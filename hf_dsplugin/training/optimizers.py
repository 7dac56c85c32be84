"""Optimizers over sharded weights. Any is right on them, and those that treat each element on its own are also fast:
their step runs on the local tensors."""

from collections import ChainMap, defaultdict
from typing import Any

import torch
from torch import Tensor, optim

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.tensor import history
from hf_dsplugin.sharding.tensor.placement import all_together
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor
from hf_dsplugin.training.averaging import settle_gradients
from hf_dsplugin.training.engines import sharded_engines

_ELEMENTWISE = ("AdamW", "Adam", "SGD", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD")
_TAKE_ADDRESSES = ("bitsandbytes", "apex", "deepspeed", "torchao")  # their kernels read a weight's memory
_SETTINGS = (bool, int, float, str, tuple, Tensor)


def check(optimizer: optim.Optimizer) -> None:
    """Also comes before each step, since parameters can be added or thawed at any time."""
    packages = {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__}
    for weight in parameters_of(optimizer):
        if isinstance(weight, ShardedTensor) and weight.requires_grad:
            if package := next((name for name in _TAKE_ADDRESSES if name in packages), None):
                raise UnsupportedError(
                    f"{type(optimizer).__name__} of {package} is not supported on weights that are sharded by tp_size, "
                    "zero_stage=3 or offload, as its kernels need a whole tensor's memory. Use an optimizer that is "
                    "written in PyTorch, or train LoRA adapters, which take any."
                )
            _local(weight)


def parameters_of(optimizer: optim.Optimizer) -> list[Tensor]:
    """In the order by which PyTorch numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _local(weight: Tensor) -> Tensor:
    if not (isinstance(weight, ShardedTensor) and weight.trains_locally):
        return weight
    return weight.store.pages.trained() if weight.store.pages else weight.store.local


def before_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if hasattr(args[0], "ds_weights"):  # its step calls its parent's
        return None
    settle_gradients(parameters := parameters_of(optimizer))
    if not sharded_engines:
        return None
    check(optimizer)
    sharded = [weight for weight in parameters if isinstance(weight, ShardedTensor) and weight.requires_grad]
    for weight in sharded:
        weight.store.before_write()
        if weight.grad is not None:
            weight.store.count_write()
            torch.autograd.graph.increment_version(weight)
    _check_ranks_agree(optimizer, parameters, sharded)
    return ((_on_local_tensors(optimizer), *args[1:]), kwargs) if sharded and _is_elementwise(optimizer) else None


def _check_ranks_agree(optimizer: optim.Optimizer, parameters: list[Tensor], sharded: list[ShardedTensor]) -> None:
    """Collective. Before anything changes, as ranks that stepped differently would hold parts of different models."""
    timeouts: dict[Group, float] = {g: w.store.placement.timeout for w in sharded for g in w.store.placement.writers}
    own = set(map(id, parameters))
    for engine in sorted(sharded_engines, key=lambda engine: engine.number):  # for an adapter, which is whole
        model, group = engine.modules.get(""), engine.group
        if group.size > 1 and group not in timeouts and model and not own.isdisjoint(map(id, model.parameters())):
            timeouts[group] = engine.timeout
    facts = {"the optimizer": type(optimizer).__name__}
    for index, settings in enumerate(optimizer.param_groups):
        named = {f"the optimizer's {name} (group {index})": value for name, value in settings.items()}
        facts |= {name: _rounded(value) for name, value in named.items() if isinstance(value, _SETTINGS)}
    gradients = [gradient for weight in sharded if isinstance(gradient := weight.grad, ShardedTensor)]
    facts["the number of sharded weights with a gradient"] = str(len(gradients))
    ledger = {gradient.store.name: gradient.store.histories for gradient in gradients}
    with all_together(list(timeouts), max(timeouts.values(), default=0), "optimizer.step"):
        for group in timeouts:
            group.channel.agree(facts)
            history.compare(group, ledger)


def _rounded(value: Any) -> str:
    return f"{value.item():.5g}" if isinstance(value, Tensor) and value.numel() == 1 else str(value)


def _is_elementwise(optimizer: optim.Optimizer) -> bool:
    owner = next(kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.") or _steps(kind))
    return owner.__name__ in _ELEMENTWISE and owner is getattr(optim, owner.__name__)


def _steps(kind: type) -> bool:
    """Whether the class has a step of its own. PyTorch gives each class a wrapper around the one that it inherits."""
    step = vars(kind).get("step")
    return step is not None and not step.__module__.startswith("torch.optim")


def _on_local_tensors(optimizer: optim.Optimizer) -> optim.Optimizer:
    """A twin for one step. The optimizer itself keeps whole-acting weights and state, for whoever looks at it."""
    twin: Any = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=[], ds_weights=[])
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.requires_grad or weight.grad is not None]
        twin.param_groups.append(ChainMap({"params": list(map(_local, weights))}, group))
        for weight, local in zip(weights, twin.param_groups[-1]["params"], strict=True):
            twin.ds_weights.append((weight, local))
            state = optimizer.state.get(weight, {})
            twin.state[local] = {key: _local_state(state, key, weight, local) for key in state}
    return twin


def _local_state(state: dict[str, Any], key: str, weight: Any, local: Tensor) -> Any:
    value = state[key]
    if local is weight or not isinstance(value, Tensor):
        return value
    if is_per_element(key, value, weight.shape) and not isinstance(value, ShardedTensor):  # it was loaded whole
        value = state[key] = weight.from_whole(value)
    if isinstance(value, ShardedTensor):
        return value.store.local
    return value.cpu() if local.is_cpu else value  # a step count belongs beside an offloaded share


def after_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    twin = args[0]
    for weight, local in vars(twin).get("ds_weights", ()) if twin is not optimizer else ():
        for key, value in twin.state[local].items():
            state = optimizer.state[weight]
            if local is weight or not is_per_element(key, value, local.shape):
                state[key] = value
            elif not (isinstance(known := state.get(key), ShardedTensor) and known.store.local is value):
                state[key] = ShardedTensor.over(weight.store.like(value, f"{key} of {weight.store.name}"))


def is_per_element(key: str, value: object, shape: torch.Size) -> bool:
    """The names tell for a parameter that is itself a scalar."""
    return isinstance(value, Tensor) and value.shape == shape and key not in ("step", "mu_product", "eta", "mu")
