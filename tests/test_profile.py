"""`profile`, on real ranks with delays planted, and on made-up timelines of GPUs, where the answers are exact."""

import contextlib
import gzip
import json
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.generation import BaseStreamer

from hf_dsplugin import DSPlugin, DSPluginError, local_shard, profile, why_not_fast
from hf_dsplugin.distributed.timeline import Mark, Meeting, Traffic
from hf_dsplugin.profiling.accounting import PARTS, Spent, account
from hf_dsplugin.profiling.advice import advise
from hf_dsplugin.profiling.report import ModelFacts, RankProfile
from hf_dsplugin.profiling.work import Work
from tests.commands import refusal, run, words
from tests.jobs import Job
from tests.models import ON_GPU, assert_equal, checkpoint, load, prompts, sharded, stock
from tests.ranks import on_ranks

STEPS, DELAY = 5, 0.1
CALL = {"max_new_tokens": STEPS + 1, "eos_token_id": None}


class Slow(BaseStreamer):
    def put(self, value):
        if ON_GPU:  # the next step is under way already, and would hide a part of the delay
            torch.cuda.synchronize()
        time.sleep(DELAY * (value.ndim == 1))  # for each token, and not for the prompt

    def end(self):
        pass


def total(entry, part):
    return sum(getattr(spent, part) for spent in entry.phases.values())


@pytest.mark.gpu
@pytest.mark.parametrize(("fast", "nodes"), [(True, 1), (False, 2)])
@on_ranks(2)
def test_a_slowed_rank_shows_as_the_others_waiting(rank, fast, nodes):
    model, planted = sharded("llama", 2, fast), (STEPS + 1) * DELAY
    model.generate(**prompts(6), **CALL)
    with profile(show=False) as usual:
        model.generate(**prompts(6), **CALL)
    with profile(show=False) as slowed:
        started = time.perf_counter()
        model.generate(**prompts(6), **CALL, streamer=Slow() if rank else None)
        wall = time.perf_counter() - started

    assert sum(total(slowed.ranks[rank], part) for part in PARTS) == pytest.approx(wall, rel=0.1)
    waiter, sleeper = slowed.ranks
    assert total(waiter, "waiting") > 0.7 * planted < total(sleeper, "host")
    for before, after in zip(usual.ranks, slowed.ranks, strict=True):
        assert total(after, "transfer") < total(before, "transfer") + planted / 3 and total(after, "compute") > 0
    assert waiter.own_forward != fast
    if not waiter.shares_gpu:
        assert slowed.advice[0].startswith("The others wait for rank 1") and "host is slower" in slowed.advice[0]


@contextlib.contextmanager
def watching(model, delay=0):
    """The bytes of each collective that reaches the transport, which those replayed by a CUDA graph don't."""
    transport, sizes = model.ds_engine.group.transport, []

    def watched(sound, whole, *others):
        sound(whole, *others)
        sizes.append(whole.nbytes)
        time.sleep(delay)

    names = ("all_reduce", "all_gather")
    with patch.multiple(transport, **{name: partial(watched, getattr(transport, name)) for name in names}):
        yield sizes


@pytest.mark.skipif(ON_GPU, reason="a delay on the host is no part of a kernel")
@on_ranks(2)
def test_a_slow_link_shows_as_transfer(rank):
    model = sharded("llama", 2)
    model.generate(**prompts(6), **CALL)
    with watching(model, delay=0.01) as sizes, profile(show=False) as report:
        model.generate(**prompts(6), **CALL)
    assert all(total(entry, "transfer") >= len(sizes) * 0.01 for entry in report.ranks)
    assert any(line.startswith("Transfers take") for line in report.advice)


@pytest.mark.gpu
@pytest.mark.parametrize("fast", [True, False])
@on_ranks(2)
def test_collectives_and_bytes_are_counted(rank, tmp_path, fast):
    model, batch = sharded("llama", 2, fast), prompts(6, 4, 5)
    model.generate(**batch, **CALL)
    with watching(model) as sizes, profile(tmp_path / "trace.json", show=False) as report:
        output = model.generate(**batch, **CALL)
        assert (why_not_fast(model, **batch) is None) == fast
    assert_equal(output, stock("llama").generate(**batch, **CALL))
    assert "__call__" not in vars(PreTrainedModel)

    own = report.ranks[rank]
    assert (own.phases["decode"].forwards, own.phases["decode"].rows) == (STEPS, 3 * STEPS)
    assert own.model.step_bytes == sum(local_shard(parameter).nbytes for parameter in model.parameters())
    assert own.decoding["collectives_per_token"] >= 5 and own.decoding["bytes_per_token"] > 5 * 72 * 4  # the sums
    if ON_GPU:
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        kernels = [event for event in events if event["name"].startswith("nccl") and event["pid"] == rank + 1]
        assert total(own, "collectives") == len(kernels)
    else:
        assert (total(own, "collectives"), total(own, "collective_bytes")) == (len(sizes), sum(sizes))


