"""Ranks make different calls, and each gets the stock result of its own."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig, set_seed

from hf_dsplugin import DSPlugin, DSPluginError
from tests.callables import Favour, Recorder, StopAt
from tests.fused_families import passes
from tests.models import (
    DEVICE,
    EOS,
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


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value.tolist(), group=dist.new_group(backend="gloo"))
    return values


@pytest.mark.gpu
@pytest.mark.parametrize(("world", "tp_size", "nodes"), [(2, 1, 1), (2, 2, 1), (2, 2, 2), (4, 2, 1), (4, 2, 4)])
@on_ranks()
def test_the_report(rank, world, tp_size, nodes):
    """OPT, two prompts a rank, of different lengths, `synced_gpus=True`, then a barrier."""
    inputs = prompts(5 + 9 * rank, 3 + rank, seed=rank)
    assert_generates_as_stock(sharded("opt", tp_size), stock("opt"), **inputs, max_length=150, synced_gpus=True)
    dist.barrier()


@pytest.mark.parametrize("family", ["llama", "mistral", "dynamic-rope", "opt"])
@on_ranks(3)
def test_different_prompts_batches_and_settings(rank, family):
    calls = [
        {**prompts(4, seed=1), "max_length": 20},
        {**prompts(4, seed=2), "max_length": 20},
        {**prompts(13, 2, 7), "max_new_tokens": 3},
        {**prompts(2, 3), "max_length": 15, "do_sample": True, "top_p": 0.8, "repetition_penalty": 1.3},
        {**prompts(6), "max_new_tokens": 9, "num_beams": 2, "logits_processor": [Favour(2)]},
        {**prompts(5, 5), "max_new_tokens": 12, "logits_processor": [Favour(1)], "eos_token_id": list(range(40))},
        {**prompts(7), "max_new_tokens": 6, "num_beams": 2, "do_sample": True, "stopping_criteria": [StopAt(10)]},
    ]
    for turn in range(len(calls)):
        assert_generates_as_stock(sharded(family, 3), stock(family), seed=rank, **calls[(turn + rank) % len(calls)])


@on_ranks(2)
def test_identical_requests_are_computed_once_and_different_ones_together(rank):
    model = sharded("llama", 2)
    model.generate(**prompts(3), max_new_tokens=1)
    for seed, rows in ((0, 1), (rank, 2)):
        with passes() as sizes:
            model.generate(**prompts(5, seed=seed), max_new_tokens=1, logits_processor=[Favour(1)], streamer=Recorder())
        assert sizes == [[5] * rows]


@pytest.mark.parametrize("beams", [1, 2])
@on_ranks(2)
def test_own_callables_on_the_same_prompt(rank, beams):
    model, oracle = sharded("llama", 2), stock("llama")
    call = {**prompts(5), "max_new_tokens": 10, "num_beams": beams}
    for own in [
        {"logits_processor": [Favour(rank)]},
        {"logits_processor": [Favour(0)] * rank},
        {"stopping_criteria": [StopAt(8 + 3 * rank)]},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range(10 + 50 * rank, 30 + 50 * rank))},
    ]:
        assert_generates_as_stock(model, oracle, **call, **own)


def favour_by_environment(input_ids, scores):
    return Favour(int(os.environ["RANK"]) * (input_ids.shape[1] > 7))(input_ids, scores)


@on_ranks(2)
def test_processors_that_only_look_the_same(rank):
    model = sharded("llama", 2)
    call = {**prompts(5, 3), "max_new_tokens": 12, "logits_processor": [favour_by_environment]}
    first, second = of_all_ranks(assert_generates_as_stock(model, stock("llama"), **call))
    assert first != second
    with pytest.raises(DSPluginError, match="look the same"):
        model.generate(**call, num_beams=2)


def end_on_rank_zero(input_ids, scores):
    ends = os.environ["RANK"] == "0" and input_ids.shape[1] == 7
    return scores.index_fill(1, torch.tensor([EOS], device=scores.device), 1e4) if ends else scores


@pytest.mark.parametrize("fast", [True, False])
@on_ranks(2)
def test_a_rank_goes_on_from_its_own_token_when_its_twin_ends(rank, fast):
    call = {**prompts(5), "max_new_tokens": 12, "logits_processor": [end_on_rank_zero]}
    output = assert_generates_as_stock(sharded("llama", 2, fast), stock("llama"), **call)
    assert (output.shape[1] == 8) == (rank == 0)


@on_ranks(2)
def test_own_streamer_scores_and_cache(rank):
    def observe(model):
        streamer = Recorder()
        settings = {"max_new_tokens": 9 - 5 * rank, "return_dict_in_generate": True, "output_scores": True}
        output = model.generate(**prompts(3 + 6 * rank), streamer=streamer, **settings)
        return (streamer.pieces, streamer.ends), (output.scores, [layer.keys for layer in cache_of(output).layers])

    for family in ("llama", "opt"):
        ours, theirs = observe(sharded(family, 2)), observe(stock(family))
        assert ours[0] == theirs[0]
        assert_close(ours[1], theirs[1])


@pytest.mark.parametrize("beams", [1, 2])
@on_ranks(2)
def test_own_generation_defaults(rank, beams):
    model = load(checkpoint("llama"), 2)
    model.generation_config = GenerationConfig(
        max_new_tokens=4 + rank, num_beams=beams, repetition_penalty=1.0 + rank, pad_token_id=1, eos_token_id=2
    )
    expected = stock("llama").generate(**prompts(5), generation_config=model.generation_config)
    assert_equal(model.generate(**prompts(5)), expected)


@pytest.mark.parametrize("empty", [(0,), (1,), (0, 1)])
@on_ranks(2)
def test_an_empty_batch(rank, empty):
    model, oracle = sharded("llama", 2), stock("llama")
    inputs = {name: value[: 0 if rank in empty else 2] for name, value in prompts(5, 5).items()}
    output, logits = model.generate(**inputs, max_new_tokens=4), model(**inputs).logits
    if rank in empty:
        assert output.shape == (0, 5) and output.dtype == torch.long and logits.shape == (0, 5, 211)
    else:
        assert_equal(output, oracle.generate(**inputs, max_new_tokens=4))
        assert_close(logits, oracle(**inputs).logits)


@on_ranks(2)
def test_different_forwards_and_a_loop_with_the_users_cache(rank):
    def decode(model):
        ids, cache, logits = prompts(4 + rank, 4 + rank, seed=rank)["input_ids"], DynamicCache(), []
        for step in range(4):
            logits.append(model(ids, past_key_values=cache, labels=ids if rank else None).logits)
            ids = logits[-1][:, -1:].argmax(-1)
            cache.reorder_cache(torch.tensor([rank, step % 2], device=DEVICE))
        return logits

    with torch.no_grad():
        assert_close(decode(sharded("llama", 2)), decode(stock("llama")))


@on_ranks(3)
def test_different_methods_parts_and_models(rank):
    ids = prompts(6, seed=rank)["input_ids"]

    def under_autocast(model):
        with torch.autocast(DEVICE, torch.bfloat16):
            return torch.tensor(model(ids).logits.itemsize)

    calls = [
        lambda get: get("llama").generate(ids, max_new_tokens=5),
        lambda get: get("opt").generate(ids, max_new_tokens=5),
        lambda get: get("llama").model(ids).last_hidden_state,
        lambda get: get("opt").forward(ids).logits,
        lambda get: get("llama").get_input_embeddings()(ids),
        lambda get: get("llama").lm_head(torch.full((2, 72), rank + 0.5, device=DEVICE)),
        lambda get: under_autocast(get("llama")),
    ]
    models = {family: sharded(family, 3) for family in ("llama", "opt")}
    for turn in range(len(calls)):
        call = calls[(turn + rank) % len(calls)]
        assert_close(call(models.get), call(stock))


@on_ranks(2)
def test_what_cannot_be_served_is_refused_on_every_rank(rank):
    model = sharded("llama", 2)
    with pytest.raises(DSPluginError, match="assistant_model"):
        model.generate(**prompts(5), max_new_tokens=4, assistant_model=stock("one-kv-head") if rank else None)
    assert_generates_as_stock(model, stock("llama"), **prompts(5), max_new_tokens=4)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks(4)
def test_sampling_is_decided_once_for_a_group(rank, tp_size, beams):
    model = sharded("llama", tp_size)

    def sample():
        settings = {"do_sample": True, "temperature": 3.0, "num_beams": beams, "min_new_tokens": 8, "max_new_tokens": 8}
        return of_all_ranks(model.generate(**prompts(4), **settings))

    for seed in (rank, 0):
        set_seed(seed)
        first, second = sample(), sample()
        set_seed(seed)
        assert sample() == first and all(a != b for a, b in zip(first, second, strict=True))
        assert first[0] == first[tp_size - 1] and first[-tp_size] == first[-1], "a group draws as one"
        assert first[0] != first[-1], "replicas draw independently, even from one seed"


def stop_on_rank_one(input_ids, scores):
    return StopAt(9 if os.environ["RANK"] == "1" else 99)(input_ids, scores)


@pytest.mark.parametrize("beams", [1, 2])
@on_ranks(2)
def test_stopping_is_decided_once_for_a_group(rank, beams):
    model = sharded("llama", 2)
    call = {**prompts(4), "max_new_tokens": 5000, "eos_token_id": None, "num_beams": beams}
    assert model.generate(**call, stopping_criteria=[stop_on_rank_one]).shape == (1, 9)
    time.sleep(0.1 * rank)
    first, second = of_all_ranks(model.generate(**call, max_time=0.2))
    assert first == second and len(first[0]) < 5000


@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks(4)
def test_replicas_never_wait_for_one_another(rank, tp_size):
    plugin = DSPlugin(tp_size)
    model = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin=plugin)
    assert (plugin.dp_rank, plugin.tp_rank, plugin.dp_size) == (*divmod(rank, tp_size), 4 // tp_size)
    for call in range(3 * plugin.dp_rank):  # the first replica makes none, and waits in the barrier
        settings = {"max_new_tokens": 3 + rank, "synced_gpus": True, "num_beams": 1 + call % 2}
        assert_generates_as_stock(model, stock("llama"), **prompts(4, seed=rank), **settings)
    dist.barrier()


@pytest.mark.parametrize(("world", "tp_size"), [(1, 1), (2, 2), (4, 2)])
@on_ranks()
def test_run_on_main(rank, world, tp_size):
    plugin = DSPlugin(tp_size, timeout=60)
    model, oracle = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin=plugin), stock("llama")

    def request(seed):
        call = {**prompts(3 + seed, seed=seed), "max_new_tokens": 6, "num_beams": 1 + (seed % 3 == 0)}
        assert_equal(model.generate(**call), oracle.generate(**call))
        assert_close(model(call["input_ids"]).logits, oracle(call["input_ids"]).logits)

    def main():
        with pytest.raises(DSPluginError, match="Token id 999"):
            model.generate(torch.tensor([[999]]))
        with pytest.raises(ValueError, match="temperature"):
            model.generate(**prompts(3), do_sample=True, temperature=-1.0)
        with ThreadPoolExecutor(4) as threads:
            return len(list(threads.map(request, range(8))))

    assert plugin.run_on_main(main) == (8 if rank == 0 else None)
    with pytest.raises(DSPluginError if rank else ZeroDivisionError, match="division by zero"):
        plugin.run_on_main(lambda: 1 / 0)
    request(rank)


@on_ranks(2)
def test_idle_ranks_neither_spin_nor_time_out(rank):
    model = load(checkpoint("llama"), 2)
    model.generate(**prompts(3), max_new_tokens=2)
    model.ds_engine.timeout = 1

    def main():
        time.sleep(3)
        assert_generates_as_stock(model, stock("llama"), **prompts(3), max_new_tokens=2)

    before = time.process_time()
    DSPlugin(2, timeout=1).run_on_main(main)
    assert rank == 0 or time.process_time() - before < 1


@on_ranks(2)
def test_run_on_main_serves_models_of_any_layout(rank):
    models = [sharded("llama", 2), sharded("llama", 1)]

    def main():
        for model in models:
            assert_generates_as_stock(model, stock("llama"), **prompts(3), max_new_tokens=3)
        with pytest.raises(DSPluginError, match="before run_on_main"):
            load(checkpoint("llama"), 2)

    DSPlugin().run_on_main(main)
