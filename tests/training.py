"""Data and trainers for the tests of training, and one stock process as their oracle."""

import contextlib
import os
import uuid
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments

from hf_dsplugin import DSPlugin
from hf_dsplugin.sharding.tensor.sharded import full_tensor
from tests.models import DEVICE, ON_GPU, PAD, VOCABULARY, checkpoint, saved

TP, DP, ZERO, TP_DP, TP_ZERO = (2, 2, 0), (2, 1, 0), (2, 1, 3), (4, 2, 0), (4, 2, 3)


def layouts(*chosen, gpu=None):
    """`gpu` is the one that matters most on a GPU."""
    ids = [f"tp{tp_size}-{'zero' if stage else 'dp'}{world // tp_size}" for world, tp_size, stage in chosen]
    cases = [pytest.param(*layout, marks=[pytest.mark.gpu] * (layout == gpu)) for layout in chosen]
    return pytest.mark.parametrize(("world", "tp_size", "stage"), cases, ids=ids)


def plugin_for(tp_size, stage=0, **settings):
    forget_accelerate()
    return DSPlugin(tp_size, zero_stage=stage, timeout=60, **settings)


def forget_accelerate():
    os.environ["OMP_NUM_THREADS"] = "1"  # as a launcher does, or stock would give each rank every core
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def loaded(name, plugin, auto_class=AutoModelForCausalLM, **kwargs):
    path = name if os.path.isdir(name) else checkpoint(name)
    model = auto_class.from_pretrained(path, ds_plugin=plugin, **kwargs)
    return model if plugin else model.to(DEVICE)


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 12, (count,), generator=generator).tolist()
    rows = [torch.randint(3, VOCABULARY, (length,), generator=generator) for length in lengths]
    return [{"input_ids": row, "labels": row} for row in rows]


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=PAD)
    labels = pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=-100)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labels}


def batch(count, seed=0):
    return {name: tensor.to(DEVICE) for name, tensor in collate(samples(count, seed)).items()}


def shared_folder():
    """Collective. A new one, the same on every rank."""
    world = DSPlugin().world()
    with world.channel.call(60):
        name = world.channel.share(uuid.uuid4().hex)[0]
    return Path(os.environ["TEST_CHECKPOINTS"], name)


@contextlib.contextmanager
def alone():
    """As if this rank were a process that no launcher had started."""
    hidden = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    with (
        patch.dict(os.environ, {name: value for name, value in os.environ.items() if name not in hidden}, clear=True),
        patch.object(dist, "is_initialized", return_value=False),
    ):
        forget_accelerate()
        yield
        forget_accelerate()


def in_one_process(label, compute):
    """What `compute(folder)` gives with stock, worked out once for all the ranks of a test run."""

    def write(folder):
        with alone():
            torch.save(compute(folder), folder / "result.pt")

    return torch.load(Path(saved(label, write), "result.pt"), weights_only=False)


def trainer_for(model, plugin, folder, *, kind=Trainer, arguments=TrainingArguments, extra=None, **options):
    """Whatever the layout, a step takes 8 samples, in two goes."""
    replicas = plugin.dp_size if plugin else 1
    defaults = {
        "per_device_train_batch_size": 4 // replicas,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 20,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-4,  # with a smaller one, Adam blows rounding up where the true gradient is zero
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    if options.get("bf16") and not ON_GPU:
        defaults["use_cpu"] = True
    given = {"train_dataset": samples(48), "data_collator": collate} | (extra or {})
    trainer = kind(model, arguments(str(folder), **defaults | options), **given, ds_plugin=plugin)
    trainer.remove_callback(PrinterCallback)
    return trainer


def weights_of(model, plugin=None, gradients=False):
    """Collective. The whole of each trainable weight, or of its gradient."""
    found = {
        name: weight.grad if gradients else weight for name, weight in model.named_parameters() if weight.requires_grad
    }
    return {name: full_tensor(tensor.detach()).cpu().clone() for name, tensor in found.items() if tensor is not None}


def outcome(trainer):
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    logged = {key: torch.tensor([entry[key] for entry in steps]) for key in ("loss", "grad_norm", "learning_rate")}
    return logged | weights_of(trainer.model, trainer.ds_plugin)


def assert_same(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