@pytest.mark.gpu
@on_ranks(2)
def test_a_load_and_a_service_and_their_trace(rank, tmp_path):
    with profile(tmp_path / "trace.JSON.GZ", show=False) as report:
        model = load(checkpoint("llama"), 2)
        DSPlugin().run_on_main(lambda: model.generate(**prompts(6), **CALL, num_beams=2))
    for entry in report.ranks:
        assert entry.phases.keys() == {"load", "prefill", "decode", "other"}
        steps = entry.phases["decode"].forwards  # on a GPU, a model's first graph runs twice beside its own step
        assert STEPS <= steps <= STEPS + 2 * ON_GPU and entry.phases["decode"].rows == 2 * steps
    events = json.loads(gzip.decompress((tmp_path / "trace.JSON.GZ").read_bytes()))["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == ["rank 0", "rank 1"]
    slices = [event for event in events if event["ph"] == "X" and event["pid"] == rank + 1]
    assert {"load", "prefill", "decode", "waiting"} < {event["name"] for event in slices}
    assert all(one["tid"] != two["tid"] or one["ts"] + one["dur"] <= two["ts"] for one, two in pairwise(slices))
    decoding = sum(event["dur"] for event in slices if event["name"] == "decode") / 1e6
    assert decoding == pytest.approx(report.ranks[rank].phases["decode"].wall, rel=1e-3)


@on_ranks(2)
def test_zero3_moves_the_weights_for_every_token(rank):
    plugin = DSPlugin(1, zero_stage=3, max_memory="1.2MiB")
    model = AutoModelForCausalLM.from_pretrained(checkpoint("deep"), ds_plugin=plugin)
    with profile(show=False) as report:
        model.generate(**prompts(6), **CALL)
    own = report.ranks[rank]
    assert own.model.paged and not any("replicas" in line for line in report.advice)
    assert own.decoding["bytes_per_token"] > own.model.step_bytes / 2


@on_ranks(2)
def test_errors_reach_every_rank(rank, tmp_path):
    with pytest.raises(ZeroDivisionError if rank else DSPluginError, match="division by zero"), profile():
        _ = 1 / (1 - rank)
    with pytest.raises(DSPluginError, match="can't be written"), profile(tmp_path / "absent" / "trace.json"):
        pytest.fail("The block ran.")
    with profile(show=False) as report, pytest.raises(DSPluginError, match="inside another"), profile():
        pass
    with pytest.raises(DSPluginError, match="around run_on_main"):
        DSPlugin().run_on_main(profile().__enter__)
    assert [entry.decoding for entry in report.ranks] == [None, None]
    assert not any("first call" in line for line in report.advice) and report.advice


MS = 10**6


def gpu_rank(late):
    """A prefill, then one replay of a graph with two all-reduces. The host runs far ahead. Times are in ms."""
    kernels = [
        (1, 10, "gemm", "compute", 0.5),
        (11 + late, 14 + late, "gemv", "compute", 2.2 + (8 + late) * bool(late)),
        (14 + late, 22, "ncclDevKernel_AllReduce", "collective", 2.2 + (8 + late) * bool(late)),
        (22, 25, "gemv", "compute", 2.2 + (8 + late) * bool(late)),
        (23, 26, "Memcpy HtoD", "copy", 2.2 + (8 + late) * bool(late)),
        (26, 27, "ncclDevKernel_AllReduce", "collective", 2.2 + (8 + late) * bool(late)),
    ]
    work = [
        Work(start * MS, end * MS, name, kind, int(launched * MS), 7) for start, end, name, kind, launched in kernels
    ]
    marks = [Mark(0, "prefill", 1), Mark(2 * MS, "decode", 1), Mark(30 * MS, "other", 0)]
    replay = work[1].launched - 1000
    return marks, [Meeting(replay, replay + 1, "graph", "tp/1/1", Traffic(2, 16384))], work


def test_the_time_of_gpus_is_divided_by_their_kernels():
    offers = []
    for late in (0, 6):
        account(*gpu_rank(late), True, lambda own: offers.append(own) or [own])
    early, late = (account(*gpu_rank(late), True, lambda _: offers).spent for late in (0, 6))
    assert vars(early["prefill"]) == pytest.approx(vars(Spent(0.010, 0.009, 0, 0, 0.001, 1, 1)))
    assert vars(early["decode"]) == pytest.approx(vars(Spent(0.020, 0.006, 0.004, 0.006, 0.004, 1, 1, 2, 16384)))
    assert vars(late["decode"]) == pytest.approx(vars(Spent(0.020, 0.006, 0.004, 0, 0.010, 1, 1, 2, 16384)))


def four_a40s(compute, transfer, host, own_forward=False, **model):
    """Llama-2-7B, for a second of decoding."""
    facts = ModelFacts(4, 3_400_000_000, 3_300_000_000, 400_000_000, 46 * 10**9, False, False)
    steps = int(150 * compute)
    spent = Spent(1, compute, transfer, 0, host, steps, steps, 67 * steps, 67 * steps * 8192)
    return [
        RankProfile(rank, True, False, {"decode": spent}, 696e9, own_forward, replace(facts, **model))
        for rank in range(4)
    ]


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (
            four_a40s(0.25, 0.71, 0.04),
            [
                "Transfers take 71% of decoding. A step has 67 collectives",
                "one card: 4 replicas (tp_size=1) would give about 3.8",
            ],
        ),
        (
            four_a40s(0.25, 0.71, 0.04, capacity=8 * 10**9),
            ["is normal", "2 cards: 2 replicas (tp_size=2) would give about 1.6"],
        ),
        (four_a40s(0.25, 0.71, 0.04, capacity=4 * 10**9), ["is normal"]),
        (four_a40s(0.25, 0.71, 0.04, paged=True), ["Weights that don't fit"]),
        (four_a40s(0.3, 0, 0.7, own_forward=True, capacity=1), ["why_not_fast"]),
        (four_a40s(0.95, 0.04, 0.01), ["67% of the memory's bandwidth", "replicas would gain little"]),
        (four_a40s(0.7, 0.2, 0.1, capacity=1), ["Computation takes 70%"]),
    ],
)
def test_advice(ranks, expected):
    advice = advise(ranks)
    assert len(advice) == len(expected) and all(part in line for part, line in zip(expected, advice, strict=True))


