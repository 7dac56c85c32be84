"""Gives `Trainer` its `ds_plugin` argument. Its Accelerator does most of the work."""

import inspect
from functools import wraps
from typing import Any

import torch
from accelerate.state import PartialState
from accelerate.utils import recursively_apply
from transformers import TrainingArguments, trainer_utils
from transformers.trainer import Trainer

from hf_dsplugin.integrations import trainer_options
from hf_dsplugin.integrations.accelerator import count_every_rank, replicas_of, trainers_plugin
from hf_dsplugin.integrations.accelerator_collectives import holds_only_tensors
from hf_dsplugin.integrations.from_pretrained import plugin_for
from hf_dsplugin.integrations.matching import check_layout, check_loaded_with
from hf_dsplugin.integrations.patching import Stock, override, replace_in_place, replaced
from hf_dsplugin.integrations.trainer_checkpoints import checkpoint_to_resume
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.training.engines import engines_in, is_sharded, sharded_engines

Trainer.ds_plugin = None


def with_plugin_argument(stock: Stock) -> Stock:
    """For the `__init__` of Trainer, and of a subclass that hands no unknown argument on to it."""
    signature = inspect.signature(stock)

    @wraps(stock)
    def __init__(self: Any, *args: Any, ds_plugin: Any = None, **kwargs: Any) -> None:
        if trainers_plugin.get() is not None:  # the subclass's has settled it
            stock(self, *args, **kwargs)
            return
        given = signature.bind(self, *args, **kwargs)
        model = given.arguments.get("model")
        plugin = plugin_for(ds_plugin) or (_plugin_of(model) if ds_plugin is None else None)
        if plugin:
            arguments = given.arguments["args"] = given.arguments.get("args") or TrainingArguments("tmp_trainer")
            trainer_options.check_arguments(arguments)
            _place(arguments, plugin)
            self.ds_plugin = plugin
        token = trainers_plugin.set(plugin or False)
        try:
            stock(*given.args, **given.kwargs)
        finally:
            trainers_plugin.reset(token)
        if plugin:
            _check_model(self, self.model)

    return __init__


def _plugin_of(model: Any) -> DSPlugin | None:
    """A model brings its layout along. Even on a whole one, stock would let CPU ranks train apart."""
    engines = engines_in(model) if hasattr(model, "modules") else []
    engines.sort(key=lambda engine: engine not in sharded_engines)
    return DSPlugin(**vars(engines[0].settings) | {"tp_size": engines[0].group.size}) if engines else None


def _place(arguments: Any, plugin: DSPlugin) -> None:
    world = plugin.world()
    count_every_rank(plugin, arguments.use_cpu, "use_cpu")
    arguments.distributed_state, vars(arguments)["_setup_devices"] = PartialState(), world.device
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or one process would spread the model over its GPUs


def _check_model(trainer: Any, model: Any) -> None:
    plugin = trainer.ds_plugin
    check_loaded_with(plugin, model)
    if plugin.tp_size == "auto":
        plugin.settle_tp_size(max((engine.group.size for engine in engines_in(model)), default=1))
    check_layout(model, plugin.tp_size)


def _validate_quantization(stock: Stock, model: Any) -> None:
    """Stock refuses a quantized model without adapters even for evaluation. We do when it is trained."""
    if not trainers_plugin.get():
        stock(model)


def _is_from_trl(trainer: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


@override(Trainer, lambda trainer: is_sharded(trainer.model))
class _Building:
    def _build_accelerator_args(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Stock takes a model with a `tp_size` for one of its own DTensors."""
        with replaced(self, model=None):
            return stock(*args, **kwargs)


@override(Trainer, lambda trainer: trainer.ds_plugin)
class _Training:
    def train(self: Any, stock: Stock, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        replicas = replicas_of(self.accelerator)
        trainer_options.check_training(self.args, self.model, replicas)
        resume_from_checkpoint = checkpoint_to_resume(self, resume_from_checkpoint)
        with replicas.failing_together():
            return stock(resume_from_checkpoint, *args, **kwargs)

    def hyperparameter_search(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        if self.ds_plugin.world().size > 1:
            trainer_options.refuse("hyperparameter_search", "rank 0 alone would load each trial's model")
        return stock(*args, **kwargs)

    def get_tp_size(self: Any, stock: Stock) -> int:
        return int(self.ds_plugin.tp_size) if self.ds_plugin.tp_size != "auto" else 1

    def _get_num_items_in_batch(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Our `gather` has each replica's count once, so there are no repeats to divide by."""
        with replaced(self, get_tp_size=lambda: 1), replaced(self.accelerator, _ds_hides_layout=True):
            return stock(*args, **kwargs)

    def training_step(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """TRL's losses expect every rank's rows from a gather, and divide by the repeats themselves."""
        with replaced(self.accelerator, _ds_gathers_by_rank=_is_from_trl(self)):
            return stock(*args, **kwargs)

    def _maybe_log_save_evaluate(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
        """A callback may have told only some ranks to log, evaluate, save or stop."""
        replicas = replicas_of(self.accelerator)
        plans = ("should_log", "should_evaluate", "should_save", "should_training_stop", "should_epoch_stop")
        with replicas.in_job("the end of a training step"):
            replicas.world.channel.agree({name: getattr(self.control, name) for name in plans})
        stock(*args, **kwargs)


@override(Trainer, lambda trainer: trainer.ds_plugin and trainer.ds_plugin.world().size > 1)
class _Evaluating:
    """Each replica takes whole batches, as one process would form them, and computes each as if it were alone."""

    def evaluate(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        with replaced(self.accelerator, _ds_evaluates=True), replicas_of(self.accelerator).failing_together():
            return stock(*args, **kwargs)

    def predict(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        with replaced(self.accelerator, _ds_evaluates=True), replicas_of(self.accelerator).failing_together():
            return stock(*args, **kwargs)

    def evaluation_loop(self: Any, stock: Stock, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        accelerator, gather, pad = self.accelerator, self.gather_function, self.accelerator.pad_across_processes

        def gather_real(data: Any) -> Any:
            is_filler = getattr(dataloader, "is_filler", False)
            if not holds_only_tensors(data):
                return gather([] if is_filler else data)
            data = pad(data, dim=1, pad_index=-100)
            data = recursively_apply(lambda rows: torch.atleast_1d(rows)[:0], data) if is_filler else data
            return getattr(gather, "func", gather)(data)  # as tensors, even with `eval_use_gather_object`

        self.gather_function = gather_real  # stock sets it back
        with (
            replaced(self.args, average_tokens_across_devices=False),
            replaced(accelerator, pad_across_processes=lambda data, **_: data),  # not before the user's preprocessing
        ):
            try:
                return stock(dataloader, *args, **kwargs)
            finally:
                self.gather_function = accelerator.gather_for_metrics


Trainer.__init__ = with_plugin_argument(Trainer.__init__)
replace_in_place(trainer_utils.validate_quantization_for_training, _validate_quantization)
