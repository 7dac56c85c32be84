"""The `hf-dsplugin` command. What starts ranks runs in a real process; the rest runs in this one."""

import json
import signal

import psutil
import pytest
import torch
from transformers import ViTConfig

from tests.commands import FOUR_CARDS, LLAMA_70B, run
from tests.jobs import Job, chat_model, stock_answer, tokenizer
from tests.models import checkpoint, stock


@pytest.fixture
def plan():
    def plan(*arguments, model=LLAMA_70B):
        status, output = run("plan", model, "--json", *arguments)
        return status, json.loads(output)

    return plan


def on_two_ranks(model, *arguments):
    return Job("-m", "hf_dsplugin.cli", "generate", model, "Hello", "--tp-size", 2, *arguments)


def endless():
    return on_two_ranks(chat_model(ends=False), "--max-new-tokens", 10**6)


@pytest.mark.parametrize("chat", [True, False])
def test_generate_on_one_rank(chat):
    result = run("generate", chat_model(), "Hello", "--max-new-tokens", 12, "--chat" if chat else "--no-chat")
    assert result == (0, stock_answer("Hello", 12, chat) + "\n")


def test_a_seed_repeats_a_sample():
    call = ["generate", chat_model(), "Hello", "--max-new-tokens", 12, "--temperature", 1, "--seed"]
    assert run(*call, 1) == run(*call, 1) != run(*call, 2)


def test_generate_refuses_before_it_starts_ranks(tmp_path):
    ViTConfig().save_pretrained(tmp_path / "vit")
    for arguments, cause in [
        ([tmp_path / "absent", "Hi", "--tp-size", 2], "absent does not exist"),
        (["not a model name", "Hi", "--tp-size", 2], "not a model name"),
        ([tmp_path, "Hi"], "config.json"),
        ([tmp_path / "vit", "Hi"], "not a causal language model"),
        ([chat_model(), "Hi", "--tp-size", 10], "tp_size=10 exceeds this model's 9 attention heads"),
        ([checkpoint("ctrl"), "Hi", "--tp-size", 2], "can't be split"),
        ([checkpoint("llama"), "Hi"], "tokenizer"),
        ([checkpoint("opt"), "Hi"], "tokenizer"),
        ([chat_model(), ""], "The prompt is empty"),
    ]:
        message, output = run("generate", *arguments)
        assert message.startswith("Error: ") and cause in message and not output
    assert run("generate", chat_model(), "Hi", "--tp-size", 0) == (2, "")


def test_generate_starts_its_own_ranks():
    with on_two_ranks(chat_model(), "--max-new-tokens", 30) as job:
        job.succeed()
        assert job.out == stock_answer("Hello", 30) + "\n"
        assert job.messages == [] or torch.cuda.device_count() == 1  # ranks that share a GPU say so


def test_an_error_on_the_ranks_is_printed_once(tmp_path):
    stock("llama").config.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    with on_two_ranks(tmp_path) as job:
        assert job.finish() == 1
        assert job.err.count("Error: ") == 1 and "model.safetensors" in job.err and "Traceback" not in job.err


def test_a_rank_dies_before_the_ranks_meet():
    with endless() as job:
        job.until(lambda: job.rank(1)).kill()
        assert job.finish(within=30) == 1
        assert job.messages == ["Error: Rank 1 was killed by signal 9."]


@pytest.mark.parametrize("ending", ["Ctrl-C", "kill"])
def test_text_streams_and_the_ranks_end_with_the_command(ending):
    with endless() as job:
        job.until(lambda: job.out)
        sockets = psutil.Process(job.process.pid).net_connections()
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
        if ending == "kill":
            job.process.kill()
        else:
            job.press_ctrl_c()
        assert job.finish(within=10) == (-signal.SIGKILL if ending == "kill" else 130)
        assert "Traceback" not in job.err


def test_70b_fits_four_cards_in_int8(plan):
    status, report = plan(*FOUR_CARDS, "--quantization", "INT8")
    assert (status, report["tp_size"], report["dp_size"], report["context_fits"]) == (0, 4, 1, True)
    assert [rank["node"] for rank in report["ranks"]] == [0, 0, 1, 1]
    for rank in report["ranks"]:
        assert rank["weights"] == pytest.approx(18.2e9, rel=0.005)
        assert rank["kv_cache"] == 80 * 2 * 2 * 128 * 2048 * 2
        assert rank["weights"] < rank["peak"] < rank["budget"] == 24 * 10**9
    for extra, fits in [(0, True), (1, False)]:
        context = report["longest_context"] + extra
        status, longer = plan(*FOUR_CARDS, "--quantization", "int8", "--context-length", context)
        assert (status, longer["context_fits"]) == (0, fits)


