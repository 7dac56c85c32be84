"""Llama-3.1-70B in 8 bits on two nodes of two 24 GB cards, staged on one machine.

The checkpoint is sparse and reads as zeros, so this shows memory and flow, not the quality of the text.
"""

from .checkpoints import checkpoint
from .launch import launch
from .options import common_parser
from .shapes import SHAPES
from .table import print_table

NODES, RANKS_A_NODE = 2, 2


def main() -> None:
    parser = common_parser(__doc__, prompt_tokens=2048, new_tokens=4)
    parser.add_argument("--shape", choices=SHAPES, default="70b", help="model shape")
    parser.add_argument("--gib", type=float, default=22, help="each rank's cap on device memory")
    options = parser.parse_args()

    arguments = {
        "path": checkpoint(options.shape, options.folder, sparse=True),
        "gib": options.gib,
        "prompt_tokens": options.prompt_tokens,
        "new_tokens": options.new_tokens,
    }
    env = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = launch("capped", arguments, deadline=options.deadline, ranks=RANKS_A_NODE, nodes=NODES, env=env)
    print_table(
        f"{options.shape} in int8, {options.gib:g} GiB a rank, "
        f"{options.prompt_tokens} prompt tokens and {options.new_tokens} new",
        ({"node": rank // RANKS_A_NODE, "rank": rank, **figures} for rank, figures in enumerate(ranks)),
    )


if __name__ == "__main__":
    main()
