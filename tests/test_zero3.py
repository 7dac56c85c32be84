"""ZeRO-3 and offload: weights rest elsewhere, and every rank still gets what one process would."""

import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_dsplugin import DSPlugin, DSPluginError, why_not_fast
from hf_dsplugin.checkpoint.stored import Stored
from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.zero3.pager import State
from tests.callables import Boom, Explode
from tests.fused_families import passes
from tests.models import (
    DEVICE,
    ON_GPU,
    assert_close,
    assert_equal,
    assert_generates_as_stock,
    build,
    checkpoint,
    prompts,
    save,
    saved,
    stock,
    unlike_families,
)
from tests.ranks import on_ranks
from tests.test_faults import assert_fails, assert_next_call_is_right
from tests.test_quantization import assert_computes_as, by_bitsandbytes, config, dequantized

LAYOUTS = pytest.mark.parametrize(("world", "tp_size", "nodes"), [(2, 1, 1), (3, 1, 3), (4, 2, 1), (4, 2, 4)])


def paged(path, tp_size=1, auto_class=AutoModelForCausalLM, offload=None, max_memory=None, **kwargs):
    plugin = DSPlugin(tp_size, zero_stage=3, offload=offload, max_memory=max_memory, timeout=60)
    return auto_class.from_pretrained(path, ds_plugin=plugin, **kwargs)


def streaming(model):
    """As if the budget held the buffers and nothing else."""
    object.__setattr__(model.ds_engine.pager._budget, "room", 0)
    return model


def assert_resting(model):
    pager = model.ds_engine.pager
    assert {pager.state(index) for index in range(len(pager.blocks))} == {State.RESTING}


@pytest.mark.gpu
@pytest.mark.parametrize("fits", [True, False])
@LAYOUTS
@on_ranks()
def test_ranks_that_differ_in_everything(rank, world, tp_size, nodes, fits):
    model, oracle = paged(checkpoint("deep"), tp_size), stock("deep")
    model = model if fits else streaming(model)
    assert model.get_memory_footprint() < 1.1 * oracle.get_memory_footprint() / world
    calls = [
        {**prompts(4, seed=1), "max_new_tokens": 5},
        {**prompts(11, 2, 7), "max_new_tokens": 2, "synced_gpus": True},
        {**prompts(5), "max_new_tokens": 3, "num_beams": 2},
        {**prompts(3, 3), "max_new_tokens": 9, "eos_token_id": list(range(300))},
        "empty",
        "forward",
    ]
    for turn in range(0, len(calls), 2 if ON_GPU else 1):
        call = calls[(turn + rank) % len(calls)]
        if call == "empty":
            assert model.generate(prompts(3)["input_ids"][:0], max_new_tokens=3).shape == (0, 3)
        elif call == "forward":
            assert_close(model(**prompts(6)).logits, oracle(**prompts(6)).logits)
        else:
            assert_generates_as_stock(model, oracle, **call)
        assert_resting(model)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", ["cpu", "disk"])
@pytest.mark.parametrize(("world", "tp_size"), [(1, 1), (2, 1), (2, 2)])
@on_ranks()
def test_offload(rank, world, tp_size, offload):
    for family in ("deep", "opt"):
        model = paged(checkpoint(family), tp_size, offload=offload)
        assert offload == "cpu" or model.get_memory_footprint() < 1000
        assert_generates_as_stock(model, stock(family), **prompts(4 + rank), max_new_tokens=4)
        assert_generates_as_stock(streaming(model), stock(family), **prompts(4 + rank, 2), max_new_tokens=4)


@pytest.mark.parametrize("method", [pytest.param("int8", marks=pytest.mark.gpu), "nf4", "nf4-double"])
@pytest.mark.parametrize(("world", "tp_size", "offload"), [(3, 1, None), (4, 2, "disk"), (1, 1, "cpu")])
@on_ranks()
def test_quantized(rank, world, tp_size, offload, method):
    already = saved(f"saved-{method}", lambda folder: save(by_bitsandbytes("blocks", method), folder))
    for path, kwargs in [(checkpoint("blocks"), {"quantization_config": config(method)}), (already, {})][: 2 - ON_GPU]:
        model = paged(path, tp_size, offload=offload, **kwargs)
        assert_generates_as_stock(model, dequantized("blocks", method), **prompts(5), max_new_tokens=3)
        assert_computes_as(streaming(model), dequantized("blocks", method), rank)


