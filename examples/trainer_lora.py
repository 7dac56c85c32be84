"""Trains a LoRA adapter on a model in 8 bits. The launch file says how the model is split, so no call has to.

pip install peft
accelerate launch --config_file examples/ds_infer.yaml examples/trainer_lora.py [MODEL] [FOLDER]
"""

import sys

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import hf_dsplugin  # noqa: F401

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
folder = sys.argv[2] if len(sys.argv) > 2 else "adapter"
arguments = TrainingArguments(folder, per_device_train_batch_size=4, max_steps=8, learning_rate=1e-3, logging_steps=4)
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=BitsAndBytesConfig(load_in_8bit=True))
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
tokenizer = AutoTokenizer.from_pretrained(name)

data = [tokenizer(f"Twice {number} is {2 * number}.") for number in range(32)]
trainer = Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), train_dataset=data)
trainer.train()
trainer.save_model()  # on every rank; stock PEFT loads it
