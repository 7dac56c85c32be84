"""The same call on every rank gives what one stock process gives."""

import copy
import gc
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, StopStringCriteria

from hf_dsplugin import DSPluginError, why_not_fast
from hf_dsplugin.sharding.traits import FUSED, STEPPED
from tests import fused_families
from tests.callables import Favour, Recorder, StopAt
from tests.models import (
    DEVICE,
    SMOLLM,
    assert_close,
    assert_equal,
    assert_generates_as_stock,
    cache_of,
    checkpoint,
    load,
    prompts,
    sharded,
    stock,
)
from tests.ranks import on_ranks
from tests.sweep import tiny_checkpoint

FAMILIES = ["llama", "one-kv-head", "yarn", "dynamic-rope", "mistral", "qwen2", "qwen3", "opt"]
SETTINGS = [
    {},
    {"do_sample": True},
    {"do_sample": True, "temperature": 0.7, "top_k": None, "top_p": 0.9, "num_return_sequences": 2},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [5, 6]},
    {"eos_token_id": list(range(20, 50)), "min_new_tokens": 3},
    {"eos_token_id": None, "forced_eos_token_id": 7},
    {"logits_processor": [Favour(3)], "stopping_criteria": [StopAt(14)]},
    {"prefix_allowed_tokens_fn": lambda row, ids: list(range(10 + row, 40))},
    {"generation_config": GenerationConfig(do_sample=True, top_k=5)},
    {"num_beams": 3, "num_return_sequences": 2},
    {"num_beams": 2, "do_sample": True, "logits_processor": [Favour(1)]},
    {"use_cache": False},
    {"cache_implementation": "static", "disable_compile": True},
    {"prefill_chunk_size": 4},
]


@pytest.mark.parametrize("tp_size", [1, 2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
@on_ranks()
def test_forward_and_greedy(rank, family, tp_size):
    model, inputs = sharded(family, tp_size), prompts(9, 4, 7)
    kept = inputs["attention_mask"].bool()
    assert_close(model(**inputs).logits[kept], stock(family)(**inputs).logits[kept])
    for batch in (inputs, prompts(5)):
        output = assert_generates_as_stock(model, stock(family), **batch, max_new_tokens=16)
    assert len(output[0, 5:].unique()) > 3, "a model that repeats one token tests little"
    assert (why_not_fast(model, **inputs) is None) == (family not in ("opt", "dynamic-rope"))


@pytest.mark.parametrize("family", sorted(STEPPED - FUSED.keys()))
@on_ranks(2)
def test_requests_share_a_batch_on_the_own_forward(rank, family):
    path = tiny_checkpoint("causal", family)
    call = {**prompts(9 - 5 * rank, seed=rank), "max_new_tokens": 4 + rank, "return_dict_in_generate": True}
    models = (load(path, 2), AutoModelForCausalLM.from_pretrained(path).to(DEVICE))
    ours, theirs = (model.generate(**call, output_logits=True) for model in models)
    assert_close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))
    assert_close(cache_of(ours).layers[-1].keys, cache_of(theirs).layers[-1].keys)


@on_ranks(2)
def test_attention_that_is_not_causal_runs_in_turn(rank):
    path = tiny_checkpoint("causal", "gemma3_text", use_bidirectional_attention=True, sliding_window=4)
    oracle = AutoModelForCausalLM.from_pretrained(path).to(DEVICE)
    assert_generates_as_stock(load(path, 2), oracle, **prompts(7 + rank, 3, seed=rank), max_new_tokens=8)


@on_ranks(1)
def test_the_vocabulary_is_read_once_for_the_same_stop_strings(rank):
    words, call = copy.deepcopy(fused_families.tokenizer()), {**prompts(5), "max_new_tokens": 20}
    strings = words.convert_ids_to_tokens(stock("llama").generate(**call)[0, [9, 14]].tolist())
    with patch("hf_dsplugin.generation.stop_strings.StopStringCriteria", wraps=StopStringCriteria) as made:
        for stop, count in ((strings[0], 1), (strings[:1], 1), (strings[1:], 2), (strings[0], 3)):
            words.add_tokens(["new"] * (count == 3))
            output = assert_generates_as_stock(
                sharded("llama", 1), stock("llama"), **call, stop_strings=stop, tokenizer=words
            )
            assert made.call_count == count and output.shape[1] < 16


