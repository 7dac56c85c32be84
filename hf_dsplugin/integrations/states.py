"""Models and optimizers in the checkpoints of Trainer and Accelerator. The rest of a checkpoint is stock's."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from accelerate import checkpointing
from accelerate.utils import extract_model_from_parallel
from accelerate.utils.modeling import is_peft_model
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from hf_dsplugin.errors import CheckpointError, UnsupportedError
from hf_dsplugin.integrations import schedules
from hf_dsplugin.integrations.patching import Stock, replace_in_place
from hf_dsplugin.integrations.weights import under_model_names
from hf_dsplugin.training import checkpoints
from hf_dsplugin.training.replicas import Replicas

_replicas: ContextVar[Replicas | None] = ContextVar("replicas", default=None)


def save_weights(
    model: Any, folder: Path, replicas: Replicas, max_shard_size: Any = None, safe_serialization: bool = True
) -> None:
    """Inside `replicas.everyone`. What `from_pretrained`, PEFT or `load_state_dict` would expect."""
    if not safe_serialization:
        raise UnsupportedError("safe_serialization=False is not supported with ds_plugin, which writes safetensors.")
    model, writes = extract_model_from_parallel(model, keep_torch_compile=False), replicas.world.rank == 0
    if is_peft_model(model):
        model.save_pretrained(folder, is_main_process=writes)
    elif isinstance(model, PreTrainedModel) and "ds_engine" in vars(model):
        model.save_pretrained(folder, **{"max_shard_size": max_shard_size} if max_shard_size else {})
    elif max_shard_size:
        raise UnsupportedError(f"max_shard_size is not supported for a {type(model).__name__}, which gets one file.")
    else:
        checkpoints.save_module(model, folder, writes)
        if writes and isinstance(model, PreTrainedModel):
            model.config.save_pretrained(folder)


def load_weights(model: Any, folder: Path) -> None:
    """Into a model that is in use, and whose parameters an optimizer may hold."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    if is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False):
        _load_adapters(model, folder)
        return
    stored = checkpoints.find_tensors(folder, "model")
    if engine := vars(model).get("ds_engine"):
        stored = under_model_names(stored, model, engine.plan, get_model_conversion_mapping(model))
    checkpoints.restore_weights(model, stored, folder)


def _load_adapters(model: Any, folder: Path) -> None:
    from peft import load_peft_weights, set_peft_model_state_dict

    for name in model.peft_config:
        own = folder / name if (folder / name).is_dir() else folder
        if not (own / ADAPTER_SAFE_WEIGHTS_NAME).exists():
            raise CheckpointError(f"The checkpoint in {folder} lacks the adapter {name!r}.")
        set_peft_model_state_dict(model, load_peft_weights(str(own), "cpu"), name)


def optimizer_source(folder: Path, stem: str = "optimizer") -> Path | None:
    """Ours, or else what stock Trainer or Accelerator saved."""
    return next((path for end in ("", ".pt", ".bin") if (path := folder / f"{stem}{end}").exists()), None)


@contextlib.contextmanager
def in_our_format(replicas: Replicas, name: str) -> Iterator[None]:
    """Goes around stock's `save_state` or `load_state`."""
    token = _replicas.set(replicas)
    try:
        with replicas.everyone(name):
            yield
    finally:
        _replicas.reset(token)


def _numbered(stem: str, index: int) -> str:
    return f"{stem}_{index}" if index else stem


def _model_folder(folder: Any, index: int) -> Path:
    return Path(folder, f"model_{index}" if index else "")


def _save_state(
    stock: Stock, folder: Any, models: Any, optimizers: Any, schedulers: Any, *args: Any, **kwargs: Any
) -> Any:
    if (replicas := _replicas.get()) is None:
        return stock(folder, models, optimizers, schedulers, *args, **kwargs)
    if kwargs.get("save_on_each_node"):
        raise UnsupportedError("save_on_each_node is not supported with ds_plugin: save where every rank can read.")
    for index, model in enumerate(models):
        save_weights(model, _model_folder(folder, index), replicas, None, kwargs.get("safe_serialization", True))
    for index, optimizer in enumerate(optimizers):
        checkpoints.save_optimizer(optimizer, Path(folder, _numbered("optimizer", index)), replicas.world.rank == 0)
    if replicas.world.rank == 0:
        schedules.save_paces(schedulers, Path(folder))
    return stock(folder, [], [], schedulers, *args, **kwargs)


def _load_state(
    stock: Stock, folder: Any, models: Any, optimizers: Any, schedulers: Any, *args: Any, **kwargs: Any
) -> Any:
    if _replicas.get() is None:
        return stock(folder, models, optimizers, schedulers, *args, **kwargs)
    for index, optimizer in enumerate(optimizers):
        if (source := optimizer_source(Path(folder), stem := _numbered("optimizer", index))) is None:
            raise CheckpointError(f"The checkpoint in {folder} lacks {stem}.")
        checkpoints.load_optimizer(optimizer, source)
    for index, model in enumerate(models):
        load_weights(model, _model_folder(folder, index))
    attributes = stock(folder, [], [], schedulers, *args, **kwargs)
    schedules.load_paces(schedulers, Path(folder))
    return attributes


replace_in_place(checkpointing.save_accelerator_state, _save_state)
replace_in_place(checkpointing.load_accelerator_state, _load_state)
