"""In a fork for each name given, deletes it from its library, imports the plugin, and tries each feature."""

import json
import os
import pkgutil
import sys
import tempfile

import peft
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, TrainingArguments, pipeline
from transformers.trainer import Trainer

path, *names = sys.argv[1:]


def features(folder, **plugin):
    def model():
        return AutoModelForCausalLM.from_pretrained(path, **plugin)

    return {
        "generate": lambda: (own := model()).generate(torch.tensor([[5]], device=own.device), max_new_tokens=2),
        "pipeline": lambda: pipeline("text-generation", path, **plugin)("a", max_new_tokens=2),
        "Accelerator": lambda: Accelerator(**plugin).save_state(folder),
        "Trainer": lambda: Trainer(model(), TrainingArguments(folder), **plugin),
        "PEFT": lambda: peft.get_peft_model(model(), peft.LoraConfig(target_modules=["q_proj"])),
    }


def attempt(name):
    owner, _, attribute = name.rpartition(".")
    delattr(pkgutil.resolve_name(owner), attribute)
    from hf_dsplugin import DSPlugin, DSPluginError

    refused = {}
    with tempfile.TemporaryDirectory() as folder:
        for use in features(folder).values():
            use()
        for feature in features(folder):
            try:
                features(folder, ds_plugin=DSPlugin())[feature]()
            except DSPluginError as error:
                refused[feature] = str(error)
    return refused


for name in names:
    if not (pid := os.fork()):
        print(json.dumps({name: attempt(name)}), flush=True)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
