"""Trainer's checkpoints: standard weights, and an optimizer state that any layout can take up."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from hf_dsplugin import DSPluginError
from hf_dsplugin.training import checkpoints
from tests.ranks import DEADLINE, Ranks, on_ranks
from tests.test_lora import with_lora
from tests.training import (
    DP,
    TP,
    TP_ZERO,
    ZERO,
    assert_same,
    in_one_process,
    layouts,
    loaded,
    outcome,
    plugin_for,
    samples,
    shared_folder,
    trainer_for,
    weights_of,
)

SAVING = {"max_steps": 10, "save_strategy": "steps", "save_steps": 4}  # an epoch has six steps


def unbroken():
    def run(folder):
        trainer = trainer_for(loaded("llama", False), False, folder, **SAVING)
        trainer.train()
        return outcome(trainer), folder

    return in_one_process("unbroken", run)


def train_until_killed(rank, folder):
    plugin, save = plugin_for(2), checkpoints.save_optimizer

    def die_at_the_second(optimizer, path, writes):
        save(optimizer, path, writes)
        if path.parent.name == "checkpoint-8":
            os.kill(os.getpid(), signal.SIGKILL)

    with patch.object(checkpoints, "save_optimizer", die_at_the_second):
        trainer_for(loaded("llama", plugin), plugin, folder, **SAVING).train()


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    with Ranks(2) as ranks:
        ranks.start(train_until_killed, folder=folder)
        ranks.processes[0].join(DEADLINE)
    assert (folder / "checkpoint-8" / "model.safetensors").exists()
    return folder


@layouts(TP, (1, 1, 0), TP_ZERO)
@on_ranks()
def test_a_run_killed_while_saving_resumes_on_any_number_of_ranks(rank, world, tp_size, stage, killed):
    (expected, _), plugin, folder = unbroken(), plugin_for(tp_size, stage), shared_folder()
    if rank == 0:
        shutil.copytree(killed, folder)
    trainer = trainer_for(loaded("llama", plugin), plugin, folder, **SAVING)
    with pytest.raises(DSPluginError, match="not a whole checkpoint"):
        trainer.train(str(killed / "checkpoint-8"))
    trainer.train(resume_from_checkpoint=True)
    assert_same(outcome(trainer), expected)
    assert_same(weights_of(loaded(str(folder / "checkpoint-10"), False)), weights_of(trainer.model, plugin), 0)


@on_ranks(2)
def test_the_optimizer_state_is_whole_and_stocks_own_is_taken_up(rank):
    (expected, theirs), plugin, folder = unbroken(), plugin_for(1, 3), shared_folder()
    trainer = trainer_for(loaded("llama", plugin), plugin, folder, **SAVING)
    trainer.train(str(theirs / "checkpoint-4"))
    assert_same(outcome(trainer), expected)
    state = torch.load(theirs / "checkpoint-8" / "optimizer.pt", map_location="cpu")["state"]
    flat = {f"{index}.{key}": value for index, values in state.items() for key, value in values.items()}
    assert_same(load_file(folder / "checkpoint-8" / "optimizer" / "state.safetensors"), flat, 1e-5)


@pytest.mark.parametrize(("family", "adapts"), [("opt", False), ("mixtral", False), ("opt", True)])
@layouts(TP_ZERO)
@on_ranks()
def test_resuming_is_exact_with_dropout_experts_and_adapters(rank, world, tp_size, stage, family, adapts):
    plugin, folder, results = plugin_for(tp_size, stage), shared_folder(), []
    for start in (None, str(folder / "checkpoint-2")):
        model = with_lora(loaded(family, plugin), lora_dropout=0.1) if adapts else loaded(family, plugin)
        options = {"max_steps": 3, "save_steps": 2, "optim": "adafactor" if adapts else "adamw_torch"}
        trainer = trainer_for(model, plugin, folder, **SAVING | options)
        trainer.train(start)
        results.append(outcome(trainer))
    assert_same(*results, 0)


@layouts(DP, ZERO)
@on_ranks()
def test_the_best_model_is_loaded_at_the_end(rank, world, tp_size, stage):
    plugin, folder = plugin_for(tp_size, stage), shared_folder()
    options = {"max_steps": 3, "save_steps": 1, "eval_strategy": "steps", "save_total_limit": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    data = {"train_dataset": samples(8), "eval_dataset": samples(8)}
    trainer = trainer_for(loaded("llama", plugin), plugin, folder, extra=data, **SAVING | options)
    trainer.train()
    assert Path(trainer.state.best_model_checkpoint).name == "checkpoint-1"
    assert_same(trainer.evaluate()["eval_loss"], trainer.state.best_metric, 1e-6)


@on_ranks(2)
def test_what_cannot_be_resumed_is_refused(rank, killed):
    plugin, folder = plugin_for(2), shared_folder() / str(rank) / "checkpoint-4"
    description = shutil.copytree(killed / "checkpoint-4", folder) / "optimizer" / "optimizer.json"

    def resume(family="llama", frozen=False, start=str(folder), **options):
        model = loaded(family, plugin)
        model.model.norm.requires_grad_(not frozen)
        trainer_for(model, plugin, folder.parent / "out", max_steps=5, **options).train(start)

    for options, cause in [
        ({"gradient_accumulation_steps": 3}, "8 samples a step, and this run takes 12"),
        ({"family": "qwen3"}, "has the shape"),
        ({"frozen": True}, "groups of"),
        ({"start": True}, "no whole checkpoint"),
    ]:
        with pytest.raises(DSPluginError, match=cause):
            resume(**options)
    description.write_text(json.dumps(json.loads(description.read_text()) | {"version": 2}))
    with pytest.raises(DSPluginError, match="format 2"):
        resume()
