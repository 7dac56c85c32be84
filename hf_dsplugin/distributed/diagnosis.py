"""What the trials of routes come to: what failed, what that costs, and the cure."""

from collections.abc import Sequence

from hf_dsplugin.distributed.routes import Route
from hf_dsplugin.distributed.trial import Outcome
from hf_dsplugin.machine.findings import Finding, examine
from hf_dsplugin.machine.node import Node

_BREAKS_NCCL = ("NCCL build", "nodes differ", "shared memory", "interface")
_PEER_TO_PEER = (
    "Transfers between the cards fail although the driver offers them, which is usually the IOMMU or PCIe ACS. "
    "Turn both off in the BIOS, or boot with `iommu=pt`. Until then, set NCCL_P2P_DISABLE=1."
)


def diagnose(outcomes: Sequence[Outcome], taken: Route | None, nodes: Sequence[Node], remark: str = "") -> Finding:
    """For trials whose first one failed. `taken` is the route that jobs fall back to."""
    if outcomes[0].untried:
        text = f"{outcomes[0].route} could not be checked: {outcomes[0].failure}."
        cure = "The check needs a process of its own on each device. Run `hf-dsplugin doctor` while they are free."
        return Finding("warning", "transport", text, cure)

    routes_by_failure: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.failure:
            routes_by_failure.setdefault(outcome.failure, []).append(outcome.route)
    failures = [f"With {' and with '.join(routes)}, {failure}." for failure, routes in routes_by_failure.items()]
    result = f"All ranks use {taken.name} instead: {taken.cost}." if taken else "No way between the ranks works."
    text = " ".join(filter(None, [*failures, remark, result]))
    return Finding("warning" if taken else "error", "transport", text, _cure(outcomes, nodes))


def _cure(outcomes: Sequence[Outcome], nodes: Sequence[Node]) -> str:
    if any(outcome.route.endswith("without peer-to-peer") and not outcome.failure for outcome in outcomes):
        return _PEER_TO_PEER
    findings = [finding for finding in examine(nodes) if finding.severity != "note"]
    if suspects := [finding for topic in _BREAKS_NCCL for finding in findings if finding.topic == topic]:
        return f"{suspects[0].text} {suspects[0].cure}"
    if len(nodes) > 1:
        return (
            "Let the nodes reach each other on any TCP port, and set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the "
            "interface between them. If InfiniBand is at fault, NCCL_IB_DISABLE=1 avoids it."
        )
    own = [name for name in nodes[0]["settings"] if name.startswith(("NCCL_", "GLOO_")) and name != "NCCL_HOSTID"]
    without = f"Try without your own {', '.join(own)}. " if own else ""
    return f"{without}Update {'NCCL and the driver' if nodes[0]['gpus'] else 'torch'}, and report what doctor prints."
