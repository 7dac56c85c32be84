"""Accelerator's `save_state` and `load_state`. We take over the models and optimizers, and the rest is stock's."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from accelerate import accelerator as accelerator_module
from accelerate import checkpointing
from accelerate.accelerator import Accelerator
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_dsplugin.checkpoint.copies import check_same_copies, tensor_files
from hf_dsplugin.checkpoint.replacing import DRAFT, remove, replacing
from hf_dsplugin.errors import CheckpointError, UnsupportedError
from hf_dsplugin.integrations import schedules, states
from hf_dsplugin.integrations.accelerator import replicas_of
from hf_dsplugin.integrations.patching import Stock, override, replace_in_place, replaced, replaced_for
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor, full_tensor
from hf_dsplugin.training import checkpoints
from hf_dsplugin.training.engines import is_sharded
from hf_dsplugin.training.replicas import Replicas

_MIXED = ".mixed-state"  # releases up to 0.2 left it in a folder that had files of two states

_replicas: ContextVar[Replicas | None] = ContextVar("replicas", default=None)


@contextlib.contextmanager
def _in_our_format(accelerator: Any, name: str) -> Iterator[Replicas]:
    token = _replicas.set(replicas := replicas_of(accelerator))
    try:
        with replicas.everyone(name):
            yield replicas
    finally:
        _replicas.reset(token)


@override(Accelerator, lambda accelerator: accelerator.ds_plugin)
class _Saving:
    def save_state(self: Any, stock: Stock, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.project_configuration.save_on_each_node:
            raise UnsupportedError("save_on_each_node is not supported with ds_plugin: save where every rank can read.")
        # The hooks get the models in the place of their weights, and may take them off the list, as with stock.
        with (
            _in_our_format(self, "save_state") as replicas,
            replaced(self, get_state_dict=lambda model, unwrap: model),
            replaced_for(accelerator_module, "shutil", rmtree=remove),  # of the states beyond `total_limit`
        ):
            if self.project_configuration.automatic_checkpoint_naming:  # each folder is a new one
                return stock(output_dir, *args, **kwargs)
            with _replacing_together(Path(output_dir), replicas) as draft:  # with the files that hooks write
                stock(str(draft), *args, **kwargs)
            return Path(output_dir)

    def load_state(self: Any, stock: Stock, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        with _in_our_format(self, "load_state"):
            if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
                input_dir = states.last_whole(Path(self.project_dir, "checkpoints"), "checkpoint_", _is_whole)
            return stock(input_dir, *args, **kwargs)

    def get_state_dict(self: Any, stock: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_sharded(model):
            return stock(model, *args, **kwargs)
        with replicas_of(self).everyone("get_state_dict"):
            return {name: full_tensor(tensor).to("cpu", copy=True) for name, tensor in model.state_dict().items()}

    def save(self: Any, stock: Stock, obj: Any, *args: Any, **kwargs: Any) -> None:
        """Only the main process writes, and it needs the other ranks for a sharded tensor."""
        sharded = [leaf for leaf in tree_leaves(obj) if isinstance(leaf, ShardedTensor)]
        if self.is_main_process or self.project_configuration.save_on_each_node:
            stock(tree_map_only(ShardedTensor, ShardedTensor.to_host, obj) if sharded else obj, *args, **kwargs)
            return
        for tensor in sharded:
            full_tensor(tensor.detach())

    def save_model(self: Any, stock: Stock, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if is_sharded(model):
            with (replicas := replicas_of(self)).everyone("save_model"):
                states.save_weights(model, Path(save_directory), replicas, *args, **kwargs)
        elif self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process:
            with replacing(Path(save_directory)) as draft:
                stock(model, str(draft), *args, **kwargs)


@contextlib.contextmanager
def _replacing_together(folder: Path, replicas: Replicas) -> Iterator[Path]:
    """Gives every rank rank 0's draft."""
    superseded = ["random_states_*.pkl", _MIXED]  # the old state may be of more ranks
    with replacing(folder, superseded=superseded) if replicas.world.rank == 0 else contextlib.nullcontext():
        replicas.wait("save_state")
        yield folder / DRAFT
        replicas.wait("save_state")


def _is_whole(folder: Path) -> bool:
    return (folder / "random_states_0.pkl").exists() and not (folder / _MIXED).exists()


def _optimizer_name(index: int) -> str:
    return f"optimizer_{index}" if index else "optimizer"


def _model_folder(folder: Path, index: int) -> Path:
    return folder / f"model_{index}" if index else folder


def _save_state(
    stock: Stock, path: Any, models: Any, optimizers: Any, schedulers: Any, *args: Any, **kwargs: Any
) -> Any:
    if (replicas := _replicas.get()) is None:
        return stock(path, models, optimizers, schedulers, *args, **kwargs)
    writes, is_safe = replicas.world.rank == 0, kwargs.get("safe_serialization", True)
    with _replacing_together(Path(path), replicas) as draft:
        for index, model in enumerate(models):
            states.save_weights(model, _model_folder(draft, index), replicas, None, is_safe)
        for index, optimizer in enumerate(optimizers):
            checkpoints.save_optimizer(optimizer, draft / _optimizer_name(index), writes)
        if writes:
            schedules.save_paces(schedulers, draft)
        stock(draft, [], [], schedulers, *args, **kwargs)
    return Path(path)


def _load_state(
    stock: Stock, path: Any, models: Any, optimizers: Any, schedulers: Any, *args: Any, **kwargs: Any
) -> Any:
    if (replicas := _replicas.get()) is None:
        return stock(path, models, optimizers, schedulers, *args, **kwargs)
    if not _is_whole(folder := Path(path)):
        raise CheckpointError(f"{folder} does not hold a whole state, as from a save_state that finished.")
    check_same_copies(replicas.world.channel, tensor_files(folder))
    for index, optimizer in enumerate(optimizers):
        if (source := states.optimizer_source(folder, _optimizer_name(index))) is None:
            raise CheckpointError(f"The checkpoint in {folder} lacks {_optimizer_name(index)}.")
        checkpoints.load_optimizer(optimizer, source)
    for index, model in enumerate(models):
        states.load_weights(model, _model_folder(folder, index))
    attributes = stock(folder, [], [], schedulers, *args, **kwargs)
    schedules.load_paces(schedulers, folder)
    return attributes


replace_in_place(checkpointing.save_accelerator_state, _save_state)
replace_in_place(checkpointing.load_accelerator_state, _load_state)
