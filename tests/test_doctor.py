"""`hf-dsplugin doctor`: on this machine, on faulty transports, and on the machines of public reports, as data."""

import getpass
import json
import os
import socket
import struct
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pynvml
import pytest
import torch

from hf_dsplugin.cli import doctor
from hf_dsplugin.distributed import preflight
from hf_dsplugin.distributed.diagnosis import diagnose
from hf_dsplugin.distributed.routes import GLOO
from hf_dsplugin.distributed.trial import Outcome
from hf_dsplugin.machine.builds import read_nccl_build
from hf_dsplugin.machine.findings import examine
from hf_dsplugin.machine.gpus import visible_gpus
from hf_dsplugin.machine.node import survey
from hf_dsplugin.machine.privacy import scrub
from tests.commands import run, words
from tests.jobs import Job
from tests.ranks import free_port
from tests.transports import nccl_that

RTX_5090, RTX_4090 = ("NVIDIA GeForce RTX 5090", 120, 32), ("NVIDIA GeForce RTX 4090", 89, 24)
A40, H100 = ("NVIDIA A40", 86, 45), ("NVIDIA H100", 90, 80)
# What the wheels of NCCL 2.25.1 and 2.26.2 hold, and that of 2.26.5.
BEFORE_BLACKWELL = {"machine_code": [50, 60, 61, 70, 80, 90], "ptx": [90]}
WITH_BLACKWELL = {"machine_code": [50, 60, 61, 70, 80, 90, 100, 120], "ptx": [120]}


def machine(*cards, nccl="2.26.5+cuda12.9", link="PHB", peer_to_peer=False, card=None, **changes):
    gpus = [
        {"name": name, "architecture": architecture, "memory": memory << 30, "exclusive": False, "iommu": False}
        | {"pcie_generation": 4, "pcie_lanes": 16, "pcie_max_lanes": 16}
        | {"links": [link * (peer != index) for peer in range(len(cards))]}
        | {"peer_to_peer": [peer_to_peer and peer != index for peer in range(len(cards))]}
        | (card or {})
        for index, (name, architecture, memory) in enumerate(cards)
    ]
    return {
        "versions": {"python": "3.12.3", "transformers": "5.17.0"},
        "driver": {"version": "570.148.08", "cuda": "12.8", "gpus": len(cards) or 1},
        "torch": {"version": "2.7.0+cu128", "machine_code": [75, 80, 86, 90, 100, 120], "ptx": [120]},
        "torch_cuda": "12.8",
        "nccl": {"version": nccl} | (WITH_BLACKWELL if nccl.endswith(("12.8", "12.9")) else BEFORE_BLACKWELL),
        "gpus": gpus,
        "shared_memory": 16 << 30,
        "interfaces": [{"name": "lo", "megabits": 0, "mtu": 65536}, {"name": "eth0", "megabits": 25000, "mtu": 1500}],
        "settings": {},
    } | changes


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight.hub, "HF_HOME", tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")


@pytest.mark.parametrize("cards", [(RTX_5090, RTX_5090), (RTX_5090, RTX_4090)])
@pytest.mark.parametrize(
    ("nccl", "symptom"),
    [
        ("2.25.1+cuda12.2", "more shared memory"),
        ("2.25.1+cuda12.8", "more shared memory"),
        ("2.26.2+cuda12.2", "from 512 KiB up"),
        ("2.27.5+cuda12.4", "from 512 KiB up"),
        ("2.24.3+cuda12.2", "no machine code"),
        ("2.26.5+cuda12.9", None),
        ("2.27.5+cuda12.9", None),
        ("2.31.2+cuda12.9", None),
    ],
)
def test_the_reported_builds_of_nccl(cards, nccl, symptom):
    node = machine(*cards, nccl=nccl)
    warnings = [finding for finding in examine([node]) if finding.severity != "note"]
    assert len(warnings) == bool(symptom)
    assert any(finding.topic == "mixed cards" for finding in examine([node])) == (RTX_4090 in cards)
    if symptom:
        assert symptom in warnings[0].text and "RTX 5090 (sm_120)" in warnings[0].text
        outcomes = [Outcome("NCCL", "it broke"), Outcome("NCCL without peer-to-peer", "it broke"), Outcome("gloo")]
        assert "pip install --upgrade nvidia-nccl-cu12" in diagnose(outcomes, GLOO, [node]).cure


