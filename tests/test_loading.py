import json
import shutil
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.checkpoint import streaming
from hf_dsplugin.checkpoint.stored import Stored
from hf_dsplugin.distributed import channel
from hf_dsplugin.integrations import load as load_module
from tests.models import (
    DEVICE,
    SMOLLM,
    assert_close,
    assert_equal,
    assert_generates_as_stock,
    build,
    checkpoint,
    load,
    prompts,
    save,
    saved,
    stock,
)
from tests.ranks import on_ranks
from tests.test_faults import _warnings
from tests.test_requests import of_all_ranks


def edited(label, change, family="llama"):
    """A single-file checkpoint whose tensors `change` has rewritten."""

    def write(folder):
        save(build(family), folder)
        tensors = load_file(folder / "model.safetensors")
        save_file(change(tensors) or tensors, folder / "model.safetensors", {"format": "pt"})

    return saved(label, write)


def pytorch_file(folder):
    model = build("opt")
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    torch.save(
        {key.removeprefix("model."): value for key, value in model.state_dict().items()}, folder / "pytorch_model.bin"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(3)
def test_a_rank_reads_and_holds_exactly_its_slices(rank, dtype):
    with (
        patch.object(streaming, "PIECE_BYTES", 1000),
        patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read,
    ):
        model = load(checkpoint("llama"), 3, dtype=dtype)
    whole, plan = stock("llama").state_dict(), model.ds_engine.plan
    for name, value in model.named_parameters():
        shard = plan.tensors[name].shard
        assert_equal(value, shard.cut(whole[name]).to(dtype))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}
    assert sum(storages.values()) == plan.weight_bytes == model.get_memory_footprint(return_buffers=False)
    assert model.get_memory_footprint() < 0.36 * stock("llama").get_memory_footprint()
    slices = [call.args for call in read.call_args_list if call.args[0].dtype != torch.uint8]  # not the samples
    assert sum(len(rows) * len(columns) for _, rows, columns, _ in slices) == plan.weight_bytes // dtype.itemsize


@on_ranks(2)
def test_checkpoints_and_arguments(rank):
    call = {**prompts(5), "max_new_tokens": 5}
    nested = saved("nested", lambda folder: save(build("llama"), folder / "inner", variant="other"))
    no_prefix = edited(
        "no-prefix", lambda tensors: {key.removeprefix("model."): value for key, value in tensors.items()}
    )
    for model, family in [
        (load(nested, 2, subfolder="inner", variant="other"), "llama"),
        (load(Path(no_prefix), 2, device_map="auto"), "llama"),
        (load(saved("pytorch", pytorch_file), 2), "opt"),
        (transformers.LlamaForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin=DSPlugin(2)), "llama"),
    ]:
        assert isinstance(model, type(stock(family))) and type(model).__name__ == type(stock(family)).__name__
        assert not model.training and not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
        assert_generates_as_stock(model, stock(family), **call)
    model, report = load(checkpoint("llama"), 2, dtype="float16", num_hidden_layers=1, output_loading_info=True)
    assert model.dtype == torch.float16 and len(model.model.layers) == 1
    assert not report["missing_keys"] and "model.layers.1.mlp.up_proj.weight" in report["unexpected_keys"]


@on_ranks(2)
def test_revision_is_honoured(rank):
    assert load(SMOLLM, 2, revision="main").dtype == torch.bfloat16
    with pytest.raises(DSPluginError):
        load(SMOLLM, 2, revision="no-such-revision", local_files_only=True)


@on_ranks(2)
def test_a_head_saved_apart_from_its_tied_embedding_is_kept(rank):
    path = edited(
        "untied", lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)})
    )
    assert_generates_as_stock(
        load(path, 2), AutoModelForCausalLM.from_pretrained(path).to(DEVICE), **prompts(4), max_new_tokens=5
    )


@on_ranks(4)
def test_other_heads(rank):
    inputs = prompts(6, seed=rank)
    base = AutoModel.from_pretrained(checkpoint("llama"), ds_plugin=DSPlugin(2))
    assert_close(base(**inputs).last_hidden_state, stock("llama").model(**inputs).last_hidden_state)
    torch.manual_seed(rank)
    classifier = AutoModelForSequenceClassification.from_pretrained(checkpoint("llama"), ds_plugin=DSPlugin(2))
    heads = of_all_ranks(classifier.score.weight)
    assert all(head == heads[0] for head in heads), "a new head is the same on every rank"
    assert_close(classifier(**inputs).logits, classifier.score(base(**inputs).last_hidden_state[:, -1]))


