import copy
import http.server
import pickle
import re
import shutil
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from accelerate.utils import clean_state_dict_for_safetensors
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

import hf_dsplugin
from hf_dsplugin import DSPlugin, DSPluginError, local_shard
from hf_dsplugin.checkpoint import streaming
from hf_dsplugin.checkpoint.stored import OpenFile, Stored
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
from tests.test_quantization import dequantized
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
        assert_equal(local_shard(value), shard.cut(whole[name]).to(dtype))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    storages = {
        p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in map(local_shard, model.parameters())
    }
    assert sum(storages.values()) == plan.weight_bytes == model.get_memory_footprint(return_buffers=False)
    assert model.get_memory_footprint() < 0.36 * stock("llama").get_memory_footprint()
    slices = [call.args for call in read.call_args_list if call.args[0].dtype != torch.uint8]  # not the samples
    assert sum(len(rows) * len(columns) for _, rows, columns, *_ in slices) == plan.weight_bytes // dtype.itemsize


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


@pytest.mark.parametrize("quantization", [None, "int8"])
@on_ranks(1)
def test_a_copy_of_a_whole_model_has_weights_of_its_own(rank, quantization):
    model = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin=DSPlugin(quantization=quantization))
    call = {**prompts(4), "max_new_tokens": 5}
    before, twin = model.generate(**call), copy.deepcopy(model)
    model.model.norm.weight.data.neg_()
    assert not torch.equal(model.generate(**call), before)
    assert_equal(twin.generate(**call), before)
    assert hf_dsplugin.why_not_fast(twin, **call) is None


@on_ranks(1)
def test_a_whole_model_is_pickled_as_a_stock_one(rank):
    model, call = load(checkpoint("llama"), 1), {**prompts(4), "max_new_tokens": 5}
    expected, twin = model.generate(**call), pickle.loads(pickle.dumps(model))
    assert type(twin) is transformers.LlamaForCausalLM
    assert_equal(twin.generate(**call), expected)
    with pytest.raises(DSPluginError, match="can't be pickled"):
        pickle.dumps(load(checkpoint("llama"), 1, quantization_config=BitsAndBytesConfig(load_in_8bit=True)))


@pytest.mark.gpu
@pytest.mark.parametrize("is_moved", [False, True])
@on_ranks(1)
def test_fused_weights_are_not_taken_for_tied_ones(rank, tmp_path, is_moved):
    model = load(checkpoint("llama"), 1)
    if is_moved:  # the fast path puts them back to back again
        model.double().float()
    addresses = [weight.data_ptr() for weight in model.parameters()]
    assert_generates_as_stock(model, stock("llama"), **prompts(4), max_new_tokens=2)
    assert ([weight.data_ptr() for weight in model.parameters()] != addresses) == is_moved
    with patch("accelerate.utils.other.logger"):  # as in `Accelerator.save_model`
        state, expected = (dict(clean_state_dict_for_safetensors(m.state_dict())) for m in (model, stock("llama")))
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    save_model(model, tmp_path / "model.safetensors")
    assert len(load_file(tmp_path / "model.safetensors")) == len(state)


@on_ranks(1)
def test_without_the_argument_everything_is_stock(rank):
    for kwargs in ({}, {"ds_plugin": False}, {"ds_plugin": None}):
        model = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), **kwargs)
        assert type(model) is transformers.LlamaForCausalLM and not hasattr(model, "ds_engine")
    with pytest.raises(DSPluginError, match="must be a DSPlugin"):
        AutoModelForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin={"tp_size": 1})


def test_stored_experts_read_as_one_stack():
    experts = [Stored("", Path(), torch.int64, (2, 3), block.contiguous) for block in torch.arange(24).view(4, 2, 3)]
    stack = Stored("", Path(), torch.int64, (2, 4, 3), tuple(experts))
    assert_equal(stack.read_whole(), torch.arange(24).view(2, 4, 3))
    piece = torch.empty(6, 2, dtype=torch.int64)
    stack.read(range(1, 7), range(1, 3), piece.view(torch.uint8).numpy(), OpenFile())
    assert_equal(piece, torch.arange(24).view(8, 3)[1:7, 1:])


@on_ranks(2)
def test_experts_are_sliced_before_they_are_stacked_and_may_come_stacked(rank):
    with patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read:
        model = load(checkpoint("mixtral"), 2, dtype=torch.bfloat16)
    reads = [call.args for call in read.call_args_list if call.args[0].dtype == torch.float32]
    from_files = sum(len(rows) * len(columns) for stored, rows, columns, *_ in reads if isinstance(stored.source, int))
    assert (
        from_files
        == sum(local_shard(weight).numel() for weight in model.parameters())
        < 0.52 * stock("mixtral").num_parameters()
    )
    stacked = saved("stacked", lambda folder: save(build("mixtral"), folder, save_original_format=False))
    assert_generates_as_stock(load(stacked, 2), stock("mixtral"), **prompts(4), max_new_tokens=4)


