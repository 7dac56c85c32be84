"""The options that every command has."""

import argparse
import tempfile
from pathlib import Path


def common_parser(
    description: str | None, *, new_tokens: int = 128, prompt_tokens: int = 128
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    folder = Path(tempfile.gettempdir(), "hf-dsplugin-benchmarks")
    parser.add_argument("--folder", type=Path, default=folder, help="where checkpoints are written and reused")
    parser.add_argument("--prompt-tokens", type=int, default=prompt_tokens, help="length of a prompt")
    parser.add_argument("--new-tokens", type=int, default=new_tokens, help="tokens generated for each prompt")
    parser.add_argument("--deadline", type=float, default=600, help="seconds after which a contender is stopped")
    return parser
