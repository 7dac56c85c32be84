import itertools
import json
import os
import shutil
import weakref
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.generation.wholes import Wholes
from hf_dsplugin.integrations import saving
from tests.models import (
    DEVICE,
    DEVICE_MAP,
    VOCABULARY,
    assert_close,
    assert_generates_as_stock,
    assert_same_weights,
    build,
    checkpoint,
    load,
    prompts,
    save,
    stock,
)
from tests.ranks import Ranks, on_ranks

LAYOUTS = {
    "tp": {"tp_size": 4},
    "tp-dp": {"tp_size": 2},
    "tp-zero": {"tp_size": 2, "zero_stage": 3},
    "disk": {"tp_size": 1, "offload": "disk"},
}


def load_as(path, settings, **kwargs):
    return AutoModelForCausalLM.from_pretrained(path, ds_plugin=DSPlugin(timeout=60, **settings), **kwargs)


def tensors_in(folder):
    return {name: value for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()}


def reloaded(folder, **kwargs):
    return AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE_MAP, **kwargs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@on_ranks(4)
def test_any_layout_writes_the_tensors_that_stock_wrote(rank, layout, family, tmp_path):
    model = load_as(checkpoint(family), LAYOUTS[layout])
    with patch("hf_dsplugin.generation.wholes._PIECE_BYTES", 1001):
        model.save_pretrained(tmp_path / "one")
    model.save_pretrained(str(tmp_path / "many"), max_shard_size="100KB", variant="v")
    assert {path.name for path in (tmp_path / "one").iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    assert len(list((tmp_path / "many").glob("model.v-0*"))) > 2
    for name in ("one", "many"):
        torch.testing.assert_close(tensors_in(tmp_path / name), tensors_in(checkpoint(family)), atol=0, rtol=0)
        assert (tmp_path / name / "config.json").read_text() == Path(checkpoint(family), "config.json").read_text()
    assert_same_weights(reloaded(tmp_path / "many", variant="v"), stock(family))
    assert_generates_as_stock(model, stock(family), **prompts(4), max_new_tokens=3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", {"tp_size": 2}, {"load_in_8bit": True}),
        ("gpt2", {"tp_size": 2}, {"load_in_8bit": True}),
        ("mixtral", {"tp_size": 1, "zero_stage": 3}, {"load_in_8bit": True}),
        ("blocks", {"tp_size": 2}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}),
        ("mistral", {"tp_size": 1, "offload": "cpu"}, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    ],
)
@on_ranks(2)
def test_quantized_weights_are_saved_as_bitsandbytes_has_them(rank, family, settings, options, tmp_path):
    config = BitsAndBytesConfig(**options)
    model = load_as(checkpoint(family), settings, quantization_config=config)
    model.save_pretrained(tmp_path)
    oracle = reloaded(checkpoint(family), quantization_config=config)
    assert_same_weights(reloaded(tmp_path), oracle)
    with torch.no_grad():
        assert_close(load_as(tmp_path, settings)(**prompts(4)).logits, model(**prompts(4)).logits)


@on_ranks(2)
def test_what_is_saved_is_the_model_as_it_is_now(rank, tmp_path):
    model, oracle = load(checkpoint("llama"), 2), reloaded(checkpoint("llama"))
    for each in (model, oracle):
        each.to(torch.bfloat16).model.layers[1].mlp.down_proj.weight.data.mul_(2)
        each.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "all")
    model.model.save_pretrained(tmp_path / "base")
    assert_same_weights(reloaded(tmp_path / "all"), oracle)
    assert reloaded(tmp_path / "all").generation_config.max_new_tokens == 7
    assert_same_weights(AutoModel.from_pretrained(tmp_path / "base").to(DEVICE), oracle.model)


@on_ranks(2)
def test_no_rank_holds_more_than_two_layers_while_saving(rank, tmp_path):
    model, alive, peak, gather = load(checkpoint("deep"), 2), weakref.WeakValueDictionary(), [0], Wholes._gather

    def watched(*args):
        whole = gather(*args)
        if not whole.is_meta:
            alive[whole.data_ptr()] = whole.untyped_storage()
        peak[0] = max(peak[0], sum(storage.nbytes() for storage in alive.values()))
        return whole

    with patch.object(Wholes, "_gather", watched):
        model.save_pretrained(tmp_path)
    assert peak[0] == 0 if rank else 0 < peak[0] < 0.3 * stock("deep").get_memory_footprint()


