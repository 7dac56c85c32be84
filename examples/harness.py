"""Scores a sharded model with lm-evaluation-harness, on three small tasks that need no download.

pip install lm_eval
accelerate launch --config_file examples/ds_infer.yaml examples/harness.py [MODEL]
"""

import json
import sys

from datasets import Dataset
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_dsplugin import DSPlugin

CAPITALS = {"France": "Paris", "Peru": "Lima", "Kenya": "Nairobi", "Australia": "Canberra", "Turkey": "Ankara"}


def scores(model, tokenizer):
    rows = [{"land": land, "city": city, "label": index} for index, (land, city) in enumerate(CAPITALS.items())]
    common = {
        "custom_dataset": lambda **_: {"test": Dataset.from_list(rows)},
        "test_split": "test",
        "doc_to_text": "The capital of {{land}} is",
    }
    choosing = {"task": "choose", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    choosing |= {"doc_to_choice": list(CAPITALS.values()), "doc_to_target": "label"}
    reading = {"task": "read", "output_type": "loglikelihood", "doc_to_target": " {{city}}"}
    writing = {"task": "write", "output_type": "generate_until", "doc_to_target": " {{city}}"}
    writing |= {"generation_kwargs": {"until": [".", ","], "max_gen_toks": 4, "do_sample": False}}
    tasks = [common | task for task in (choosing, reading, writing)]
    wrapper = HFLM(model, tokenizer=tokenizer, batch_size=4)
    manager = TaskManager(include_defaults=False)
    report = simple_evaluate(wrapper, tasks=tasks, task_manager=manager, bootstrap_iters=0)  # None but on rank 0
    found = {f"{task} {key}": row[key] for task, row in (report["results"] if report else {}).items() for key in row}
    return {name: value for name, value in found.items() if isinstance(value, float)}


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    plugin = DSPlugin()
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", ds_plugin=plugin)
    # The harness sees one process, and the other ranks serve its calls.
    found = plugin.run_on_main(lambda: scores(model, AutoTokenizer.from_pretrained(name)))
    if plugin.is_main_process:
        print(json.dumps(found, indent=2))
