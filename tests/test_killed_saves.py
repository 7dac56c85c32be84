"""What a kill leaves at each instant of each kind of save: the folder is copied before every change to it."""

import contextlib
import errno
import itertools
import os
import shutil
from pathlib import Path
from unittest.mock import DEFAULT, patch

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from hf_dsplugin import DSPluginError
from hf_dsplugin.checkpoint.replacing import replacing
from tests.jobs import tokenizer
from tests.models import assert_same_weights, build, checkpoint, stock
from tests.ranks import on_ranks
from tests.training import loaded, plugin_for, trainer_for

ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


def visible(folder):
    """The files that a loader would find."""
    names = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {str(name): (folder / name).read_bytes() for name in names if not str(name).startswith(".")}


@contextlib.contextmanager
def instants(folder, is_writer=True):
    """Gives a list that gets a copy of the folder for each change to it, outside the drafts."""
    kept, is_copying = [], []

    def watching(change):
        def call(*args, **kwargs):
            if is_writer and not is_copying and (len(args) < 2 or ".unfinished" not in str(args[1])):
                is_copying.append(True)
                without_drafts = shutil.ignore_patterns(".unfinished*", ".save-lock")
                kept.append(shutil.copytree(folder, f"{folder}-{len(kept)}", symlinks=True, ignore=without_drafts))
                is_copying.clear()
            return change(*args, **kwargs)

        return call

    with patch.multiple(os, **{name: watching(getattr(os, name)) for name in ("replace", "rename", "unlink")}):
        yield kept
    kept[:] = map(Path, kept)


def model_of(plugin, version):
    """The two versions differ in their weights, config and generation config."""
    model = loaded(checkpoint("llama", version), plugin, rms_norm_eps=[1e-6, 0.25][version])
    model.generation_config.max_length = 30 + version
    return model


def lora(version):
    return LoraConfig(r=2, lora_alpha=4 + version, target_modules=["q_proj"], init_lora_weights=False)


def pretrained(plugin, version, folder):
    model_of(plugin, version).save_pretrained(folder, max_shard_size="200KB")


def from_shards_to_one_file(plugin, version, folder):
    model_of(plugin, version).save_pretrained(folder, max_shard_size=["200KB", "1GB"][version])


def from_one_file_to_shards(plugin, version, folder):
    model_of(plugin, version).save_pretrained(folder, max_shard_size=["1GB", "200KB"][version])


def transformers_adapter(plugin, version, folder):
    (model := model_of(plugin, 0)).add_adapter(lora(version))
    model.save_pretrained(folder)


def peft_adapters(plugin, version, folder):
    model = get_peft_model(model_of(plugin, 0), lora(version))
    model.add_adapter("second", lora(version))
    if plugin.is_main_process:
        model.save_pretrained(folder)


def trainers_model(plugin, version, folder):
    (words := tokenizer()).model_max_length = 50 + version
    trainer_for(model_of(plugin, version), plugin, folder, extra={"processing_class": words}).save_model()


def accelerators_model(plugin, version, folder):
    Accelerator(ds_plugin=plugin).save_model(model_of(plugin, version), folder, max_shard_size="200KB")


def accelerators_state(plugin, version, folder):
    accelerator, model = Accelerator(ds_plugin=plugin), model_of(plugin, version)
    accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1 + version))
    accelerator.register_save_state_pre_hook(lambda _, __, path: Path(path, "mine.txt").write_text(str(version)))
    assert accelerator.save_state(folder) == folder


@pytest.mark.parametrize(
    ("save", "tp_size"),
    [
        (pretrained, 2),
        (from_shards_to_one_file, 1),
        (from_one_file_to_shards, 2),
        (transformers_adapter, 2),
        (peft_adapters, 2),
        (trainers_model, 1),
        (trainers_model, 2),
        (accelerators_model, 1),
        (accelerators_state, 2),
    ],
)
@on_ranks(2)
def test_every_instant_holds_the_old_checkpoint_or_the_new(rank, save, tp_size, tmp_path):
    folder = tmp_path / "saved"
    save(plugin_for(tp_size), 0, folder)
    dist.barrier()
    old = visible(folder) if rank == 0 else None
    with instants(folder, rank == 0) as killed:
        save(plugin_for(tp_size), 1, folder)
    dist.barrier()
    if rank == 0:
        new = visible(folder)
        assert old != new and not list(folder.glob(".*"))
        assert {[old, new].index(visible(copy)) for copy in killed} == {0, 1}
        for copy in killed:  # the next save tidies up
            before = visible(copy)
            with replacing(copy):
                pass
            assert visible(copy) == before and not any(path.is_symlink() for path in copy.rglob("*"))
            assert not list(copy.glob(".*"))


