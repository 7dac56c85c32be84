"""Whatever goes wrong on one rank, the others hear of it by name, soon, and the next call is right."""

import ctypes
import logging
import os
import random
import signal
import threading
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.distributed import waiting
from hf_dsplugin.distributed.backends import Nccl
from tests.callables import Boom, Explode, Favour, Recorder, StopAt
from tests.models import (
    DEVICE,
    ON_GPU,
    assert_close,
    assert_generates_as_stock,
    checkpoint,
    load,
    prompts,
    sharded,
    stock,
)
from tests.ranks import Ranks, on_ranks

ENDLESS = {"max_new_tokens": 8000, "eos_token_id": None}


def assert_next_call_is_right(model, rank, family="llama"):
    assert_generates_as_stock(model, stock(family), **prompts(4 + rank, seed=rank), max_new_tokens=5)


def assert_fails(action, error, cause, within=5):
    started = time.monotonic()
    with pytest.raises(error, match=cause):
        action()
    assert time.monotonic() - started < within


@pytest.mark.gpu
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("kind", ["processor", "criterion", "streamer"])
@pytest.mark.parametrize("nodes", [1, 2])
@on_ranks(2)
def test_a_callable_raises(rank, nodes, kind, beams):
    if kind == "streamer" and beams > 1:
        beams = 1  # stock has no streamer for beams
    model = sharded("llama", 2)
    assert_next_call_is_right(model, rank)
    own = Explode(3, kind).as_kwargs() if rank == 1 else {}
    call = {**prompts(4), "max_new_tokens": 12, "min_new_tokens": 12, "num_beams": beams}
    error, cause = (Boom, "planted") if rank == 1 else (DSPluginError, "Rank 1 failed with Boom: planted")
    assert_fails(lambda: model.generate(**call, **own), error, cause)
    assert_next_call_is_right(model, rank)


@pytest.mark.gpu
@pytest.mark.parametrize(("world", "nodes"), [(3, 1), (3, 3)])
@on_ranks()
def test_out_of_memory_in_mid_forward(rank, world, nodes):
    model = sharded("opt", 3)
    assert_next_call_is_right(model, rank, "opt")
    for culprit, call in enumerate(
        [lambda: model(**prompts(4)), lambda: model.generate(**prompts(4), max_new_tokens=9)]
    ):
        layer = model.model.decoder.layers[1].fc1
        failure = {"side_effect": torch.OutOfMemoryError("no room")} if rank == culprit else {"wraps": layer.forward}
        error, cause = (
            (torch.OutOfMemoryError, "no room") if rank == culprit else (DSPluginError, f"Rank {culprit}.*no room")
        )
        with patch.object(layer, "forward", **failure):
            assert_fails(call, error, cause)
        assert_next_call_is_right(model, rank, "opt")


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="NCCL needs a GPU")
@on_ranks(2)
def test_nccl_hears_of_a_fault_before_it_is_closed(rank):
    """torch's watchdog would answer by sleeping a minute for each pending collective, and the close would wait."""
    model, close = sharded("opt", 2), Nccl.close
    assert_next_call_is_right(model, rank, "opt")

    def fail(*_):
        time.sleep(0.5)  # until the peer has queued the rest of its forward
        raise Boom("planted")

    def close_late(transport):
        time.sleep(1)
        close(transport)

    layer = model.model.decoder.layers[1].fc1
    with patch.object(Nccl, "close", close_late) if rank else layer.register_forward_pre_hook(fail):
        assert_fails(lambda: model(**prompts(4)), DSPluginError if rank else Boom, "planted")
    assert "dsplugin-close" not in [thread.name for thread in threading.enumerate()]
    assert_next_call_is_right(model, rank, "opt")


