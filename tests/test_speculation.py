"""Checking several guessed tokens in a pass saves passes, and changes nothing else."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_dsplugin import why_not_fast
from tests.callables import Favour, Recorder, StopAt
from tests.fused_families import passes
from tests.graphs import as_on_a_gpu
from tests.models import DEVICE, assert_close, assert_equal, cache_of, checkpoint, load, prompts, sharded, stock
from tests.ranks import on_ranks

LOOKUP = {"prompt_lookup_num_tokens": 8}


def copy_with_slips(input_ids, scores):
    """Favours the token 50 places back, except at every 23rd."""
    strength = 0.0 if input_ids.shape[1] % 23 == 0 else 30.0
    return scores.scatter_add(1, input_ids[:, -50:-49], torch.full_like(scores[:, :1], strength))


def observe(model, **call):
    streamer = Recorder()
    torch.manual_seed(0)
    with as_on_a_gpu(), passes(least_layers=2) as sizes:  # not an assistant's
        output = model.generate(**call, streamer=streamer, eos_token_id=None)
    return output, (streamer.pieces, streamer.ends, torch.rand(1, device=DEVICE).item()), sizes


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "tp_size"), [("llama", 1), ("mistral", 1), ("one-kv-head", 2)])
@pytest.mark.parametrize("samples", [False, True])
@on_ranks()
def test_lookup_gives_the_tokens_of_plain_decoding_in_fewer_passes(rank, family, tp_size, samples):
    call = {**prompts(50), "max_new_tokens": 90, "do_sample": samples, "return_dict_in_generate": True}
    call |= {"output_logits": True, "logits_processor": [copy_with_slips]}
    ours, seen, sizes = observe(sharded(family, tp_size), **call, **LOOKUP)
    theirs, expected, _ = observe(stock(family), **call)
    assert_close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))
    assert_close(cache_of(ours).layers[1].keys, cache_of(theirs).layers[1].keys)
    assert seen == expected
    assert len(sizes) < 45 and [9] in sizes, sizes


def part_ways(input_ids, scores):
    differs = input_ids.shape[1] == 75 and os.environ["RANK"] == "1"
    return scores if differs else copy_with_slips(input_ids, scores)


@on_ranks(2)
def test_ranks_may_part_ways_among_checked_guesses(rank):
    call = {**prompts(50), "max_new_tokens": 40, "logits_processor": [part_ways]}
    assert_equal(sharded("llama", 2).generate(**call, **LOOKUP), stock("llama").generate(**call))


@on_ranks(1)
def test_lookup_backs_off_and_stops_where_plain_decoding_does(rank):
    model, oracle = sharded("llama", 1), stock("llama")
    call = {"input_ids": prompts(20)["input_ids"].repeat(1, 3), "max_new_tokens": 100, "do_sample": True}
    ours, _, sizes = observe(model, **call, **LOOKUP, temperature=9.0)
    assert_equal(ours, observe(oracle, **call, temperature=9.0)[0])
    assert sum(step != [1] for step in sizes[-90:]) < 5
    for end in ({"stopping_criteria": [StopAt(77)]}, {"max_new_tokens": 13}, {"max_new_tokens": 1}):
        call = {**prompts(60), "max_new_tokens": 40, "logits_processor": [copy_with_slips]} | end
        assert_equal(model.generate(**call, **LOOKUP), oracle.generate(**call))


@pytest.mark.gpu
@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_an_assistant_saves_passes_if_it_is_right_and_rests_if_it_is_not(rank, tp_size):
    def without_late_layers(model):
        for layer in model.model.layers[1:]:
            layer.self_attn.o_proj.weight.data *= 0.02
            layer.mlp.down_proj.weight.data *= 0.02
        return model

    path, call = checkpoint("deep"), {**prompts(9), "max_new_tokens": 80}
    model = without_late_layers(load(path, tp_size))
    oracle = without_late_layers(AutoModelForCausalLM.from_pretrained(path).to(DEVICE))
    near = AutoModelForCausalLM.from_pretrained(path, num_hidden_layers=1).to(DEVICE)
    far = AutoModelForCausalLM.from_pretrained(checkpoint("deep", seed=1), num_hidden_layers=1).to(DEVICE)
    expected, seen, _ = observe(oracle, **call)
    for assistant in (near, load(path, tp_size, num_hidden_layers=1), far):
        assert why_not_fast(model, **call, assistant_model=assistant) is None
        ours, ours_seen, sizes = observe(model, **call, assistant_model=assistant)
        assert_equal(ours, expected)
        guessed = sum(step[0] - 1 for step in sizes[1:] if step != [12])  # 12: the check before first use
        assert ours_seen == seen and (guessed < 15 if assistant is far else guessed > 25), (assistant is far, guessed)
    sampled = call | {"do_sample": True, "temperature": 0.3, "repetition_penalty": 1.2}
    assert_equal(observe(model, **sampled, assistant_model=near)[0], observe(oracle, **sampled)[0])


@on_ranks(2)
def test_a_request_that_shares_its_batch_is_decoded_plainly(rank):
    call = {**prompts(60, seed=rank), "max_new_tokens": 20, "logits_processor": [copy_with_slips, Favour(rank)]}
    assert_equal(sharded("llama", 2).generate(**call, **LOOKUP), stock("llama").generate(**call))


@on_ranks(1)
def test_what_the_fast_path_leaves_to_stock(rank):
    model, call = sharded("llama", 1), {**prompts(5), "max_new_tokens": 6}
    for settings, reason in [
        ({"assistant_model": stock("opt")}, "does not cover the assistant"),
        ({"assistant_model": model}, "the model itself"),
        ({"assistant_model": stock("qwen3"), "assistant_ensemble_weight": 0.5}, "assistant_ensemble_weight"),
    ]:
        assert reason in why_not_fast(model, **call, **settings)
        assert_equal(model.generate(**call, **settings), stock("llama").generate(**call, **settings))
    for settings, message in [(prompts(5, 5) | LOOKUP, "batch_size = 1"), ({"prompt_lookup_num_tokens": 0}, "Invalid")]:
        with pytest.raises(ValueError, match=message):
            model.generate(**call | settings)
