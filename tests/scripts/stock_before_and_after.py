"""Uses all four classes without the plugin, before and after importing it; then with it, through the same names."""

import json
import os
import sys
import tempfile

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, pipeline

path = sys.argv[1]
data = [{"input_ids": torch.arange(5) + n, "labels": torch.arange(5) + n} for n in range(3, 10)]


def use(**plugin):
    def trainer(kind):
        options = {"max_steps": 2, "per_device_train_batch_size": 2, "save_strategy": "no", "disable_tqdm": True}
        options |= {"use_cpu": not torch.cuda.is_available(), "predict_with_generate": True, "log_level": "error"}
        arguments = Seq2SeqTrainingArguments(tempfile.gettempdir(), **options)
        made = kind(AutoModelForCausalLM.from_pretrained(path, **plugin), arguments, train_dataset=data, **plugin)
        made.callback_handler.callbacks.pop()  # the one that prints
        return made

    trained = trainer(Trainer)
    accelerator = Accelerator(**plugin)
    pipe = pipeline("text-generation", path, **plugin)
    return {
        "loss": trained.train().training_loss,
        "wrapper": type(trained.model_wrapped).__name__,
        "generated": trainer(Seq2SeqTrainer).predict(data, max_new_tokens=2).predictions.tolist(),
        "gathered": accelerator.gather(torch.tensor([1], device=accelerator.device)).tolist(),
        "loader": type(accelerator.prepare(torch.utils.data.DataLoader(data))).__name__,
        "text": pipe("Hello", do_sample=False, max_new_tokens=3),
        "weights": pipe.model.get_memory_footprint(),
    }


before = use()
assert "hf_dsplugin" not in sys.modules
from hf_dsplugin import DSPlugin  # noqa: E402

results = {"before": before, "after": use(), "with": use(ds_plugin=DSPlugin(tp_size=2))}
os.write(1, json.dumps({"rank": int(os.environ["RANK"]), **results}).encode() + b"\n")
