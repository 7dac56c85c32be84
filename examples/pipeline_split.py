"""Answers a list of questions, divided among the replicas.

torchrun --nproc-per-node 2 examples/pipeline_split.py [MODEL]
"""

import sys

from transformers import pipeline

from hf_dsplugin import DSPlugin

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
plugin = DSPlugin()
pipe = pipeline("text-generation", model=name, ds_plugin=plugin)

chats = [[{"role": "user", "content": f"What is the capital of {land}?"}] for land in ("France", "Peru", "Kenya")]
results = pipe(chats, split=True, do_sample=False, max_new_tokens=20)  # every rank gets all three

if plugin.is_main_process:
    for (result,) in results:
        print(result["generated_text"][-1]["content"])
