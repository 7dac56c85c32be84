"""What the nodes' facts alone say, before any tensor is sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from hf_dsplugin.machine.builds import support
from hf_dsplugin.machine.gpus import NVLINK
from hf_dsplugin.machine.node import Node

Severity = Literal["error", "warning", "note"]  # it can't run; it is slower or less safe than it could be; neither

_BLACKWELL_DESKTOP = 120  # the RTX 50 series and the RTX PRO 6000
_LARGE_MESSAGES = "fail with an illegal memory access from 512 KiB up, while small tests pass"
_REPORTED = {
    "2.25.1": "ask for more shared memory than the card has",
    "2.26.2+cuda12.2": _LARGE_MESSAGES,
    "2.27.5+cuda12.4": _LARGE_MESSAGES,
}
_SHARED_MEMORY_MIB = 1024
_MUST_MATCH = ("torch", "NCCL", "hf-dsplugin", "transformers", "accelerate", "the number of GPUs")


@dataclass(frozen=True)
class Finding:
    severity: Severity
    topic: str
    text: str
    cure: str


def examine(nodes: Sequence[Node]) -> list[Finding]:
    """A finding that only some nodes share names them."""
    several_gpus = sum(len(node["gpus"]) for node in nodes) > 1
    where: dict[Finding, dict[int, None]] = {}
    for number, node in enumerate(nodes):
        findings = [*_cards(node), *(_nccl(node) if several_gpus else ()), *_wiring(node), *_network(node, len(nodes))]
        for finding in findings:
            where.setdefault(finding, {})[number] = None
    placed = [
        finding if len(at) == len(nodes) else replace(finding, text=f"Node {_listed(at)}: {finding.text}")
        for finding, at in where.items()
    ]
    return [*placed, *_mixed_cards(nodes), *_differences(nodes)]


def _listed(values: Any) -> str:
    return ", ".join(map(str, values))


def _cards(node: Node) -> Iterator[Finding]:
    driver, cuda = node["driver"], node["torch_cuda"]
    if not node["gpus"] and driver and driver["gpus"]:
        text = f"The driver has {driver['gpus']} GPU(s), and torch can use none"
        if cuda is None:
            yield Finding("error", "torch", f"{text}: it was built without CUDA.", "Install a CUDA build of torch.")
        elif int(cuda.partition(".")[0]) > int(driver["cuda"].partition(".")[0]):
            text = f"{text}: it needs CUDA {cuda}, and driver {driver['version']} runs up to {driver['cuda']}."
            yield Finding("error", "driver", text, f"Update the driver, or install torch for CUDA {driver['cuda']}.")
        else:
            cure = "Check CUDA_VISIBLE_DEVICES, and start a container with `--gpus all`."
            yield Finding("warning", "driver", f"{text}.", cure)
    for gpu in node["gpus"]:
        card = f"{gpu['name']} (sm_{gpu['architecture']})"
        if (level := support(node["torch"], gpu["architecture"])) in ("none", "PTX only"):
            is_old = gpu["architecture"] < min(node["torch"]["machine_code"], default=0)
            yield Finding(
                "error" if level == "none" else "warning",
                "torch",
                f"torch {node['torch']['version']} has {'no code' if level == 'none' else 'only PTX'} for {card}.",
                f"Install a build of torch for {'an older' if is_old else 'a newer'} CUDA, such that "
                f"torch.cuda.get_arch_list() covers sm_{gpu['architecture']}.",
            )
        if gpu["architecture"] < 80:
            text = f"Triton uses no tensor cores on {card}, so batches and prompts run on cuBLAS and SDPA."
            yield Finding("note", "kernels", text, "Load in float16: the card has no bfloat16 arithmetic.")
        if gpu["exclusive"]:
            text = f"{card} admits one process at a time, so a job's preflight can't reach it."
            yield Finding("note", "compute mode", text, "Run doctor before jobs, and set HF_DSPLUGIN_PREFLIGHT=off.")


def _nccl(node: Node) -> Iterator[Finding]:
    nccl, package = node["nccl"], f"nvidia-nccl-cu{(node['torch_cuda'] or '12').partition('.')[0]}"
    cure = (
        f"Run `pip install --upgrade {package}`, and check with doctor that this NCCL is the one loaded. "
        "NCCL_P2P_DISABLE=1 does not help."
    )
    for gpu in node["gpus"]:
        if nccl is None:
            yield Finding("warning", "NCCL build", "torch has no NCCL.", "Install a CUDA build of torch, on Linux.")
            continue
        version, card = nccl["version"], f"{gpu['name']} (sm_{gpu['architecture']})"
        reported = _REPORTED.get(version) or _REPORTED.get(version.partition("+")[0])
        if reported and gpu["architecture"] == _BLACKWELL_DESKTOP:
            yield Finding("warning", "NCCL build", f"On {card}, NCCL {version} is reported to {reported}.", cure)
        elif support(nccl, gpu["architecture"]) in ("none", "PTX only"):
            yield Finding("warning", "NCCL build", f"NCCL {version} has no machine code for {card}.", cure)


def _wiring(node: Node) -> Iterator[Finding]:
    gpus, free = node["gpus"], node["shared_memory"]
    for index, gpu in enumerate(gpus):
        if gpu["pcie_lanes"] and gpu["pcie_lanes"] < (gpu["pcie_max_lanes"] or 0):
            text = f"GPU {index} uses {gpu['pcie_lanes']} of its {gpu['pcie_max_lanes']} PCIe lanes."
            yield Finding("note", "PCIe", text, "A full-width slot speeds up loading, offload and long prompts.")
    if len(gpus) < 2:
        return
    if (free or 0) < _SHARED_MEMORY_MIB << 20:
        text = f"/dev/shm has {(free or 0) >> 20} MiB free. NCCL keeps buffers there, and fails when it runs out."
        yield Finding("warning", "shared memory", text, "Start the container with `--shm-size=2g` or `--ipc=host`.")
    pairs = [(gpu, peer) for index, gpu in enumerate(gpus) for peer in range(len(gpus)) if peer != index]
    over_pcie = [(gpu, peer) for gpu, peer in pairs if gpu["links"][peer] != NVLINK]
    if over_pcie:
        direct = all(gpu["peer_to_peer"][peer] for gpu, peer in over_pcie)
        yield Finding(
            "note",
            "links",
            f"{'Some' if len(over_pcie) < len(pairs) else 'The'} GPUs talk over PCIe"
            f"{'' if direct else ' and through host memory, without peer-to-peer'}. "
            "It is normal for all-reduce to take much of a small batch's time there.",
            "Take the smallest tp_size that fits, and larger batches. `hf-dsplugin profile` measures the share.",
        )
    if any(gpu["iommu"] and gpu["peer_to_peer"][peer] for gpu, peer in over_pcie):
        text = "An IOMMU translates the GPUs' addresses, which can hang or corrupt peer-to-peer transfers."
        yield Finding("note", "IOMMU", text, "If NCCL fails, boot with `iommu=pt` or set NCCL_P2P_DISABLE=1.")
    if len(over_pcie) < len(pairs) and node["settings"].get("NCCL_P2P_DISABLE", "0") != "0":
        yield Finding("warning", "settings", "NCCL_P2P_DISABLE keeps NVLink unused.", "Unset it, and run doctor again.")


def _network(node: Node, nodes: int) -> Iterator[Finding]:
    outward = [entry for entry in node["interfaces"] if entry["name"] != "lo"]
    names, chosen = [entry["name"] for entry in outward], node["settings"].get("NCCL_SOCKET_IFNAME", "")
    cure = "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that leads to the other nodes."
    if chosen and not any(selects_interface(chosen, entry["name"]) for entry in node["interfaces"]):
        text = f"NCCL_SOCKET_IFNAME={chosen} matches no interface that is up ({_listed(names)})."
        yield Finding("warning", "interface", text, cure if nodes > 1 else "Unset it.")
    for name in filter(None, node["settings"].get("GLOO_SOCKET_IFNAME", "").split(",")):
        if name not in (entry["name"] for entry in node["interfaces"]):
            text = f"GLOO_SOCKET_IFNAME names {name}, which is no interface that is up ({_listed(names)})."
            yield Finding("error", "interface", text, cure if nodes > 1 else "Unset it.")
    if nodes == 1:
        return
    if not chosen and len([name for name in names if not name.startswith("docker")]) > 1:
        yield Finding("note", "interface", f"NCCL has several interfaces to choose from: {_listed(names)}.", cure)
    if 0 < (fastest := max((entry["megabits"] for entry in outward), default=0)) < 10_000:
        text = f"The fastest interface runs at {fastest / 1000:g} Gbit/s."
        yield Finding("note", "network", text, "Keep tp_size within a node: quantize, if that makes the model fit.")


def selects_interface(setting: str, name: str) -> bool:
    """NCCL's syntax: prefixes, or after `=` whole names; `^` excludes them."""
    listed = setting.removeprefix("^")
    words = tuple(listed.removeprefix("=").split(","))
    return (name in words if listed.startswith("=") else name.startswith(words)) != setting.startswith("^")


