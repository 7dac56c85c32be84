"""Families other than Llama's. `python -m tests.sweep` runs the first test's comparison on every type."""

import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import hf_dsplugin
from hf_dsplugin import DSPlugin, DSPluginError, local_shard
from hf_dsplugin.sharding import families
from hf_dsplugin.sharding.architectures import Role
from hf_dsplugin.sharding.survey import survey
from tests.models import (
    DEVICE,
    DEVICE_MAP,
    assert_close,
    assert_generates_as_stock,
    cache_of,
    checkpoint,
    prompts,
    save,
    saved,
    stock,
)
from tests.ranks import on_ranks
from tests.sweep import KINDS, compare, tiny_checkpoint
from tests.test_faults import _warnings
from tests.test_requests import of_all_ranks
from tests.tiny import tiny_config, tiny_model

# Each splits its heads and its MLP, so a layer takes two sums and no other collective.
BY_HEADS = [
    *(("causal", name, {}) for name in ("gpt2", "gptj", "gpt_neox", "gpt_bigcode", "bloom", "mpt", "phi3", "opt")),
    *(("causal", name, {}) for name in ("mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3", "gemma3_text", "olmo2")),
    *(("causal", name, {}) for name in ("llama4_text", "roberta", "falcon")),
    ("causal", "falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("causal", "falcon", {"multi_query": False, "num_kv_heads": 6, "alibi": True, "bias": True}),
    ("causal", "gpt_bigcode", {"multi_query": False}),
    ("causal", "cohere", {"use_qk_norm": True}),
    ("seq2seq", "t5", {}),
    ("seq2seq", "bart", {"encoder_attention_heads": 12}),
    ("vision", "llava", {}),
]
GATHERING = [("causal", name, {}) for name in ("codegen", "diffllama", "gemma3n_text", "jamba", "qwen3_next")]


def both(kind, model_type, tp_size, changes=None, **kwargs):
    auto_class, path = KINDS[kind][0], tiny_checkpoint(kind, model_type, **changes or {})
    ours = auto_class.from_pretrained(path, ds_plugin=DSPlugin(tp_size, timeout=60), **kwargs)
    return ours, auto_class.from_pretrained(path, device_map=DEVICE_MAP, **kwargs)


def case_name(value):
    return ",".join(value) if isinstance(value, dict) else None


@pytest.mark.parametrize(("kind", "model_type", "changes"), BY_HEADS + GATHERING, ids=case_name)
@on_ranks(3)
def test_a_family_split_in_three(rank, kind, model_type, changes):
    share = compare(rank, kind, tiny_checkpoint(kind, model_type, **changes), {"tp_size": 3})
    assert share < (0.85 if kind == "vision" else 0.6)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "t5"])
@pytest.mark.parametrize("zero_stage", [0, 3])
@on_ranks(2)
def test_a_family_split_in_two_or_partitioned(rank, model_type, zero_stage):
    kind, settings = "seq2seq" if model_type == "t5" else "causal", {"tp_size": 1 if zero_stage else 2}
    assert compare(rank, kind, tiny_checkpoint(kind, model_type), settings | {"zero_stage": zero_stage}) < 0.6


@pytest.mark.parametrize(("kind", "model_type", "changes"), BY_HEADS, ids=case_name)
def test_no_layer_falls_back_to_gathering(kind, model_type, changes):
    with torch.device("meta"):
        found = survey(KINDS[kind][0].from_config(tiny_config(model_type, kind == "causal", **changes)))
    in_layers = {role for path, role in found.roles.items() if re.search(r"\.\d+\.", path)}
    assert Role.GATHERED not in in_layers and Role.ATTENTION_OUT in in_layers
    assert in_layers & {Role.MLP_OUT, Role.EXPERTS} and Role.EMBEDDING in found.roles.values()


def test_a_family_that_reads_its_embedding_directly_keeps_it_whole():
    """A slice would give it another token's row, in silence. A new release may add such a family."""
    reads = re.compile(r"(embed_tokens|word_embeddings|wte|lm_head)\.weight(\[|,|\.t\(|\.T|\))")
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        entry, source = families.FAMILIES.get(path.parent.name), path.read_text()
        configs = "".join(config.read_text() for config in path.parent.glob("configuration_*.py"))
        lines = [
            line for line in source.splitlines() if ".weight" in line and not re.search("init|resize|#|new_", line)
        ]
        if (entry or "base_model_tp_plan = {" in configs) and any(map(reads.search, lines)):
            assert entry and entry.whole_vocabulary, path.parent.name


