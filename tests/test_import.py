"""The import does no harm: not to a program that ignores it, nor on a release that lacks one of the names it uses."""

import json
import sys
import threading
from unittest.mock import patch

import pytest
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.integrations import weights
from tests.jobs import ROOT, Job, chat_model
from tests.models import ON_GPU, checkpoint
from tests.ranks import Ranks

# A release that renames one of these changes its own callers too, so these are names that stock can do without here.
REFUSED_WITHOUT = {
    "transformers.generation.utils.GenerationMixin._assisted_decoding": {
        "generate",
        "pipeline",
        "Accelerator",
        "Trainer",
        "PEFT",
    },
    "transformers.trainer.Trainer._save_rng_state": {"Trainer"},
    "transformers.pipelines.pt_utils.KeyDataset": {"pipeline"},
    "accelerate.checkpointing.load_accelerator_state": {"Accelerator"},
    "peft.utils.other.prepare_model_for_kbit_training": {"PEFT"},
}

_UNCHANGED = """
import logging, os, random, threading, warnings
import accelerate, peft, torch, transformers.pipelines, transformers.trainer

def state():
    return [
        dict(os.environ), threading.active_count(), random.getstate(), torch.get_rng_state().tolist(),
        torch.cuda.is_initialized(), torch.distributed.is_initialized(), torch.get_num_threads(),
        list(logging.root.handlers), list(warnings.filters), set(torch.serialization.get_safe_globals()),
        dict(accelerate.PartialState._shared_state),
    ]

before = state()
import hf_dsplugin
assert state() == before, [pair for pair in zip(before, state()) if pair[0] != pair[1]]
"""


def test_the_import_leaves_the_process_as_it_was():
    with Job("-c", _UNCHANGED, SLURM_STEP_NUM_TASKS=2, SLURM_PROCID=1, SLURM_LOCALID=1, SLURM_NNODES=1) as job:
        job.succeed()


@pytest.mark.skipif(ON_GPU, reason="The script forks")
def test_without_a_private_name_stock_works_and_the_feature_names_the_library():
    with Job(ROOT / "tests" / "scripts" / "without_a_name.py", chat_model(), *REFUSED_WITHOUT) as job:
        job.succeed()
        found = {name: refused for line in job.out.splitlines() for name, refused in json.loads(line).items()}
    assert {name: set(refused) for name, refused in found.items()} == REFUSED_WITHOUT
    for name, refused in found.items():
        library, attribute = name.partition(".")[0], name.rpartition(".")[2]
        assert all(f"tested with {library} " in message and attribute in message for message in refused.values())


def test_a_private_name_that_is_missed_during_a_load_names_the_library():
    def renamed(model, *_):
        return model._renamed

    ours = type(renamed)(renamed.__code__, vars(weights))
    for function, error, cause in [
        (ours, DSPluginError, "tested with transformers"),
        (renamed, AttributeError, "_ren"),
    ]:
        with patch("hf_dsplugin.integrations.load.mark_loaded", function), pytest.raises(error, match=cause):
            AutoModelForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin=DSPlugin())


def _threads_that_import_bitsandbytes(rank, config):
    threads = set()

    class Watcher:
        def find_spec(self, name, *_):
            if name.startswith("bitsandbytes."):
                threads.add(threading.current_thread().name)

    sys.meta_path.insert(0, Watcher())
    AutoModelForCausalLM.from_pretrained(checkpoint("blocks"), ds_plugin=DSPlugin(), quantization_config=config)
    return threads


@pytest.mark.parametrize("bits", [4, 8])
def test_no_loading_thread_imports_bitsandbytes(bits):
    """One that did could use a submodule while another was still registering the operators."""
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    with Ranks(1) as ranks:
        assert ranks.run(_threads_that_import_bitsandbytes, config=config)[0] <= {"MainThread"}