@pytest.mark.parametrize("save", [pretrained, from_one_file_to_shards, peft_adapters])
@on_ranks(1)
def test_without_links_the_instants_between_refuse_to_load(rank, save, tmp_path):
    save(plugin_for(1), 0, folder := tmp_path / "saved")
    old = visible(folder)
    with patch.object(os, "link", side_effect=OSError(errno.EPERM, "no links")), instants(folder) as killed:
        save(plugin_for(1), 1, folder)
    between = [copy for copy in killed if visible(copy) not in (old, visible(folder))]
    assert between
    for copy in between:
        if save is peft_adapters:  # by their files, as PEFT would ask the Hub for one that is missing
            for names in (ADAPTER, [f"second/{name}" for name in ADAPTER]):
                found, *whole = ([*map(files.get, names)] for files in (visible(copy), old, visible(folder)))
                assert found in whole or None in found
        else:
            with pytest.raises((OSError, ValueError)):
                AutoModelForCausalLM.from_pretrained(copy)


def test_without_links_an_error_at_any_rename_restores_the_old_files(tmp_path):
    old = dict.fromkeys(["config.json", "model.safetensors", "tokenizer.json"], b"old")
    for name, content in old.items():
        (tmp_path / name).write_bytes(content)
    for step in range(2 * len(old)):
        outcomes = itertools.chain([DEFAULT] * step, [KeyboardInterrupt], itertools.repeat(DEFAULT))
        with (
            patch.object(os, "symlink", side_effect=OSError(errno.EPERM, "no links")),
            patch.object(os, "replace", wraps=os.replace, side_effect=outcomes),
            pytest.raises(KeyboardInterrupt),
            replacing(tmp_path) as draft,
        ):
            for name in old:
                (draft / name).write_bytes(b"new")
        assert visible(tmp_path) == old


@on_ranks(3)
def test_every_rank_may_save_an_adapter_at_once(rank, tmp_path):
    torch.manual_seed(0)
    model = get_peft_model(model_of(plugin_for(3), 0), lora(0))
    for _ in range(10):
        model.save_pretrained(tmp_path)
    dist.barrier()
    assert sorted(os.listdir(tmp_path)) == ["README.md", *ADAPTER]
    found = PeftModel.from_pretrained(build("llama"), tmp_path)
    assert found.peft_config["default"].lora_alpha == 4


@on_ranks(1)
def test_shards_that_an_earlier_release_named_are_replaced(rank, tmp_path):
    (tmp_path / "model-b-00001-of-00002.safetensors").touch()
    (tmp_path / "model.fp16.safetensors").touch()
    loaded("llama", plugin_for(1)).save_pretrained(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("model*")) == ["model.fp16.safetensors", "model.safetensors"]
    assert_same_weights(loaded(str(tmp_path), None), stock("llama"))


@on_ranks(1)
def test_a_checkpoint_that_is_being_rotated_out_is_whole_or_refused(rank, tmp_path):
    plugin, folder = plugin_for(1), tmp_path / "run"
    options = {"max_steps": 2, "save_steps": 1, "save_strategy": "steps", "save_total_limit": 1}
    trainer = trainer_for(loaded("llama", plugin), plugin, folder, **options)
    with instants(folder) as killed:
        trainer.train()
    whole = set(visible(folder / "checkpoint-2"))
    rotating = [copy / "checkpoint-1" for copy in killed if (copy / "checkpoint-2" / "trainer_state.json").exists()]
    damaged = [path for path in rotating if set(visible(path)) != whole]
    assert len(damaged) > 3
    for path in damaged:
        with pytest.raises(DSPluginError, match="not a whole checkpoint"):
            trainer.train(str(path))
