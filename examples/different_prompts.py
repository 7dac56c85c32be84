"""Each rank brings its own prompts, of its own lengths, and gets its own answers.

torchrun --nproc-per-node 2 examples/different_prompts.py [MODEL] [TP_SIZE]
"""

import sys

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_dsplugin import DSPlugin

PROMPTS = [
    ["Tensor parallelism is", "The quickest way to learn a language is to"],
    ["Once upon a time, in a village at the foot of a very tall mountain, there lived", "Bread"],
    ["The weather today", "A good cup of coffee needs"],
    ["In the year 1815,", "My favourite book is about a"],
]

name = sys.argv[1] if len(sys.argv) > 1 else "facebook/opt-1.3b"
plugin = DSPlugin(tp_size=int(sys.argv[2]) if len(sys.argv) > 2 else 2)
model = AutoModelForCausalLM.from_pretrained(name, ds_plugin=plugin)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")

rank = dist.get_rank() if dist.is_initialized() else 0
inputs = tokenizer(PROMPTS[rank % len(PROMPTS)], padding=True, return_tensors="pt").to(model.device)
output = model.generate(**inputs, max_length=150, synced_gpus=True)
if dist.is_initialized():
    dist.barrier()

lines = [f"rank {rank}: {text!r}\n" for text in tokenizer.batch_decode(output, skip_special_tokens=True)]
print("".join(lines), end="", flush=True)
