"""The second node gets its files only once the test creates the file named by the second argument."""

import os
import sys
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, modeling_utils

from hf_dsplugin import local_shard
from hf_dsplugin.distributed import waiting
from tests.scripts import report

name, gate = sys.argv[1:]
resolve = modeling_utils._get_resolved_checkpoint_files
files = []


def download(*args, **kwargs):
    while os.environ["GROUP_RANK"] == "1" and not os.path.exists(gate):
        with tempfile.TemporaryFile() as part:
            part.write(bytes(1 << 20))
        time.sleep(0.05)
    found = resolve(*args, **kwargs)
    files.extend(found[0])
    return found


waiting.LOG_AFTER_SECONDS = 2
modeling_utils._get_resolved_checkpoint_files = download
model = AutoModelForCausalLM.from_pretrained(name)
tokens = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8)
report(files=files, tokens=tokens.tolist(), rows=len(local_shard(model.model.layers[0].mlp.up_proj.weight)))
