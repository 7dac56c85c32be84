"""A transport that hangs, crashes or corrupts is found out in child processes, and the job takes the next one."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.distributed import preflight, trial
from hf_dsplugin.distributed.backends import Gloo, Nccl
from hf_dsplugin.distributed.probe import Probe
from hf_dsplugin.distributed.routes import GLOO
from hf_dsplugin.distributed.trial import Outcome, Party, Seat, try_route
from tests.models import DEVICE, ON_GPU, assert_generates_as_stock, checkpoint, load, prompts, stock
from tests.ranks import Ranks, on_ranks
from tests.transports import nccl_that

TWO_CPUS = Party([Seat(0, "cpu"), Seat(1, "cpu")], 2)


def children():
    return [child for child in psutil.Process().children() if "probe import main" in " ".join(child.cmdline())]


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ("hangs", "all_reduce of 8 bytes hung for 1 s"),
        ("crashes", "all_reduce of 8 bytes crashed on rank 1 (Segmentation fault)"),
        ("corrupts", "all_gather of 8 bytes gave wrong values on rank 1 (1 of 8)"),
    ],
)
def test_a_fault_is_named_and_leaves_no_process(fault, failure):
    with patch.dict(trial.DEADLINES, {"a collective": 1} if fault == "hangs" else {}):
        assert try_route(nccl_that(fault)[0], TWO_CPUS) == Outcome("NCCL", failure)
    assert not children()


def test_every_collective_of_the_transports_is_checked():
    offered = {name for kind in (Gloo, Nccl) for name in vars(kind) if not name.startswith("_")} - {"close"}
    channel = type("Channel", (), {"rank": 0, "ranks": (0, 1)})
    transport = type("Transport", (), {"_backend": None})
    assert set(Probe(GLOO, channel, transport, torch.device("cpu")).collectives) == offered | {"send/recv"}


class Messages(logging.Handler):
    def __enter__(self):
        self.lines = []
        logging.getLogger("hf_dsplugin").addHandler(self)
        return self.lines

    def __exit__(self, *_):
        logging.getLogger("hf_dsplugin").removeHandler(self)

    def emit(self, record):
        if record.getMessage().startswith("Preflight"):
            self.lines.append(record.getMessage())


def a_job_on(rank, fault, home):
    """Gives the route that it took, its setting, and what was said."""
    os.environ[preflight.SWITCH] = "Always"
    routes = nccl_that(fault, can_capture=ON_GPU)
    with patch.object(preflight, "routes_for", lambda _: routes), patch.object(preflight.hub, "HF_HOME", home):
        with Messages() as said:
            model = load(checkpoint("llama"), 2)
        assert not children()
        assert_generates_as_stock(model, stock("llama"), **prompts(4 + rank, seed=rank), max_new_tokens=5)
        total = torch.ones(1 << 18, device=DEVICE)
        dist.all_reduce(total)  # the default process group follows
        assert total.eq(2).all()
        assert Accelerator(ds_plugin=DSPlugin(1)).gather(total + rank).unique().tolist() == [2, 3]

        world, setting = DSPlugin().world(), os.environ.pop("NCCL_P2P_DISABLE", None)
        with patch.object(preflight, "try_route", side_effect=AssertionError), Messages() as repeated:
            assert choose(world, own_group=False) == world.route
        assert repeated == said
    assert model.ds_engine.group.can_capture == (ON_GPU and world.route != GLOO)
    return world.route.name, setting, said


def choose(world, own_group):
    with (
        world.channel.call(60),
        patch.object(dist, "get_backend_config", return_value="cuda:nccl" if own_group else "cpu:gloo"),
    ):
        return preflight.choose_route(world.party(), world.nodes)


@pytest.mark.gpu
def test_nccl_that_fails_only_on_large_messages_gives_way_to_gloo(tmp_path):
    with Ranks(2) as ranks:
        first, second = ranks.run(a_job_on, fault="fails_when_large", home=tmp_path)
    assert second == ("gloo", None, []) and first[:2] == second[:2]
    [message] = first[2]
    assert "all_reduce of 512 KiB failed on rank 1" in message and "NCCL without peer-to-peer" in message
    assert f"All ranks use gloo instead: {GLOO.cost}. Cure: " in message


@pytest.mark.gpu
def test_faulty_peer_to_peer_is_switched_off_on_both_nodes(tmp_path):
    with Ranks(2, nodes=2) as ranks:
        first, second = ranks.run(a_job_on, fault="corrupts_peer_to_peer", home=tmp_path)
    assert second == ("NCCL without peer-to-peer", "1", []) and first[:2] == second[:2]
    [message] = first[2]
    assert "With NCCL, all_reduce of 8 bytes gave wrong values on rank 1" in message and "IOMMU" in message


class Bench:
    """`choose_route` on real ranks, with the trials' outcomes given."""

    def __init__(self, home):
        self.home, self.world = home, DSPlugin(timeout=60).world()

    def choose(self, *failing, untried=False, own_group=False, **environment):
        self.tried = []

        def outcome(route, party):
            self.tried.append(route.name)
            return Outcome(route.name, "it broke", untried) if route.name in failing else Outcome(route.name)

        with (
            patch.object(preflight, "routes_for", lambda _: nccl_that("hangs")),
            patch.object(preflight, "try_route", outcome),
            patch.object(preflight.hub, "HF_HOME", self.home),
            patch.dict(os.environ, environment),
            Messages() as self.said,
        ):
            name = choose(self.world, own_group).name
            self.setting = os.environ.get("NCCL_P2P_DISABLE")
        return name

    def records(self):
        return list(Path(self.home).rglob("*.json"))


