"""The ways for ranks to move tensors, fastest first."""

import os
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from hf_dsplugin.distributed.backends import Gloo, Nccl
from hf_dsplugin.distributed.channel import Channel
from hf_dsplugin.distributed.shared_memory import SharedMemory


class Transport(Protocol):
    def all_reduce(self, tensor: Tensor) -> None: ...
    def all_gather(self, gathered: Tensor, tensor: Tensor) -> None: ...
    def reduce_scatter(self, own: Tensor, stacked: Tensor) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Route:
    """Plain data, so that a child process can try it."""

    name: str
    opener: str  # "module:function"
    environment: Mapping[str, str] = field(default_factory=dict)  # of the process, before its first communicator
    can_capture: bool = False  # in a CUDA graph
    cost: str = ""  # of falling back to it

    def open(self, channel: Channel, store: dist.Store, device: torch.device, one_node: bool) -> Transport:
        """Collective."""
        return pkgutil.resolve_name(self.opener)(channel, store, device, one_node)


def open_nccl(channel: Channel, store: dist.Store, device: torch.device, one_node: bool) -> Transport:
    return Nccl(channel, store, device)


def open_gloo(channel: Channel, store: dist.Store, device: torch.device, one_node: bool) -> Transport:
    return Gloo(channel, store)


def open_shared_memory(channel: Channel, store: dist.Store, device: torch.device, one_node: bool) -> Transport:
    return (SharedMemory.open(channel) if one_node else None) or Gloo(channel, store)


NCCL = Route("NCCL", f"{__name__}:open_nccl", can_capture=True)
NCCL_WITHOUT_P2P = Route(
    "NCCL without peer-to-peer",
    NCCL.opener,
    {"NCCL_P2P_DISABLE": "1"},
    can_capture=True,
    cost="tensors pass through host memory, which costs little over PCIe but gives up NVLink's speed",
)
SHARED_MEMORY = Route("shared memory", f"{__name__}:open_shared_memory")
GLOO = Route(
    "gloo",
    f"{__name__}:open_gloo",
    cost="tensors pass through the CPU and its sockets, outside CUDA graphs, so expect decoding several times slower",
)


def sharing_a_gpu(rank: int, one_host: bool) -> dict[str, str]:
    """NCCL refuses two ranks on one card unless it takes them for separate hosts. The user's own settings stand."""
    needed = {"NCCL_HOSTID": f"hf-dsplugin-{rank}"} | ({"NCCL_SOCKET_IFNAME": "lo"} if one_host else {})
    return {name: os.environ.get(name, value) for name, value in needed.items()}


def routes_for(device_type: str) -> list[Route]:
    return [NCCL, NCCL_WITHOUT_P2P, GLOO] if device_type == "cuda" else [SHARED_MEMORY, GLOO]
