"""Rows join and leave the batch, and share the pages of its cache, and each still gets stock's result."""

import contextlib
import gc
import random
from unittest.mock import patch

import psutil
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hf_dsplugin import DSPlugin
from hf_dsplugin.fast.cache import KVCache
from hf_dsplugin.fast.pages import Pages
from hf_dsplugin.generation import progress
from hf_dsplugin.sharding.workspace import PAGE, PREFILL_TOKENS
from tests.callables import Favour, Recorder
from tests.fused_families import passes, tokenizer
from tests.graphs import as_on_a_gpu
from tests.models import (
    DEVICE,
    ON_GPU,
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
from tests.test_quantization import config, dequantized

LENGTHS = [70, 3, 130, 20, 1, 64, 65, 9, 40, 5, 12, 90]
ENDS = {"eos_token_id": list(range(20, 40)), "max_new_tokens": 24}  # rows end at different steps
PAGE_BYTES = 2 * PAGE * 6 * 8 * 4  # of the tiny Llama


@contextlib.contextmanager
def room_for(pages, ahead=1):
    """Gives a function for the most bytes that the cache has had."""
    with (
        patch("hf_dsplugin.generation.decoding._budget", return_value=pages * PAGE_BYTES * 3 // 2),
        as_on_a_gpu() if pages % 2 else contextlib.nullcontext(),
        patch("hf_dsplugin.fast.fused.SCORE_BYTES", 0),
        patch("hf_dsplugin.fast.pages.RESERVED_TOKENS", ahead),
        patch.object(KVCache, "grow", autospec=True, side_effect=KVCache.grow) as grow,
    ):
        yield lambda: max(call.args[0].page_bytes * call.args[1] for call in grow.call_args_list)


def warm(family, tp_size):
    model = sharded(family, tp_size)
    model.generate(**prompts(3), max_new_tokens=1)
    return model


@pytest.mark.gpu
@pytest.mark.parametrize("samples", [False, True])
@on_ranks(1)
def test_no_padding_is_computed_and_finished_rows_leave(rank, samples):
    model = warm("llama", 1)
    with passes() as sizes:
        output = assert_generates_as_stock(model, stock("llama"), **prompts(*LENGTHS), **ENDS, do_sample=samples)
    assert sizes[0] == LENGTHS
    new = output[:, max(LENGTHS) :]
    going = (torch.isin(new, torch.tensor(ENDS["eos_token_id"], device=DEVICE)).cumsum(1) == 0).sum(0).tolist()
    expected = [len(LENGTHS), *going] if ON_GPU else going  # a GPU starts a step before the host knows who has ended
    assert [len(step) for step in sizes[1:]] == expected[: len(sizes) - 1] and len(set(going)) > 3


@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_a_shared_prefix_is_computed_once(rank, tp_size):
    model, inputs = warm("llama", tp_size), prompts(150, 150, 150, 150)
    ids = inputs["input_ids"]
    ids[1, :140], ids[2, :100], ids[3, PAGE:] = ids[0, :140], ids[0, :100], ids[0, PAGE:]
    with passes() as sizes:
        assert_generates_as_stock(model, stock("llama"), **inputs, **ENDS)
        assert sizes[0] == [150, 150 - 2 * PAGE, 150 - PAGE, 150]
        sizes.clear()
        assert_generates_as_stock(model, stock("llama"), **prompts(128), **ENDS, do_sample=True, num_return_sequences=3)
        assert sizes[0] == [128, PAGE, PAGE]


@pytest.mark.gpu
@on_ranks(1)
def test_rows_that_waited_find_the_prefix_of_those_that_have_left(rank):
    model, inputs = warm("llama", 1), prompts(*[150] * 6)
    inputs["input_ids"][1:4, :140] = inputs["input_ids"][0, :140]
    inputs["input_ids"][5] = inputs["input_ids"][0]  # after another prompt has taken its pages
    with room_for(4), passes() as sizes:
        assert_generates_as_stock(model, stock("llama"), **inputs, max_new_tokens=3, eos_token_id=None)
    assert [size for step in sizes for size in step if size > 1] == [150, 22, 22, 22, 150, 150]


@pytest.mark.skipif(ON_GPU, reason="the kernels read the pages where they are")
@on_ranks(1)
def test_a_step_does_not_copy_the_longest_row_for_every_row(rank):
    model = warm("llama", 1)
    call = {**prompts(*[3] * 9, 900, *[4] * 30, 300, 200), "max_new_tokens": 3}
    with patch("hf_dsplugin.fast.torch_ops.F", wraps=torch.nn.functional) as spy:
        output = model.generate(**call)
    assert_equal(output, stock("llama").generate(**call))
    keys = (each.args[1] for each in spy.scaled_dot_product_attention.call_args_list)
    assert max(len(each) * each.shape[2] for each in keys) <= PREFILL_TOKENS


@pytest.mark.gpu
@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_a_job_that_does_not_fit_runs_a_part_at_a_time(rank, tp_size):
    model, inputs = warm("llama", tp_size), prompts(*LENGTHS)
    for settings in [
        {},
        {"repetition_penalty": 1.4, "min_new_tokens": 7},
        {"stop_strings": ["7 w1", "w5"], "tokenizer": tokenizer(), "suppress_tokens": [9]},
    ][: 2 if ON_GPU and tp_size > 1 else 3]:
        ours, theirs = Recorder(), Recorder()
        with room_for(5) as peak, passes() as sizes:
            output = model.generate(**inputs, **ENDS, **settings, streamer=ours)
        assert_equal(output, stock("llama").generate(**inputs, **ENDS, **settings, streamer=theirs))
        assert (ours.pieces, ours.ends) == (theirs.pieces, theirs.ends)
        assert peak() <= 5 * PAGE_BYTES and 1 < max(map(len, sizes)) < len(LENGTHS), (peak() / PAGE_BYTES, sizes)


@pytest.mark.gpu
@on_ranks(1)
def test_rows_give_way_when_the_others_outgrow_the_memory(rank):
    model, call = warm("llama", 1), {**prompts(50, 60, 55), "max_new_tokens": 90, "eos_token_id": None}
    with room_for(4) as peak, passes() as sizes:
        assert_generates_as_stock(model, stock("llama"), **call, repetition_penalty=1.2)
    assert sizes[0] == [50, 60, 55] and any(max(step) > 60 for step in sizes) and peak() <= 4 * PAGE_BYTES


@on_ranks(1)
def test_what_sees_the_whole_batch_gets_it_whatever_the_memory(rank):
    model = warm("llama", 1)
    for settings in ({"logits_processor": [Favour(1)]}, {"no_repeat_ngram_size": 2}, {"max_time": 1000.0}):
        with room_for(2), passes() as sizes:
            assert_generates_as_stock(model, stock("llama"), **prompts(*LENGTHS), **ENDS, **settings)
        assert {len(step) for step in sizes} == {len(LENGTHS)}


@pytest.mark.parametrize("tp_size", [1, 2])
@on_ranks()
def test_a_row_that_fits_only_within_its_sliding_window_runs_on_the_own_forward(rank, tp_size):
    model, call = warm("qwen2", tp_size), {**prompts(400, 30), "max_new_tokens": 5}
    with room_for(3), passes() as sizes:
        assert_generates_as_stock(model, stock("qwen2"), **call)
        ours, theirs = (each.generate(**call, return_dict_in_generate=True) for each in (model, stock("qwen2")))
    assert not sizes
    assert_close(cache_of(ours).layers[1].keys, cache_of(theirs).layers[1].keys)


@on_ranks(3)
def test_ranks_with_different_jobs_share_the_memory(rank):
    model = warm("llama", 3)
    calls = [
        {**prompts(*LENGTHS), **ENDS},
        {**prompts(*LENGTHS[::2], seed=1), **ENDS, "repetition_penalty": 1.3, "min_new_tokens": 4},
        {**prompts(6, 2), "max_new_tokens": 9, "logits_processor": [Favour(2)], "do_sample": True},
    ]
    for turn in range(3):
        with room_for(2 + turn):
            assert_generates_as_stock(model, stock("llama"), **calls[(turn + rank) % 3])


@on_ranks(1)
def test_max_memory_limits_the_cache(rank):
    def most_rows(**settings):
        plugin = DSPlugin(1, **settings)
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin=plugin)
        with passes() as sizes:
            assert_generates_as_stock(model, stock("llama"), **prompts(*[900] * 30), max_new_tokens=2)
        return max(map(len, sizes))

    assert 1 < most_rows(max_memory="78MiB" if ON_GPU else "14MiB") < most_rows() == 30


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), max_size=3), st.integers(0, 5)), max_size=20))
def test_a_page_is_shared_only_by_rows_with_the_same_tokens_up_to_its_end(events):
    pages, rows, written = Pages(), [], {}
    for blocks, closing in events:
        prompt = [token for token in blocks for _ in range(PAGE)] + [7]
        row = pages.find(prompt, 0)
        assert all(written[page] == prompt[: (index + 1) * PAGE] for index, page in enumerate(row.pages))
        expected = pages.count_after(pages.count_to_open(row, len(prompt)))
        pages.open(row, prompt)
        written |= {page: prompt[: (index + 1) * PAGE] for index, page in enumerate(row.pages)}
        assert len(pages) == expected
        rows.append((row, prompt))
        if closing < len(rows):
            pages.close(rows.pop(closing)[0])
        contents = {}
        for row, prompt in rows:
            for index, page in enumerate(row.pages):
                content = prompt[: (index + 1) * PAGE] if index < len(row.pages) - 1 else row
                assert contents.setdefault(page, content) == content
        assert pages.count_after(len(pages)) == len(pages) + len(contents), "a page is lost"