@on_ranks(2)
def test_a_pass_is_remembered_for_the_same_versions_and_settings(rank, tmp_path):
    bench = Bench(tmp_path / str(rank))  # nodes have homes of their own
    assert (bench.choose(), bench.tried, bench.said) == ("NCCL", ["NCCL"], [])
    with patch.object(psutil, "boot_time", return_value=2e10):
        assert (bench.choose(NCCL_DEBUG="INFO"), bench.tried) == ("NCCL", [])
    if rank == 1:
        bench.records()[0].write_text('{"route": "NC')
    assert (bench.choose(), bench.tried) == ("NCCL", ["NCCL"])
    with patch.object(torch, "__version__", "9.9" if rank else torch.__version__):
        assert (bench.choose(), bench.tried) == ("NCCL", ["NCCL"])
    assert (bench.choose(**{"NCCL_PROTO": "LL"} if rank else {}), bench.tried) == ("NCCL", ["NCCL"])
    assert (bench.choose(), bench.tried) == ("NCCL", [])

    bench.home = bench.records()[0]  # a file, so nothing can be written under it
    assert [(bench.choose(), bench.tried) for _ in range(2)] == 2 * [("NCCL", ["NCCL"])]


@on_ranks(2)
def test_a_fallback_is_remembered_until_a_reboot_or_doctor(rank, tmp_path):
    bench = Bench(tmp_path / str(rank))
    assert bench.choose("NCCL") == bench.choose() == "NCCL without peer-to-peer" and bench.tried == []
    with patch.object(psutil, "boot_time", return_value=2e10):
        assert bench.choose("NCCL", "NCCL without peer-to-peer") == "gloo"
    with patch.object(preflight.hub, "HF_HOME", bench.home):
        preflight.forget()
    assert bench.choose() == "NCCL"


@pytest.mark.parametrize("where", ["environment", "file"])
@on_ranks(2)
def test_the_users_own_settings_stand(rank, tmp_path, where):
    (file := tmp_path / f"{rank}.conf").write_bytes(b"\xef\xbb\xbfNCCL_P2P_LEVEL=SYS\r\n")
    own = {"NCCL_P2P_DISABLE": "0"} if where == "environment" else {"NCCL_CONF_FILE": str(file)}
    bench = Bench(tmp_path)
    assert (bench.choose("NCCL", **own if rank else {}), bench.tried) == ("gloo", ["NCCL", "gloo"])
    assert bench.setting == (own.get("NCCL_P2P_DISABLE") if rank else None)
    assert rank or "was left as it is" in bench.said[0]


@on_ranks(2)
def test_a_setting_that_would_come_too_late_is_not_relied_on(rank, tmp_path):
    bench = Bench(tmp_path)
    assert (bench.choose("NCCL", own_group=True), bench.setting) == ("gloo", None)
    assert rank or ("your own process group" in bench.said[0] and "set NCCL_P2P_DISABLE=1" in bench.said[0])


@on_ranks(2)
def test_with_no_route_every_rank_raises(rank, tmp_path):
    bench = Bench(tmp_path)
    with pytest.raises(DSPluginError, match=r"and with gloo, it broke\. No way between the ranks works\. Cure: "):
        bench.choose("NCCL", "NCCL without peer-to-peer", "gloo")
    assert not bench.records()


@on_ranks(2)
def test_a_check_that_cannot_run_does_not_stop_the_job(rank, tmp_path):
    bench = Bench(tmp_path)
    assert (bench.choose("NCCL", untried=True), bench.tried, bench.records()) == ("NCCL", ["NCCL"], [])
    assert rank or "NCCL could not be checked" in bench.said[0]


def test_a_child_that_cannot_get_its_device_proves_nothing():
    outcome = try_route(GLOO, replace(TWO_CPUS, seats=[Seat(0, "cuda:99")], size=1))
    assert outcome.untried and outcome.failure.startswith("starting failed on rank 0")


@pytest.mark.parametrize(
    ("mode", "gpus", "wanted"), [("", 2, True), ("", 1, False), (" OFF", 2, False), ("always", 0, True)]
)
def test_when_it_runs(monkeypatch, mode, gpus, wanted):
    monkeypatch.setenv(preflight.SWITCH, mode)
    assert preflight.is_wanted(gpus) == wanted
    monkeypatch.setenv(preflight.SWITCH, "0")
    with pytest.raises(DSPluginError, match="must be auto, always or off"):
        preflight.is_wanted(gpus)