def _mixed_cards(nodes: Sequence[Node]) -> Iterator[Finding]:
    cards = {f"{gpu['name']} ({gpu['memory'] / 2**30:.0f} GiB)": None for node in nodes for gpu in node["gpus"]}
    if len(cards) > 1:
        yield Finding(
            "note",
            "mixed cards",
            f"The cards differ: {_listed(cards)}. Slices are equal, so the smallest and the slowest set the limits.",
            "Check the fit with `hf-dsplugin plan`. If each card holds the model, run replicas with tp_size=1.",
        )


def _differences(nodes: Sequence[Node]) -> Iterator[Finding]:
    facts = [
        {
            "torch": node["torch"]["version"],
            "NCCL": node["nccl"] and node["nccl"]["version"],
            "the driver": node["driver"] and node["driver"]["version"],
            "the number of GPUs": len(node["gpus"]),
            **node["versions"],
            **{name: value for name, value in node["settings"].items() if name.startswith("NCCL_")},
        }
        for node in nodes
    ]
    for name in dict.fromkeys(name for own in facts for name in own):
        first: dict[Any, int] = {}
        for number, own in enumerate(facts):
            first.setdefault(own.get(name), number)
        if len(first) > 1 and name not in ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA"):  # these name a node's own hardware
            values = _listed(f"{'none' if value is None else value} on node {at}" for value, at in first.items())
            yield Finding(
                "warning" if name in _MUST_MATCH or name.startswith("NCCL_") else "note",
                "nodes differ",
                f"The nodes differ in {name}: {values}.",
                "Make it the same on every node.",
            )