@pytest.mark.parametrize(("kind", "model_type"), [("causal", "bloom"), ("causal", "deepseek_v3"), ("seq2seq", "t5")])
@on_ranks(4)
def test_attention_weights_are_whole_and_a_cache_can_be_passed_back(rank, kind, model_type):
    """Each rank has its own prompts, so the caches travel."""
    first, results = prompts(5, 3, seed=rank), []
    for model in both(kind, model_type, 4, attn_implementation="eager"):
        ids, mask = first["input_ids"], first["attention_mask"]
        one = model(**first, **{"decoder_input_ids": ids} if kind == "seq2seq" else {}, output_attentions=True)
        step = {"input_ids": ids[:, -1:], "attention_mask": torch.cat([mask, mask[:, -1:]], 1)}
        if kind == "seq2seq":
            encoded = transformers.modeling_outputs.BaseModelOutput(one.encoder_last_hidden_state)
            step = {"encoder_outputs": encoded, "attention_mask": mask, "decoder_input_ids": ids[:, -1:]}
        cache = next(value for value in one.values() if isinstance(value, transformers.Cache))
        weights = [value for name, value in one.items() if name.endswith("attentions")]
        results.append((weights, model(**step, past_key_values=cache).logits))
    assert len(results[0][0]) == (3 if kind == "seq2seq" else 1)
    assert_close(*results)


@on_ranks(3)
def test_a_mask_for_each_head_and_experts_too_narrow_to_split(rank):
    model, oracle = both("causal", "qwen2_moe", 3)
    mask = torch.randn(1, 6, 5, 5, generator=torch.Generator().manual_seed(rank)).to(DEVICE)
    assert_close(*(each(prompts(5)["input_ids"], attention_mask=mask).logits for each in (model, oracle)))
    with pytest.raises(DSPluginError, match="2 parts of its narrowest MLP"):
        both("causal", "qwen2_moe", 3, {"moe_intermediate_size": 16})


@pytest.mark.parametrize(("kind", "model_type"), [("causal", "mpt"), ("causal", "jamba"), ("seq2seq", "bart")])
@on_ranks(2)
def test_padded_batches_with_beams_and_sampling(rank, kind, model_type):
    model, oracle = both(kind, model_type, 2)
    for settings in ({"num_beams": 2}, {"do_sample": True}):
        assert_generates_as_stock(model, oracle, rank, **prompts(6, 2 + rank, seed=rank), max_new_tokens=5, **settings)


@pytest.mark.parametrize(
    ("model_type", "task"),
    [
        *(("bert", task) for task in ("", "ForMaskedLM", "ForQuestionAnswering", "ForSequenceClassification")),
        ("roberta", "ForTokenClassification"),
        ("gpt2", "ForTokenClassification"),
        ("t5", "ForTextEncoding"),
        ("bart", "ForQuestionAnswering"),
    ],
)
@on_ranks(2)
def test_task_heads_and_bare_encoders(rank, model_type, task):
    auto_class = getattr(transformers, f"AutoModel{task}")
    path = saved(f"{model_type}{task}", lambda folder: save(tiny_model(auto_class, tiny_config(model_type)), folder))
    model, oracle = auto_class.from_pretrained(path, ds_plugin=DSPlugin(2)), auto_class.from_pretrained(path).to(DEVICE)
    ours, theirs = (each(**prompts(6, 4, seed=rank)) for each in (model, oracle))
    assert type(ours) is type(theirs) and model.get_memory_footprint() < 0.65 * oracle.get_memory_footprint()
    assert_close(*({k: v for k, v in output.items() if torch.is_tensor(v)} for output in (ours, theirs)))


@pytest.mark.parametrize("task", ["ForSequenceClassification", "ForMaskedLM"])
@pytest.mark.parametrize("settings", [{"tp_size": 2}, {"tp_size": 2, "zero_stage": 3}], ids=["tp", "tp-zero"])
@on_ranks(4)
def test_a_new_head_is_what_stock_draws_from_rank_0s_seed(rank, task, settings):
    base, auto_class = transformers.AutoModel, getattr(transformers, f"AutoModel{task}")
    path = saved("roberta-base", lambda folder: save(tiny_model(base, tiny_config("roberta")), folder))
    torch.manual_seed(rank)
    model = auto_class.from_pretrained(path, ds_plugin=DSPlugin(**settings))
    torch.manual_seed(0)
    oracle = auto_class.from_pretrained(path, device_map=DEVICE_MAP)
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    with torch.no_grad():
        assert_close(model(**prompts(5, seed=rank)).logits, oracle(**prompts(5, seed=rank)).logits)


