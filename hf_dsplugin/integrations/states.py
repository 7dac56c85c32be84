"""A model's weights in a checkpoint of Trainer's or Accelerator's, whatever wraps it."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.utils import extract_model_from_parallel
from accelerate.utils.modeling import is_peft_model
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from hf_dsplugin.checkpoint.replacing import replacing
from hf_dsplugin.errors import CheckpointError, UnsupportedError
from hf_dsplugin.integrations.weights import under_model_names
from hf_dsplugin.training import checkpoints
from hf_dsplugin.training.replicas import Replicas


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
        with replacing(folder) if writes else contextlib.nullcontext() as draft:
            checkpoints.save_module(model, folder, writes)
            if draft and isinstance(model, PreTrainedModel):
                model.config.save_pretrained(draft)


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


def last_whole(folder: Path, prefix: str, is_whole: Callable[[Path], object]) -> str:
    """A job that was killed may have left a later checkpoint half written."""
    named = {path.name.removeprefix(prefix): path for path in folder.glob(f"{prefix}*")}
    for number in sorted(filter(str.isdecimal, named), key=int, reverse=True):
        if is_whole(named[number]):
            return str(named[number])
    raise CheckpointError(f"There is no whole checkpoint to resume from in {folder}.")
