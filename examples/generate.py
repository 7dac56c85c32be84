"""Splits a model as the launch file says, and answers a question.

accelerate launch --config_file examples/ds_infer.yaml examples/generate.py [MODEL]
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_dsplugin import DSPlugin

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
plugin = DSPlugin()  # takes the launch file's settings; under plain `python` it is one rank
model = AutoModelForCausalLM.from_pretrained(name, ds_plugin=plugin)
tokenizer = AutoTokenizer.from_pretrained(name)

messages = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=40)

if plugin.is_main_process:
    print(f"tp_size={plugin.tp_size}, {model.get_memory_footprint() / 2**20:.0f} MiB on this rank")
    print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
