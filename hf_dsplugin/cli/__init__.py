"""The `hf-dsplugin` command."""

import sys

import typer
from huggingface_hub.errors import HTTPError

from hf_dsplugin.cli import card, doctor, generate, init, plan, profile
from hf_dsplugin.distributed import launchers
from hf_dsplugin.errors import DSPluginError

app = typer.Typer(
    help="Sharded loading and fast generation for Transformers.", no_args_is_help=True, add_completion=False
)
for command in (generate.generate, plan.plan, init.init, card.card, doctor.doctor, profile.profile):
    app.command()(command)


def main() -> None:
    try:
        launchers.adopt_variables()
        app()
    except (DSPluginError, OSError, ValueError) as error:  # the last two: Transformers, on a wrong name or setting
        sys.exit(f"Error: {error}")
    except HTTPError as error:  # one with an answer from the Hub is an OSError
        sys.exit(f"Error: The Hub can't be reached: {error}")