@on_ranks(2)
def test_quantized_conv1d(rank):
    oracle = AutoModelForCausalLM.from_pretrained(checkpoint("gpt2")).to(DEVICE)
    for name, module in by_bitsandbytes("gpt2", "int8").named_modules():
        if hasattr(module, "source_cls"):
            oracle.get_submodule(name).weight.data = (module.weight.data * module.weight.SCB[:, None] / 127).T.clone()
    already = saved("saved-gpt2", lambda folder: save(by_bitsandbytes("gpt2", "int8"), folder))
    for model in (paged(checkpoint("gpt2"), quantization_config=config("int8")), paged(already)):
        assert_computes_as(model, oracle, rank)


@on_ranks(2)
def test_identical_requests_are_computed_once_and_memory_taken_since_the_load_counts(rank):
    model = paged(checkpoint("llama"), 2, offload="cpu")
    for free, rows in ((1 << 40, {1}), (1 << 40 if rank else 0, set())):
        with (
            patch("hf_dsplugin.zero3.pager.available_bytes", return_value=free),
            passes() as sizes,
        ):
            assert_generates_as_stock(model, stock("llama"), **prompts(4), max_new_tokens=2)
        assert set(map(len, sizes)) == rows


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("autocast", [False, True])
@on_ranks(3)
def test_a_block_of_mixed_dtypes_is_gathered_once_bit_for_bit(rank, autocast, mode):
    kwargs = {"dtype": torch.bfloat16, "quantization_config": config("int8")}
    model = paged(checkpoint("llama"), **kwargs)
    whole = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin=DSPlugin(1), **kwargs)
    pager, seen = model.ds_engine.pager, {}
    layer, expected = model.model.layers[1], whole.model.layers[1].state_dict()

    def look(*_):
        seen.update({name: value.clone() for name, value in layer.state_dict().items()})

    layer.mlp.register_forward_hook(look)
    with (
        mode(),
        torch.autocast(DEVICE, torch.bfloat16, enabled=autocast),
        patch.object(pager, "gather", wraps=pager.gather) as gather,
    ):
        assert_equal(model(**prompts(5)).logits, whole(**prompts(5)).logits)
    torch.testing.assert_close(seen, dict(expected), atol=0, rtol=0)
    assert {value.dtype for value in seen.values()} >= {torch.bfloat16, torch.float32, torch.int8}
    (index,) = [i for i, block in enumerate(pager.blocks) if "model.layers.1.mlp.up_proj.weight" in block.tensors]
    assert [call.args[0] for call in gather.call_args_list].count(index) == 1


@on_ranks(2)
def test_the_budget_decides_how_much_is_gathered_for_each_token(rank):
    size, slack = stock("deep").get_memory_footprint(), ON_GPU * (65 << 20)

    def gathers_for_each_token(share_of_model):
        model = paged(checkpoint("deep"), max_memory=int(size * share_of_model) + slack)
        counts = []
        for tokens in (2, 6):
            before = model.ds_engine.pager.gathers
            with patch.object(Decoder, "forward", autospec=True, side_effect=Decoder.forward) as fused:
                assert_generates_as_stock(
                    model, stock("deep"), **prompts(3), max_new_tokens=tokens, min_new_tokens=tokens
                )
            assert fused.called == (why_not_fast(model, **prompts(3), max_new_tokens=tokens) is None)
            counts.append(model.ds_engine.pager.gathers - before)
        return (counts[1] - counts[0]) / 4, fused.called

    (tight, _), (roomy, was_fast), everything = map(gathers_for_each_token, (0.9, 1.4, 2.5))
    assert tight > roomy > 0 and not was_fast and everything == (0, True)
    with pytest.raises(DSPluginError, match=r"don't fit.*offload="):
        paged(checkpoint("deep"), max_memory=int(size * 0.55))


@on_ranks(3)
def test_a_rank_reads_only_its_share(rank):
    with patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read:
        paged(checkpoint("deep"))
    slices = [call.args for call in read.call_args_list if call.args[0].dtype != torch.uint8]
    assert sum(len(rows) * len(columns) for _, rows, columns, *_ in slices) < 0.36 * stock("deep").num_parameters()


@unlike_families
@on_ranks(2)
def test_families_that_we_cannot_split(rank, family, auto_class):
    """They bring Conv1D, experts saved one by one, a scaled embedding, weights used by a parent, and tied biases."""
    path = saved(f"any-{family}", lambda folder: save(build(family, auto_class=auto_class), folder))
    model, oracle = paged(path, "auto", auto_class), auto_class.from_pretrained(path).to(DEVICE)
    assert model.get_memory_footprint() < 0.55 * oracle.get_memory_footprint()
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    inputs = prompts(4 + 3 * rank, seed=rank)
    labels = {"labels": inputs["input_ids"]}
    assert_close(model(**inputs, **labels).logits, oracle(**inputs, **labels).logits)
    for _ in range(2 * model.can_generate()):
        assert_generates_as_stock(model, oracle, **inputs, max_new_tokens=3 + rank)
        streaming(model)


