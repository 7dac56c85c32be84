"""Counts the rows that are computed, in a process group of the user's own. Imports the plugin first."""

from hf_dsplugin import DSPlugin

# isort: split
import sys

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.callables import StopAt
from tests.fused_families import passes
from tests.scripts import report

dist.init_process_group("gloo")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], ds_plugin=DSPlugin(tp_size=2))
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])


def most_rows(prompt="Hello", **settings):
    with passes() as sizes:
        model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6, **settings)
    return max(map(len, sizes))


most_rows()  # the first call also checks the fast path, on rows of its own
banned = {"alpha", "beta", "gamma", "delta", "epsilon", "zeta"}  # each process iterates over it in another order
identical = {
    "plain": most_rows(),
    "sampled": most_rows(do_sample=True, top_k=5),
    "processor": most_rows(logits_processor=[lambda ids, scores: scores * 2]),
    "criterion": most_rows(stopping_criteria=[StopAt(9)]),
    "stop_strings": most_rows(stop_strings=["w99", "ab", "the end"], tokenizer=tokenizer),
    "set of words": most_rows(logits_processor=[lambda ids, scores: scores * len(banned)]),
}
report(identical=identical, different=most_rows(f"Rank {dist.get_rank()}"))
dist.barrier()
dist.destroy_process_group()