def pipelines(*models):
    return [transformers.pipeline("text-generation", m, tokenizer=tokenizer(), device=m.device) for m in models]


def texts(lengths, seed=0):
    words = random.Random(seed)
    return [" ".join(f"w{words.randrange(30, 200)}" for _ in range(length)) for length in lengths]


@pytest.mark.gpu
@pytest.mark.parametrize(("tp_size", "method"), [(1, None), (1, "int8"), *[(2, None), (2, "int8")] * (not ON_GPU)])
@on_ranks()
def test_a_pipelines_list_is_one_job(rank, tp_size, method):
    model = load(checkpoint("llama"), tp_size, quantization_config=method and config(method))
    ours, theirs = pipelines(model, dequantized("llama", method) if method else stock("llama"))
    inputs = texts(LENGTHS[: 7 - 3 * rank], seed=rank)
    for settings in [
        ENDS | {"repetition_penalty": 1.5, "return_tensors": True},
        ENDS | {"stop_strings": ["7 w1"], "tokenizer": tokenizer(), "prefix": "w50 w51 "},
        {"max_length": 140, "min_length": 70, "max_new_tokens": None, "eos_token_id": ENDS["eos_token_id"]},
    ][: 1 if method else 3]:
        with passes() as sizes:
            results = ours(inputs, do_sample=False, **settings)
        assert results == theirs(inputs, do_sample=False, **settings)
        assert max(map(len, sizes)) == (7 if tp_size == 1 else 11)


