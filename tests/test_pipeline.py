"""`pipeline(..., ds_plugin=...)`, against the stock pipeline."""

import time
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForSequenceClassification,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperTokenizer,
    pipeline,
)
from transformers.pipelines.pt_utils import KeyDataset

from hf_dsplugin import DSPluginError
from hf_dsplugin.checkpoint.stored import Stored
from tests.callables import Boom
from tests.jobs import chat_model, tokenizer
from tests.models import DEVICE, EOS, PAD, VOCABULARY, build, save, saved
from tests.ranks import on_ranks
from tests.test_faults import assert_fails
from tests.test_quantization import config, dequantized
from tests.training import DP, TP, TP_DP, TP_ZERO, ZERO, assert_same, layouts, loaded, plugin_for, shared_folder

TEXTS = ["one", "and two", "three, at last", "4", "five!", "the sixth", "seven"]
GREEDY = {"do_sample": False, "max_new_tokens": 4}


@cache
def stock_pipe(task, path):
    pipe = pipeline(task, path, ds_plugin=False)
    pipe.model.to(DEVICE)
    pipe.device = pipe.model.device
    return pipe


def classifier():
    def write(folder):
        save(build("llama", auto_class=AutoModelForSequenceClassification), folder)
        tokenizer().save_pretrained(folder)

    return saved("classifier", write)


def listener():
    def write(folder):
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in
                 {"layers": 2, "attention_heads": 4, "ffn_dim": 90}.items()}  # fmt: skip
        ids = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": 0, "decoder_start_token_id": 0}
        settings = {"d_model": 64, "max_source_positions": 50, "init_std": 0.3, "begin_suppress_tokens": None}
        torch.manual_seed(0)
        save(WhisperForConditionalGeneration(WhisperConfig(vocab_size=VOCABULARY, **sizes, **ids, **settings)), folder)
        WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
        words = ["<|startoftranscript|>", "<pad>", "<|endoftext|>", *(f"w{n}" for n in range(4, VOCABULARY))]
        words.append("<|notimestamps|>")  # what follows it would be a time
        WhisperTokenizer({word: index for index, word in enumerate(words)}, []).save_pretrained(folder)

    return saved("listener", write)


@layouts(TP, ZERO, TP_ZERO, gpu=TP)
@on_ranks()
def test_each_rank_gets_the_results_for_its_own_inputs(rank, world, tp_size, stage):
    """However many it has, and whether they come as a list, a chat or a generator."""
    pipe = pipeline("text-generation", chat_model(), ds_plugin=plugin_for(tp_size, stage))
    oracle = stock_pipe("text-generation", chat_model())
    assert pipe.model.get_memory_footprint() < 1.4 * oracle.model.get_memory_footprint() / world
    own = TEXTS[rank : 2 * rank + 1]
    for inputs in (own, own[0], [{"role": "user", "content": own[0]}]):
        assert pipe(inputs, **GREEDY) == oracle(inputs, **GREEDY)
    assert list(pipe((text for text in own), batch_size=2, **GREEDY)) == oracle(own, batch_size=2, **GREEDY)
    assert pipe(own * rank, **GREEDY) == (oracle(own * rank, **GREEDY) if rank else [])


@layouts(TP, ZERO)
@on_ranks()
def test_an_assistant_that_the_pipeline_loads_is_another_model(rank, world, tp_size, stage):
    plugin = plugin_for(tp_size, stage)
    pipe = pipeline("text-generation", chat_model(), assistant_model=chat_model("qwen2"), ds_plugin=plugin)
    assert pipe(TEXTS[2], **GREEDY) == stock_pipe("text-generation", chat_model())(TEXTS[2], **GREEDY)
    assert pipe.assistant_model.config.model_type == "qwen2"


@on_ranks(2)
def test_the_model_is_never_loaded_whole(rank):
    with (
        patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read,
        patch("transformers.modeling_utils.convert_and_load_state_dict_in_model", side_effect=AssertionError),
    ):
        pipe = pipeline("text-generation", model=chat_model(), model_kwargs={"ds_plugin": plugin_for(1, 3)})
    slices = [call.args for call in read.call_args_list if call.args[0].dtype != torch.uint8]
    assert sum(len(rows) * len(columns) for _, rows, columns, *_ in slices) < 0.6 * pipe.model.num_parameters()
    pipe.tokenizer.save_pretrained(shared_folder() / str(rank))


@layouts(DP, (3, 1, 3), TP_DP, TP_ZERO)
@on_ranks()
def test_split_gives_every_result_once_and_in_order(rank, world, tp_size, stage):
    plugin = plugin_for(tp_size, stage)
    pipe, oracle = (
        pipeline("text-generation", chat_model(), ds_plugin=plugin),
        stock_pipe("text-generation", chat_model()),
    )
    chats = [[{"role": "user", "content": text}] for text in TEXTS[:3]]
    with patch.object(pipe, "preprocess", wraps=pipe.preprocess) as preprocess:
        assert pipe(TEXTS, split=True, **GREEDY) == oracle(TEXTS, **GREEDY)
    assert [call.args[0] for call in preprocess.call_args_list] == TEXTS[plugin.dp_rank :: plugin.dp_size]
    for inputs in (TEXTS[:1], TEXTS[0], chats, chats[0]):
        assert pipe(inputs, split=True, **GREEDY) == oracle(inputs, **GREEDY)
    assert pipe([], split=True) == []


