"""The GPUs that torch can see, and how they are wired, from NVIDIA's management library."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import pynvml
import torch

# As in `nvidia-smi topo -m`.
NVLINK = "NV"
_PATHS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PIX",
    pynvml.NVML_TOPOLOGY_SINGLE: "PIX",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PXB",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PHB",
    pynvml.NVML_TOPOLOGY_NODE: "NODE",
    pynvml.NVML_TOPOLOGY_SYSTEM: "SYS",
}
LINK_NAMES = {
    NVLINK: "NVLink",
    "PIX": "one PCIe switch",
    "PXB": "several PCIe switches",
    "PHB": "a CPU's PCIe bridge",
    "NODE": "several bridges of one CPU",
    "SYS": "across CPU sockets",
    "?": "not reported",
}


class Driver(TypedDict):
    version: str
    cuda: str  # the newest that it runs
    gpus: int  # also those that torch can't see


class Gpu(TypedDict):
    name: str
    architecture: int
    memory: int
    pcie_generation: int | None
    pcie_lanes: int | None
    pcie_max_lanes: int | None
    exclusive: bool  # to one process
    iommu: bool  # whether one translates its addresses
    links: list[str]  # to each GPU of the node
    peer_to_peer: list[bool]


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    """None where there is no driver, or it keeps the answer from this card or container."""
    if None in arguments:
        return None
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


def driver() -> Driver | None:
    _ask(pynvml.nvmlInit)
    if (version := _ask(pynvml.nvmlSystemGetDriverVersion)) is None:
        return None
    cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion) or 0
    count = _ask(pynvml.nvmlDeviceGetCount) or 0
    return {"version": version, "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}", "gpus": count}


def visible_gpus() -> list[Gpu]:
    _ask(pynvml.nvmlInit)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = [torch.cuda.get_device_properties(index) for index in range(count)]
    handles = [_ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{card.uuid}") for card in cards]
    return [
        {
            "name": card.name,
            "architecture": 10 * card.major + card.minor,
            "memory": card.total_memory,
            "pcie_generation": _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),  # an idle card slows down
            "pcie_lanes": _ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
            "pcie_max_lanes": _ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
            "exclusive": _ask(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
            "iommu": _is_translated(handle),
            "links": ["" if peer == index else _link(handle, handles[peer]) for peer in range(count)],
            "peer_to_peer": [peer != index and torch.cuda.can_device_access_peer(index, peer) for peer in range(count)],
        }
        for index, (card, handle) in enumerate(zip(cards, handles, strict=True))
    ]


def _link(one: Any, other: Any) -> str:
    if _ask(pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
        return NVLINK
    return _PATHS.get(_ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other), "?")


def _is_translated(handle: Any) -> bool:
    if pci := _ask(pynvml.nvmlDeviceGetPciInfo, handle):
        with contextlib.suppress(OSError):
            address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
            return Path("/sys/bus/pci/devices", address, "iommu_group/type").read_text().startswith("DMA")
    return False
