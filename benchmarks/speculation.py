"""Prompt lookup and an assistant on a trained model, whose answers it records for the lookup cell of `gpu`."""

from .launch import launch
from .options import common_parser
from .table import print_table


def main() -> None:
    parser = common_parser(__doc__, new_tokens=256)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a chat model")
    parser.add_argument("--assistant", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with its tokenizer")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    arguments = {
        "path": options.model,
        "assistant_path": options.assistant,
        "new_tokens": options.new_tokens,
        "record": str(options.folder / "transcripts.json"),
    }
    print_table(f"{options.model}, bfloat16, greedy", launch("editing", arguments, deadline=options.deadline))


if __name__ == "__main__":
    main()
