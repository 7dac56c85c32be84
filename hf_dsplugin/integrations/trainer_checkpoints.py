"""Trainer's checkpoints: written by every rank together, and resumed only if whole."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import trainer as trainer_module
from transformers import trainer_utils
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME, Trainer

from hf_dsplugin.checkpoint.copies import check_same_copies, tensor_files
from hf_dsplugin.checkpoint.replacing import remove, replacing
from hf_dsplugin.errors import CheckpointError, SettingError
from hf_dsplugin.integrations import states
from hf_dsplugin.integrations.accelerator import replicas_of
from hf_dsplugin.integrations.patching import Stock, override, replaced_for
from hf_dsplugin.training import checkpoints
from hf_dsplugin.training.engines import engines_in, is_sharded

_PREFIX = f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-"
_PROGRESS_NAME = "ds_plugin.json"


@contextlib.contextmanager
def _on_every_rank(trainer: Any, name: str) -> Iterator[bool]:
    """Gives whether this rank writes."""
    with (replicas := replicas_of(trainer.accelerator)).everyone(name):
        yield replicas.world.rank == 0


@override(Trainer, lambda trainer: trainer.ds_plugin)
class _Saving:
    def train(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """These two modules delete the checkpoints beyond `save_total_limit`."""
        with (
            replaced_for(trainer_module, "shutil", rmtree=remove),
            replaced_for(trainer_utils, "shutil", rmtree=remove),
        ):
            return stock(*args, **kwargs)

    def save_model(self: Any, stock: Stock, output_dir: Any = None, _internal_call: bool = False) -> None:
        """The model, the tokenizer and the arguments take the old ones' place together."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        if is_sharded(self.model):
            with (
                _on_every_rank(self, "save_model") as writes,
                replacing(folder) if writes else contextlib.nullcontext() as draft,
            ):
                states.save_weights(self.model, folder, replicas_of(self.accelerator))
                if draft:
                    if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                        processor.save_pretrained(draft)
                    torch.save(self.args, draft / TRAINING_ARGS_NAME)
        elif self.args.should_save:
            with replacing(folder) as draft:
                with contextlib.suppress(FileNotFoundError):  # PEFT updates a model card that is there
                    shutil.copy(folder / "README.md", draft)
                stock(str(draft), True)
        else:
            stock(output_dir, True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self: Any, stock: Stock, model: Any, trial: Any) -> None:
        """The trainer's state is written last, and marks a checkpoint as whole."""
        folder = Path(self._get_output_dir(trial), f"{_PREFIX}{self.state.global_step}")
        with _on_every_rank(self, "saving a checkpoint") as writes:
            if writes:
                (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
            stock(model, trial)

    def _save_optimizer_and_scheduler(self: Any, stock: Stock, output_dir: str) -> None:
        with _on_every_rank(self, "saving the optimizer") as writes:
            checkpoints.save_optimizer(self.optimizer, Path(output_dir, "optimizer"), writes)
            if writes:
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
                progress = {"samples_per_step": self.get_total_train_batch_size(self.args)}
                Path(output_dir, _PROGRESS_NAME).write_text(json.dumps(progress))

    def _save_rng_state(self: Any, stock: Stock, output_dir: str) -> None:
        stock(output_dir)
        replicas_of(self.accelerator).wait("saving the random state")

    def _load_from_checkpoint(self: Any, stock: Stock, resume_from_checkpoint: str, model: Any = None) -> None:
        _load_weights(self, Path(resume_from_checkpoint), lambda: stock(resume_from_checkpoint, model))

    def _load_best_model(self: Any, stock: Stock) -> None:
        _load_weights(self, Path(self.state.best_model_checkpoint), stock)

    def _load_optimizer_and_scheduler(self: Any, stock: Stock, checkpoint: str | None) -> None:
        with _on_every_rank(self, "loading the optimizer"):
            if checkpoint and (source := states.optimizer_source(Path(checkpoint))):
                checkpoints.load_optimizer(self.optimizer, source)
                self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))


def _load_weights(trainer: Any, folder: Path, stock: Callable[[], None]) -> None:
    with _on_every_rank(trainer, "loading a checkpoint"):
        check_same_copies(trainer.ds_plugin.world().channel, tensor_files(folder))
        if engines_in(trainer.model):
            states.load_weights(trainer.model, folder)
        else:
            stock()


def checkpoint_to_resume(trainer: Any, asked: Any) -> Any:
    """Collective."""
    with (replicas := replicas_of(trainer.accelerator)).in_job("Trainer.train"):
        found = states.last_whole(Path(trainer.args.output_dir), _PREFIX, _is_whole) if asked is True else asked
        replicas.world.channel.agree({"the checkpoint to resume from": Path(found).name if found else None})
        if found:
            _check_resumable(trainer, Path(found))
    return found


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _is_whole(folder: Path) -> bool:
    return bool(_read_json(folder / TRAINER_STATE_NAME))


def _check_resumable(trainer: Any, folder: Path) -> None:
    if not _is_whole(folder):
        raise CheckpointError(f"{folder} is not a whole checkpoint: it lacks a readable {TRAINER_STATE_NAME}.")
    now = trainer.get_total_train_batch_size(trainer.args)
    before = (_read_json(folder / _PROGRESS_NAME) or {}).get("samples_per_step", now)
    if before != now and not (trainer.args.ignore_data_skip or trainer.args.auto_find_batch_size):
        raise SettingError(
            f"{folder} was trained on {before} samples a step, and this run takes {now}, so it would repeat or skip "
            "data. Change per_device_train_batch_size or gradient_accumulation_steps, or pass ignore_data_skip=True."
        )
