"""A job's ranks as data-parallel code sees them: each TP group is one replica."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_dsplugin.distributed import parcels
from hf_dsplugin.distributed.following import together
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.distributed.mesh import Mesh
from hf_dsplugin.distributed.waiting import Patience
from hf_dsplugin.distributed.world import World, joined_world
from hf_dsplugin.errors import DisagreementError, RankError, UnsupportedError
from hf_dsplugin.sharding.collectives import joined
from hf_dsplugin.sharding.shard import Shard


class Replicas:
    def __init__(self, world: World, tp_size: int, timeout: float) -> None:
        self.world, self.timeout = world, timeout
        self.mesh = Mesh.arrange(world.nodes, tp_size)
        self.size, self.rank = self.mesh.dp_size, self.mesh.dp_rank(world.rank)
        self.peers = world.tp_group(self.mesh)
        self._counterparts: Group | None = None

    @property
    def counterparts(self) -> Group:
        """The ranks that hold the same slices as this one. The first use is collective over the job."""
        if self._counterparts is None:
            with self.in_job("the first use of an Accelerator"):
                group = self.world.dp_group(self.mesh, True)
                self.world.channel.share(None)
            self._counterparts = group
        return self._counterparts

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[Group]:
        self._refuse_alone(name)
        with together(self.counterparts, self.timeout, name):
            yield self.counterparts

    @contextlib.contextmanager
    def everyone(self, name: str) -> Iterator[None]:
        """A call of the job and of both groups, for as long as a disk takes. Any rank's failure ends it on all."""
        counterparts = self.counterparts
        with (
            self.in_job(name),
            together(counterparts, self.timeout, name),
            together(self.peers, self.timeout, name),
        ):
            for channel in (self.world.channel, counterparts.channel, self.peers.channel):
                channel.patience = Patience.WORK
            yield

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Goes around a long run of calls. An error between two of them ends the others' next one, whichever it is."""
        channels = (self.world.channel, self.counterparts.channel, self.peers.channel)
        try:
            yield
        except Exception as error:
            for channel in channels:
                with contextlib.suppress(RankError):
                    channel.check()  # if its last call failed, its ranks know
                    with channel.call(self.timeout):
                        channel.fail_with(error)
                        channel.check()
            raise

    def wait(self, name: str) -> None:
        """A barrier that holds for as long as the missing ranks are at work."""
        with self.in_job(name, Patience.WORK):
            pass

    def gather(self, tensor: Tensor, by_rank: bool = False) -> Tensor:
        """Inside `call`. The replicas' rows in order, however many each has; `by_rank`, once for each of its ranks."""
        group, rows = self.counterparts, torch.atleast_1d(tensor.detach())
        shapes = self._shapes(rows, 0, "gather")
        data = rows.to(group.device).contiguous().view(-1).view(torch.uint8)  # a transport knows only some dtypes
        sizes = [torch.Size(shape).numel() * rows.itemsize for shape in shapes]
        whole = joined(group, data, Shard.of_widths(sizes), 0) if any(sizes) else data
        whole = whole.view(rows.dtype).view(sum(shape[0] for shape in shapes), *rows.shape[1:]).to(tensor.device)
        if not by_rank:
            return whole
        parts = whole.split([shape[0] for shape in shapes])
        return torch.cat([parts[self.mesh.dp_rank(rank)] for rank in range(self.world.size)])

    def gather_objects(self, value: Any) -> list[Any]:
        """Inside `call`. Each replica's value."""
        received = self.counterparts.channel.exchange(parcels.pack(value, "What is gathered"))
        return [parcels.unpack(parcel, self.world.device) for parcel in received]

    def sum(self, tensor: Tensor) -> Tensor:
        """Inside `call`."""
        self._shapes(tensor, None, "reduce")
        total = tensor.detach().to(self.world.device, copy=True, memory_format=torch.contiguous_format)
        return self.counterparts.all_reduce(total).to(tensor.device)

    def pad(self, tensor: Tensor, dim: int, value: float, first: bool) -> Tensor:
        """Inside `call`. As long along `dim` as the longest of the replicas' tensors."""
        if not -tensor.ndim <= dim < tensor.ndim:
            return tensor
        missing = max(self.counterparts.channel.share(tensor.shape[dim])) - tensor.shape[dim]
        after = (0, 0) * (tensor.ndim - 1 - dim % tensor.ndim)
        return F.pad(tensor, (*after, missing * first, missing * (not first)), value=value) if missing else tensor

    def _shapes(self, tensor: Tensor, free: int | None, name: str) -> list[list[int]]:
        described = self.counterparts.channel.share([str(tensor.dtype), tensor.shape])
        if len({(dtype, *(size for dim, size in enumerate(shape) if dim != free)) for dtype, shape in described}) > 1:
            found = ", ".join(f"{dtype} {tuple(shape)}" for dtype, shape in described)
            raise DisagreementError(f"The replicas {name} tensors that don't match: {found}. Use pad_across_processes.")
        return [shape for _, shape in described]

    @contextlib.contextmanager
    def in_job(self, name: str, patience: Patience = Patience.TIMEOUT) -> Iterator[None]:
        self._refuse_alone(name)
        with self.world.channel.call(self.timeout, patience):
            self.world.channel.agree({"the call": name})
            yield

    def _refuse_alone(self, name: str) -> None:
        if self.world.main_runs_alone:
            raise UnsupportedError(f"Every rank takes part in {name}, so it can't be done inside run_on_main.")


def barrier(name: str) -> None:
    """Of all ranks, for a library's wait that has no plugin at hand."""
    world = joined_world()
    assert world is not None
    Replicas(world, 1, world.timeout).wait(name)
