"""Weights that don't stay on the device: offload on one GPU, or ZeRO-3 on two CPU ranks."""

import argparse

from .checkpoints import checkpoint
from .launch import Figures, launch
from .options import common_parser
from .shapes import SHAPES
from .table import print_table

GPU_BUDGET = 4 << 30
SMOLLM_BYTES = 538_060_032  # in fp32
ROWS = {  # library, quantization, budget, and new tokens where the contender is too slow for the full number
    "cuda": {
        "dsplugin": ("dsplugin", None, GPU_BUDGET, 8),
        "dsplugin-int8": ("dsplugin", "int8", GPU_BUDGET, 8),
        "deepspeed": ("deepspeed", None, None, 8),
        "accelerate": ("accelerate", None, GPU_BUDGET, 4),
    },
    "cpu": {
        "dsplugin": ("dsplugin", None, int(0.65 * SMOLLM_BYTES), 16),
        "fsdp2": ("fsdp2", None, None, 16),
        "deepspeed": ("deepspeed", None, None, 16),
        "dsplugin-roomy": ("dsplugin", None, None, None),
        "unsharded": ("unsharded", None, None, None),
    },
}


def measure(name: str, options: argparse.Namespace) -> Figures:
    on_gpu = options.device == "cuda"
    library, quantization, budget, most_tokens = ROWS[options.device][name]
    model = options.model or ("8b" if on_gpu else "HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = {
        "library": library,
        "path": checkpoint(model, options.folder) if model in SHAPES else model,
        "device": options.device,
        "dtype": "bfloat16" if on_gpu else "float32",
        "quantization": quantization,
        "budget": budget,
        "batches": options.batches or ([1, 32] if on_gpu else [1]),
        "prompt_tokens": options.prompt_tokens,
        "new_tokens": min(options.new_tokens, most_tokens or options.new_tokens),
    }
    env = {} if on_gpu else {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    figures = launch("paged", arguments, deadline=options.deadline, ranks=1 if on_gpu else 2, env=env)
    hungriest = max(figures, key=lambda rank: rank.get("peak MB", 0))
    return {
        "contender": name,
        "budget MB": budget / 1e6 if budget else "",
        "new tokens": arguments["new_tokens"],
        **hungriest,
    }


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("device", choices=ROWS)
    parser.add_argument("--contenders", nargs="+", choices=sorted({*ROWS["cuda"], *ROWS["cpu"]}), help="who runs")
    parser.add_argument("--batches", nargs="+", type=int, help="batch sizes; by default 1, and 32 on a GPU")
    parser.add_argument("--model", help="a model or a shape; by default 8b on a GPU, and SmolLM2 on CPUs")
    options = parser.parse_args()
    names = [name for name in ROWS[options.device] if name in (options.contenders or [name])]
    title = "CPU offload on one GPU, bfloat16" if options.device == "cuda" else "ZeRO-3 on two CPU ranks, float32"
    print_table(f"{title}, {options.prompt_tokens} prompt tokens", (measure(name, options) for name in names))


if __name__ == "__main__":
    main()
