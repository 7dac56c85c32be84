"""`hf-dsplugin plan`"""

import json
from dataclasses import asdict
from typing import Any

import typer
from rich.text import Text

from hf_dsplugin.cli import options
from hf_dsplugin.recipes.fitting import Fit
from hf_dsplugin.settings import Settings
from hf_dsplugin.sharding.memory import size_text
from hf_dsplugin.terminal import bare_table, plain_console

_BAR_WIDTH = 24
_SEGMENTS = {"weights": ("█", "blue"), "kv_cache": ("▓", "green"), "workspace": ("▒", "yellow")}


def plan(
    model: options.Model,
    nodes: options.Nodes = 1,
    gpus_per_node: options.GpusPerNode = None,
    gpu_memory: options.GpuMemory = None,
    quantization: options.Quantization = None,
    dtype: options.Dtype = "auto",
    tp_size: options.TpSize = None,
    zero_stage: options.ZeroStage = None,
    offload: options.Offload = None,
    max_memory: options.MaxMemory = None,
    batch_size: options.BatchSize = 1,
    context_length: options.ContextLength = None,
    as_json: options.AsJson = False,
) -> None:
    """Show what each rank would hold, from the model's config alone. Exits with 1 if the weights don't fit."""
    asked = Settings.parse(options.settings(tp_size, quantization, zero_stage, offload, max_memory))
    hardware = options.hardware(nodes, gpus_per_node, gpu_memory, asked)
    fit = Fit(options.empty(model, dtype), hardware, asked, batch_size, context_length)
    report = {
        "model": model,
        "tp_size": fit.tp_size,
        "dp_size": hardware.ranks // fit.tp_size,
        "zero_stage": fit.settings.zero_stage,
        "offload": offload,
        "batch_size": batch_size,
        "context_length": fit.workload.context,
        "weights_fit": fit.weights_fit,
        "context_fits": fit.context_fits,
        "longest_context": fit.longest_context,
        "advice": None if fit.weights_fit else fit.advice(),
        "ranks": [
            {"rank": rank, "node": node, **asdict(need), "peak": need.peak, "budget": budget}
            for rank, (node, need, budget) in enumerate(zip(hardware.node_of_rank, fit.needs, fit.budgets, strict=True))
        ],
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    raise typer.Exit(0 if fit.weights_fit else 1)


def _bar(rank: dict[str, int], full: int) -> Text:
    bar, used = Text(), 0
    for name, (mark, colour) in _SEGMENTS.items():
        used += rank[name]
        bar.append(mark * (round(_BAR_WIDTH * min(used, rank["budget"]) / full) - len(bar)), colour)
    bar.append("·" * (round(_BAR_WIDTH * rank["budget"] / full) - len(bar)), "dim")
    bar.append("!" * (round(_BAR_WIDTH * rank["peak"] / full) - len(bar)), "bold red")
    return bar


def _show(report: dict[str, Any]) -> None:
    console = plain_console()
    resting = "".join(f", {name}={report[name]}" for name in ("zero_stage", "offload") if report[name])
    heading = (
        "{model}: tp_size={tp_size}{resting}, {dp_size} replica(s), batch {batch_size}, context {context_length:,}"
    )
    console.print(heading.format(resting=resting, **report))
    table = bare_table(">rank", ">node", "", ">█ weights", ">▓ KV cache", ">▒ workspace", ">budget")
    full = max(max(rank["peak"], rank["budget"]) for rank in report["ranks"])
    for rank in report["ranks"]:
        rank = rank | {"weights": rank["weights"] + rank["buffers"]}  # those that weights are streamed through
        sizes = (size_text(rank[name]) for name in (*_SEGMENTS, "budget"))
        table.add_row(str(rank["rank"]), str(rank["node"]), _bar(rank, full), *sizes)
    console.print(table)
    if not report["weights_fit"]:
        console.print(f"The weights don't fit. {report['advice']}", style="red")
    elif report["longest_context"] is None:
        console.print(
            "The weights fit. This model's KV cache and workspace are not known, so the context is not counted."
        )
    else:
        verdict = "Fits" if report["context_fits"] else "The weights fit, but this context does not"
        console.print(f"{verdict}. Longest context at this batch size: {report['longest_context']:,} tokens.")