@on_ranks(9)
def test_a_rank_for_each_query_head(rank):
    assert_generates_as_stock(sharded("llama", 9), stock("llama"), **prompts(6, 3), max_new_tokens=8)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_settings(rank, tp_size, fast):
    for settings in SETTINGS:
        assert_generates_as_stock(
            sharded("llama", tp_size, fast), stock("llama"), **prompts(9, 4), max_new_tokens=10, **settings
        )


@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_other_ways_to_call(rank, tp_size):
    model, oracle = sharded("llama", tp_size), stock("llama")
    ids = prompts(8)["input_ids"]
    assert_equal(model.generate(ids, max_length=12), oracle.generate(ids, max_length=12))
    assert_equal(model.generate(ids.cpu(), max_length=12), oracle.generate(ids, max_length=12).cpu())
    right_padded = {name: value.flip(1) for name, value in prompts(8, 3).items()}
    for kwargs in [
        {},
        right_padded,
        {"input_ids": prompts(8, 3)["input_ids"]},
        {"input_ids": ids.int()},
        {"input_ids": ids.repeat(1, 2), "prompt_lookup_num_tokens": 3},
        {"input_ids": ids, "guidance_scale": 1.5},
        {"input_ids": ids, "position_ids": torch.arange(8, device=DEVICE)[None] * 2},
        {"inputs_embeds": model.get_input_embeddings()(ids).detach()},
    ]:
        assert_generates_as_stock(model, oracle, **kwargs, max_new_tokens=6)
    for count in (np.int64(4), torch.tensor(4), 3.5):
        assert_generates_as_stock(model, oracle, inputs=ids, max_new_tokens=count)
    if tp_size > 1:
        assert_close(torch.compile(model, backend="eager")(ids).logits, oracle(ids).logits)
    for assistant in (stock("one-kv-head"), sharded("one-kv-head", tp_size)):
        assert_equal(
            model.generate(ids, assistant_model=assistant, max_new_tokens=8), oracle.generate(ids, max_new_tokens=8)
        )


@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_callables_see_exactly_what_stock_shows_them(rank, tp_size):
    def observe(model):
        streamer, seen = Recorder(), []

        def processor(input_ids, scores):
            seen.append(input_ids.tolist())
            return scores

        torch.manual_seed(0)
        settings = {"do_sample": True, "eos_token_id": list(range(20, 60)), "max_new_tokens": 40}
        model.generate(**prompts(6, 3), streamer=streamer, logits_processor=[processor], **settings)
        return streamer.pieces, streamer.ends, seen, torch.rand(1, device=DEVICE).item()

    ours = observe(sharded("llama", tp_size))
    assert ours == observe(stock("llama")) and len(ours[2]) < 40


@pytest.mark.parametrize("family", ["llama", "mistral", "opt"])
@pytest.mark.parametrize("tp_size", [1, 4])
@on_ranks()
def test_output_dict_and_its_cache(rank, family, tp_size):
    model, oracle = sharded(family, tp_size), stock(family)
    settings = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "min_new_tokens": 6}
    ours, theirs = (m.generate(**prompts(7), max_new_tokens=6, **settings) for m in (model, oracle))
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    assert_close((ours.sequences, ours.scores, ours.logits), (theirs.sequences, theirs.scores, theirs.logits))
    for layer, expected in zip(cache_of(ours).layers, cache_of(theirs).layers, strict=True):
        assert type(layer) is type(expected)
        assert_close((layer.keys, layer.values), (expected.keys, expected.values))
    resumed = model.generate(ours.sequences, past_key_values=cache_of(ours), max_new_tokens=5)
    assert_equal(resumed, oracle.generate(theirs.sequences, max_new_tokens=5))


