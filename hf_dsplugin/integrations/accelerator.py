"""Gives `Accelerator` its `ds_plugin` argument. Its data and collectives then go by replica, not by rank."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from accelerate.accelerator import Accelerator
from accelerate.parallelism_config import ParallelismConfig
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedDataParallelKwargs, DistributedType, patch_environment
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_dsplugin.errors import SettingError, UnsupportedError
from hf_dsplugin.integrations import schedules
from hf_dsplugin.integrations.autograd import watch_training
from hf_dsplugin.integrations.from_pretrained import plugin_for
from hf_dsplugin.integrations.loaders import prepare_loader
from hf_dsplugin.integrations.matching import check_layout, check_loaded_with
from hf_dsplugin.integrations.patching import Stock, override, replaced
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.settings import launched_with_plugin
from hf_dsplugin.training import optimizers
from hf_dsplugin.training.averaging import averager_of, replicate
from hf_dsplugin.training.engines import is_sharded
from hf_dsplugin.training.replicas import Replicas

_RIVALS = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "torch_tp_plugin")
_DDP_OPTIONS = ("comm_hook", "bucket_cap_mb", "broadcast_buffers", "static_graph")
_RIVALS_IN_USE = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM, DistributedType.XLA)

trainers_plugin: ContextVar[Any] = ContextVar("ds_plugin", default=None)  # while a Trainer makes its Accelerator

Accelerator.ds_plugin = None
Accelerator._ds_evaluates = False  # while Trainer evaluates or predicts
Accelerator._ds_gathers_by_rank = False  # and not by replica
Accelerator._ds_hides_layout = False  # from stock code that would shard the model, or undo repeats, by itself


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
    for name in _DDP_OPTIONS if accelerator.ddp_handler and accelerator.num_processes > 1 else ():
        if getattr(accelerator.ddp_handler, name) != getattr(DistributedDataParallelKwargs(), name):
            raise UnsupportedError(f"DDP's {name} is not supported with ds_plugin, which averages gradients itself.")


def replicas_of(accelerator: Any) -> Replicas:
    """Made when first needed, since `tp_size="auto"` is settled by a load that may come after the Accelerator."""
    if accelerator._ds_replicas is None:
        plugin = accelerator.ds_plugin
        world = plugin.world()
        accelerator._ds_replicas = Replicas(world, world.size // plugin.dp_size, plugin.settings.timeout)
    replicas: Replicas = accelerator._ds_replicas
    return replicas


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
        with replaced(self, _ds_hides_layout=True):
            return stock(*args, **kwargs)

    def prepare_model(
        self: Any, stock: Stock, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        replicas = replicas_of(self)
        check_layout(model, replicas.peers.size)
        if is_sharded(model) and self.state.dynamo_plugin.backend.value != "NO":
            raise UnsupportedError("torch_compile and dynamo_backend are not supported on a sharded model.")
        with replaced(self, _ds_hides_layout=True):
            prepared = stock(model, device_placement, evaluation_mode=True)  # everything but DDP
        if not evaluation_mode and replicas.world.size > 1:
            watch_training()
            replicate(model, replicas)
        return prepared

    def prepare_optimizer(self: Any, stock: Stock, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(optimizer, "_is_accelerate_prepared", False):
            optimizers.check(optimizer)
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


def _shows_layout(accelerator: Any) -> bool:
    plugin = accelerator.ds_plugin
    if not plugin or accelerator._ds_hides_layout:
        return False
    return (plugin.world().latest_tp_size or 1 if plugin.tp_size == "auto" else plugin.tp_size) > 1


@override(Accelerator, _shows_layout)
class _Layout:
    """What libraries ask, to learn which ranks share a batch."""

    def parallelism_config(self: Any, stock: Stock) -> ParallelismConfig:
        replicas = replicas_of(self)
        axis = "dp_shard_size" if self.ds_plugin.zero_stage else "dp_replicate_size"
        config = ParallelismConfig(dp_replicate_size=1, dp_shard_size=1, tp_size=replicas.peers.size)
        setattr(config, axis, replicas.size)  # some releases refuse TP with plain replicas
        config._sizes[axis.removesuffix("_size")] = replicas.size
        return config

    def tensor_parallel_rank(self: Any, stock: Stock) -> int:
        return replicas_of(self).peers.rank

    def data_parallel_rank(self: Any, stock: Stock) -> int:
        return 0 if self.ds_plugin.zero_stage else replicas_of(self).rank

    def data_parallel_shard_rank(self: Any, stock: Stock) -> int:
        return replicas_of(self).rank if self.ds_plugin.zero_stage else 0


@override(Accelerator, lambda accelerator: accelerator.ds_plugin)
class _Training:
    def backward(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
        """Also on a replica whose loss reaches none of the weights."""
        averagers = list(filter(None, map(averager_of, self._models)))
        with contextlib.ExitStack() as stack:
            for averager in averagers:
                stack.enter_context(replaced(averager, is_paused=True))
            stock(*args, **kwargs)
        for averager in averagers:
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


Accelerator.__init__ = _init(Accelerator.__init__)