@pytest.mark.parametrize("cards", [(RTX_4090, RTX_4090), (RTX_5090,), (H100, H100)])
def test_the_same_build_is_fine_elsewhere(cards):
    assert {finding.severity for finding in examine([machine(*cards, nccl="2.26.2+cuda12.2")])} <= {"note"}


def old_torch(*ptx):
    return {"version": "2.5.1+cu124", "machine_code": [50, 80, 86, 90], "ptx": list(ptx)}


def interfaces(*names, megabits=0):
    return [{"name": name, "megabits": megabits, "mtu": 1500} for name in names]


@pytest.mark.parametrize(
    ("nodes", "severity", "text"),
    [
        ([machine(RTX_5090, torch=old_torch())], "error", "torch 2.5.1+cu124 has no code for NVIDIA GeForce RTX 5090"),
        ([machine(RTX_5090, torch=old_torch(90))], "warning", "has only PTX"),
        ([machine(torch_cuda=None)], "error", "built without CUDA"),
        ([machine(torch_cuda="13.0")], "error", "it needs CUDA 13.0, and driver 570.148.08 runs up to 12.8"),
        ([machine()], "warning", "torch can use none."),
        ([machine(A40, A40, A40, A40, peer_to_peer=True)], "note", "over PCIe. It is normal for all-reduce"),
        ([machine(RTX_4090, RTX_4090)], "note", "without peer-to-peer"),
        ([machine(A40, A40, peer_to_peer=True, card={"iommu": True})], "note", "An IOMMU"),
        ([machine(A40, card={"pcie_lanes": 4})], "note", "GPU 0 uses 4 of its 16 PCIe lanes"),
        ([machine(("Tesla T4", 75, 16))], "note", "cuBLAS and SDPA"),
        ([machine(A40, card={"exclusive": True})], "note", "one process at a time"),
        ([machine(A40, A40, shared_memory=64 << 20)], "warning", "/dev/shm has 64 MiB free"),
        ([machine(H100, H100, link="NV", settings={"NCCL_P2P_DISABLE": "1"})], "warning", "keeps NVLink unused"),
        ([machine(A40, settings={"NCCL_SOCKET_IFNAME": "=eth"})], "warning", "matches no interface"),
        ([machine(A40, settings={"GLOO_SOCKET_IFNAME": "eth0,eth"})], "error", "names eth, which is no interface"),
        ([machine(A40), machine(A40, interfaces=interfaces("eth0", "wg0"))], "note", "Node 1: NCCL has several"),
        ([machine(A40, interfaces=interfaces("eth0", megabits=1000))] * 2, "note", "runs at 1 Gbit/s"),
        ([machine(A40), machine(A40, A40)], "warning", "the number of GPUs: 1 on node 0, 2 on node 1"),
        ([machine(A40), machine(A40, nccl="2.31.2+cuda12.9")], "warning", "NCCL: 2.26.5+cuda12.9 on node 0, 2.31.2"),
        ([machine(A40), machine(A40, settings={"NCCL_PROTO": "LL"})], "warning", "none on node 0, LL on node 1"),
    ],
)
def test_a_finding_and_its_cure(nodes, severity, text):
    [finding] = [finding for finding in examine(nodes) if text in finding.text]
    assert finding.severity == severity and finding.cure


@pytest.mark.parametrize("chosen", ["eth", "=ib0,eth0", "^docker,lo"])
def test_sound_nodes_have_no_finding(chosen):
    assert (
        examine([machine(H100, H100, link="NV", peer_to_peer=True, settings={"NCCL_SOCKET_IFNAME": chosen})] * 2) == []
    )


