"""Every wait for another rank lasts while that rank makes progress, and ends in an error that names it when not."""

import itertools
import logging.handlers
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, pipeline

from hf_dsplugin import DSPlugin
from hf_dsplugin.distributed import waiting
from hf_dsplugin.errors import RankError, UnsupportedError
from hf_dsplugin.integrations import load as load_module
from hf_dsplugin.integrations import saving
from tests.jobs import chat_model, stock_answer
from tests.models import DEVICE, ON_GPU, assert_equal, assert_generates_as_stock, checkpoint, load, prompts, stock
from tests.ranks import DEADLINE, Ranks, on_ranks
from tests.training import loaded, plugin_for, samples, trainer_for

BRIEFLY = {"max_new_tokens": 2, "do_sample": False}
TIMEOUT = 3  # that a rank at work must outlast


def block(*_, **__):
    threading.Event().wait()


def spin(*_):
    """As a rank does in NCCL's barrier."""
    while True:
        pass


def stuck_after(count, how=block):
    calls = itertools.count()
    return [lambda ids, scores: how() if next(calls) == count else scores]


# Each of these sets up a job in which rank 1 gets stuck, and gives the call that waits for it.


def lazy_pipeline_left_early(rank, folder):
    pipe = pipeline("text-generation", chat_model(), ds_plugin=DSPlugin(2))
    pipe("ab", **BRIEFLY)
    if rank:
        return lambda: spin(next(pipe((text for text in ["ab", "cd"]), **BRIEFLY)))
    return lambda: pipe("ab", **BRIEFLY)


def finished_zero3_rank(rank, folder):
    model = loaded("llama", DSPlugin(1, zero_stage=3))
    model.generate(**prompts(3), **BRIEFLY)
    call = {"min_new_tokens": 9, "max_new_tokens": 9, "logits_processor": stuck_after(5)} if rank else BRIEFLY
    return lambda: model.generate(**prompts(3), **call)


def split_pipeline(rank, folder):
    pipe = pipeline("text-generation", chat_model(), ds_plugin=DSPlugin(1))
    return lambda: pipe(["ab", "cd"], split=True, logits_processor=stuck_after(0) * rank, **BRIEFLY)


def stalled_download(rank, folder):
    load(checkpoint("llama"), 2)
    if rank:
        load_module.list_tensors = block
    return lambda: loaded("llama", DSPlugin(2))


def stalled_save(rank, folder):
    model = loaded("llama", DSPlugin(2))
    if rank:
        saving._save_together = block
    return lambda: model.save_pretrained(folder)


def barrier(rank, folder):
    accelerator = Accelerator(ds_plugin=DSPlugin(1))
    return block if rank else accelerator.wait_for_everyone


def barrier_of_a_library(rank, folder):
    Accelerator(ds_plugin=DSPlugin(1))
    return block if rank else PartialState().wait_for_everyone


def main_process_first(rank, folder):
    arguments = trainer_for(loaded("llama", plugin := DSPlugin(2)), plugin, folder).args

    def prepare_data():
        with arguments.main_process_first():
            pass

    return block if rank else prepare_data


def start_of_an_epoch(rank, folder):
    loader = Accelerator(ds_plugin=DSPlugin(1)).prepare(DataLoader(range(8), shuffle=True))
    return block if rank else lambda: list(loader)


def trainers_log(rank, folder):
    plugin = DSPlugin(2)
    trainer = trainer_for(loaded("llama", plugin), plugin, folder, max_steps=1)
    trainer.store_flos = block if rank else trainer.store_flos
    return trainer.train


def waiting_for_each_other(rank, folder):
    model = loaded("llama", plugin := DSPlugin(2))
    accelerator = Accelerator(ds_plugin=plugin)
    return (lambda: model(**prompts(3))) if rank else accelerator.wait_for_everyone


def hung_transport(rank, folder):
    channel = DSPlugin().world().channel

    def wait():
        with channel.call(DSPlugin().settings.timeout):
            channel.wait_until(lambda: False)

    return wait


def making_the_process_group(rank, folder):
    if rank:
        dist.init_process_group = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
    return DSPlugin().world


def _wait_for_a_stuck_rank(rank, situation, folder):
    call = situation(rank, folder)
    if rank:
        call()
    logging.getLogger("hf_dsplugin").addHandler(log := logging.handlers.BufferingHandler(1000))
    waiting.asked_timeout, waiting.LOG_AFTER_SECONDS = 1.5, 0.5
    with pytest.raises(RankError, match=r"Rank 0 gave up on rank 1 .*at timeout=1.5 s"):
        call()
    assert any(re.search("has waited .* for rank 1", record.msg) for record in log.buffer)


@pytest.mark.parametrize(
    "situation",
    [
        pytest.param(lazy_pipeline_left_early, marks=pytest.mark.gpu),
        pytest.param(finished_zero3_rank, marks=pytest.mark.gpu),
        split_pipeline,
        stalled_download,
        stalled_save,
        barrier,
        barrier_of_a_library,
        main_process_first,
        start_of_an_epoch,
        trainers_log,
        waiting_for_each_other,
        hung_transport,
        making_the_process_group,
    ],
)
def test_a_stuck_rank_is_logged_and_then_given_up(situation, tmp_path):
    with Ranks(2) as ranks:
        ranks.start(_wait_for_a_stuck_rank, situation=situation, folder=tmp_path)
        ranks.results([0])


