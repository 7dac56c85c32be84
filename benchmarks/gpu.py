"""One GPU: load time, host memory, first call and tokens a second, beside the peers."""

import argparse
import tempfile

from .checkpoints import checkpoint
from .contenders import CONTENDERS
from .launch import Figures, launch
from .options import common_parser
from .shapes import SHAPES
from .table import print_table


def measure(shape: str, name: str, options: argparse.Namespace) -> Figures:
    contender = CONTENDERS[name]
    arguments = {
        "name": name,
        "path": checkpoint(shape, options.folder),
        "device": options.device,
        "dtype": "bfloat16",
        "batches": options.batches,
        "prompt_tokens": options.prompt_tokens,
        "new_tokens": min(options.new_tokens, contender.max_new_tokens or options.new_tokens),
        "repeats": 1 if contender.slow else options.repeats,
        "sampling": options.sampling,
    }
    with tempfile.TemporaryDirectory() as empty:
        cache = options.kernel_cache or empty
        env = {"TRITON_CACHE_DIR": f"{cache}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor"}
        (figures,) = launch("throughput", arguments, deadline=options.deadline, env=env)
    return {"shape": shape, "contender": name, "new tokens": arguments["new_tokens"], **figures}


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["8b", "1b"], help="model shapes")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="who runs")
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 32], help="batch sizes; none: only load")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls; slow peers make one")
    parser.add_argument("--sampling", action="store_true", help="also time top-p sampling, at the first batch size")
    parser.add_argument("--kernel-cache", help="keep compiled kernels in this folder, instead of starting with none")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the flow")
    options = parser.parse_args()

    cache = "kept" if options.kernel_cache else "empty"
    print_table(
        f"One process on {options.device}, bfloat16, {options.prompt_tokens} prompt tokens, {cache} kernel cache",
        (measure(shape, name, options) for shape in options.shapes for name in options.contenders),
    )


if __name__ == "__main__":
    main()
