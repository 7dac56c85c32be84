"""Trains in a loop of your own, with the weights, gradients and optimizer state partitioned.

torchrun --nproc-per-node 2 examples/accelerator_loop.py [MODEL] [FOLDER]
"""

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from hf_dsplugin import DSPlugin

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
folder = sys.argv[2] if len(sys.argv) > 2 else "trained"
plugin = DSPlugin(zero_stage=3)
accelerator = Accelerator(ds_plugin=plugin)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, ds_plugin=plugin).train()
tokenizer = AutoTokenizer.from_pretrained(name)

data = [tokenizer(f"Twice {number} is {2 * number}.") for number in range(32)]
loader = DataLoader(data, batch_size=4, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-4), loader)

for batch in loader:
    loss = model(**batch).loss
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"loss {accelerator.reduce(loss, 'mean'):.3f}")

accelerator.save_state(folder)  # on every rank
