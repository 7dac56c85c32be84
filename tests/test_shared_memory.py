"""Collectives between CPU ranks on one host."""

import contextlib
import os
import stat
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from hf_dsplugin import DSPlugin
from hf_dsplugin.distributed import shared_memory
from hf_dsplugin.distributed.backends import Gloo
from hf_dsplugin.distributed.mesh import Mesh
from hf_dsplugin.distributed.shared_memory import SLOT_BYTES, SharedMemory
from tests.models import ON_GPU, assert_equal
from tests.ranks import Ranks, on_ranks

pytestmark = pytest.mark.skipif(
    ON_GPU or not shared_memory.stores_are_ordered() or not hasattr(os, "memfd_create"),
    reason="only CPU ranks on x86 Linux use shared memory",
)
NAME = "/memfd:hf_dsplugin (deleted)"


def group_of_all():
    world = DSPlugin().world()
    group = world.tp_group(Mesh.arrange(world.nodes, world.size))
    dist.barrier()  # a message to a rank that has not made the group yet would be dropped
    return group


@contextlib.contextmanager
def connected_afresh():
    group = group_of_all()
    group.disconnect()
    with group.call(30):
        group.meet(None)
        yield group
    group.disconnect()


def assert_right(group, count, dtype):
    # Small integers, whose sums are exact in every dtype.
    seeds = (torch.Generator().manual_seed(count + rank) for rank in range(group.size))
    pieces = torch.stack([torch.randint(-30, 30, (count,), generator=seed).to(dtype) for seed in seeds])
    assert_equal(group.all_gather(pieces[group.rank]), pieces)
    assert_equal(group.all_reduce(pieces[group.rank].clone()), pieces.sum(0, dtype=dtype))
    stacked = pieces[group.rank] + torch.arange(group.size, dtype=dtype)[:, None]
    total = pieces.sum(0, dtype=dtype) + group.size * group.rank
    assert_equal(group.reduce_scatter(torch.empty(count, dtype=dtype), stacked), total)


def mappings(pid="self"):
    """The device and inode of each piece of our memory that a process maps."""
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {tuple(line.split()[3:5]) for line in lines if line.endswith(NAME)}
    return set()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int8], ids=str)
@pytest.mark.parametrize("world", [2, 3])
@on_ranks()
def test_values_below_at_and_above_a_slot(rank, world, dtype):
    slot = SLOT_BYTES // dtype.itemsize
    with connected_afresh() as group:
        assert isinstance(group.transport, SharedMemory)
        for count in (0, 1, 7, slot - 1, slot, slot + 1, 2 * slot, 3 * slot + 5, 1):
            assert_right(group, count, dtype)


@on_ranks(3)
def test_every_rank_gets_the_same_bits(rank):
    with connected_afresh() as group:
        total = group.all_reduce(torch.randn(5000, generator=torch.Generator().manual_seed(rank)).bfloat16())
        assert_equal(group.all_gather(total), total.expand(3, -1))


@on_ranks(2)
def test_the_memory_is_private_and_has_no_name(rank):
    with connected_afresh():
        descriptors = [path for path in Path("/proc/self/fd").iterdir() if os.path.realpath(path) == NAME]
        assert descriptors
        for status in map(os.stat, descriptors):
            assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_nlink) == (0o600, os.getuid(), 0)


def hold_memory(rank):
    group = group_of_all()
    with group.call(30):
        group.meet(None)
    return mappings()


def test_nothing_is_left_after_a_kill():
    def holders():
        return {int(pid) for pid in filter(str.isdigit, os.listdir("/proc")) if mappings(pid) & first}

    before = set(os.listdir("/dev/shm"))
    with Ranks(2) as ranks:  # which ends them with SIGKILL
        first, second = ranks.run(hold_memory)
        assert first == second and holders() == {process.pid for process in ranks.processes}
    assert not holders() and set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("obstacle", ["unordered stores", "no mapping"])
@on_ranks(2)
def test_all_take_gloo_if_one_rank_must(rank, culprit, obstacle):
    obstacles = {
        "unordered stores": patch.object(shared_memory, "stores_are_ordered", return_value=False),
        "no mapping": patch.object(shared_memory.mmap, "mmap", side_effect=PermissionError),
    }
    with obstacles[obstacle] if rank == culprit else contextlib.nullcontext(), connected_afresh() as group:
        assert isinstance(group.transport, Gloo)
        assert_right(group, 1000, torch.float32)
