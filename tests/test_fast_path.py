"""The fast path runs where it may, says why where it may not, and never changes the result."""

from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_dsplugin import why_not_fast
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.decoder import Decoder
from tests.fused_families import FAMILIES, both, passes, tokenizer
from tests.models import (
    DEVICE,
    ON_GPU,
    SMOLLM,
    assert_generates_as_stock,
    checkpoint,
    load,
    prompts,
    sharded,
    stock,
)
from tests.ranks import on_ranks
from tests.sweep import tiny_checkpoint
from tests.test_quantization import TEXT, config

CALL = {"max_new_tokens": 8}


def fresh_stock():
    return AutoModelForCausalLM.from_pretrained(checkpoint("llama")).to(DEVICE)


@on_ranks(1)
def test_reasons(rank):
    model, inputs = sharded("llama", 1), prompts(5, 3)
    for kwargs, reason in [
        ({}, None),
        ({"do_sample": True, "top_p": 0.5, "return_dict_in_generate": True}, None),
        ({"num_beams": 2}, "beam search"),
        ({"use_cache": False}, "use_cache"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"attention_mask": inputs["attention_mask"].flip(1)}, "padding"),
        ({"position_ids": torch.arange(5, device=DEVICE).repeat(2, 1)}, "position_ids"),
        ({}, None),
    ]:
        with passes() as sizes:
            model.generate(**inputs | kwargs, **CALL)
        assert bool(sizes) == (reason is None)
        assert (
            reason in why_not_fast(model, **inputs | kwargs) if reason else not why_not_fast(model, **inputs | kwargs)
        )
    assert why_not_fast(sharded("llama", 1, fast=False), **inputs) == "fast=False"
    assert "DSPlugin" in why_not_fast(stock("llama"), **inputs)


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
@on_ranks()
def test_families_that_differ_from_llama(rank, family, tp_size):
    model, oracle = both(family, tp_size)
    for inputs in (prompts(300, 4, 9), prompts(5)):
        output = assert_generates_as_stock(model, oracle, **inputs, max_new_tokens=16)
        assert why_not_fast(model, **inputs) is None
    assert len(output[0, 5:].unique()) > 3, "a model that repeats one token tests little"


@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_text_on_gemma3_with_its_vision_tower(rank, tp_size):
    path = tiny_checkpoint("vision", "gemma3")
    model, oracle = load(path, tp_size), AutoModelForCausalLM.from_pretrained(path).to(DEVICE)
    assert_generates_as_stock(model, oracle, **prompts(9, 4), **CALL)
    assert hasattr(model.model, "vision_tower") and why_not_fast(model, **prompts(9, 4)) is None


@on_ranks(1)
def test_longrope_is_fused_until_its_frequencies_change(rank):
    model, oracle = both("long-phi3", 1)
    for length, reason in ((450, "longrope"), (5, None), (395, "longrope")):
        call = {**prompts(length), **CALL}
        assert_generates_as_stock(model, oracle, **call)
        assert reason in why_not_fast(model, **call) if reason else not why_not_fast(model, **call)


@pytest.mark.parametrize("stops", [False, True])
@on_ranks(2)
def test_a_greedy_step_sums_twice_a_layer_and_gathers_no_logits(rank, stops):
    model = sharded("llama", 2)
    call = {**prompts(5, 3), "min_new_tokens": 4, "max_new_tokens": 4}
    call |= {"stop_strings": ["w9 w9"], "tokenizer": tokenizer()} if stops else {}
    model.generate(**call)
    with (
        patch.object(Group, "all_reduce", autospec=True, side_effect=Group.all_reduce) as sums,
        patch.object(Group, "all_gather", autospec=True, side_effect=Group.all_gather) as gathers,
    ):
        assert_generates_as_stock(model, stock("llama"), **call)
    assert ON_GPU or sums.call_count == 4 * (2 * model.config.num_hidden_layers + 1), "one is the embedding's"
    assert [call.args[1].shape for call in gathers.call_args_list] == [(2, 2)] * 4 * (1 + stops)


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("method", [None, "int8"])
@on_ranks(1)
def test_new_batch_sizes_and_lengths_compile_nothing(rank, method):
    import triton

    model = load(checkpoint("blocks"), 1, dtype=torch.bfloat16, quantization_config=method and config(method))
    engine, compiled = model.ds_engine, []
    assert engine.fast_path._build(engine.fast_path.read(model), prepare=True) is None  # before any collective
    model(**prompts(15))  # the self-test does so too, and int8 layers have a fallback of their own
    with patch.object(triton.knobs.runtime, "jit_cache_hook", lambda **facts: compiled.append(facts["repr"])):
        for lengths in ([5], [1], [16], [3, 300], [17] * 7, [2] * 33, [64] * 100, [5000], [1] * 600):
            model.generate(**prompts(*lengths), **CALL)
    assert not compiled, compiled


