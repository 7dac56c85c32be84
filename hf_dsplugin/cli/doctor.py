"""`hf-dsplugin doctor`"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer
from rich.console import Console, RenderableType
from rich.text import Text

from hf_dsplugin.cli import options
from hf_dsplugin.distributed import preflight, probe
from hf_dsplugin.distributed.diagnosis import diagnose
from hf_dsplugin.distributed.rendezvous import ALL_MUST_LOAD
from hf_dsplugin.distributed.routes import SHARED_MEMORY, sharing_a_gpu
from hf_dsplugin.distributed.trial import Outcome, Party, Seat, try_route
from hf_dsplugin.distributed.world import World, uses_gpus
from hf_dsplugin.errors import DisagreementError, RankError, SettingError
from hf_dsplugin.kernels.fallback import why_no_kernels
from hf_dsplugin.machine.builds import support
from hf_dsplugin.machine.findings import Finding, examine
from hf_dsplugin.machine.gpus import LINK_NAMES
from hf_dsplugin.machine.node import Node, survey
from hf_dsplugin.machine.privacy import scrub
from hf_dsplugin.sharding.memory import size_text
from hf_dsplugin.terminal import bare_table, plain_console

_STATUS = {"healthy": 0, "degraded": 3, "broken": 4}  # 1 and 2 mean that the command itself failed
_COLOURS = {"error": "bold red", "warning": "yellow", "note": "cyan"}


def doctor(
    ranks: Annotated[
        int | None, typer.Option(min=1, max=64, help="Without a launcher. Default: one for each GPU, or 2 on CPUs.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds that a started rank waits for the others.")] = 600,
    as_json: options.AsJson = False,
) -> None:
    """Check this machine, or under a launcher all the nodes. Exits with 0 if healthy, 3 if degraded, 4 if broken."""
    node = survey()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        party, gpus = _alone(ranks)
        cards = {gpu["architecture"]: index for index, gpu in enumerate(node["gpus"][:gpus])}  # one of each kind
        report = _examine([node], party, gpus, lambda: [_try_kernels(torch.device("cuda", i)) for i in cards.values()])
    elif ranks:
        raise SettingError("--ranks is for doctor alone. Under a launcher, every rank of the job takes part.")
    else:
        try:
            world = World(timeout)
            with world.channel.call(timeout):
                surveys = world.channel.share(node)
                nodes = [surveys[world.nodes.index(name)] for name in dict.fromkeys(world.nodes)]
                try:
                    world.channel.agree({"the device": world.device.type})
                    report = _examine(
                        nodes, world.party(), world.gpus, lambda: world.channel.share(_try_kernels(world.device))
                    )
                except DisagreementError as error:
                    report = _report(nodes, world.size, [Finding("error", "ranks", str(error), "Give each a GPU.")])
                if world.rank == 0:  # inside the call: once a rank has exited with 3 or 4, the launcher kills the rest
                    _print(report, as_json)
            raise typer.Exit(_STATUS[report["verdict"]])
        except RankError as error:
            cause = scrub(str(error)).removesuffix(ALL_MUST_LOAD).strip()
            cure = "Start every node with the same address and port, and let them reach each other on any TCP port."
            report = _report([node], 1, [Finding("error", "ranks", cause, cure)])
    _print(report, as_json)
    raise typer.Exit(_STATUS[report["verdict"]])


def _alone(ranks: int | None) -> tuple[Party, int]:
    """All the seats, and the number of GPUs under them."""
    gpus = torch.cuda.device_count() if uses_gpus() else 0
    ranks = ranks or gpus or 2
    share = 0 < gpus < ranks
    seats = [
        Seat(rank, f"cuda:{rank % gpus}" if gpus else "cpu", sharing_a_gpu(rank, one_host=True) if share else {})
        for rank in range(ranks)
    ]
    return Party(seats, ranks), min(gpus, ranks)


def _try_kernels(device: torch.device) -> str | None:
    if device.type != "cuda" or (reason := why_no_kernels(device)) is None:
        return None
    return f"Triton's kernels can't run on {torch.cuda.get_device_name(device)}: {scrub(reason)}."


def _examine(
    nodes: Sequence[Node], party: Party, gpus: int, try_kernels: Callable[[], list[str | None]]
) -> dict[str, Any]:
    preflight.forget()  # after a cure, the next job must not recall its fallback
    routes, remark = preflight.permitted_routes(party)
    if not party.one_node:  # it would open gloo, and give gloo's speeds under its own name
        routes = [route for route in routes if route != SHARED_MEMORY]
    outcomes: list[Outcome] = []
    for route in routes:
        with Console(stderr=True, quiet=party.seats[0].rank > 0).status(f"Trying {route.name}"):
            outcomes.append(try_route(route, party, timed=party.size > 1))
        if not outcomes[-1].failure or outcomes[0].untried:
            break
    findings = []
    if outcomes[0].failure:
        if not preflight.is_wanted(gpus):
            remark = f"{remark} Jobs here check and fall back only with {preflight.SWITCH}=always.".strip()
        findings.append(diagnose(outcomes, None if outcomes[-1].failure else route, nodes, remark))
    if 0 < gpus < party.size:
        text = "Ranks share a GPU, so the values count, but the speeds say nothing about a link."
        findings.append(Finding("note", "ranks", text, "Start one rank for each GPU."))
    for failure in dict.fromkeys(filter(None, try_kernels())):  # last: a card may admit only one process at a time
        text = f"{failure} Generation falls back to the model's own forward, and int8 to PyTorch, which are slower."
        cure = (
            "Install the Triton that came with this torch, and what it needs: Python's headers (python3-dev), "
            "and a C compiler, on the PATH or named in CC."
        )
        findings.append(Finding("warning", "kernels", text, cure))
    return _report(nodes, party.size, findings, outcomes)


def _report(
    nodes: Sequence[Node], ranks: int, findings: list[Finding], outcomes: Sequence[Outcome] = ()
) -> dict[str, Any]:
    findings = sorted([*findings, *examine(nodes)], key=lambda finding: list(_COLOURS).index(finding.severity))
    worst = findings[0].severity if findings else "note"
    return {
        "verdict": {"error": "broken", "warning": "degraded", "note": "healthy"}[worst],
        "findings": [asdict(finding) for finding in findings],
        "ranks": ranks,
        "trials": [asdict(outcome) for outcome in outcomes],
        "nodes": nodes,
    }


def _print(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2), flush=True)
        return
    parts = [part for number, node in enumerate(report["nodes"]) for part in _node(number, node)]
    parts += [part for trial in report["trials"] for part in _trial(trial, report["ranks"])]
    if report["findings"]:
        parts.append(table := bare_table("", ""))
        for finding in report["findings"]:
            table.add_row(Text(finding["severity"], _COLOURS[finding["severity"]]), finding["text"])
            table.add_row("  cure", finding["cure"])
    console = plain_console()
    for part in parts:
        console.print(part)
        console.line()
    console.print(f"Verdict: {report['verdict']}.", style="bold")


def _node(number: int, node: Node) -> Iterator[RenderableType]:
    driver, nccl, gpus = node["driver"], node["nccl"], node["gpus"]
    versions = {"torch": node["torch"]["version"], **({"NCCL": nccl["version"]} if nccl else {}), **node["versions"]}
    speeds = [f", {entry['megabits'] / 1000:g} Gbit/s" * (entry["megabits"] > 0) for entry in node["interfaces"]]
    facts = bare_table(f"Node {number}", "")
    facts.add_row("Versions", ", ".join(map(" ".join, versions.items())))
    facts.add_row("Driver", f"{driver['version']}, for CUDA up to {driver['cuda']}" if driver else "none")
    facts.add_row("/dev/shm", "none" if node["shared_memory"] is None else f"{size_text(node['shared_memory'])} free")
    facts.add_row(
        "Interfaces",
        ", ".join(f"{e['name']} (MTU {e['mtu']}{speed})" for e, speed in zip(node["interfaces"], speeds, strict=True)),
    )
    facts.add_row("Settings", " ".join(map("=".join, node["settings"].items())) or "none")
    yield facts

    if gpus:
        cards = bare_table("GPU", "name", ">memory", "arch", "PCIe", "in torch", "in NCCL")
        for index, gpu in enumerate(gpus):
            pcie = f"{gpu['pcie_generation'] or '?'} x{gpu['pcie_lanes'] or '?'}"
            built = (support(build, gpu["architecture"]) if build else "none" for build in (node["torch"], nccl))
            cards.add_row(str(index), gpu["name"], size_text(gpu["memory"]), f"sm_{gpu['architecture']}", pcie, *built)
        yield cards
    if len(gpus) > 1:
        links = bare_table("Links", *map(str, range(len(gpus))))
        for index, gpu in enumerate(gpus):
            cells = zip(gpu["links"], gpu["peer_to_peer"], strict=True)
            links.add_row(str(index), *(link + "*" * direct or "-" for link, direct in cells))
        yield links
        used = {link for gpu in gpus for link in gpu["links"]}
        yield "; ".join([*(f"{link}: {name}" for link, name in LINK_NAMES.items() if link in used), "*: peer-to-peer"])


def _trial(trial: dict[str, Any], ranks: int) -> Iterator[RenderableType]:
    result = trial["failure"] or f"right values from {next(iter(probe.SIZES))} to {probe.LARGE}"
    yield f"{ranks} rank{'s' * (ranks > 1)} with {trial['route']}: {result}."
    if trial["speeds"]:
        table = bare_table("collective", f">latency at {probe.SMALL}", f">bandwidth at {probe.LARGE}")
        for name, speed in trial["speeds"].items():
            table.add_row(
                name, f"{speed['latency_seconds'] * 1e6:,.0f} µs", f"{speed['bytes_per_second'] / 1e9:.2f} GB/s"
            )
        yield table
