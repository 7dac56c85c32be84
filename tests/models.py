"""Tiny checkpoints whose tokens change if any slice is wrong, and stock Transformers on them as the oracle."""

import os
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from filelock import FileLock
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, GenerationConfig
from transformers.utils import logging

from hf_dsplugin import DSPlugin

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DEVICE_MAP = {"": 0 if ON_GPU else "cpu"}  # stock would read "cuda" as the local rank's own card
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, PAD, EOS = 211, 1, 2
logging.disable_progress_bar()

_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
    "pad_token_id": PAD,
    "bos_token_id": 0,
    "eos_token_id": EOS,
}
_LLAMA = {"intermediate_size": 90, "num_key_value_heads": 2, "head_dim": 16}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CONFIGS = {
    # SmolLM2's awkward head counts, with biases and a tied head.
    "llama": (
        "llama",
        _LLAMA
        | {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72, "head_dim": 8}
        | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "one-kv-head": ("llama", _LLAMA | {"num_key_value_heads": 1, "rope_parameters": _LLAMA3_ROPE}),
    "yarn": ("llama", _LLAMA | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}}),
    "dynamic-rope": (
        "llama",
        _LLAMA
        | {
            "max_position_embeddings": 8,
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0},
        },
    ),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 6}),
    "qwen2": ("qwen2", _LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 24}),
    "opt": ("opt", {"ffn_dim": 90, "word_embed_proj_dim": 48, "max_position_embeddings": 160}),
    "deep": ("llama", _LLAMA | {"num_hidden_layers": 8, "vocab_size": 1001}),  # its embedding outweighs two layers
    "gpt2": ("gpt2", {"max_position_embeddings": 64}),
    "ctrl": ("ctrl", {"dff": 90, "max_position_embeddings": 64}),  # a family that we can't split
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4, "intermediate_size": 96}),
    "gemma2": ("gemma2", _LLAMA | {"vocab_size": 1001}),
    "mamba": ("mamba", {"state_size": 4}),
    "t5": ("t5", {"d_ff": 90, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0}),
    "switch": (
        "switch_transformers",
        {"d_ff": 96, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0, "num_experts": 4}
        | {"num_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
    "bert": ("bert", {"intermediate_size": 90, "max_position_embeddings": 64, "vocab_size": 1001}),
    # Its input widths are multiples of 64, as 4-bit weights need, though a rank's slices of them are not.
    "blocks": (
        "llama",
        {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 12, "num_key_value_heads": 2}
        | {"attention_bias": True, "mlp_bias": True},
    ),
}

unlike_families = pytest.mark.parametrize(
    ("family", "auto_class"),
    [
        ("gpt2", AutoModelForCausalLM),
        ("mixtral", AutoModelForCausalLM),
        ("gemma2", AutoModelForCausalLM),
        ("mamba", AutoModelForCausalLM),
        ("switch", AutoModelForSeq2SeqLM),
        ("t5", AutoModelForSeq2SeqLM),
        ("bert", AutoModelForMaskedLM),
    ],
)


def build(name, seed=0, auto_class=AutoModelForCausalLM):
    model_type, values = CONFIGS[name]
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto_class.from_config(AutoConfig.for_model(model_type, **_BASE | values)).eval()
        for key, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(0, (1 if "embed" in key else 1.5) / parameter.shape[1] ** 0.5)
            else:
                parameter.normal_(1 if key.endswith("weight") else 0, 0.2)
    if model.can_generate():
        model.generation_config = GenerationConfig(pad_token_id=PAD, eos_token_id=EOS, bos_token_id=0)
    return model


def saved(label, write):
    """A folder that `write` has filled, once for all the ranks of a test run."""
    folder = Path(os.environ["TEST_CHECKPOINTS"], label)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            write(folder)
    return str(folder)


def save(model, folder, **kwargs):
    """In a job, stock saves on rank 0 alone and waits for the others."""
    with patch("torch.distributed.is_initialized", return_value=False):
        model.save_pretrained(folder, **kwargs)


def checkpoint(name, seed=0):
    return saved(f"{name}-{seed}", lambda folder: save(build(name, seed), folder, max_shard_size="150KB"))


@cache
def stock(name):
    return AutoModelForCausalLM.from_pretrained(checkpoint(name), ds_plugin=False).to(DEVICE)


def load(path, tp_size, fast=True, timeout=60, **kwargs):
    return AutoModelForCausalLM.from_pretrained(path, ds_plugin=DSPlugin(tp_size, fast=fast, timeout=timeout), **kwargs)


@cache
def sharded(name, tp_size, fast=True):
    """Shared between tests: don't alter it."""
    return load(checkpoint(name), tp_size, fast)


def prompts(*lengths, seed=0):
    """A left-padded batch."""
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": ids.masked_fill(~mask, PAD).to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def assert_equal(ours, theirs):
    assert ours.shape == theirs.shape and torch.equal(ours, theirs), f"\n{ours}\n{theirs}"


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)


def assert_generates_as_stock(model, oracle, seed=0, **kwargs):
    torch.manual_seed(seed)
    ours = model.generate(**kwargs)
    torch.manual_seed(seed)
    assert_equal(ours, oracle.generate(**kwargs | {"synced_gpus": False}))
    return ours


def cache_of(output):
    return next(value for value in output.values() if hasattr(value, "layers"))


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0, equal_nan=True)