@on_ranks(2)
def test_split_takes_a_dataset(rank):
    from datasets import Dataset

    pipe = pipeline("text-generation", chat_model(), ds_plugin=plugin_for(1))
    oracle, table = stock_pipe("text-generation", chat_model()), Dataset.from_dict({"text": TEXTS[:3]})
    for inputs in (KeyDataset(table, "text"), table["text"]):
        assert pipe(inputs, split=True, batch_size=2, **GREEDY) == oracle(TEXTS[:3], batch_size=2, **GREEDY)


@layouts(TP_DP, ZERO)
@on_ranks()
def test_classification_and_feature_extraction(rank, world, tp_size, stage):
    plugin = plugin_for(tp_size, stage)
    pipe = pipeline("text-classification", classifier(), ds_plugin=plugin)
    oracle = stock_pipe("text-classification", classifier())
    for ours, theirs in [(pipe(TEXTS, split=True), oracle(TEXTS)), (pipe(TEXTS[rank]), oracle(TEXTS[rank]))]:
        assert [result["label"] for result in ours] == [result["label"] for result in theirs]
        assert_same([result["score"] for result in ours], [result["score"] for result in theirs])
    pipe = pipeline("feature-extraction", chat_model(), ds_plugin=plugin)
    oracle = stock_pipe("feature-extraction", chat_model())
    for options in ({"batch_size": 2, "return_tensors": True}, {}):
        assert_same(pipe(TEXTS, split=True, **options), oracle(TEXTS, **options))


@layouts(TP, ZERO)
@on_ranks()
def test_speech_recognition(rank, world, tp_size, stage):
    task, options = "automatic-speech-recognition", {"generate_kwargs": {"max_new_tokens": 5, "num_beams": 1}}
    pipe, oracle = pipeline(task, listener(), ds_plugin=plugin_for(tp_size, stage)), stock_pipe(task, listener())
    sounds = [np.sin(np.arange(4000 * n) * n / 9).astype("float32") for n in (1, 2, 3)]
    expected = oracle(sounds, **options)
    assert len({result["text"] for result in expected}) > 1
    assert pipe(sounds, split=True, **options) == expected
    assert pipe(sounds[rank:], **options) == expected[rank:]


@on_ranks(2)
def test_in_8_bits(rank):
    path = saved("chat-blocks", lambda folder: (save(build("blocks"), folder), tokenizer().save_pretrained(folder)))
    options = {"model_kwargs": {"quantization_config": config("int8")}}
    pipe = pipeline("text-generation", path, ds_plugin=plugin_for(2), **options)
    oracle = pipeline("text-generation", dequantized("blocks", "int8"), tokenizer=tokenizer())
    assert pipe.model.is_quantized and pipe(TEXTS[rank], **GREEDY) == oracle(TEXTS[rank], **GREEDY)


@on_ranks(4)
def test_default_sampling_agrees_within_a_group(rank):
    plugin = plugin_for(2)
    pipe = pipeline("text-generation", chat_model(ends=False), ds_plugin=plugin)
    torch.manual_seed(rank)
    text = pipe("once", max_new_tokens=12)[0]["generated_text"]
    with plugin.world().channel.call(60):
        texts = plugin.world().channel.share(text)
    assert texts[0] == texts[1] != texts[2] == texts[3]


@on_ranks(2)
def test_replicas_do_not_wait_for_one_another(rank):
    pipe, done = pipeline("text-generation", chat_model(), ds_plugin=plugin_for(1)), shared_folder()
    if rank == 0:
        assert pipe(TEXTS, **GREEDY) == stock_pipe("text-generation", chat_model())(TEXTS, **GREEDY)
        done.touch()
    while not done.exists():
        time.sleep(0.01)


@layouts(TP, TP_ZERO)
@on_ranks()
def test_faults_and_serving_from_one_rank(rank, world, tp_size, stage):
    plugin = plugin_for(tp_size, stage)
    pipe, oracle = (
        pipeline("text-generation", chat_model(), ds_plugin=plugin),
        stock_pipe("text-generation", chat_model()),
    )
    expected = oracle(TEXTS[:2], **GREEDY)
    with patch.object(pipe, "preprocess", side_effect=Boom("planted") if rank == 1 else pipe.preprocess):
        if rank == 1:
            assert_fails(lambda: pipe(TEXTS[:2], **GREEDY), Boom, "planted", 20)
        else:
            assert pipe(TEXTS[:2], **GREEDY) == expected
        assert_fails(lambda: pipe(TEXTS, split=True, **GREEDY), Boom if rank == 1 else DSPluginError, "planted", 20)
    assert plugin.run_on_main(lambda: pipe(TEXTS[:2], **GREEDY)) == (None if rank else expected)
    assert pipe(TEXTS[:2], split=True, **GREEDY) == expected


@on_ranks(2)
def test_what_is_refused(rank):
    plugin = plugin_for(1)
    pipe = pipeline("text-generation", chat_model(), ds_plugin=plugin)
    whole = loaded("llama", False)
    for action, cause in [
        (lambda: pipe(TEXTS[rank:], split=True), "number of inputs"),
        (lambda: pipe(TEXTS[rank : rank + 2], split=True), "digest"),
        (lambda: pipe(iter(TEXTS), split=True), "needs a list"),
        (lambda: pipe(TEXTS, split="yes"), "True or False"),
        (lambda: pipeline("text-generation", chat_model(), ds_plugin=plugin, device="cuda:7"), "device="),
        (lambda: pipeline("text-generation", whole, tokenizer=tokenizer(), ds_plugin=plugin_for(2)), "from_pretrained"),
    ]:
        with pytest.raises(DSPluginError, match=cause):
            action()
