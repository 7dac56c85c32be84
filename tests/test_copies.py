"""Ranks that read different copies of a checkpoint notice any byte that differs, and read no more than they must."""

import contextlib
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator

from hf_dsplugin.checkpoint import copies
from hf_dsplugin.checkpoint.stored import list_tensors
from hf_dsplugin.errors import DisagreementError
from tests.models import assert_generates_as_stock, build, checkpoint, load, prompts, save, stock
from tests.ranks import on_ranks
from tests.training import loaded, plugin_for

TENSOR = "model.layers.1.mlp.up_proj.weight"


@contextlib.contextmanager
def counting_reads(home):
    with (
        patch.object(copies.hub, "HF_HOME", str(home)),
        patch.object(copies, "_SETTLED_SECONDS", -1),
        patch.object(copies, "_digest", wraps=copies._digest) as digest,
    ):
        yield digest


def flip_a_bit(folder, name=TENSOR):
    """In the middle of a tensor, and keeps the file's size and modification time."""
    tensor = list_tensors(map(str, Path(folder).glob("*.safetensors")))[name]
    before, place = tensor.path.stat(), tensor.source + tensor.nbytes // 2
    with tensor.path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, place)[0] ^ 1]), place)
    os.utime(tensor.path, ns=(before.st_atime_ns, before.st_mtime_ns))


@on_ranks(2)
def test_a_copy_is_read_once_and_again_when_it_changes(rank, tmp_path):
    own = shutil.copytree(checkpoint("llama"), tmp_path / str(rank))
    with counting_reads(tmp_path / "home") as digest:
        load(own, 2)
        assert digest.call_count == len(list_tensors(map(str, own.glob("*.safetensors"))))
        digest.reset_mock()
        assert_generates_as_stock(load(own, 2), stock("llama"), **prompts(4), max_new_tokens=3)
        assert not digest.called
        if rank:
            flip_a_bit(own)
        with pytest.raises(DisagreementError, match=f"{TENSOR} in the checkpoint is .* on rank 1"):
            load(own, 2)


@on_ranks(2)
def test_the_same_files_and_the_same_blobs_are_not_read(rank, tmp_path):
    snapshot, blobs = shutil.copytree(checkpoint("llama"), tmp_path / str(rank) / "snapshot"), f"{rank}/blobs"
    (tmp_path / blobs).mkdir()
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.symlink_to(file.rename(tmp_path / blobs / f"{number:064x}"))
    with counting_reads(tmp_path / "home") as digest:
        load(checkpoint("llama"), 2)
        load(snapshot, 2)
    assert not digest.called


@on_ranks(3)
def test_copies_agree_in_any_shards_and_format(rank, tmp_path):
    model, folder = build("llama"), tmp_path / str(rank)
    save(model, folder, max_shard_size=["100KB", "1GB", "1GB"][rank])
    if rank == 2:
        names = list_tensors([str(folder / "model.safetensors")])
        torch.save({name: model.state_dict()[name] for name in names}, folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    with counting_reads(tmp_path / "home"):
        assert_generates_as_stock(load(folder, 3), stock("llama"), **prompts(4), max_new_tokens=3)


@on_ranks(2)
def test_copies_of_a_training_state_are_compared(rank, tmp_path):
    accelerator = Accelerator(ds_plugin=(plugin := plugin_for(2)))
    accelerator.prepare(loaded("llama", plugin))
    accelerator.save_state(tmp_path / "state")
    own = shutil.copytree(tmp_path / "state", tmp_path / str(rank))
    if rank:
        flip_a_bit(own)
    with counting_reads(tmp_path / "home"), pytest.raises(DisagreementError, match=TENSOR):
        accelerator.load_state(own)
