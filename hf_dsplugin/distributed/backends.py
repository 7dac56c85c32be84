"""gloo and NCCL communicators that belong to us alone, so that one can be thrown away after a fault."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from hf_dsplugin.distributed.channel import Channel

_NO_TIMEOUT = timedelta(days=20)  # the channel keeps the deadline, and names the rank


class Gloo:
    def __init__(self, channel: Channel, store: dist.Store) -> None:
        self._channel = channel
        rank, size = channel.ranks.index(channel.rank), len(channel.ranks)
        self._rank = rank
        self._backend: Any = channel.wait_for(lambda: dist.ProcessGroupGloo(store, rank, size, _NO_TIMEOUT))

    def all_reduce(self, tensor: Tensor) -> None:
        self._finish(self._backend.allreduce([tensor]))

    def all_gather(self, gathered: Tensor, tensor: Tensor) -> None:
        self._finish(self._backend.allgather([list(gathered)], [tensor]))

    def reduce_scatter(self, own: Tensor, stacked: Tensor) -> None:
        self.all_reduce(stacked)  # gloo's own does the same, on a copy
        own.copy_(stacked[self._rank])

    def close(self) -> None:
        self._backend = None  # its destructor closes the sockets, which ends the peers' pending work

    def _finish(self, work: Any) -> None:
        self._channel.wait_until(work.is_completed)
        work.wait()


class Nccl:
    """Collectives run on the caller's stream, so a CUDA graph can capture them."""

    def __init__(self, channel: Channel, store: dist.Store, device: torch.device) -> None:
        rank, size = channel.ranks.index(channel.rank), len(channel.ranks)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _NO_TIMEOUT
        # This starts no watchdog. When a peer closes its end, one would stall us for minutes and then kill the job.
        # Nothing blocks for it, since we never wait on a `Work`.
        with patch_environment(TORCH_NCCL_BLOCKING_WAIT="1"):
            self._backend: Any = dist.ProcessGroupNCCL(store, rank, size, options)
        self._reduce: Any = dist.AllreduceOptions()
        self._gather: Any = AllgatherOptions()
        self._scatter: Any = dist.ReduceScatterOptions()
        self._reduce.asyncOp = self._gather.asyncOp = self._scatter.asyncOp = False

        def connect() -> None:
            with torch.cuda.device(device):
                self.all_reduce(torch.zeros(1, device=device))

        channel.wait_for(connect)

    def all_reduce(self, tensor: Tensor) -> None:
        self._backend.allreduce([tensor], self._reduce)

    def all_gather(self, gathered: Tensor, tensor: Tensor) -> None:
        self._backend._allgather_base(gathered.view(-1), tensor.view(-1), self._gather)

    def reduce_scatter(self, own: Tensor, stacked: Tensor) -> None:
        self._backend._reduce_scatter_base(own.view(-1), stacked.view(-1), self._scatter)

    def close(self) -> None:
        """Ends the kernels that wait for a peer. Returns only after the graphs that captured them are destroyed."""
        with contextlib.suppress(RuntimeError):
            self._backend.abort()
