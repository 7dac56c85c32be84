"""Gives `Accelerator` its `ds_plugin` argument. Its data and collectives then go by replica, not by rank."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.accelerator import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DDPCommunicationHookType, DistributedType, patch_environment, recursively_apply
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_dsplugin.errors import SettingError, UnsupportedError
from hf_dsplugin.integrations import schedules, states
from hf_dsplugin.integrations.from_pretrained import plugin_for
from hf_dsplugin.integrations.loaders import prepare_loader
from hf_dsplugin.integrations.matching import check_layout, check_loaded_with
from hf_dsplugin.integrations.patching import override, replaced
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.settings import launched_with_plugin
from hf_dsplugin.training import optimizers
from hf_dsplugin.training.averaging import averager_of, replicate
from hf_dsplugin.training.checkpoints import placed_tensors, whole_value
from hf_dsplugin.training.placement import is_sharded
from hf_dsplugin.training.replicas import Replicas

Stock = Callable[..., Any]

_RIVALS = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "torch_tp_plugin")
_RIVALS_IN_USE = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM, DistributedType.XLA)

trainers_plugin: ContextVar[Any] = ContextVar("ds_plugin", default=None)  # while a Trainer makes its Accelerator

Accelerator.ds_plugin = None
Accelerator._ds_evaluates = False  # while Trainer evaluates or predicts
Accelerator._ds_counts_replicas = False  # while Trainer scales a loss


def count_every_rank(plugin: DSPlugin, wants_cpu: bool, spelling: str) -> None:
    """Makes Accelerate's state agree with ours. Unless told `cpu=True`, it takes a CPU rank for a lone process."""
    world = plugin.world()
    if wants_cpu and world.device.type != "cpu":
        raise SettingError(
            f"{spelling}=True can't be combined with ds_plugin, which puts this rank on {world.device}. "
            "Choose devices with CUDA_VISIBLE_DEVICES; an empty one means the CPU."
        )
    if PartialState._shared_state.get("num_processes", world.size) != world.size:
        AcceleratorState._reset_state(reset_partial_state=True)
    with patch_environment(OMP_NUM_THREADS=torch.get_num_threads()):  # or it would choose another number
        # Its own name for a CPU is "cpu:0", and moving a model there would copy every weight.
        PartialState(world.device.type == "cpu").device = world.device


def _init(stock: Stock) -> Stock:
    @wraps(stock)
    def __init__(self: Any, *args: Any, ds_plugin: Any = None, **kwargs: Any) -> None:
        if plugin := plugin_for(trainers_plugin.get() if ds_plugin is None else ds_plugin):
            for name in (*_RIVALS, "parallelism_config"):
                if kwargs.get(name) is not None:
                    raise SettingError(f"`{name}` can't be combined with ds_plugin, which splits the model itself.")
            count_every_rank(plugin, kwargs.get("cpu", False), "cpu")
        # In our launch file, the sizes are the plugin's.
        hidden = {"ACCELERATE_USE_PARALLELISM_CONFIG": "false"} if plugin or launched_with_plugin() else {}
        with patch_environment(**hidden):
            stock(self, *args, **kwargs)
        if plugin:
            _check_options(self)
            self.ds_plugin, self._ds_replicas = plugin, None

    return __init__


def _check_options(accelerator: Any) -> None:
    if accelerator.distributed_type in _RIVALS_IN_USE:
        raise SettingError(f"distributed_type {accelerator.distributed_type.value} can't be combined with ds_plugin.")
    if accelerator.mixed_precision == "fp8":
        raise UnsupportedError('mixed_precision="fp8" is not supported with ds_plugin: it replaces the layers.')
    if accelerator.ddp_handler and accelerator.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
        raise UnsupportedError("comm_hook is not supported with ds_plugin, which averages gradients without DDP.")


