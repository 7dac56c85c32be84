"""Results: each row as it finishes, then a Markdown table with the hardware and library versions."""

import contextlib
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from .launch import Figures

LIBRARIES = ("torch", "triton", "transformers", "accelerate", "bitsandbytes", "deepspeed")


def print_table(title: str, rows: Iterable[Figures]) -> None:
    finished = []
    for row in rows:
        print("; ".join(f"{column}: {_cell(value)}" for column, value in row.items()), flush=True)
        finished.append(row)
    columns = sorted(dict.fromkeys(column for row in finished for column in row), key=lambda name: name == "error")
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(column, "")) for column in columns] for row in finished)]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    print(f"\n### {title}\n\n{table}\n\n{_hardware()}; {_versions()}\n", flush=True)


def _cell(value: float | str) -> str:
    if isinstance(value, str):
        return value.replace("|", r"\|")
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"]
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        parts += subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    return ", ".join(parts)


def _versions() -> str:
    versions = [f"Python {platform.python_version()}"]
    for library in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    return ", ".join(versions)
