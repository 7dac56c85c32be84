"""`hf-dsplugin plan`"""

import json
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hf_dsplugin.cli import options
from hf_dsplugin.errors import SettingError
from hf_dsplugin.quantization.config import smaller_formats, weight_formats
from hf_dsplugin.settings import parse_size
from hf_dsplugin.sharding.layout import advice
from hf_dsplugin.sharding.memory import Planner, available_bytes, size_text
from hf_dsplugin.sharding.workspace import Workload

_MAX_RANKS = 1024
_BAR_WIDTH = 24
_FLAGS = {"load_in_8bit": "--quantization int8", "load_in_4bit": "--quantization nf4"}
_SEGMENTS = {"weights": ("█", "blue"), "kv_cache": ("▓", "green"), "workspace": ("▒", "yellow")}


def local_budgets() -> list[int]:
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]
    return [available_bytes(device, 1) for device in devices]


def plan(
    model: options.Model,
    nodes: Annotated[int, typer.Option(min=1)] = 1,
    gpus_per_node: Annotated[int | None, typer.Option(min=1, help="Default: as on this machine.")] = None,
    gpu_memory: Annotated[
        str | None,
        typer.Option(help="Such as 24GB; or a list by card, such as 24GB,32GB. Default: what is free here."),
    ] = None,
    quantization: options.Quantization = "none",
    dtype: options.Dtype = "auto",
    tp_size: options.TpSize = None,
    batch_size: Annotated[int, typer.Option(min=1)] = 1,
    context_length: Annotated[int | None, typer.Option(min=1, help="Prompt and new tokens. Default: 2048.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """Show what each rank would hold, from the model's config alone. Exits with 1 if the weights don't fit."""
    budgets = _budgets(nodes, gpus_per_node, gpu_memory)
    if tp_size and len(budgets) % tp_size:
        raise SettingError(f"--tp-size {tp_size} must divide --nodes x --gpus-per-node, which is {len(budgets)}.")
    empty, config = options.describe(model, dtype, quantization)
    node_of = [str(rank * nodes // len(budgets)) for rank in range(len(budgets))]
    on_gpu = gpu_memory is not None or torch.cuda.is_available()
    planner = Planner(empty, weight_formats(empty, config), node_of, budgets, on_gpu)
    workload = Workload(batch_size, context_length or Workload.default_for(empty).context)
    tp_size = tp_size or planner.smallest_tp_size(workload)
    knows_cache = planner.plan(tp_size, 0).architecture is not None
    needs, fits = planner.needs(tp_size, workload), planner.weights_fit(tp_size)
    longest = planner.longest_context(tp_size, batch_size) if knows_cache else None
    report = {
        "model": model,
        "tp_size": tp_size,
        "dp_size": len(budgets) // tp_size,
        "batch_size": batch_size,
        "context_length": workload.context,
        "weights_fit": fits,
        "context_fits": None if longest is None else workload.context <= longest,
        "longest_context": longest,
        "advice": None if fits else advice(planner, partial(_alternatives, empty, config)),
        "ranks": [
            {"rank": rank, "node": int(node_of[rank]), **asdict(need), "peak": need.peak, "budget": budgets[rank]}
            for rank, need in enumerate(needs)
        ],
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    raise typer.Exit(0 if fits else 1)


def _alternatives(model: Any, config: Any) -> dict[str, Any]:
    return {f"{name} ({_FLAGS[name]})": formats for name, formats in smaller_formats(model, config).items()}


def _card_size(text: str) -> int:
    if not text.strip().isdecimal():
        return parse_size(text)
    if int(text) < 1024:
        raise SettingError(f"--gpu-memory {text} would be {text} bytes. Give a unit, as in 24GB.")
    return int(text)


def _budgets(nodes: int, per_node: int | None, memory: str | None) -> list[int]:
    """By rank. `memory` lists one card, one node's cards, or all of them."""
    if memory is not None:
        sizes = [_card_size(size) for size in memory.split(",")]
        if per_node is None and nodes > 1 and len(sizes) % nodes == 0:
            raise SettingError("Give --gpus-per-node: --gpu-memory could list one node's cards, or all of them.")
        per_node = per_node or (len(sizes) if len(sizes) > 1 else max(torch.cuda.device_count(), 1))
    else:
        sizes = local_budgets()
        per_node = per_node or len(sizes)
        if per_node > torch.cuda.device_count() and (per_node > 1 or nodes > 1):
            raise SettingError("Give --gpu-memory: this machine does not have those GPUs to measure.")
        sizes = sizes[:per_node]
    ranks = nodes * per_node
    if ranks > _MAX_RANKS:
        raise SettingError(f"A plan covers at most {_MAX_RANKS} ranks, not {ranks}.")
    if len(sizes) not in (1, per_node, ranks) or not all(sizes):
        raise SettingError(f"--gpu-memory needs one positive size, {per_node} (a node's cards) or {ranks} (all).")
    return sizes * (ranks // len(sizes))


def _bar(rank: dict[str, int], full: int) -> Text:
    bar, used = Text(), 0
    for name, (mark, colour) in _SEGMENTS.items():
        used += rank[name]
        bar.append(mark * (round(_BAR_WIDTH * min(used, rank["budget"]) / full) - len(bar)), colour)
    bar.append("·" * (round(_BAR_WIDTH * rank["budget"] / full) - len(bar)), "dim")
    bar.append("!" * (round(_BAR_WIDTH * rank["peak"] / full) - len(bar)), "bold red")
    return bar


def _show(report: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(
        "{model}: tp_size={tp_size}, {dp_size} replica(s), batch {batch_size}, context {context_length:,}".format(
            **report
        )
    )
    table = Table(box=None, pad_edge=False, padding=(0, 1), collapse_padding=True)
    for title in ("rank", "node", "", "█ weights", "▓ KV cache", "▒ workspace", "budget"):
        table.add_column(title, justify="right" if title else "left", no_wrap=True)
    full = max(max(rank["peak"], rank["budget"]) for rank in report["ranks"])
    for rank in report["ranks"]:
        sizes = (size_text(rank[name]) for name in (*_SEGMENTS, "budget"))
        table.add_row(str(rank["rank"]), str(rank["node"]), _bar(rank, full), *sizes)
    console.print(table)
    if not report["weights_fit"]:
        console.print(f"The weights don't fit. {report['advice']}", style="red")
    elif report["longest_context"] is None:
        console.print("The weights fit. This family's KV cache and workspace are not known, and not counted.")
    else:
        verdict = "Fits" if report["context_fits"] else "The weights fit, but this context does not"
        console.print(f"{verdict}. Longest context at this batch size: {report['longest_context']:,} tokens.")