def replicas_of(accelerator: Any) -> Replicas:
    """Made when first needed, since `tp_size="auto"` is settled by a load that may come after the Accelerator."""
    if accelerator._ds_replicas is None:
        plugin = accelerator.ds_plugin
        world = plugin.world()
        accelerator._ds_replicas = Replicas(world, world.size // plugin.dp_size, plugin.settings.timeout)
    replicas: Replicas = accelerator._ds_replicas
    return replicas


def _each_tensor(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    return recursively_apply(function, data, error_on_other_type=True)


def holds_only_tensors(data: Any) -> bool:
    try:
        _each_tensor(lambda tensor: tensor, data)
    except TypeError:
        return False
    return True


@override(Accelerator, lambda accelerator: accelerator.ds_plugin is None)
class _WithoutPlugin:
    def prepare_model(self: Any, stock: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_sharded(model):
            raise SettingError(
                "This model is sharded, and stock Accelerate would treat each rank's part as the whole. "
                "Pass its plugin here too: Accelerator(ds_plugin=plugin), or Trainer(..., ds_plugin=plugin)."
            )
        return stock(model, *args, **kwargs)


@override(Accelerator, lambda accelerator: accelerator.ds_plugin)
class _Preparing:
    def prepare(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        plugin = self.ds_plugin
        if plugin.world().latest_tp_size is None:  # no model has been loaded with a plugin
            for model in (argument for argument in args if isinstance(argument, nn.Module)):
                if any(isinstance(module, PreTrainedModel) for module in model.modules()):
                    check_loaded_with(plugin, model)
                if plugin.tp_size == "auto":
                    plugin.settle_tp_size(1)
        return stock(*args, **kwargs)

    def prepare_model(
        self: Any, stock: Stock, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        replicas = replicas_of(self)
        check_layout(model, replicas.peers.size)
        if is_sharded(model) and self.state.dynamo_plugin.backend.value != "NO":
            raise UnsupportedError("torch_compile and dynamo_backend are not supported on a sharded model.")
        prepared = stock(model, device_placement, evaluation_mode=True)  # everything but DDP
        if not evaluation_mode and replicas.world.size > 1:
            replicate(model, replicas)
        return prepared

    def prepare_optimizer(self: Any, stock: Stock, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(optimizer, "_is_accelerate_prepared", False):
            optimizers.adopt(optimizer)
        return stock(optimizer, *args, **kwargs)

    def prepare_scheduler(self: Any, stock: Stock, scheduler: Any) -> Any:
        return schedules.paced(stock(scheduler), replicas_of(self).size)

    def prepare_data_loader(
        self: Any, stock: Stock, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False) or self.ds_plugin.world().size == 1:
            return stock(data_loader, device_placement, slice_fn_for_dispatch)
        on_device = self.device_placement if device_placement is None else device_placement
        self._dataloaders.append(prepare_loader(self, data_loader, replicas_of(self), on_device, slice_fn_for_dispatch))
        return self._dataloaders[-1]

    def join_uneven_inputs(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError("join_uneven_inputs is not supported with ds_plugin: keep even_batches=True to train.")


@override(Accelerator, lambda accelerator: accelerator.ds_plugin)
class _Training:
    def backward(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        for averager in filter(None, map(averager_of, self._models)):
            averager.is_due = True
            if self.sync_gradients and not averager.is_paused:
                averager.settle()

    @contextlib.contextmanager
    def no_sync(self: Any, stock: Stock, model: nn.Module) -> Iterator[None]:
        with replaced(averager, is_paused=True) if (averager := averager_of(model)) else contextlib.nullcontext():
            yield

    def unscale_gradients(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
        """Comes before any clipping."""
        for averager in filter(None, map(averager_of, self._models)):
            averager.settle()
        stock(*args, **kwargs)

    def clip_grad_norm_(self: Any, stock: Stock, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self.unscale_gradients()
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], norm_type)
        if max_norm != torch.inf:
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm


@override(Accelerator, lambda accelerator: accelerator.ds_plugin and accelerator.ds_plugin.world().size > 1)
class _Collectives:
    def num_processes(self: Any, stock: Stock) -> Any:
        return replicas_of(self).size if self._ds_counts_replicas else stock()

    def gather(self: Any, stock: Stock, tensor: Any) -> Any:
        with (replicas := replicas_of(self)).call("gather"):
            return _each_tensor(replicas.gather, tensor)

    def gather_for_metrics(self: Any, stock: Stock, input_data: Any, use_gather_object: bool = False) -> Any:
        state, replicas = self.gradient_state, replicas_of(self)
        real = slice(state.remainder if state.end_of_dataloader and state.remainder > 0 else None)
        with replicas.call("gather_for_metrics") as group:
            if not any(group.channel.share(use_gather_object or not holds_only_tensors(input_data))):
                return _each_tensor(lambda tensor: replicas.gather(tensor)[real], input_data)
            parts = replicas.gather_objects(input_data)
        if isinstance(input_data, Mapping):  # stock would list the keys
            return {key: [item for part in parts for item in part[key]][real] for key in input_data}
        return [item for part in parts for item in part][real]

    def reduce(self: Any, stock: Stock, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        replicas = replicas_of(self)
        ways: dict[str, Callable[[Tensor], Tensor]] = {
            "sum": replicas.sum,
            "mean": lambda own: replicas.sum(own) / replicas.size,
            "max": lambda own: replicas.gather(own[None]).amax(0),
            "none": torch.clone,
        }
        if reduction not in ways:
            raise SettingError(f"reduction must be one of {', '.join(ways)}, not {reduction!r}.")
        with replicas.call("reduce"):
            return _each_tensor(lambda own: ways[reduction](own if scale == 1 else own * scale), tensor)

    def pad_across_processes(
        self: Any, stock: Stock, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        with (replicas := replicas_of(self)).call("pad_across_processes"):
            return _each_tensor(lambda own: replicas.pad(own, dim, pad_index, pad_first), tensor)

    def check_trigger(self: Any, stock: Stock) -> bool:
        """Any rank can set it, not only the first of a replica."""
        replicas, is_set = replicas_of(self), self.flag_tensor is not None and bool(self.flag_tensor)
        self.flag_tensor = None
        with replicas.in_job("check_trigger"):
            return any(replicas.world.channel.share(is_set))

    def wait_for_everyone(self: Any, stock: Stock) -> None:
        world, timeout = self.ds_plugin.world(), self.ds_plugin.settings.timeout
        Replicas(world, 1, timeout).wait("wait_for_everyone")

    @contextlib.contextmanager
    def split_between_processes(self: Any, stock: Stock, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        replicas = replicas_of(self)
        place = SimpleNamespace(num_processes=replicas.size, process_index=replicas.rank)

        def own(values: Any) -> Any:
            if isinstance(values, dict):
                return {key: own(value) for key, value in values.items()}
            if isinstance(values, tuple):
                return tuple(own(list(values)))
            if isinstance(values, Tensor):  # stock would pad one with a collective over every rank
                return values[own(list(range(len(values))))]
            with PartialState.split_between_processes(place, values, apply_padding) as part:
                return part

        if isinstance(inputs, dict) and len(set(map(len, inputs.values()))) > 1:
            raise ValueError("All values in the dictionary must have the same length")
        yield own(inputs)


@override(Accelerator, lambda accelerator: accelerator.ds_plugin)
class _Saving:
    def save_state(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        # The hooks get the models in the place of their weights, and may take them off the list, as with stock.
        with (
            states.in_our_format(replicas_of(self), "save_state"),
            replaced(self, get_state_dict=lambda model, unwrap: model),
        ):
            return stock(*args, **kwargs)

    def load_state(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        with states.in_our_format(replicas_of(self), "load_state"):
            return stock(*args, **kwargs)

    def get_state_dict(self: Any, stock: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_sharded(model):
            return stock(model, *args, **kwargs)
        with replicas_of(self).everyone("get_state_dict"):
            return {name: whole_value(placed).to("cpu", copy=True) for name, placed in placed_tensors(model).items()}

    def save_model(self: Any, stock: Stock, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if not is_sharded(model):
            stock(model, save_directory, *args, **kwargs)
            return
        with (replicas := replicas_of(self)).everyone("save_model"):
            states.save_weights(model, Path(save_directory), replicas, *args, **kwargs)


Accelerator.__init__ = _init(Accelerator.__init__)