def test_replicas_do_not_cure_a_slow_host():
    slow, *others = four_a40s(0.05, 0.05, 0.9)
    waiting = {"decode": replace(slow.phases["decode"], waiting=0.9, host=0)}
    advice = advise([slow, *(replace(rank, phases=waiting) for rank in others)])
    assert "a single request would take about 1.1 times as long" in advice[-1]


@pytest.mark.gpu
def test_the_command_starts_its_ranks(tmp_path):
    command = ["profile", checkpoint("llama"), "--tp-size", 2, "--batch-size", 2, "--new-tokens", 6, "--json"]
    with Job("-m", "hf_dsplugin.cli", *command, "--trace", tmp_path / "trace.json") as job:
        job.succeed()
        report = json.loads(job.out)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"] and report["advice"]
    for entry in report["ranks"]:
        assert entry["phases"].keys() == {"load", "warm-up", "prefill", "decode", "other"}
        assert entry["phases"]["decode"]["rows"] == 10 and entry["decoding"]["collectives_per_token"] >= 5
        assert 0 < entry["decoding"]["bandwidth_share"] < 1


def test_the_command_shows_a_chart_and_ends_in_advice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output = run("profile", checkpoint("gpt2"), "--prompt-tokens", 8, "--new-tokens", 4)
    [trace] = tmp_path.iterdir()
    assert status == 0 and max(map(len, output.splitlines())) <= 80 and trace.name in words(output)
    assert [line.split()[0] for line in output.splitlines()[:5]] == ["phase", "load", "warm-up", "prefill", "decode"]
    assert "of decoding" in words(output.rpartition("\n\n")[2])


@pytest.mark.gpu
def test_the_steps_of_a_graphed_forward_are_counted():
    model, steps = load(checkpoint("opt"), 1), 59 if ON_GPU else STEPS  # only a long call on a GPU gets a graph
    call = prompts(6) | CALL | {"max_new_tokens": steps + 1}
    model.generate(**call)
    with profile(show=False) as report:
        model.generate(**call)
    assert report.ranks[0].phases["decode"].forwards == steps


def test_the_command_refuses_before_it_starts_ranks(tmp_path):
    assert "make 160, and the model takes 64" in refusal("profile", checkpoint("gpt2"))
    assert "must divide --ranks 3" in refusal("profile", checkpoint("llama"), "--tp-size", 2, "--ranks", 3)
    assert "can't be written" in refusal("profile", checkpoint("llama"), "--tp-size", 2, "--trace", tmp_path)


def test_torchs_own_profiler_is_not_disturbed():
    with torch.profiler.profile(), pytest.raises(DSPluginError, match="inside torch's profiler"), profile():
        pass
