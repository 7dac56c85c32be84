"""Jobs that span hosts: which addresses their ranks use, and when a silent host counts as lost."""

import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.distributed import network
from tests.hosts import address, two_hosts
from tests.models import DEVICE, ON_GPU, assert_generates_as_stock, checkpoint, load, prompts, stock
from tests.ranks import Ranks
from tests.test_launchers import as_slurm_task

OWN_VARIABLE = network.NCCL_INTERFACE if ON_GPU else network.GLOO_INTERFACE


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as made:
        yield made


def _generate(rank, hosts, environment):
    """Gives the addresses on which this rank is connected, apart from those of the launcher's store."""
    hosts.enter(rank)
    os.environ.update(environment)
    if "SLURM_STEP_NODELIST" in environment:
        as_slurm_task(rank, nodes=2)
    model = load(checkpoint("llama"), 2)
    assert_generates_as_stock(model, stock("llama"), **prompts(4 + rank, seed=rank), max_new_tokens=4)
    dist.all_reduce(total := torch.ones(1, device=DEVICE))
    assert total == 2
    connections = [entry for entry in psutil.Process().net_connections("tcp") if entry.raddr]
    port = int(os.environ["MASTER_PORT"])
    return {entry.laddr.ip for entry in connections if port not in (entry.laddr.port, entry.raddr.port)}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, {"lan"}),
        ({"SLURM_STEP_NODELIST": "node[0-1]"}, {"lan"}),
        ({"GLOO_SOCKET_IFNAME": "fast"}, {"fast"}),
        ({"NCCL_SOCKET_IFNAME": "^lo,lan,unused"}, {"fast"}),
    ],
    ids=["Debian's hosts file", "srun", "gloo's interface", "NCCL's interface"],
)
@pytest.mark.skipif(ON_GPU, reason="NCCL picks an interface of its own")
def test_two_hosts_generate_as_stock_over_the_right_network(hosts, environment, expected):
    with Ranks(2, nodes=2) as ranks:
        used = ranks.run(_generate, hosts=hosts, environment=environment)
    assert used == [{address(name, host) for name in expected} for host in range(2)]


def _be_refused(rank, hosts, interface):
    hosts.enter(rank)
    os.environ[OWN_VARIABLE] = interface if rank else "lan"
    with pytest.raises(DSPluginError, match=f"{OWN_VARIABLE}={interface} names no interface .* has unused, lan, fast"):
        DSPlugin().world()


@pytest.mark.parametrize("interface", ["lo", "absent9"])
def test_an_interface_that_leads_nowhere_is_refused_on_every_host(hosts, interface):
    with Ranks(2, nodes=2) as ranks:
        ranks.run(_be_refused, hosts=hosts, interface=interface)


def _join(rank, hosts):
    hosts.enter(rank)
    DSPlugin().world()


def _swap_large_messages(rank):
    channel = DSPlugin().world().channel
    with channel.call(600):
        assert channel.exchange(bytes([rank]) * 2**25) == [bytes([peer]) * 2**25 for peer in range(2)]


def _lose_the_peer(rank):
    with pytest.raises(DSPluginError, match=f"Rank {1 - rank} died, or its machine can't be reached"):
        _swap_large_messages(rank)


def test_a_rank_that_reads_nothing_is_alive_and_an_unplugged_one_is_lost(hosts):
    with Ranks(2, nodes=2) as ranks:
        ranks.run(_join, hosts=hosts)
        os.kill(ranks.processes[1].pid, signal.SIGSTOP)
        ranks.start(_swap_large_messages)
        time.sleep(11)  # longer than an unreachable host gets
        os.kill(ranks.processes[1].pid, signal.SIGCONT)
        ranks.results()
        hosts.unplug(1)
        ranks.run(_lose_the_peer)


def _generate_without_gloo(rank):
    os.environ[network.GLOO_INTERFACE] = "absent9"
    assert_generates_as_stock(load(checkpoint("llama"), 2), stock("llama"), **prompts(4), max_new_tokens=3)
    dist.barrier()
    assert "gloo" not in dist.get_backend_config()


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="NCCL needs a GPU")
def test_a_gpu_job_needs_no_gloo():
    with Ranks(2) as ranks:
        ranks.run(_generate_without_gloo)
