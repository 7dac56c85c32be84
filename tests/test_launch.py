"""Scripts under the real launchers, from start-up to exit. Starting is slow, so each job shows several things."""

import ast
import os
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_dsplugin import DSPlugin
from tests.jobs import EXAMPLES, ROOT, Job, accelerate, chat_model, stock_answer, tokenizer, torchrun
from tests.models import DEVICE, checkpoint, stock
from tests.ranks import free_port

SCRIPTS = ROOT / "tests" / "scripts"
LAUNCH_FILE = EXAMPLES / "ds_infer.yaml"


def tokens_of(model):
    return model.generate(torch.tensor([[5, 6, 7]], device=DEVICE), max_new_tokens=8).tolist()


def assert_silent(job):
    assert [line for line in job.messages if "ranks share" not in line] == []


@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_example_answers_and_exits_cleanly(tp_size):
    before = set(os.listdir("/dev/shm"))
    launcher = accelerate(LAUNCH_FILE) if tp_size > 1 else []
    with Job(*launcher, EXAMPLES / "generate.py", chat_model()) as job:
        job.succeed()
        layout, answer = job.out.splitlines()
        assert layout.startswith(f"tp_size={tp_size},")
        assert answer == stock_answer("What is the capital of France?", 40)
        assert job.err.count("Loading weights:   0%") == 1
        assert_silent(job)
    assert set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_launch_file_applies_without_an_argument(tmp_path, ranks):
    text = LAUNCH_FILE.read_text().replace("role: dsplugin", "role: dsplugin:quantization=int8")
    if ranks == 1:
        text = text.replace("MULTI_GPU", "'NO'").replace(": 2", ": 1")
    (tmp_path / "ds_infer.yaml").write_text(text)
    path = checkpoint("llama")
    with Job(*accelerate(tmp_path / "ds_infer.yaml"), SCRIPTS / "no_argument.py", path) as job:
        job.succeed()
        reports = job.reports()
    whole = {"plugin": False, "dtype": "torch.float32", "rows": 90, "tokens": tokens_of(stock("llama"))}
    quantized = AutoModelForCausalLM.from_pretrained(path, ds_plugin=DSPlugin(quantization="int8"))
    split = {"plugin": True, "dtype": "torch.int8", "rows": 90 // ranks, "tokens": tokens_of(quantized)}
    assert reports == [{"rank": rank, "default": split, "opted_out": whole} for rank in range(ranks)]


@pytest.fixture(scope="module")
def counted():
    with Job(*torchrun(), SCRIPTS / "identical_requests.py", chat_model(), PYTHONHASHSEED="random") as job:
        job.finish()
        yield job


def test_a_process_group_that_the_user_starts_and_destroys(counted):
    counted.succeed()
    assert [report["different"] for report in counted.reports()] == [2, 2]
    assert_silent(counted)


@pytest.mark.parametrize("call", ["plain", "sampled", "processor", "criterion", "stop_strings", "set of words"])
def test_identical_requests_are_computed_once(counted, call):
    assert [report["identical"][call] for report in counted.reports()] == [1, 1]


def test_the_example_with_different_prompts():
    example = EXAMPLES / "different_prompts.py"
    with Job(*torchrun(), example, chat_model("opt")) as job:
        job.succeed()
        printed = job.out.splitlines()
    batches = ast.literal_eval(re.search(r"^PROMPTS = (.*?^\])", example.read_text(), re.M | re.S)[1])
    words, expected = tokenizer(), []
    for rank, batch in enumerate(batches[:2]):
        output = stock("opt").generate(**words(batch, padding=True, return_tensors="pt").to(DEVICE), max_length=150)
        expected += [f"rank {rank}: {text!r}" for text in words.batch_decode(output, skip_special_tokens=True)]
    assert sorted(printed) == sorted(expected)


@pytest.mark.parametrize("state", ["generating", "idle"])
def test_ctrl_c_ends_everything(state):
    with Job(*accelerate(LAUNCH_FILE), SCRIPTS / "unfinished.py", chat_model(ends=False), state) as job:
        job.until(lambda: job.out)
        job.press_ctrl_c()
        assert job.finish(within=10) != 0


def test_a_rank_that_exits_early_is_named():
    with Job(*torchrun(), SCRIPTS / "unfinished.py", chat_model(ends=False), "rank 1 leaves") as job:
        assert job.finish() != 0
        assert "RankError: Rank 1 has exited" in job.err


def test_a_misspelt_interface_is_named():
    with Job(*torchrun(), EXAMPLES / "generate.py", chat_model(), GLOO_SOCKET_IFNAME="absent9") as job:
        assert job.finish() != 0
        assert "RankError" in job.err  # apart from its message, as the ranks' tracebacks interleave
        assert re.search("Rank . can't start its process group: .*absent9", job.err)


def hub_cache(home, repository, folder):
    entry, commit = home / "hub" / f"models--{repository.replace('/', '--')}", "0" * 40
    shutil.copytree(folder, entry / "snapshots" / commit)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(commit)
    return {"HF_HOME": home, "HF_HUB_CACHE": home / "hub"}


def test_a_fast_node_waits_for_a_slow_one_and_says_so(tmp_path):
    port, gate = free_port(), tmp_path / "downloaded"

    def node(number):
        launcher = [*accelerate(LAUNCH_FILE, port), "--num_machines", 2, "--machine_rank", number]
        script = ["--main_process_ip", "127.0.0.1", SCRIPTS / "slow_node.py", "test/tiny", gate]
        return Job(*launcher, *script, **hub_cache(tmp_path / f"node{number}", "test/tiny", checkpoint("llama")))

    with node(0) as fast, node(1) as slow:
        fast.until(lambda: re.search(r"Rank 0 has waited \d+ s for rank 1 \(still working\)", fast.err))
        gate.touch()
        for number, job in enumerate([fast, slow]):
            job.succeed()
            [report] = job.reports()
            assert (report["rank"], report["rows"], report["tokens"]) == (number, 45, tokens_of(stock("llama")))
            assert report["files"] and all(f"/node{number}/hub/" in file for file in report["files"])
        assert "Loading weights" in fast.err and "Loading weights" not in slow.err