def cut_shard(folder):
    shutil.copytree(checkpoint("llama"), folder, dirs_exist_ok=True)
    shard = sorted(folder.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-10])


class Payload:
    def __reduce__(self):
        return print, ("unpickled",)


def pickled_code(folder):
    build("llama").config.save_pretrained(folder)
    torch.save({"x": Payload()}, folder / "pytorch_model.bin")


@on_ranks(2)
def test_bad_checkpoints_and_arguments_are_refused_on_every_rank(rank):
    good, norm = checkpoint("llama"), "model.layers.1.input_layernorm.weight"
    for path, kwargs, cause in [
        (edited("missing", lambda tensors: {k: v for k, v in tensors.items() if k != norm}), {}, f"lacks {norm}"),
        (edited("misshapen", lambda tensors: tensors | {norm: torch.ones(3)}), {}, rf"{norm}.*\(3,\)"),
        (saved("cut", cut_shard), {}, r"Can't read .*\.safetensors"),
        (saved("pickled", pickled_code), {}, "Can't read .*pytorch_model.bin"),
        (good, {"weights_only": False}, "weights_only"),
        (good, {"device_map": {"model": "cpu", "lm_head": "disk"}}, "device_map"),
        (good, {"max_memory": {0: "1GB"}}, "max_memory"),
        (good, {"disable_mmap": True}, "disable_mmap"),
        (good, {"tp_plan": "auto"}, "tp_plan"),
    ]:
        with pytest.raises(DSPluginError, match=cause):
            load(path, 2, **kwargs)
    for settings, cause in [
        ({"tp_size": 3}, "multiple of 3 ranks"),
        ({"tp_size": 10}, "9 attention heads"),
    ]:
        with pytest.raises(DSPluginError, match=cause):
            AutoModelForCausalLM.from_pretrained(good, ds_plugin=DSPlugin(**settings))
    assert_generates_as_stock(load(good, 2), stock("llama"), **prompts(4), max_new_tokens=3)


@on_ranks(4)
def test_ranks_that_differ_all_say_which_and_in_what(rank):
    paths = [checkpoint("llama"), checkpoint("llama", seed=1)]
    for odd_one_out, cause in [
        ({"path": paths[1]}, "the checkpoint is"),
        ({"dtype": torch.bfloat16}, "dtype is 'torch.bfloat16'"),
        ({"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}, "quantization is"),
        ({"tp_size": 4}, "tp_size is 4"),
        ({"fast": False}, "fast is False"),
        ({"rms_norm_eps": 0.5}, "config.rms_norm_eps is 0.5"),
    ]:
        with pytest.raises(DSPluginError, match=f"{cause}.* on rank 3"):
            load(**{"path": paths[0], "tp_size": 2} | (odd_one_out if rank == 3 else {}))
    with pytest.raises(DSPluginError, match="nowhere"):
        load("/nowhere/at/all" if rank == 3 else paths[0], 2)
    copy = saved("copy", lambda folder: shutil.copytree(paths[0], folder, dirs_exist_ok=True))
    assert_generates_as_stock(load(copy if rank else paths[0], 2), stock("llama"), **prompts(4), max_new_tokens=3)


@on_ranks(2, nodes=2)
def test_a_slow_node_is_waited_for_past_the_timeout_and_named(rank):
    load(checkpoint("llama"), 2)
    warnings, list_tensors = _warnings(), load_module.list_tensors
    with (
        patch.object(load_module, "list_tensors", lambda files: time.sleep(4 * rank) or list_tensors(files)),
        patch.object(channel, "LOG_AFTER_SECONDS", 2),
    ):
        model = load(checkpoint("llama"), 2, timeout=3)
    assert rank or "for rank 1 (still working)" in warnings[0]
    model.ds_engine.timeout = 60
    assert_generates_as_stock(model, stock("llama"), **prompts(4), max_new_tokens=3)


@on_ranks(1)
def test_one_rank_saves_a_standard_checkpoint(rank):
    path = saved("saved-again", load(checkpoint("llama"), 1).save_pretrained)
    assert json.loads(Path(path, "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(path).to(DEVICE).state_dict(), stock("llama").state_dict(), atol=0, rtol=0
    )


@on_ranks(1)
def test_without_the_argument_everything_is_stock(rank):
    for kwargs in ({}, {"ds_plugin": False}, {"ds_plugin": None}):
        model = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), **kwargs)
        assert type(model) is transformers.LlamaForCausalLM and not hasattr(model, "ds_engine")
    with pytest.raises(DSPluginError, match="must be a DSPlugin"):
        AutoModelForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin={"tp_size": 1})