@pytest.mark.parametrize(("old_size", "new_size"), list(itertools.product(["100KB", "1GB"], repeat=2)))
@on_ranks(2)
def test_a_save_that_fails_at_any_step_leaves_a_whole_checkpoint(rank, old_size, new_size, tmp_path):
    """The new model has another config too, and shards of the same names."""
    old, new = build("llama", seed=1), load(checkpoint("llama"), 2, rms_norm_eps=0.25)
    for step in itertools.count():
        folder, countdown = tmp_path / str(step), itertools.count(step, -1)
        if rank == 0:
            save(old, folder, max_shard_size=old_size)
            (folder / "notes.txt").write_text("mine")

        def failing(real, countdown=countdown):
            def call(*args, **kwargs):
                if next(countdown) == 0:
                    raise OSError("No space left on device")
                return real(*args, **kwargs)

            return call

        try:
            with (
                patch.object(Path, "replace", failing(Path.replace)),
                patch.object(Path, "unlink", failing(Path.unlink)),
                patch.object(saving, "write_safetensors", failing(saving.write_safetensors)),
            ):
                new.save_pretrained(folder, max_shard_size=new_size)
            break
        except DSPluginError as error:
            assert "No space left" in str(error)
        if rank == 0:
            found = reloaded(folder)
            assert_same_weights(found, stock("llama") if found.config.rms_norm_eps == 0.25 else old.to(DEVICE))
    assert step > 3
    assert_same_weights(reloaded(folder), stock("llama"))
    index = folder / "model.safetensors.index.json"
    weights = (
        {index.name, *json.loads(index.read_text())["weight_map"].values()}
        if new_size != "1GB"
        else {"model.safetensors"}
    )
    assert set(os.listdir(folder)) == {"config.json", "generation_config.json", "notes.txt", *weights}


def save_until_killed(rank, folder):
    model, gather, countdown = load(checkpoint("llama"), 2), Wholes._gather, itertools.count(20, -1)
    dying = patch.object(Wholes, "_gather", lambda *args: gather(*args) if rank or next(countdown) else os._exit(1))
    with dying, pytest.raises(DSPluginError, match="Rank 0 died"):
        model.save_pretrained(folder, max_shard_size="150KB")


def test_a_killed_save_leaves_the_previous_checkpoint(tmp_path):
    shutil.copytree(checkpoint("llama", seed=1), tmp_path, dirs_exist_ok=True)
    with Ranks(2) as ranks:
        ranks.start(save_until_killed, folder=tmp_path)
        ranks.results([1])
    assert any((tmp_path / ".unfinished-save").iterdir())
    assert_same_weights(reloaded(tmp_path), build("llama", seed=1).to(DEVICE))


@pytest.mark.parametrize("settings", [{"tp_size": 2}, {"tp_size": 1, "zero_stage": 3}], ids=["tp", "zero"])
@on_ranks(2)
def test_rank_0_alone_is_told_what_to_do(rank, settings, tmp_path):
    model, plugin = load_as(checkpoint("llama"), settings), DSPlugin()
    if rank == 0:
        with patch.object(saving, "WAIT_FOR_OTHERS", 1), pytest.raises(DSPluginError, match="on every rank"):
            model.save_pretrained(tmp_path)
        assert not any(tmp_path.iterdir())
    dist.all_reduce(torch.zeros(1, device=DEVICE))  # a barrier
    model.save_pretrained(tmp_path / "late")
    assert_same_weights(reloaded(tmp_path / "late"), stock("llama"))
    with pytest.raises(DSPluginError, match="outside run_on_main"):
        plugin.run_on_main(lambda: model.save_pretrained(tmp_path))


@on_ranks(2)
def test_state_dicts_of_a_paged_model_and_for_a_split_one(rank, tmp_path):
    paged = load_as(checkpoint("llama"), {"tp_size": 1, "zero_stage": 3})
    paged.save_pretrained(tmp_path, state_dict=paged.state_dict())
    assert_same_weights(reloaded(tmp_path), stock("llama"))
    split = load(checkpoint("llama", seed=1), 2)
    split.load_state_dict(stock("llama").state_dict())
    assert_generates_as_stock(split, stock("llama"), **prompts(4), max_new_tokens=3)


@on_ranks(2)
def test_whole_weights_are_saved_by_rank_0_alone(rank, tmp_path):
    replica, split = load(checkpoint("llama"), 1), load(checkpoint("llama"), 2)
    if rank == 0:
        replica.save_pretrained(tmp_path / "replica")
        split.save_pretrained(tmp_path / "given", state_dict=stock("llama").state_dict())
        for name in ("replica", "given"):
            assert_same_weights(reloaded(tmp_path / name), stock("llama"))


@on_ranks(2)
def test_what_would_lose_the_weights_is_refused(rank, tmp_path):
    above, name = os.path.split(checkpoint("llama"))
    model, on_disk = load(checkpoint("llama"), 2), load_as(above, LAYOUTS["disk"], subfolder=name)
    (tmp_path / "file").touch()
    for attempt, cause in [
        (lambda: model.save_pretrained(tmp_path, is_main_process=rank == 1), "Only rank 0 writes"),
        (lambda: model.save_pretrained(tmp_path / "file"), "Can't save to"),
        (lambda: model.to("meta"), "can't be moved"),
        (lambda: on_disk.save_pretrained(checkpoint("llama")), "elsewhere"),
    ]:
        with pytest.raises(DSPluginError, match=cause):
            attempt()
    assert model.resize_token_embeddings(VOCABULARY) is model.to(model.device).get_input_embeddings()
    assert_generates_as_stock(model, stock("llama"), **prompts(4), max_new_tokens=3)