@on_ranks(2)
def test_a_new_head_is_not_quantized(rank):
    auto_class = transformers.AutoModelForSequenceClassification
    plugin = DSPlugin(2, quantization="int8")
    model = auto_class.from_pretrained(tiny_checkpoint("causal", "roberta"), ds_plugin=plugin)
    assert model.roberta.encoder.layer[0].output.dense.weight.dtype == torch.int8
    head = of_all_ranks(model.classifier.dense.weight)
    assert model.classifier.dense.weight.dtype == torch.float32 and head[0] == head[1]
    assert model(**prompts(4)).logits.isfinite().all()


@on_ranks(2)
def test_whisper_transcribes_and_times_its_tokens(rank):
    def write(folder):
        model = tiny_model(auto_class, tiny_config("whisper", max_source_positions=20, num_mel_bins=8))
        settings = {"decoder_start_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "no_timestamps_token_id": 210}
        model.generation_config = transformers.GenerationConfig(**settings, alignment_heads=[[0, 1], [1, 5]])
        save(model, folder)

    auto_class = transformers.AutoModelForSpeechSeq2Seq
    path = saved("whisper", write)
    features = torch.randn(2, 8, 40, generator=torch.Generator().manual_seed(rank)).to(DEVICE)
    model, oracle = auto_class.from_pretrained(path, ds_plugin=DSPlugin(2)), auto_class.from_pretrained(path).to(DEVICE)
    assert_generates_as_stock(model, oracle, input_features=features, max_new_tokens=6)
    assert_generates_as_stock(model, oracle, rank, input_features=features, max_new_tokens=6, temperature=(0.7, 1.0))
    ours, theirs = (each.generate(features, max_new_tokens=6, return_token_timestamps=True) for each in (model, oracle))
    assert_close(ours["token_timestamps"], theirs["token_timestamps"])
    assert theirs["token_timestamps"].any()


@on_ranks(2)
def test_a_vision_language_model_sees_its_own_ranks_image(rank):
    """Qwen2-VL remembers, from one forward to the next, how far its images have shifted the positions."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    text = {"vocab_size": 211, "hidden_size": 96, "intermediate_size": 88, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 6, "num_key_value_heads": 3, "rope_parameters": rope}
    auto_class, tokens = KINDS["vision"][0], {"image_token_id": 5, "video_token_id": 6, "vision_start_token_id": 7}
    config = tiny_config("qwen2_vl", text_config=text, **tokens)
    path = saved("qwen2-vl", lambda folder: save(tiny_model(auto_class, config), folder))
    side = 4 + 2 * rank
    ids = torch.tensor([[20, 7, *[5] * (side * side // 4), 30, 31]], device=DEVICE)
    image = {
        "pixel_values": torch.randn(side * side, 1176, generator=torch.Generator().manual_seed(rank)).to(DEVICE),
        "image_grid_thw": torch.tensor([[1, side, side]], device=DEVICE),
        "mm_token_type_ids": (ids == 5).int(),
    }
    model, oracle = auto_class.from_pretrained(path, ds_plugin=DSPlugin(2)), auto_class.from_pretrained(path).to(DEVICE)
    assert_generates_as_stock(model, oracle, input_ids=ids, **image, max_new_tokens=4)
    assert_close(*(each(ids[:, -1:], past_key_values=cache_of(each(ids, **image))).logits for each in (model, oracle)))


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["gpt2", "phi3", "falcon", "mixtral"])
@pytest.mark.parametrize("four_bit", [False, True])
@on_ranks(2)
def test_quantized_fused_projections_equal_the_unsplit_ones(rank, model_type, four_bit):
    wide = {"n_embd": 192} if model_type == "gpt2" else {"hidden_size": 192}
    wide |= {"intermediate_size": 128} if model_type in ("phi3", "mixtral") else {}
    config = BitsAndBytesConfig(load_in_8bit=not four_bit, load_in_4bit=four_bit, bnb_4bit_use_double_quant=True)
    path = tiny_checkpoint("causal", model_type, **wide)
    split, whole = (
        AutoModelForCausalLM.from_pretrained(path, ds_plugin=DSPlugin(size), quantization_config=config)
        for size in (2, 1)
    )
    with torch.no_grad():
        assert_close(split(**prompts(5)).logits, whole(**prompts(5)).logits)


@pytest.mark.parametrize(("kind", "name"), [("causal", "distilbert/distilgpt2"), ("seq2seq", "google/flan-t5-small")])
@on_ranks(3)
def test_real_models(rank, kind, name):
    auto_class, text = KINDS[kind][0], "Translate to German: The house is small, but the garden is"
    inputs = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").to(DEVICE)
    model, oracle = auto_class.from_pretrained(name, ds_plugin=DSPlugin(3)), auto_class.from_pretrained(name).to(DEVICE)
    assert model.get_memory_footprint() < 0.36 * oracle.get_memory_footprint()
    assert_generates_as_stock(model, oracle, **inputs, max_new_tokens=8)


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def remote_code(folder):
    save(stock("llama"), folder)
    (folder / "own.py").write_text(REMOTE_CODE)
    names = '"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}'
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace('"model_type": "llama"', f'"model_type": "own", {names}'))
    AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)  # ranks would race to copy it to the cache


@on_ranks(2)
def test_an_unknown_family_is_partitioned_if_it_must_be_and_never_guessed_at(rank):
    oracle, warnings = stock("ctrl"), _warnings()
    with pytest.raises(DSPluginError, match=r"ctrl.*can't be split.*register_family.*zero_stage=3"):
        AutoModelForCausalLM.from_pretrained(checkpoint("ctrl"), ds_plugin=DSPlugin(2))
    with pytest.raises(DSPluginError, match='like="llama"'):  # it inherits Llama's plan
        AutoModelForCausalLM.from_pretrained(saved("own", remote_code), ds_plugin=DSPlugin(2), trust_remote_code=True)
    with pytest.raises(DSPluginError, match="slow_but_exact"):
        both("causal", "bloom", 2, {"slow_but_exact": True, "pretraining_tp": 2})

    plugin = DSPlugin()
    model = AutoModelForCausalLM.from_pretrained(checkpoint("ctrl"), ds_plugin=plugin)
    assert (plugin.tp_size, plugin.dp_rank) == (1, rank) and (rank or "each rank has all of it" in warnings[-1])
    assert_generates_as_stock(model, oracle, **prompts(4, seed=rank), max_new_tokens=4, synced_gpus=True)

    path = tiny_checkpoint("causal", "ctrl", n_layer=16)
    oracle = AutoModelForCausalLM.from_pretrained(path).to(DEVICE)
    plugin = DSPlugin(max_memory=int(0.8 * oracle.get_memory_footprint()))
    model = AutoModelForCausalLM.from_pretrained(path, ds_plugin=plugin)
    assert model.get_memory_footprint() < 0.55 * oracle.get_memory_footprint() and (rank or "ZeRO-3" in warnings[-1])
    assert_generates_as_stock(model, oracle, **prompts(4, seed=rank), max_new_tokens=4)


@on_ranks(2)
def test_a_user_registers_a_family(rank):
    call = {**prompts(4, seed=rank), "max_new_tokens": 4}
    with patch.dict(families._registered):
        hf_dsplugin.register_family("own", like="gemma")  # one that we know by its plan
        path = saved("own", remote_code)
        model = AutoModelForCausalLM.from_pretrained(path, ds_plugin=DSPlugin(2), trust_remote_code=True)
        assert len(local_shard(model.model.layers[0].self_attn.q_proj.weight)) == (48, 24)[rank]
        assert_generates_as_stock(model, stock("llama"), **call)

        example = Path(__file__).parent.parent.joinpath("docs/families.md").read_text().split("```python")[1]
        exec(example.split("```")[0], {})
        model = AutoModelForCausalLM.from_pretrained(checkpoint("ctrl"), ds_plugin=DSPlugin(2))
        assert local_shard(model.transformer.h[0].multi_head_attention.Wq.weight).shape == (32, 64)
        assert_generates_as_stock(model, stock("ctrl"), **call)

        hf_dsplugin.register_family("ctrl", {"ffn.0": "mlp_in", "ffn.2": "mlp_out"} if rank else {"Wq": "gathered"})
        with pytest.raises(DSPluginError, match="how it is split"):
            AutoModelForCausalLM.from_pretrained(checkpoint("ctrl"), ds_plugin=DSPlugin(2))
        hf_dsplugin.register_family("ctrl", {"ffn.0": "mlp_in", "fnn.2": "mlp_out"})
        with pytest.raises(DSPluginError, match=r"fnn\.2"):
            AutoModelForCausalLM.from_pretrained(checkpoint("ctrl"), ds_plugin=DSPlugin(2))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"roles": {"wq": "querry"}}, "Did you mean 'query'"), ({"like": "lama"}, "'llama'"), ({}, "dict of roles")],
)
def test_a_wrong_registration_is_refused(arguments, cause):
    with pytest.raises(DSPluginError, match=cause):
        hf_dsplugin.register_family("own", **arguments)
    assert "own" not in families._registered
