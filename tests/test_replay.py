"""A model's own step in a graph gives stock's result, and one that can't be captured runs without."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, Cache
from transformers.models.opt.modeling_opt import OPTDecoderLayer

from hf_dsplugin import DSPlugin
from tests.graphs import replays
from tests.models import (
    CONFIGS,
    DEVICE,
    ON_GPU,
    assert_close,
    assert_equal,
    assert_generates_as_stock,
    build,
    cache_of,
    checkpoint,
    load,
    prompts,
    save,
    saved,
    sharded,
    stock,
)
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

CALL = {"max_new_tokens": 14, "eos_token_id": None}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 2}
CONFIGS.update({"graphed-bloom": ("bloom", {}), "graphed-moe": ("qwen3_moe", _MOE)})


@contextlib.contextmanager
def in_the_library(forward):
    """As if a release of Transformers had this forward for OPT's layers."""
    with (
        patch.object(OPTDecoderLayer, "forward", forward),
        patch("hf_dsplugin.fast.path.why_not_stock", return_value=None),
        patch("hf_dsplugin.fast.path.constants_of", return_value=forward),
    ):
        yield


@pytest.mark.parametrize("family", ["opt", "gpt2", "graphed-bloom", "graphed-moe", "t5", "mistral"])
@on_ranks(1)
def test_families(rank, family):
    kind = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    path = saved(f"graphed-{family}", lambda folder: save(build(family, auto_class=kind), folder))
    options = {"experts_implementation": "batched_mm"} if "moe" in family else {}
    model, oracle = kind.from_pretrained(path, ds_plugin=DSPlugin(1), **options), kind.from_pretrained(path).to(DEVICE)
    beams = {"num_beams": 3, **({"decoder_start_token_id": 0} if family == "t5" else {})}
    # Beams are what keeps Mistral, with its sliding window, from the fused decoder.
    for call in [prompts(9, 4) | beams, *[prompts(7), prompts(3, 9) | {"do_sample": True}] * (family != "mistral")]:
        call |= CALL | {"return_dict_in_generate": True, "output_scores": True, "decoder_start_token_id": 0}
        for _ in range(2):  # the first capture is checked
            with replays() as replay:
                torch.manual_seed(0)
                ours = model.generate(**call)
        torch.manual_seed(0)
        theirs = oracle.generate(**call)
        assert replay.call_count >= 11, model.ds_engine.fast_path._replays.verdicts
        assert_close((ours.sequences, ours.scores), (theirs.sequences, theirs.scores))
        if family != "t5":  # what lies under the padding is arbitrary
            for layer, expected in zip(cache_of(ours).layers, cache_of(theirs).layers, strict=True):
                assert layer.keys.shape == expected.keys.shape
                assert_close(layer.keys[:, :, -16:], expected.keys[:, :, -16:])


@on_ranks(1)
def test_rows_that_end_do_not_each_cost_a_capture(rank):
    call = {**prompts(*range(2, 22)), "max_new_tokens": 30, "eos_token_id": list(range(20, 35))}
    with replays() as replay:
        assert_generates_as_stock(sharded("opt", 1), stock("opt"), **call, do_sample=True)
    assert replay.call_count > 20 and 1 < len({id(call.args[0]) for call in replay.call_args_list}) <= 5


@on_ranks(1)
def test_a_step_that_python_keeps_count_for_fails_its_trial(rank):
    model, forward = load(checkpoint("opt"), 1), OPTDecoderLayer.forward

    def counts(layer, hidden, *args, **kwargs):
        is_captured = type(next(value for value in kwargs.values() if isinstance(value, Cache))) is Cache
        layer.steps = 0 if hidden.shape[1] > 1 else layer.steps + (not is_captured)
        return forward(layer, hidden * (1 + layer.steps + is_captured), *args, **kwargs)

    oracle = AutoModelForCausalLM.from_pretrained(checkpoint("opt")).to(DEVICE)
    with replays() as replay, in_the_library(counts):
        assert_generates_as_stock(model, oracle, **prompts(5), **CALL)
    assert replay.call_count == 2


@on_ranks(1)
def test_a_long_answer_outgrows_its_graph_and_ends_at_the_last_position(rank):
    with replays() as replay, patch("hf_dsplugin.fast.replay.RESERVED_TOKENS", 20):
        assert_generates_as_stock(sharded("opt", 1), stock("opt"), **prompts(90, 3), max_length=161, eos_token_id=None)
    assert replay.call_count > 60 and len({id(call.args[0]) for call in replay.call_args_list}) > 1


@on_ranks(1)
def test_what_a_graph_would_miss_runs_without_one(rank):
    model, oracle = load(checkpoint("opt"), 1), AutoModelForCausalLM.from_pretrained(checkpoint("opt")).to(DEVICE)
    forward, calls = OPTDecoderLayer.forward, []

    def reads_a_value(layer, hidden, *args, **kwargs):
        return forward(layer, hidden * (1.5 if hidden.sum() > 0 else 1), *args, **kwargs)

    with replays() as replay:
        with in_the_library(reads_a_value):
            assert_generates_as_stock(model, oracle, **prompts(5), **CALL, do_sample=True)
        with patch.object(OPTDecoderLayer, "forward", wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))):
            assert_generates_as_stock(model, oracle, **prompts(5), **CALL, do_sample=True)
        with model.lm_head.register_forward_hook(lambda *_: calls.append(1)):
            assert_generates_as_stock(model, oracle, **prompts(5), **CALL)
        assert_generates_as_stock(load(checkpoint("opt"), 1, fast=False), oracle, **prompts(5), **CALL)
        with patch("hf_dsplugin.fast.replay.FixedCache", side_effect=torch.OutOfMemoryError):
            assert_generates_as_stock(model, oracle, **prompts(5), **CALL)
        assert not replay.called and len(calls) == 14
        for each in (model, oracle):
            each.model.decoder.layers[0].self_attn.scaling = 1.0
        assert_generates_as_stock(model, oracle, **prompts(5), **CALL, guidance_scale=1.5)
        assert replay.called


@on_ranks(1)
def test_each_call_captures_the_adapters_as_they_are(rank):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()

    model = adapted(load(checkpoint("llama"), 1))
    oracle = adapted(AutoModelForCausalLM.from_pretrained(checkpoint("llama")).to(DEVICE))
    oracle.load_state_dict(model.state_dict())
    with replays() as replay:
        with_adapter = assert_generates_as_stock(model, oracle, **prompts(5), **CALL)
        with model.disable_adapter():
            assert not assert_generates_as_stock(model, stock("llama"), **prompts(5), **CALL).equal(with_adapter)
    assert replay.call_count >= 20


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@on_ranks(2)
def test_split_models(rank):
    for call in (prompts(5 + rank, seed=rank), prompts(6) | {"num_beams": 2}):
        with replays() as replay:
            assert_generates_as_stock(sharded("opt", 2), stock("opt"), **call, **CALL)
        assert replay.call_count >= 10, sharded("opt", 2).ds_engine.fast_path._replays.verdicts


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@on_ranks(1)
def test_other_threads_may_sample_during_a_capture(rank):
    def request(seed):
        model, call = sharded("opt", 1), prompts(5, seed=seed) | CALL
        model.generate(**call, do_sample=True)
        assert_equal(model.generate(**call), stock("opt").generate(**call))

    request(0)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(request, range(24)))