@on_ranks(4)
def test_forward_returns_whole_attentions_hidden_states_and_loss(rank):
    model = load(checkpoint("llama"), 4, attn_implementation="eager")
    oracle = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), attn_implementation="eager").to(DEVICE)
    inputs, extras = prompts(6, 6), {"output_attentions": True, "output_hidden_states": True}
    for return_dict in (True, False):
        ours, theirs = (
            m(**inputs, labels=inputs["input_ids"], use_cache=False, return_dict=return_dict, **extras)
            for m in (model, oracle)
        )
        assert type(ours) is type(theirs)
        assert_close(ours[:], theirs[:])
    ours, theirs = (
        m.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True, **extras) for m in (model, oracle)
    )
    assert_close((ours.attentions, ours.hidden_states), (theirs.attentions, theirs.hidden_states))
    assert why_not_fast(model, **inputs) is None


@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_4096_new_tokens(rank, tp_size):
    model, oracle = sharded("llama", tp_size), stock("llama")
    output = model.generate(
        **prompts(5),
        max_new_tokens=4096,
        eos_token_id=None,
        return_dict_in_generate=True,
        output_logits=True,
        do_sample=True,
    )
    assert output.sequences.shape == (1, 4101)
    with torch.no_grad():
        expected = oracle(output.sequences[:, :-1]).logits[0, 4:]
    torch.testing.assert_close(torch.cat(output.logits), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@on_ranks(1)
def test_prompt_longer_than_a_prefill_piece(rank, family):
    assert_generates_as_stock(sharded(family, 1), stock(family), **prompts(1500, 20, 1400), max_new_tokens=4)


@pytest.mark.parametrize("tp_size", [1, 2, 3, 4])
@on_ranks()
def test_smollm2(rank, tp_size):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    inputs = tokenizer(["The capital of France is", "1, 2, 3,"], padding=True, return_tensors="pt").to(DEVICE)
    model = load(SMOLLM, tp_size, dtype=torch.float32)
    settings = {"max_new_tokens": 24, "stop_strings": ["9,"], "tokenizer": tokenizer}
    output = model.generate(**inputs, **settings)
    assert why_not_fast(model, **inputs) is None and "Paris" in tokenizer.decode(output[0])
    if rank == tp_size - 1:
        oracle = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).to(DEVICE)
        assert_equal(output, oracle.generate(**inputs, **settings))
        assert model.get_memory_footprint() < oracle.get_memory_footprint() * (1 / tp_size + 0.04)


@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_results_can_be_changed_in_place_and_calls_work_under_inference_mode(rank, tp_size):
    with torch.inference_mode():
        model = load(checkpoint("llama"), tp_size)
        first = model.generate(**prompts(5), max_new_tokens=4)
    second = model.generate(**prompts(5), max_new_tokens=4)
    assert_equal(first, second)
    assert second.add_(1)[0, 0] == first[0, 0] + 1


@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_deleting_the_model_frees_it_at_once(rank, tp_size):
    model = load(checkpoint("llama"), tp_size)
    gc.collect()  # what loading left behind
    gc.disable()
    model.generate(**prompts(5), max_new_tokens=3)
    storage = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    del model
    alive = storage() is not None
    gc.enable()
    assert not alive


@on_ranks(2)
def test_what_would_be_wrong_on_slices_is_refused(rank):
    model = load(checkpoint("llama"), 2)
    with pytest.raises(DSPluginError, match="can't call"):
        model.generate(**prompts(4), logits_processor=[lambda ids, scores: model(ids).logits[:, -1]])
    attention = model.model.layers[1].self_attn
    attention.o_proj = torch.nn.Sequential(attention.o_proj)
    with pytest.raises(DSPluginError, match="o_proj is split"):
        model(**prompts(4))