def _hang_in_cuda(rank):
    """Both ranks count a collective, but only rank 0 launches it, and then reads its result."""
    group = load(checkpoint("llama"), 2).ds_engine.group
    with group.call(60):
        group.meet(None)
    waiting.LOG_AFTER_SECONDS = 0.5
    with pytest.raises(RankError, match="in a collective that does not finish"), group.call(60 if rank else 1.5):
        if rank:
            group.count_collective()
            block()
        group.all_reduce(torch.ones(4, device=DEVICE)).tolist()


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="NCCL needs a GPU")
def test_a_rank_that_a_hung_collective_holds_in_cuda_is_freed():
    with Ranks(2) as ranks:
        ranks.start(_hang_in_cuda)
        ranks.results([0])


@on_ranks(3)
def test_a_rank_at_work_is_waited_for_even_through_another(rank, tmp_path):
    """Rank 2 waits for rank 1, which waits for rank 0, whose child process is writing a file."""
    world = DSPlugin().world()
    pairs = [world._open_channel(f"pair{low}", (low, low + 1)) for low in (0, 1) if rank - low in (0, 1)]
    with world.channel.call(60):
        pass
    if rank == 0:
        write = f"import time\nfor _ in range({TIMEOUT * 17}): open('part', 'wb').write(bytes(1 << 20)); time.sleep(.1)"
        subprocess.run([sys.executable, "-c", write], cwd=tmp_path, check=True)
    for pair in pairs:
        with pair.call(TIMEOUT, waiting.Patience.WORK):
            assert pair.share(rank) == list(pair.ranks)


@on_ranks(2)
def test_a_replica_that_generates_for_longer_than_the_timeout_is_waited_for(rank):
    pipe = pipeline("text-generation", chat_model(ends=False), ds_plugin=DSPlugin(1, fast=False))
    slowly = [lambda ids, scores: time.sleep(rank * TIMEOUT / 12) or scores]
    with patch.object(waiting, "asked_timeout", TIMEOUT if rank == 0 else None):
        results = pipe(["ab", "cd"], split=True, max_new_tokens=20, do_sample=False, logits_processor=slowly)
    expected = [text + stock_answer(text, 20, chat=False, eos_token_id=None) for text in ("ab", "cd")]
    assert [result[0]["generated_text"] for result in results] == expected


@on_ranks(2)
def test_the_idle_ranks_of_run_on_main_outlast_the_timeout(rank):
    model = loaded("llama", plugin := DSPlugin(2))
    with patch.object(waiting, "asked_timeout", TIMEOUT if rank else None):
        tokens = plugin.run_on_main(lambda: time.sleep(1.5 * TIMEOUT) or model.generate(**prompts(3), **BRIEFLY))
    if rank == 0:
        assert_equal(tokens, stock("llama").generate(**prompts(3), **BRIEFLY, synced_gpus=False))


@on_ranks(2)
def test_a_thread_gives_up_on_another_that_is_stuck_in_a_call(rank):
    channel = DSPlugin().world().channel

    def call():
        with channel.call(1):
            pass

    with channel.call(60), pytest.raises(RankError, match="gave up on a call on another of its threads"):
        waiting.in_background(call).result(DEADLINE)


def in_a_fork(function):
    """The function's result, or its error."""
    ours, theirs = multiprocessing.Pipe()
    if not (pid := os.fork()):
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send(error)
        finally:
            os._exit(0)
    try:
        assert ours.poll(DEADLINE / 2), "The forked process hangs."
        return ours.recv()
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


@pytest.mark.skipif(ON_GPU, reason="A forked process can't use CUDA")
@on_ranks(2)
def test_a_forked_worker_is_refused_a_shared_model_and_may_call_a_whole_one(rank):
    expected = stock("llama").generate(**prompts(3), **BRIEFLY, synced_gpus=False).tolist()
    for settings, is_shared in [
        ({"tp_size": 2}, True),
        ({"tp_size": 1, "zero_stage": 3}, True),
        ({"tp_size": 1}, False),
        ({"tp_size": 1, "offload": "disk"}, False),
    ]:
        model = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin=DSPlugin(**settings))
        result = in_a_fork(lambda model=model: model.generate(**prompts(3), **BRIEFLY).tolist())
        assert isinstance(result, UnsupportedError) and "forked" in str(result) if is_shared else result == expected
        assert_generates_as_stock(model, stock("llama"), **prompts(4 + rank), **BRIEFLY)


@on_ranks(2)
def test_training_runs_nothing_on_the_default_process_group(rank, tmp_path):
    plugin = plugin_for(1)
    options = {"max_steps": 2, "save_steps": 1, "save_strategy": "steps", "eval_strategy": "steps"}
    options |= {"load_best_model_at_end": True}
    trainer = trainer_for(loaded("llama", plugin), plugin, tmp_path, extra={"eval_dataset": samples(4)}, **options)
    refuse = {"side_effect": AssertionError("It has no deadline of ours.")}
    with patch.multiple(
        dist, **{name: Mock(**refuse) for name in ("all_gather", "all_reduce", "barrier", "broadcast")}
    ):
        trainer.train()
    assert trainer.state.best_model_checkpoint and trainer.state.total_flos > 0
