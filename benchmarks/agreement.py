"""Two CPU ranks in one tensor-parallel group: what agreement costs, and what a second, different request costs."""

import argparse

from .checkpoints import checkpoint
from .launch import Figures, launch
from .options import common_parser
from .shapes import SHAPES
from .table import print_table

FORWARDS = {"fast": True, "stock": False}


def measure(forward: str, dtype: str, options: argparse.Namespace) -> Figures:
    arguments = {
        "path": checkpoint(options.shape, options.folder),
        "fast": FORWARDS[forward],
        "dtype": dtype,
        "prompt_tokens": options.prompt_tokens,
        "new_tokens": options.new_tokens,
        "repeats": options.repeats,
    }
    env = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    figures, _ = launch("agreement", arguments, deadline=options.deadline, ranks=2, env=env)
    return {"plugin": f"fast={FORWARDS[forward]}", "dtype": dtype, **figures}


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="135m", help="model shape")
    parser.add_argument("--forwards", nargs="+", choices=FORWARDS, default=list(FORWARDS), help="stock: fast=False")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls of each kind")
    options = parser.parse_args()
    print_table(
        f"Agreement at TP=2, {options.shape}, {options.new_tokens} new tokens",
        (measure(forward, dtype, options) for dtype in ("bfloat16", "float32") for forward in options.forwards),
    )


if __name__ == "__main__":
    main()
