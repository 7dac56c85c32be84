"""What runs inside the measured processes. A worker is a module whose `run` yields figures as it gets them."""

import importlib
import json
import os
import traceback


def serve(worker: str, arguments: dict, reports: str) -> None:
    """Runs one rank of a worker, and appends its figures to a file at once, so that a later crash loses none."""

    def report(figures: dict) -> None:
        with open(reports, "a") as file:
            file.write(json.dumps([int(os.environ.get("RANK", 0)), figures]) + "\n")

    try:
        for figures in importlib.import_module(f"{__package__}.{worker}").run(**arguments):
            report(figures)
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        report({"error": f"{type(error).__name__}: {last_line}"})
        traceback.print_exc()
        os._exit(1)  # An orderly exit may wait for ranks that are stuck in a collective.