@pytest.mark.gpu
@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_it_follows_changes_to_the_model(rank, tp_size):
    model, oracle = load(checkpoint("llama"), tp_size), fresh_stock()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert_generates_as_stock(model, oracle, **prompts(5), **CALL)
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()], "the weights were copied"
    for change, reason in [
        (lambda m: m.model.layers[0].self_attn.k_proj.weight.data.mul_(2), None),
        (
            lambda m: setattr(m.model.layers[1].mlp.up_proj.weight, "data", -m.model.layers[1].mlp.up_proj.weight.data),
            None,
        ),
        (lambda m: setattr(m.model.layers[0].self_attn, "scaling", 1.0), None),
        (lambda m: m.double(), "float64"),
        (lambda m: m.float(), None),
        (lambda m: setattr(m.model.layers[1].mlp, "act_fn", torch.nn.Tanh()), "Tanh"),
        (lambda m: m.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * 3), "hook"),
    ]:
        change(model), change(oracle)
        assert_generates_as_stock(model, oracle, **prompts(5), **CALL)
        assert reason in why_not_fast(model, **prompts(5)) if reason else not why_not_fast(model, **prompts(5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_a_decoder_that_computes_something_else_fails_its_self_test(rank, tp_size, dtype):
    model, own = load(checkpoint("llama"), tp_size, dtype=dtype), load(checkpoint("llama"), tp_size, False, dtype=dtype)
    with patch.object(Decoder, "_embed", lambda decoder, ids, embed=Decoder._embed: embed(decoder, ids).flip(1)):
        assert_generates_as_stock(model, own, **prompts(5), **CALL)
        assert "differ from the model's own" in why_not_fast(model, **prompts(5))


@on_ranks(1)
def test_a_model_of_zeros_passes_the_self_test(rank):
    model = load(checkpoint("llama"), 1)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.generate(**prompts(5), **CALL)
    assert why_not_fast(model, **prompts(5)) is None


def bf16_errors(path, ids, tp_size):
    """How far from fp32 the fast path's logits are, and stock bf16's, on the same tokens."""
    model, prompt = load(path, tp_size, dtype=torch.bfloat16), ids.shape[1] // 2
    output = model.generate(
        ids[:, :prompt],
        max_length=ids.shape[1],
        prefix_allowed_tokens_fn=lambda row, so_far: [ids[row, len(so_far)].item()],
        return_dict_in_generate=True,
        output_logits=True,
        eos_token_id=None,
    )
    assert why_not_fast(model, ids) is None
    with torch.no_grad():
        exact, theirs = (
            AutoModelForCausalLM.from_pretrained(path, dtype=dtype).to(DEVICE)(ids).logits[:, prompt - 1 : -1]
            for dtype in (torch.float32, torch.bfloat16)
        )
    return (torch.stack(output.logits, 1) - exact).norm(), (theirs - exact).norm()


@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_bf16_is_as_accurate_as_stock_on_smollm2(rank, tp_size):
    ids = AutoTokenizer.from_pretrained(SMOLLM)(TEXT, return_tensors="pt").input_ids[:, :96].to(DEVICE)
    ours, theirs = bf16_errors(SMOLLM, ids, tp_size)
    assert ours < 1.2 * theirs, (ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_bf16_is_as_accurate_as_stock(rank, tp_size):
    for lengths in ([48], [48, 48]):
        ours, theirs = bf16_errors(checkpoint("blocks"), prompts(*lengths)["input_ids"], tp_size)
        assert ours < 1.2 * theirs, (ours, theirs)


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_steps_replay_one_graph_without_waiting_for_the_device(rank, tp_size):
    model, inputs = sharded("llama", tp_size), prompts(5)
    model.generate(**inputs, **CALL, do_sample=True, top_p=0.9, repetition_penalty=1.1)

    class ForbidSynchronizing:
        calls = 0

        def put(self, tokens):
            self.calls += 1
            torch.cuda.set_sync_debug_mode("error" if 1 < self.calls < 270 else "default")

        def end(self):
            pass

    with patch.object(Decoder, "forward", autospec=True, side_effect=Decoder.forward) as forward:
        settings = {
            "do_sample": True,
            "top_p": 0.9,
            "repetition_penalty": 1.1,
            "min_new_tokens": 280,
            "max_new_tokens": 280,
        }
        model.generate(**inputs, **settings, streamer=ForbidSynchronizing())
    assert not forward.called, "every pass is a replay, though the cache grows"