@pytest.mark.gpu
@on_ranks(2)
def test_bad_requests(rank):
    llama, opt = sharded("llama", 2), sharded("opt", 2)
    assert_next_call_is_right(llama, rank)
    good, bad = prompts(3)["input_ids"], torch.tensor([[5, 211, 7]], device=DEVICE)
    no_scores = [lambda ids, scores: scores - torch.inf] if rank else []
    for call, cause in [
        (lambda: llama.generate(bad if rank else good, max_new_tokens=3), "Token id 211"),
        (lambda: llama(-bad if rank else good), "Token id -211"),
        (lambda: llama.generate(good.float() if rank else good, max_new_tokens=3), "must be integers"),
        (lambda: llama.generate(good, max_new_tokens=3, do_sample=True, logits_processor=no_scores), "Can't sample"),
        (
            lambda: opt.generate(prompts(159)["input_ids"] if rank else good, max_new_tokens=9, eos_token_id=None),
            "max_position",
        ),
    ]:
        assert_fails(call, DSPluginError, cause)
        assert_next_call_is_right(llama, rank)
    with pytest.raises(ValueError, match="no_such_setting"):  # where all make the mistake, all get stock's error
        llama.generate(good, no_such_setting=1)


def _warnings():
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("hf_dsplugin").addHandler(handler)
    return records


def _impatient_model(timeout):
    model = load(checkpoint("llama"), 2)
    model.generate(**prompts(3), max_new_tokens=3)
    model.ds_engine.timeout = timeout  # only now: a test machine may be slow to load and compile
    return model


@pytest.mark.parametrize("comes_late", [True, False])
@on_ranks(2)
def test_an_absent_rank(rank, comes_late):
    model, warnings = _impatient_model(2), _warnings()
    if rank == 0:
        with patch.object(waiting, "LOG_AFTER_SECONDS", 1):
            assert_fails(lambda: model.generate(**prompts(3), max_new_tokens=2), DSPluginError, "rank 1.*run_on_main")
        assert "has waited 1 s for rank 1" in warnings[0]
    dist.barrier()
    if rank == 1 and comes_late:
        assert_fails(lambda: model.generate(**prompts(3), max_new_tokens=2), DSPluginError, "gave up on rank 1")
    dist.barrier()
    assert_next_call_is_right(model, rank)
    assert_next_call_is_right(model, rank)


def _freeze(rank):
    model = _impatient_model(3)

    def freeze(input_ids, scores):
        if input_ids.shape[1] == 6:
            os.kill(os.getpid(), signal.SIGSTOP)
        return scores

    call = {**prompts(3), **ENDLESS, "logits_processor": [freeze] * rank}
    assert_fails(lambda: model.generate(**call), DSPluginError, r"rank 1 \(not responding\)", within=12)


def _recover(rank):
    assert_next_call_is_right(sharded("llama", 2), rank)


@pytest.mark.gpu
def test_a_frozen_rank_is_named_and_may_come_back():
    with Ranks(2) as ranks:
        ranks.start(_freeze)
        ranks.results([0])
        os.kill(ranks.processes[1].pid, signal.SIGCONT)
        ranks.results([1])
        ranks.run(_recover)


def _die(rank, beams):
    model = sharded("llama", 2)
    assert_next_call_is_right(model, rank)

    def die(input_ids, scores):
        return os.kill(os.getpid(), signal.SIGKILL) if input_ids.shape[1] == 6 and os.environ["RANK"] == "1" else scores

    call = {**prompts(3), **ENDLESS, "num_beams": beams, "logits_processor": [die]}
    assert_fails(lambda: model.generate(**call), DSPluginError, "Rank 1 died", within=10)
    assert_fails(lambda: model(**prompts(3)), DSPluginError, "Rank 1 died", within=1)


@pytest.mark.gpu
@pytest.mark.parametrize(("nodes", "beams"), [(1, 1), (2, 2)])
def test_a_dead_rank(nodes, beams):
    with Ranks(2, nodes) as ranks:
        ranks.start(_die, beams=beams)
        ranks.results([0])
        ranks.pipes[0].send(None)
        ranks.processes[0].join(15)
        assert ranks.processes[0].exitcode == 0


def _main_dies(rank):
    sharded("llama", 2)
    assert_fails(lambda: DSPlugin(2).run_on_main(lambda: os._exit(1)), DSPluginError, "Rank 0 died", within=10)


def test_idle_ranks_hear_of_the_main_ranks_death():
    with Ranks(2) as ranks:
        ranks.start(_main_dies)
        ranks.results([1])


