"""One GPU: the grid of models and kinds of work, beside the peers. It also draws the README's chart."""

import argparse
import fnmatch
import importlib
import json
import os
import tempfile
from pathlib import Path

from .chart import draw
from .checkpoints import checkpoint
from .contenders import CONTENDERS
from .launch import Figures, fork
from .options import common_parser
from .table import print_table

_LONG = ["context-16000", "prefill-8192"]
_BATCHES = ["batch-1", "batch-2", "batch-8", "batch-32"]
# By shape and contender. After a slash, a second process for them, which finds the first one's kernels on disk.
GRID = {
    "8b dsplugin": [*_BATCHES, "sampling-1", "sampling-32", *_LONG, "pipeline-256", "lookup",
                    "assistant"],
    "8b dsplugin/again": ["first"],
    "8b dsplugin-int8": [*_BATCHES, "pipeline-256"],
    "8b dsplugin-nf4": ["batch-1", "batch-32"],
    "8b transformers": ["batch-1", "batch-32", *_LONG, "pipeline-256"],
    "8b transformers/paged": ["paged-256"],
    "8b transformers-compiled": ["batch-1"],
    "8b bitsandbytes-int8": ["batch-1"],
    "8b bitsandbytes-nf4": ["batch-1", "batch-32"],
    "1b dsplugin": [*_BATCHES, "sampling-1", "sampling-1-0", "stops", "lookup", "beams-4"],
    "1b transformers": ["batch-1", "beams-4"],
    "70b-quarter dsplugin-int8": ["batch-1", "batch-8"],
    **{
        f"{shape} {name}": ["batch-1", *["predict-64"] * ("t5" in shape)]
        for shape in ("gemma3-1b", "phi3-mini", "opt-1.3b", "qwen3-moe", "flan-t5-large")
        for name in ("dsplugin", "transformers")
    },
}  # fmt: skip


def measure(row: str, kernels: str, options: argparse.Namespace) -> Figures:
    shape, name = row.partition("/")[0].split()
    contender, shape, cells = CONTENDERS[name], options.shape or shape, options.cells or GRID[row]
    is_sparse = shape.startswith("70b")
    if "assistant" in cells:
        checkpoint("1b", options.folder, start=fork)
    if "lookup" in cells and not (options.folder / "transcripts.json").exists():
        raise SystemExit("The lookup cell needs the answers that `python -m benchmarks.speculation` records.")
    arguments = {
        "name": name,
        "path": checkpoint(shape, options.folder, sparse=is_sparse, start=fork),
        "device": options.device,
        "dtype": "float16" if shape.startswith("opt") else "bfloat16",
        "cells": cells,
        "folder": str(options.folder),
        "prompt_tokens": options.prompt_tokens,
        "new_tokens": min(options.new_tokens, contender.max_new_tokens or options.new_tokens),
        "repeats": 1 if contender.slow else options.repeats,
        "is_sparse": is_sparse,
    }
    cache = options.kernel_cache or f"{kernels}/{shape}-{name}"
    env = {"TRITON_CACHE_DIR": f"{cache}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor"}
    return {"row": row, **fork("throughput", arguments, deadline=options.deadline, env=env)[0]}


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--rows", nargs="*", default=["*"], help="patterns for rows of the grid, such as '8b ds*'")
    parser.add_argument("--cells", nargs="+", help="in the place of the rows' own; see workers/cells.py")
    parser.add_argument("--shape", help="in the place of the rows' own")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls; slow peers make one")
    parser.add_argument("--kernel-cache", help="keep compiled kernels in this folder, instead of starting with none")
    parser.add_argument("--results", type=Path, help="a JSON file to update; the chart goes beside it, as an SVG")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the flow")
    options = parser.parse_args()

    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check for a GPU would break forking
    importlib.import_module(f"{__package__}.workers.throughput")  # once, for all the contenders
    rows = dict.fromkeys(row for pattern in options.rows for row in fnmatch.filter(GRID, pattern))
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}

    def record(figures: Figures) -> Figures:
        rounded = {name: value if isinstance(value, str) else float(f"{value:.4g}") for name, value in figures.items()}
        results[rounded.pop("row")] = rounded
        if options.results:
            options.results.write_text(json.dumps(results, indent=1) + "\n")
        return figures

    with tempfile.TemporaryDirectory() as kernels:
        title = f"One process on {options.device}: tokens/s, unless a column says otherwise"
        print_table(title, (record(measure(row, kernels, options)) for row in rows))
    if options.results:
        draw(results, options.results.with_suffix(".svg"))


if __name__ == "__main__":
    main()
