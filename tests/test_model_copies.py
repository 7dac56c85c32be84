"""What is done to a sharded model as a whole: copies, more tokens, merged adapters and uploads."""

import copy
import gc
import tempfile
import weakref
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, GenerationConfig

from hf_dsplugin import DSPluginError, why_not_fast
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor
from tests.hub import REPOSITORY, local_hub
from tests.layouts import LAYOUTS, ours_and_stock, under
from tests.models import DEVICE, assert_close, assert_generates_as_stock, build, prompts, save, saved
from tests.ranks import on_ranks
from tests.test_sharded_tensors import assert_same_model, on_both, plain
from tests.training import assert_same, batch, loaded, shared_folder, weights_of


@under(*LAYOUTS, gpu=("tp2", "host"))
@on_ranks()
def test_a_deep_copy_is_sharded_fast_and_apart(rank, world, layout):
    ours, stock = ours_and_stock("deep", layout)
    ours.generate(**prompts(3), max_new_tokens=2)
    twin = copy.deepcopy(ours)
    assert twin.get_memory_footprint() == ours.get_memory_footprint()
    for model in (ours, stock):
        model.lm_head.weight.data.neg_()
    assert_same_model(ours, stock)
    original = weakref.ref(ours)
    del ours, model
    gc.collect()
    assert original() is None and why_not_fast(twin, **prompts(3)) is None
    assert_same_model(twin, loaded("deep", False))


@under("tp2", "zero2")
@on_ranks()
def test_a_shallow_copy_shares_the_weights_and_has_its_own_settings(rank, world, layout):
    ours, stock = ours_and_stock("llama", layout)
    twins = copy.copy(ours), copy.copy(stock)
    for model, twin in zip((ours, stock), twins, strict=True):
        twin.generation_config = GenerationConfig(max_new_tokens=3 + rank, pad_token_id=1)
        model.lm_head.weight.data.neg_()
    assert assert_generates_as_stock(*twins, **prompts(4, seed=rank)).shape[1] == 7 + rank
    assert_same_model(ours, stock)


@under("tp2", "tp2-zero2")
@on_ranks()
def test_a_part_that_is_copied_by_itself_is_stock(rank, world, layout):
    ours, stock = ours_and_stock("llama", layout)
    body = copy.deepcopy(ours.model)
    assert all(type(a) is type(b) for a, b in zip(body.modules(), stock.model.modules(), strict=True))
    assert not any(isinstance(weight, ShardedTensor) for weight in body.parameters())
    for _ in range(rank):  # it needs no other rank
        assert_close(body(**prompts(5)).last_hidden_state, stock.model(**prompts(5)).last_hidden_state)


def adapted(model):
    config = LoraConfig(target_modules=["q_proj", "k_proj", "down_proj"], init_lora_weights=False, lora_alpha=2)
    torch.manual_seed(0)
    return get_peft_model(model, config).eval()


@under(*LAYOUTS)
@on_ranks()
def test_lora_can_be_copied_merged_and_unmerged(rank, world, layout):
    ours, stock = (copy.deepcopy(adapted(model)) for model in ours_and_stock("llama", layout))
    assert_same_model(ours, stock)
    for change in ("merge_adapter", "unmerge_adapter"):
        getattr(ours, change)(), getattr(stock, change)()
        assert_same_model(ours, stock)
    ours, stock = (model.merge_and_unload(safe_merge=layout == "zero2") for model in (ours, stock))
    assert_same_model(ours, stock)
    assert why_not_fast(ours, **prompts(3)) is None
    ours.save_pretrained(folder := shared_folder())
    assert_same_model(loaded(str(folder), False), stock)


@pytest.mark.parametrize("family", ["llama", "deep"])
@under(*LAYOUTS, gpu=("tp2-zero2",))
@on_ranks()
def test_resizing_the_vocabulary(rank, world, layout, family):
    """Tied, and untied in several blocks. The ranks' seeds differ, and the first one's counts."""
    ours, stock = ours_and_stock(family, layout)
    for arguments in (
        {"new_num_tokens": 1100},
        {"pad_to_multiple_of": 64, "mean_resizing": False},
        {"new_num_tokens": 211},
    ):
        for model, seed in ((ours, rank), (stock, 0)):
            torch.manual_seed(seed)
            assert model.resize_token_embeddings(**arguments) is model.get_input_embeddings()
        assert_same_model(ours, stock)
        assert isinstance(ours.lm_head.weight, ShardedTensor) and why_not_fast(ours, **prompts(3)) is None
        assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == (family == "llama")
    if "disk" not in layout:
        on_both((ours, stock), 0, lambda model: model(**batch(2)).loss.backward())
        assert_same(weights_of(ours, gradients=True), weights_of(stock, gradients=True))
    ours.save_pretrained(folder := shared_folder())
    assert_same_model(loaded(str(folder), False), stock)


@pytest.mark.parametrize(("family", "auto_class"), [("t5", AutoModelForSeq2SeqLM), ("bert", AutoModelForMaskedLM)])
@under("tp2", "zero2")
@on_ranks()
def test_resizing_other_families(rank, world, layout, family, auto_class):
    path = saved(f"any-{family}", lambda folder: save(build(family, auto_class=auto_class), folder))
    models = ours_and_stock(path, layout, auto_class=auto_class)
    on_both(models, 0, lambda model: model.resize_token_embeddings(1010, mean_resizing=False))
    ids = torch.tensor([[5, 1009, 7]], device=DEVICE)
    assert_close(*(model(ids, labels=ids).logits for model in models))


@under("tp2", "zero2")
@on_ranks()
def test_uploading(rank, world, layout):
    ours, stock = ours_and_stock("llama", layout)
    for upload in (
        lambda: ours.push_to_hub(REPOSITORY, max_shard_size="100KB"),
        lambda: ours.save_pretrained(shared_folder(), push_to_hub=True, repo_id=REPOSITORY),
    ):
        with tempfile.TemporaryDirectory() as folder, local_hub({}, Path(folder, "cache")) as hub:
            upload()
            assert bool(hub.posts) == (rank == 0)
            for name, content in hub.main.items():
                Path(folder, name).write_bytes(content)
            if rank == 0:
                assert_same(loaded(folder, False).state_dict(), stock.state_dict(), 0)

            hub.read_only = True
            with pytest.raises(Exception if rank == 0 else DSPluginError, match="may only read"):
                upload()
    assert_same({name: plain(value) for name, value in ours.state_dict().items()}, dict(stock.state_dict()), 0)
