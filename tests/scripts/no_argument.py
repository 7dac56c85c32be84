"""Leaves everything to the launch file. Imports the plugin after Transformers."""

import sys

import torch
from transformers import AutoModelForCausalLM

import hf_dsplugin
from tests.scripts import report


def describe(model):
    return {
        "plugin": hf_dsplugin.why_not_fast(model, torch.tensor([[5]])) is None,
        "dtype": str(model.model.layers[0].mlp.up_proj.weight.dtype),
        "rows": len(hf_dsplugin.local_shard(model.model.layers[0].mlp.up_proj.weight)),
        "tokens": model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8).tolist(),
    }


report(
    default=describe(AutoModelForCausalLM.from_pretrained(sys.argv[1])),
    opted_out=describe(AutoModelForCausalLM.from_pretrained(sys.argv[1], ds_plugin=False)),
)