def _load_alone(rank):
    if rank == 0:
        assert_fails(lambda: load(checkpoint("llama"), 2, timeout=2), DSPluginError, "gave up on rank 1", within=10)


def test_a_rank_that_never_loads():
    with Ranks(2) as ranks:
        ranks.run(_load_alone)


def _random_request(random):
    lengths = [random.randint(1, 9) for _ in range(random.randint(1, 3))]
    call = prompts(*lengths, seed=random.randrange(1000))
    if random.random() < 0.15:
        return "forward", call
    call |= random.choice(
        [{"max_new_tokens": random.randint(1, 8)}, {"max_length": max(lengths) + random.randint(1, 6)}]
    )
    return "generate", call | random.choice(
        [
            {},
            {},
            {"do_sample": True, "top_k": 8},
            {"num_beams": 2},
            {"use_cache": False},
            {"repetition_penalty": 1.4},
            {"eos_token_id": list(range(50))},
            {"logits_processor": [Favour(random.randrange(9))]},
            {"stopping_criteria": [StopAt(max(lengths) + 2)]},
            {"streamer": Recorder()},
        ]
    )


@pytest.mark.parametrize(("world", "nodes", "rounds"), [(3, 1, 500), (2, 2, 100)])
@on_ranks()
def test_soak(rank, world, nodes, rounds):
    """Every rank draws the whole script, so it knows whether a round has a planted fault."""
    script, models, answered = random.Random(0), {family: sharded(family, world) for family in ("llama", "opt")}, 0
    for index in range(rounds):
        seeds = [script.choice([index, script.randrange(1 << 30)]) for _ in range(world)]  # some ranks agree
        family = [script.choice(["llama", "llama", "llama", "opt"]) for _ in range(world)][rank]
        method, call = _random_request(random.Random(seeds[rank]))
        culprit = script.randrange(world) if script.random() < 0.2 else None
        fault = script.choice(["processor", "criterion", "streamer", "token", "setting", "layer"])
        after = script.randrange(3)

        hook = None
        if rank == culprit and fault == "layer":
            bomb = Explode(after)
            hook = models[family].lm_head.register_forward_pre_hook(lambda *_, bomb=bomb: bomb.put())
        elif rank == culprit and (fault == "token" or method == "forward"):
            call["input_ids"][0, -1] = 5000
        elif rank == culprit:
            call |= {"max_new_tokens": -1} if fault == "setting" else Explode(after, fault).as_kwargs()
        try:
            torch.manual_seed(index)
            ours = getattr(models[family], method)(**call)
        except Exception as error:
            assert culprit is not None, f"round {index} failed with no fault: {error!r}"
            names_it = f"Rank {culprit} failed" in str(error) or "Token id 5000" in str(error)
            assert rank == culprit or (isinstance(error, DSPluginError) and names_it), repr(error)
            continue
        finally:
            if hook:
                hook.remove()
        if rank == culprit and method == "generate" and fault != "layer":  # the call ended before the fault came
            call |= Explode(99, fault).as_kwargs()
        torch.manual_seed(index)
        theirs = getattr(stock(family), method)(**call)
        if method == "forward":
            ours, theirs = (output.logits[call["attention_mask"].bool()] for output in (ours, theirs))
        assert_close(ours, theirs)
        answered += 1
    assert 0.7 * rounds < answered < 0.95 * rounds


@on_ranks(2)
def test_a_message_has_left_before_its_sender_goes_on(rank, tmp_path):
    """Some CUDA calls wait for the peer's collective with the interpreter locked, which stops every other thread."""
    channel, answer = DSPlugin().world().channel, tmp_path / "answer"
    wait = f"timeout 10 sh -c 'until [ -e {answer} ]; do sleep 0.01; done'".encode()
    with_the_lock_held = ctypes.PyDLL(None).system
    with channel.call(60):
        time.sleep(0.2 * rank)  # so that it has no message to wait for
        channel.share(None)
        if rank:
            assert with_the_lock_held(wait) == 0
        else:
            answer.touch()
