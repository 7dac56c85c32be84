"""The examples of pipeline, Accelerator and Trainer, and lm-evaluation-harness on a sharded model."""

import ast
import contextlib
import io
import runpy
import sys
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from tests.jobs import EXAMPLES, Job, accelerate, chat_model, stock_answer, tokenizer
from tests.models import SMOLLM, build, save, saved, stock
from tests.ranks import on_ranks
from tests.training import forget_accelerate, in_one_process, loaded, plugin_for, shared_folder


def printed_by(example, *arguments):
    forget_accelerate()
    with patch.object(sys, "argv", [example, *map(str, arguments)]), contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    return out.getvalue().splitlines()


@on_ranks(2)
def test_the_pipeline_example(rank):
    answers = [stock_answer(f"What is the capital of {land}?", 20) for land in ("France", "Peru", "Kenya")]
    assert printed_by("pipeline_split.py", chat_model()) == ([] if rank else answers)


@on_ranks(2)
def test_the_accelerator_example(rank):
    to = shared_folder()
    losses = [float(line.split()[1]) for line in printed_by("accelerator_loop.py", chat_model(), to)]
    assert rank or (len(losses) == 4 and losses[-1] < losses[0])
    assert not torch.equal(loaded(str(to), False).model.norm.weight, stock("llama").model.norm.weight)


@on_ranks(2)
def test_the_seq2seq_example(rank):
    def write(folder):
        save(build("t5", auto_class=AutoModelForSeq2SeqLM), folder)
        tokenizer().save_pretrained(folder)

    def translate(model, words, text):
        inputs = words(text, return_tensors="pt").to(model.device)
        return words.decode(model.generate(**inputs, max_new_tokens=12)[0], skip_special_tokens=True)

    path = saved("t5-with-words", write)
    model = loaded(path, False, AutoModelForSeq2SeqLM)
    expected = [translate(model, tokenizer(), f"Translate to German: I have {n} books.") for n in range(2, 9)]
    assert printed_by("seq2seq_predict.py", path)[-7:] == ([] if rank else expected)


def test_the_trainer_example_with_only_a_launch_file(tmp_path):
    with Job(*accelerate(EXAMPLES / "ds_infer.yaml"), EXAMPLES / "trainer_lora.py", chat_model(), tmp_path) as job:
        job.succeed()
        logs = [ast.literal_eval(line) for line in job.out.splitlines() if line.startswith("{'loss'")]
    assert [float(entry["epoch"]) for entry in logs] == [0.5, 1]  # two ranks of one replica share each batch
    assert float(logs[1]["loss"]) < float(logs[0]["loss"])
    model = PeftModel.from_pretrained(loaded(chat_model(), False), tmp_path)
    assert model.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.abs().min() > 0


@pytest.mark.skipif(not find_spec("lm_eval"), reason="lm-evaluation-harness is not installed")
@pytest.mark.parametrize(("tp_size", "stage", "on_main"), [(2, 0, False), (1, 3, True)])
@on_ranks(2)
def test_the_harness_gives_the_scores_of_one_process(rank, tp_size, stage, on_main):
    scores = runpy.run_path(str(EXAMPLES / "harness.py"))["scores"]
    name = chat_model() if stage else SMOLLM

    def run(plugin):
        model, words = loaded_by_name(name, plugin), AutoTokenizer.from_pretrained(name)
        return plugin.run_on_main(lambda: scores(model, words)) if plugin and on_main else scores(model, words)

    expected = in_one_process(f"harness-{stage}", lambda folder: run(False))
    ours = run(plugin_for(tp_size, stage))
    assert len(expected) == 4 and (stage or expected["choose acc,none"] > 0.5)
    if rank == 0:
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=0)


def loaded_by_name(name, plugin):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, ds_plugin=plugin)
