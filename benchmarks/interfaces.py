"""What `pipeline` adds to `generate`, what a second replica gains, and a ZeRO-3 training step beside FSDP2's."""

import argparse
from collections.abc import Iterator

from .checkpoints import checkpoint
from .launch import Figures, launch
from .options import common_parser
from .shapes import SHAPES
from .table import print_table


def environment(options: argparse.Namespace) -> dict[str, str]:
    return {"OMP_NUM_THREADS": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {})


def pipeline_suite(options: argparse.Namespace) -> None:
    arguments = {"path": options.model, "new_tokens": options.new_tokens, "repeats": options.repeats}

    def row(tp_size: int) -> Figures:
        settings = {"deadline": options.deadline, "ranks": tp_size, "env": environment(options)}
        return {"tp_size": tp_size, **launch("piped", arguments, **settings)[0]}

    print_table(f"One prompt, {options.model}, {options.new_tokens} new tokens", map(row, options.tp_sizes))


def replicas_suite(options: argparse.Namespace) -> None:
    arguments = {"path": options.model, "count": options.items, "tokens": options.prompt_tokens}

    def rows() -> Iterator[Figures]:
        alone = None
        for ranks in (1, 2):
            figures = launch("divided", arguments, deadline=options.deadline, ranks=ranks, env=environment(options))[0]
            alone = alone or figures.get("seconds")
            gain = {"speed-up": alone / figures["seconds"]} if alone and "seconds" in figures else {}
            yield {"replicas": ranks, **figures, **gain}

    print_table(f"Features of {options.items} texts of {options.prompt_tokens} tokens, {options.model}", rows())


def training_suite(options: argparse.Namespace) -> None:
    arguments = {"path": checkpoint(options.shape, options.folder), "rows": options.rows, "repeats": options.steps}
    arguments |= {"tokens": options.prompt_tokens, "dtype": options.dtype}

    def row(name: str) -> Figures:
        settings = {
            "deadline": options.deadline,
            "ranks": 2 // options.nodes,
            "nodes": options.nodes,
            "env": environment(options),
        }
        figures = launch("trained", arguments | {"name": name}, **settings)
        return {"contender": name, **figures[0], "peak MB": max(rank.get("peak MB", 0) for rank in figures)}

    work = f"{options.rows} x {options.prompt_tokens} tokens a rank"
    print_table(f"A step of AdamW on 2 ranks, {options.shape}, {options.dtype}, {work}", map(row, options.contenders))


SUITES = {"pipeline": pipeline_suite, "replicas": replicas_suite, "training": training_suite}


def main() -> None:
    parser = common_parser(__doc__, new_tokens=32)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES), help="which tables")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of every rank")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the pipelines")
    parser.add_argument("--tp-sizes", nargs="+", type=int, default=[1, 2], help="for the pipeline suite")
    parser.add_argument("--repeats", type=int, default=9, help="timed calls of the pipeline, and of generate")
    parser.add_argument("--items", type=int, default=48, help="texts in the replicas' dataset")
    parser.add_argument("--shape", choices=SHAPES, default="135m", help="of the model that is trained")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="float32", help="of its weights")
    parser.add_argument("--rows", type=int, default=2, help="in each rank's batch")
    parser.add_argument("--steps", type=int, default=5, help="timed training steps")
    parser.add_argument("--nodes", type=int, choices=[1, 2], default=1, help="2: both train over gloo, on one host")
    contenders = ["dsplugin", "fsdp2"]
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders, help="who trains")
    options = parser.parse_args()
    for suite in options.suites:
        SUITES[suite](options)


if __name__ == "__main__":
    main()