def test_what_a_library_was_built_for(tmp_path):
    def fat_binary(*entries):
        body = b"".join(struct.pack("<H2xIQ12xI32x", kind, 64, 10, arch) + b"\n" * 10 for kind, arch in entries)
        return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body

    strings = b"NCCL version mismatch\0NCCL version 2.26.2+cuda12.2\0"
    (tmp_path / "lib").write_bytes(strings + fat_binary((2, 80), (2, 90)) + fat_binary((2, 90), (1, 90), (2, 70))[:-60])
    assert read_nccl_build(tmp_path / "lib") == {"version": "2.26.2+cuda12.2", "machine_code": [80, 90], "ptx": [90]}


def test_the_link_matrix_of_two_bridged_pairs(monkeypatch):
    def card(index):
        return SimpleNamespace(name="NVIDIA A40", major=8, minor=6, total_memory=45 << 30, uuid=index)

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = dict.fromkeys(["GetMaxPcieLinkGeneration", "GetComputeMode", "GetPciInfo"], unsupported) | {
        "GetHandleByUUID": lambda uuid: int(uuid[-1]),
        "GetCurrPcieLinkWidth": lambda _: 16,
        "GetMaxPcieLinkWidth": lambda _: 16,
        "GetP2PStatus": lambda one, other, _: int(one // 2 != other // 2),
        "GetTopologyCommonAncestor": lambda *_: pynvml.NVML_TOPOLOGY_SYSTEM,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDevice{name}", answer)
    cuda = {"is_available": lambda: True, "device_count": lambda: 4, "get_device_properties": card}
    with patch.multiple(torch.cuda, **cuda, can_device_access_peer=lambda one, other: one // 2 == other // 2):
        gpus = visible_gpus()
    monkeypatch.setattr(doctor, "survey", lambda: machine(A40, gpus=gpus))
    monkeypatch.setattr(doctor, "try_route", lambda route, *_, **__: Outcome(route.name))
    status, output = run("doctor")
    assert status == 0 and max(map(len, output.splitlines())) <= 80
    assert "3 NVIDIA A40 45.0 GiB sm_86 ? x16 machine code machine code" in words(output)
    assert "0 - NV* SYS SYS 1 NV* - SYS SYS 2 SYS SYS - NV* 3 SYS SYS NV* -" in words(output)
    assert "note Some GPUs talk over PCIe" in words(output) and output.endswith("Verdict: healthy.\n")


def private_words():
    addresses = [entry.address for entries in psutil.net_if_addrs().values() for entry in entries]
    return [socket.gethostname(), getpass.getuser(), os.path.expanduser("~"), *addresses]


def test_a_broken_transport_is_reported_in_words_safe_to_paste(monkeypatch):
    monkeypatch.setattr(preflight, "routes_for", lambda _: nccl_that("refuses")[:1])
    monkeypatch.setenv("NCCL_TOPO_FILE", "/home/ada/topology.xml")
    monkeypatch.setenv("HF_TOKEN", "hf_" + "s" * 34)
    status, output = run("doctor")
    assert status == 4 and output.endswith("Verdict: broken.\n")
    assert "(OSError: no route to <address>:29500 from <host>, see <path>)" in words(output)
    assert "NCCL_TOPO_FILE=<set>" in output and "cure Try without your own NCCL_TOPO_FILE" in words(output)
    assert not {*private_words()} & {*output.split()} and "ada" not in output and "hf_sss" not in output


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("Connection closed by peer [192.168.1.20]:4521", "Connection closed by peer [<address>]:4521"),
        ("Connect to fe80::1ff:fe23:4567:890a%eth0<5> failed", "Connect to <address><5> failed"),
        ("NCCL error in: /opt/ada/NCCLUtils.cpp:77, NCCL version 2.26.2", "NCCL error in: <path>, NCCL version 2.26.2"),
        ("GPU-8f6c2a1e-03b4-4c5d-9e7f-0123456789ab on enx00e04c680001", "GPU-<id> on enx<id>"),
        ("remote peer gpu7.lab.example.org<40>, 00:1a:2b:3c:4d:5e", "remote peer <name><40>, <address>"),
        (f"https://ada:secret@proxy/x hf_{'k' * 34}", "<url> <token>"),
        ("c10::Error in send/recv: an illegal memory access", "c10::Error in send/recv: an illegal memory access"),
    ],
)
def test_scrubbing(text, scrubbed):
    assert scrub(text) == scrubbed


def test_numbers_are_shown_unless_they_could_be_ids(monkeypatch):
    shown = {"NCCL_IB_TIMEOUT": "10", "CUDA_VISIBLE_DEVICES": "1,10", "NCCL_BUFFSIZE": "4294967296"}
    hidden = {"NCCL_HOSTID": "123456789012345678", "NCCL_JOB": "1" * 64 + "f"}
    for name, value in (shown | hidden | {"MASTER_ADDR": "10.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    assert survey()["settings"].items() >= (shown | dict.fromkeys(hidden, "<set>")).items()
    assert scrub("10.0.0.1 hung for 10 s") == "<address> hung for 10 s"


def test_a_fallback_is_degraded(monkeypatch):
    monkeypatch.setattr(preflight, "routes_for", lambda _: nccl_that("corrupts_peer_to_peer"))
    status, output = run("doctor", "--json")
    report = json.loads(output)
    assert (status, report["verdict"]) == (3, "degraded") and "IOMMU" in report["findings"][0]["cure"]
    failed, passed = report["trials"]
    assert "wrong values" in failed["failure"] and passed["route"] == "NCCL without peer-to-peer"
    assert {"all_reduce", "all_gather", "send/recv"} <= passed["speeds"].keys()
    assert all(figure > 0 for speed in passed["speeds"].values() for figure in speed.values())


def test_two_nodes_under_a_launcher(tmp_path):
    port = free_port()

    def node(number, **settings):
        place = ["--nnodes=2", f"--node-rank={number}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command = ["-m", "hf_dsplugin.cli", "doctor", "--json"]
        return Job("-m", "torch.distributed.run", *place, *command, HF_HOME=tmp_path, **settings)

    with node(0) as first, node(1, GLOO_TIMEOUT=7) as second:
        first.succeed()
        second.succeed()
        report = json.loads(first.out)
        assert second.out == "" and not any(f'"{word}"' in first.out for word in private_words())
    assert (report["verdict"], report["ranks"], report["trials"][0]["failure"]) == ("healthy", 2, None)
    assert report["trials"][0]["route"] == "gloo"
    assert [node["settings"].get("GLOO_TIMEOUT") for node in report["nodes"]] == [None, "7"]
    assert report["nodes"][1]["torch"]["version"] == torch.__version__


def test_a_node_that_never_comes(monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}.items():
        monkeypatch.setenv(name, str(value))
    status, output = run("doctor", "--timeout", 1)
    assert status == 4 and "error Rank 0 gave up on rank 1 at timeout=1 s. cure Start" in words(output)


@pytest.mark.parametrize("listens", [False, True])
def test_a_port_where_no_job_answers(listens):
    with socket.socket() as other_program:
        other_program.bind(("127.0.0.1", 0))
        if listens:
            other_program.listen()
        place = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": other_program.getsockname()[1]}
        with Job("-m", "hf_dsplugin.cli", "doctor", "--timeout", 1, **place) as job:
            assert job.finish() == 4 and "no job answered there within timeout=1 s" in words(job.out)


def test_kernels_that_cannot_run_degrade_the_verdict():
    reason = f"RuntimeError: Failed to find C compiler in {os.path.expanduser('~')}/bin"
    with (
        patch.object(doctor, "survey", return_value=machine(A40, A40)),
        patch.object(doctor, "_alone", return_value=(doctor._alone(1)[0], 2)),
        patch.object(doctor, "try_route", return_value=Outcome("NCCL")),
        patch.object(doctor, "why_no_kernels", return_value=reason) as tried,
        patch("torch.cuda.get_device_name", return_value=A40[0]),
    ):
        status, output = run("doctor", "--json")
    [finding] = [finding for finding in json.loads(output)["findings"] if finding["topic"] == "kernels"]
    assert status == 3 and tried.call_count == 1 and "python3-dev" in finding["cure"]
    assert "NVIDIA A40: RuntimeError: Failed to find C compiler in <path>" in finding["text"]
