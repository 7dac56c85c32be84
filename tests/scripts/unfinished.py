"""Jobs that don't reach their end. Each rank reports once it is under way."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM

from hf_dsplugin import DSPlugin
from tests.scripts import report

path, state = sys.argv[1:]
plugin = DSPlugin(tp_size=2)
model = AutoModelForCausalLM.from_pretrained(path, ds_plugin=plugin)
prompt = torch.tensor([[5, 6, 7]])


def announce(ids, scores):
    if ids.shape[1] == 10:
        report()
    return scores


def idle():
    model.generate(prompt, max_new_tokens=10, logits_processor=[announce])
    time.sleep(600)


if state == "idle":
    plugin.run_on_main(idle)
elif state == "generating" or plugin.is_main_process:
    model.generate(prompt, max_new_tokens=10**6, logits_processor=[announce])
