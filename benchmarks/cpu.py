"""Two CPU cores: tensor parallelism, 8-bit weights and the memory needed to load, beside the peers."""

import argparse

from .checkpoints import checkpoint
from .launch import Figures, launch
from .options import common_parser
from .shapes import SHAPES
from .table import print_table

CORES = 2
TENSOR_PARALLEL = [("dsplugin", 2), ("transformers", 2), ("deepspeed", 2)]
WORK = ["batch-1", "sampling-1", "beams-4", "prefill-2048", "context-2048", "pipeline-8"]
SUITES = {  # (contender, ranks)
    "tp": [*TENSOR_PARALLEL, ("transformers", 1)],
    "work": [("dsplugin", 1), ("transformers", 1)],
    "int8": [("dsplugin-int8", 1), ("bitsandbytes-int8", 1)],
    "memory": TENSOR_PARALLEL,
}


def measure(name: str, ranks: int, path: str, cells: list[str], options: argparse.Namespace) -> Figures:
    arguments = {
        "name": name,
        "path": path,
        "device": "cpu",
        "dtype": options.dtype,
        "cells": cells,
        "folder": str(options.folder),
        "prompt_tokens": options.prompt_tokens,
        "new_tokens": options.new_tokens,
        "repeats": options.repeats,
    }
    env = {"OMP_NUM_THREADS": str(CORES // ranks), "CUDA_VISIBLE_DEVICES": ""}
    figures = launch("throughput", arguments, deadline=options.deadline, ranks=ranks, env=env)
    hungriest = max(figures, key=lambda rank: rank.get("host peak MB", 0))
    return {"contender": name, "ranks x threads": f"{ranks} x {CORES // ranks}", **hungriest}


def run_suite(suite: str, options: argparse.Namespace) -> None:
    entries = [(name, ranks) for name, ranks in SUITES[suite] if name in options.contenders]
    if not entries:
        return
    model = {"int8": options.int8_model, "memory": options.memory_shape}.get(suite, options.shape)
    path = checkpoint(model, options.folder) if model in SHAPES else model
    cells = {"memory": [], "work": options.cells}.get(suite, [f"batch-{batch}" for batch in options.batches])
    work = f"{options.prompt_tokens} prompt tokens and {options.new_tokens} new" if cells else "loading only"
    print_table(
        f"CPU, {model}, {options.dtype}, {work}",
        (measure(name, ranks, path, cells, options) for name, ranks in entries),
    )


def main() -> None:
    names = sorted({name for entries in SUITES.values() for name, _ in entries})
    parser = common_parser(__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES), help="which tables")
    parser.add_argument("--contenders", nargs="+", choices=names, default=names, help="who runs")
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 8], help="batch sizes; none: only load")
    parser.add_argument("--cells", nargs="*", default=WORK, help="for the work suite; see workers/cells.py")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the model")
    parser.add_argument("--shape", choices=SHAPES, default="135m", help="for the tp and work suites")
    parser.add_argument("--memory-shape", choices=SHAPES, default="1.4b", help="for the memory suite")
    parser.add_argument("--int8-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model or a shape")
    options = parser.parse_args()
    for suite in options.suites:
        run_suite(suite, options)


if __name__ == "__main__":
    main()
