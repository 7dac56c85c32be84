"""Tiny models with each trait that the fused decoder knows, and a view of its passes."""

import contextlib
from functools import cache
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_dsplugin.fast.cache import KVCache
from hf_dsplugin.fast.fused import FusedStepper
from tests.models import CONFIGS, DEVICE, EOS, PAD, VOCABULARY, checkpoint, load

_SMALL = {"intermediate_size": 90, "num_key_value_heads": 2}
_GEMMA = _SMALL | {"head_dim": 24, "sliding_window": 6, "query_pre_attn_scalar": 10, "tie_word_embeddings": False}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.4, 1.6, 1.8, 2.0],
    "long_factor": [3.0] * 6,
}
FAMILIES = {
    "plain-gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0}),  # older releases run SDPA, without it
    "capped-gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "window-phi3": ("phi3", _SMALL | {"sliding_window": 6}),
    "long-phi3": ("phi3", _SMALL | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 400}),
}
CONFIGS.update(FAMILIES)


@cache
def both(family, tp_size, dtype=torch.float32):
    """Ours, and stock in fp32. Shared between tests: don't alter them."""
    path, attention = checkpoint(family), {"attn_implementation": "eager" if family == "capped-gemma2" else None}
    oracle = AutoModelForCausalLM.from_pretrained(path, ds_plugin=False, **attention).to(DEVICE)
    return load(path, tp_size, dtype=dtype, **attention), oracle


@cache
def tokenizer():
    """Token n is the word "wn". Stop strings need a tokenizer that knows "abcdef"."""
    words = Tokenizer(models.WordLevel({f"w{n}" if n else "abcdef": n for n in range(VOCABULARY)}, "abcdef"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece(cleanup=False)
    specials = {"pad_token": f"w{PAD}", "eos_token": f"w{EOS}", "split_special_tokens": True}
    return PreTrainedTokenizerFast(tokenizer_object=words, padding_side="left", **specials)


@contextlib.contextmanager
def passes(least_layers=1):
    """Gives a list of the fused decoder's passes, in a graph or not: for each, how many tokens each row brings."""
    sizes, table, step = [], KVCache.table, FusedStepper.step

    def on_table(cache, runs, tokens):
        if len(cache.layers) >= least_layers:
            sizes.append([run.end - run.start for run in runs])
        return table(cache, runs, tokens)

    def on_step(stepper, tokens):
        count, logits = len(sizes), step(stepper, tokens)
        if len(stepper._cache.layers) >= least_layers:
            sizes[count:] = [[1] * len(tokens)]  # a replay needs no new table
        return logits

    with patch.object(KVCache, "table", on_table), patch.object(FusedStepper, "step", on_step):
        yield sizes