def test_70b_does_not_fit_them_in_16_bits(plan):
    status, report = plan(*FOUR_CARDS)
    assert (status, report["weights_fit"], report["longest_context"]) == (1, False, 0)
    assert "(--quantization int8) with tp_size=4" in report["advice"] and "8 ranks" in report["advice"]


def test_the_smallest_card_decides(plan):
    sizes = {cards: plan("--gpu-memory", cards, "--quantization", "nf4") for cards in ("80GB,80GB", "80GB, 24gb")}
    assert [report["tp_size"] for _, report in sizes.values()] == [1, 2]
    assert plan("--gpu-memory", "80GB,16GB", "--quantization", "nf4")[0] == 1
    for cards, budgets in [("80GB,40GB", [80, 40, 80, 40]), ("80GB,80GB,40GB,40GB", [80, 80, 40, 40])]:
        _, report = plan("--nodes", 2, "--gpus-per-node", 2, "--gpu-memory", cards)
        assert [rank["budget"] / 10**9 for rank in report["ranks"]] == budgets


def test_a_context_beyond_the_models_own_does_not_fit(plan):
    _, report = plan("--gpu-memory", "400GB", "--context-length", 200_000)
    assert (report["context_fits"], report["longest_context"]) == (False, 131072)


@pytest.mark.parametrize("family", ["llama", "ctrl"])
def test_the_default_is_this_machine(plan, family):
    status, report = plan(model=checkpoint(family))
    assert status == 0 and len(report["ranks"]) == max(1, torch.cuda.device_count())
    assert report["ranks"][0]["weights"] == sum(parameter.nbytes for parameter in stock(family).parameters())
    assert ("not counted" in " ".join(run("plan", checkpoint(family))[1].split())) == (family == "ctrl")


@pytest.mark.parametrize(
    ("quantization", "status", "row", "verdict"),
    [
        ("int8", 0, "██████████████████▒·····  16.9 GiB  160.0 MiB", "Fits. Longest context"),
        ("none", 1, "████████████████!!!!!!!!  32.9 GiB  160.0 MiB", "The weights don't fit. What would fit"),
    ],
)
def test_the_table_fits_80_columns(quantization, status, row, verdict):
    ended, output = run("plan", LLAMA_70B, *FOUR_CARDS, "--quantization", quantization)
    assert ended == status and output.count(row) == 4 and output.count("22.4 GiB") == 4 and verdict in output
    assert max(map(len, output.splitlines())) <= 80 and "…" not in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--gpu-memory lots", "'lots' is not a size"),
        ("--gpu-memory 24", "Give a unit"),
        ("--gpu-memory 0GB", "positive size"),
        ("--gpu-memory 24GB,24GB,24GB --gpus-per-node 2", "one positive size, 2"),
        ("--gpu-memory 24GB,32GB --nodes 2", "Give --gpus-per-node"),
        ("--gpu-memory 24GB --gpus-per-node 2 --tp-size 4", "--tp-size 4 must divide"),
        ("--gpu-memory 24GB --gpus-per-node 8 --nodes 1000", "at most 1024 ranks"),
        ("--gpus-per-node 99", "Give --gpu-memory"),
    ],
)
def test_plan_refuses(arguments, cause):
    message, output = run("plan", LLAMA_70B, *arguments.split())
    assert message.startswith("Error: ") and cause in message and not output


def test_zero3_and_offload_are_planned(plan):
    cards = ["--gpus-per-node", 8, "--gpu-memory", "24GB"]
    whole = 2 * 70_553_706_496
    status, report = plan(*cards, "--zero-stage", 3, "--tp-size", 1)
    assert (status, report["zero_stage"], report["dp_size"]) == (0, 3, 8)
    assert report["ranks"][0]["weights"] == pytest.approx(whole / 8, rel=1e-3)
    status, report = plan("--gpu-memory", "24GB", "--gpus-per-node", 1, "--offload", "CPU", "--max-memory", "8GiB")
    assert (status, report["ranks"][0]["weights"], report["ranks"][0]["budget"]) == (0, 0, 8 << 30)
    assert "(--offload cpu)" in plan("--gpu-memory", "24GB", "--gpus-per-node", 1)[1]["advice"]