@pytest.mark.parametrize(("world", "tp_size"), [(2, 1), (4, 2)])
@on_ranks()
def test_several_models_in_one_process(rank, world, tp_size):
    models = {"deep": streaming(paged(checkpoint("deep"), tp_size)), "opt": paged(checkpoint("opt"), tp_size)}
    for choice in (0, rank, rank // 2, 1):
        family = list(models)[choice % 2]
        assert_generates_as_stock(models[family], stock(family), **prompts(4, seed=rank), max_new_tokens=3)


@pytest.mark.gpu
@pytest.mark.parametrize(("world", "tp_size", "nodes"), [(2, 1, 1), (4, 2, 4)])
@on_ranks()
def test_a_fault_reaches_every_replica_and_leaves_the_blocks_sound(rank, world, tp_size, nodes):
    model, culprit = streaming(paged(checkpoint("llama"), tp_size)), rank == world - 1
    assert_next_call_is_right(model, rank)
    bomb = Explode(2 if culprit else 99)
    hook = model.model.layers[1].mlp.register_forward_pre_hook(lambda *_: bomb.put())
    assert_fails(
        lambda: model.generate(**prompts(4), max_new_tokens=9, min_new_tokens=9),
        Boom if culprit else DSPluginError,
        "planted",
        10,
    )
    hook.remove()
    assert_resting(model)
    assert_fails(
        lambda: model.generate(prompts(4)["input_ids"] + 999 * culprit, max_new_tokens=2), DSPluginError, "Token id", 10
    )
    assert_next_call_is_right(model, rank)


@pytest.mark.parametrize(("world", "tp_size"), [(3, 1), (4, 2)])
@on_ranks()
def test_run_on_main(rank, world, tp_size):
    model = paged(checkpoint("llama"), tp_size)

    def main():
        assert_next_call_is_right(model, 0)
        with pytest.raises(DSPluginError, match="Token id"):
            model.generate(torch.tensor([[999]]))
        with pytest.raises(Boom):
            model.generate(**prompts(3), max_new_tokens=5, **Explode(1).as_kwargs())
        assert_close(model(**prompts(3)).logits, stock("llama")(**prompts(3)).logits)
        return "done"

    assert DSPlugin(tp_size).run_on_main(main) == ("done" if rank == 0 else None)
    assert_next_call_is_right(model, rank)


@on_ranks(2)
def test_weights_can_be_read_but_not_cast(rank):
    model, oracle = paged(checkpoint("deep")), stock("deep")
    ids = prompts(5, seed=rank)["input_ids"]
    assert_equal(model.get_input_embeddings()(ids), oracle.get_input_embeddings()(ids))
    assert_equal(model.lm_head.weight.T + 0, oracle.lm_head.weight.T)
    assert model.to(DEVICE).eval().requires_grad_(False) is model and model.device == oracle.device
    assert model.num_parameters() == oracle.num_parameters() and "ShardedTensor" in repr(model.lm_head.weight)
    with pytest.raises(DSPluginError, match="zero_stage=3"):
        model.half()


@on_ranks(2)
def test_a_change_in_the_middle_of_a_call_is_refused(rank):
    model = paged(checkpoint("llama"))
    for change in (lambda weight: weight.div_(2), lambda weight: weight.data[:9].zero_()):
        hook = model.model.norm.register_forward_hook(lambda norm, _, out, change=change: [change(norm.weight), out][1])
        with hook, pytest.raises(DSPluginError, match="can't change while the model runs"):
            model.generate(**prompts(3), max_new_tokens=2)
    assert_next_call_is_right(model, rank)


@on_ranks(2)
def test_an_empty_batch_of_embeddings(rank):
    embeddings = torch.ones(rank, 3, 72, device=DEVICE)
    assert len(paged(checkpoint("llama")).generate(inputs_embeds=embeddings, max_new_tokens=2)) == rank


@on_ranks(1)
def test_disk_offload_reads_in_place_and_leaves_no_files(rank):
    with tempfile.TemporaryDirectory() as folder:
        path, spill = shutil.copytree(checkpoint("llama"), f"{folder}/model"), Path(folder, "spill")
        in_place = paged(path, offload="disk", offload_folder=spill)
        assert not spill.exists()
        quantized = paged(path, offload="disk", offload_folder=spill, quantization_config=config("int8"))
        assert_computes_as(quantized, dequantized("llama", "int8"))
        assert not list(spill.iterdir())
        for shard in Path(path).glob("*.safetensors"):
            os.utime(shard, (0, 0))
        with pytest.raises(DSPluginError, match="has changed"):
            in_place(**prompts(3))