@on_ranks(1)
def test_other_inputs_and_settings_of_a_pipeline(rank):
    ours, theirs = pipelines(warm("llama", 1), stock("llama"))
    inputs, greedy = texts([4, 9, 2, 6, 3]), ENDS | {"do_sample": False}

    class Texts(torch.utils.data.Dataset):
        __len__, __getitem__ = inputs.__len__, inputs.__getitem__

    with patch("hf_dsplugin.integrations.lists._PROMPTS_AT_ONCE", 3), passes() as sizes:
        results = ours(Texts(), **greedy)
        assert len(results) == 5 and not sizes, "a dataset is lazy"
        assert list(results) == theirs(inputs, **greedy) and max(map(len, sizes)) == 3
    assert list(ours((text for text in inputs), **greedy)) == theirs(inputs, **greedy)
    assert ours(["", *inputs], **greedy) == theirs(["", *inputs], **greedy)
    for settings in ({"num_beams": 2}, {"logits_processor": [Favour(1)]}, {"prompt_lookup_num_tokens": 3}):
        assert ours(inputs, **greedy, **settings) == theirs(inputs, **greedy, **settings)
    for settings in [
        {"stopping_criteria": [transformers.MaxLengthCriteria(10)]},
        {"logits_processor": [transformers.MinLengthLogitsProcessor(15, ENDS["eos_token_id"])], "min_new_tokens": 1},
    ]:
        assert ours(inputs, **greedy, **settings) == theirs(inputs, **greedy, **settings)
    unbounded = {"generation_config": transformers.GenerationConfig(do_sample=False), "max_new_tokens": None}
    assert ours(inputs, **unbounded) == theirs(inputs, **unbounded)
    with pytest.raises(ValueError, match="temperature"):
        ours(inputs, do_sample=True, temperature=-1.0)

    def sample():
        torch.manual_seed(0)
        with room_for(3):
            return ours(inputs, **ENDS, do_sample=True, num_return_sequences=2, return_tensors=True)

    results = sample()
    assert results == sample()
    for text, (first, second) in zip(inputs, results, strict=True):
        first, second, prompt = first["generated_token_ids"], second["generated_token_ids"], tokenizer().encode(text)
        assert first != second and len(first) == len(second) and first[: len(prompt)] == second[: len(prompt)] == prompt


@on_ranks(1)
def test_a_long_job_shows_its_progress(rank):
    model, call = warm("llama", 1), {**prompts(*[4] * 20), **ENDS}
    with patch.object(progress.hf_logging, "tqdm") as tqdm:
        with patch.object(progress, "_QUIET_SECONDS", 1e9):
            model.generate(**call)
        assert not tqdm.called
        with patch.object(progress, "_QUIET_SECONDS", 0):
            model.generate(**call)
    counted = tqdm.call_args.kwargs["initial"] + sum(call.args[0] for call in tqdm.return_value.update.call_args_list)
    assert counted == tqdm.call_args.kwargs["total"] == 20 and tqdm.return_value.close.called


@pytest.mark.gpu
@on_ranks(1)
def test_memory_stays_flat_over_a_thousand_calls(rank):
    model, shapes = warm("llama", 1), random.Random(0)

    def after(calls):
        for _ in range(calls):
            lengths = [shapes.randint(1, 80) for _ in range(shapes.randint(1, 6))]
            model.generate(**prompts(*lengths), max_new_tokens=shapes.randint(1, 3), do_sample=shapes.random() < 0.3)
        gc.collect()
        return len(gc.get_objects()), psutil.Process().memory_info().rss, ON_GPU and torch.cuda.memory_reserved()

    before, (objects, host, device) = after(300), after(700)
    assert objects - before[0] < 350 and host - before[1] < 16 << 20 and device - before[2] <= 2 << 20
