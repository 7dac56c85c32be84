"""The `hf-dsplugin` command, run in this process."""

import contextlib
import io
import os
import sys
from unittest.mock import patch

import pytest

from hf_dsplugin.cli import main
from tests.jobs import EXAMPLES

CARDS = EXAMPLES / "cards"
LLAMA_70B = CARDS / "llama-3.1-70b"
FOUR_CARDS = ["--nodes", 2, "--gpus-per-node", 2, "--gpu-memory", "24GB"]


def run(*arguments):
    """Gives the exit status, or the message that takes its place, and the output."""
    with (
        patch.object(sys, "argv", ["hf-dsplugin", *map(str, arguments)]),
        patch.dict(os.environ, COLUMNS="80"),
        contextlib.redirect_stdout(io.StringIO()) as output,
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return ended.value.code, output.getvalue()


def refusal(*arguments):
    message, output = run(*arguments)
    assert str(message).startswith("Error: ") and not output, (message, output)
    return message


def words(output):
    """Without the terminal's line breaks and padding."""
    return " ".join(output.split())