@on_ranks(2)
def test_old_names_and_an_extra_prefix(rank):
    def write(folder):
        model = build("bert", auto_class=transformers.AutoModelForMaskedLM)
        model.config.save_pretrained(folder)
        names = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
        old = {re.sub("|".join(names), lambda m: names[m[0]], key): value for key, value in model.state_dict().items()}
        torch.save(old, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)

    path = saved("old-bert", write)
    for auto_class in (transformers.AutoModelForMaskedLM, AutoModel):
        model, oracle = auto_class.from_pretrained(path, ds_plugin=DSPlugin(2)), auto_class.from_pretrained(path)
        assert_close(model(**prompts(5))[0], oracle.to(DEVICE)(**prompts(5))[0])


@on_ranks(2)
def test_offline_mode_uses_the_cache_and_names_what_it_lacks(rank):
    transformers.utils.cached_file("distilbert/distilgpt2", "model.safetensors")
    transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), patch("socket.create_connection") as connect:
        assert load("distilbert/distilgpt2", 2).config.n_layer == 6
        with pytest.raises(DSPluginError, match="distilbert/distilgtp2"):
            load("distilbert/distilgtp2", 2)
    assert not connect.called


def with_index(change):
    def write(folder):
        shutil.copytree(checkpoint("llama"), folder, dirs_exist_ok=True)
        index = folder / "model.safetensors.index.json"
        index.write_text(change(index.read_text()))

    return write


def with_pytorch_file(text):
    return lambda folder: (
        build("llama").config.save_pretrained(folder),
        (folder / "pytorch_model.bin").write_text(text),
    )


def without_shard(folder):
    shutil.copytree(checkpoint("llama"), folder, dirs_exist_ok=True)
    next(folder.glob("model-00002*")).unlink()


def without(part):
    return lambda tensors: {key: value for key, value in tensors.items() if part not in key}


@on_ranks(2)
def test_broken_indexes_shards_and_experts_are_named_on_every_rank(rank):
    expert, good = "layers.1.block_sparse_moe.experts.2.w3.weight", Path(checkpoint("llama"))
    for path, cause in [
        (
            saved("up", with_index(lambda text: text.replace('"model-', f'"../{good.name}/model-'))),
            "outside",
        ),
        (saved("absolute", with_index(lambda text: text.replace('"model-', f'"{good}/model-'))), "outside"),
        (saved("cut-index", with_index(lambda text: text[:50])), "index"),
        (saved("other-index", with_index(lambda text: "[]")), "index"),
        (saved("page", with_pytorch_file("error 404")), "pytorch_model.bin: it is cut"),
        (saved("no-shard", without_shard), "model-00002-of"),
        (saved("no-weights", build("llama").config.save_pretrained), "model.safetensors"),
        (edited("no-expert", without(expert), "mixtral"), f"lacks model.{expert}"),
        (
            edited("odd-expert", lambda old: old | {f"model.{expert}": torch.ones(3, 3)}, "mixtral"),
            rf"{expert}.*\(3, 3",
        ),
        (edited("no-head", without("lm_head"), "mistral"), "lacks lm_head.weight"),
        (edited("no-unknown", without("h.1.ffn.0.bias"), "ctrl"), "lacks transformer.h.1.ffn.0.bias"),
    ]:
        with pytest.raises(DSPluginError, match=cause):
            load(path, "auto")


@on_ranks(2)
def test_a_gated_or_misspelt_repository_is_named_on_every_rank(rank):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403 if "gated" in self.path else 404)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with (
            patch("huggingface_hub.constants.ENDPOINT", url),
            patch(
                "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
                url + "/{repo_id}/resolve/{revision}/{filename}",
            ),
            patch("huggingface_hub.hf_api.api.endpoint", url),
        ):
            for name, cause in [("someone/gated", "gated repo"), ("someone/misspelt", "not a valid model identifier")]:
                with pytest.raises(DSPluginError, match=f"(?s){name}.*{cause}"):
                    load(name, 2)
        server.shutdown()


@pytest.mark.parametrize(
    "settings",
    [{"tp_size": 2}, {"tp_size": 1}, {"tp_size": 1, "zero_stage": 3}, {"tp_size": 2, "quantization": "int8"}],
    ids=str,
)
@on_ranks(2)
def test_an_adapters_folder_loads_over_its_base_and_saves_again(rank, settings, tmp_path):
    import peft

    def write(folder):
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoint("llama")), config).save_pretrained(folder)

    path = saved("adapter", write)
    model = AutoModelForCausalLM.from_pretrained(path, ds_plugin=DSPlugin(**settings))
    oracle = AutoModelForCausalLM.from_pretrained(path).to(DEVICE)
    if "quantization" in settings:
        oracle = copy.deepcopy(dequantized("llama", "int8"))
        oracle.load_adapter(path)
    with torch.no_grad():
        assert_close(model(**prompts(5, seed=rank)).logits, oracle(**prompts(5, seed=rank)).logits)
        assert not torch.allclose(oracle(**prompts(5)).logits, stock("llama")(**prompts(5)).logits, atol=0.1)
    assert_generates_as_stock(model, oracle, **prompts(4), max_new_tokens=4)
    model.save_pretrained(tmp_path)
    if rank == 0:
        ours, theirs = (load_file(Path(folder, "adapter_model.safetensors")) for folder in (tmp_path, path))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
