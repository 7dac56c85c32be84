"""Fills empty bf16 safetensors files with random weights."""

import json
import math
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

PIECE = 8 * 2**20  # values


def run(files: list[str]) -> Iterator[dict]:
    device = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
    with ThreadPoolExecutor() as pool:
        yield {"files": len(list(pool.map(lambda file: _fill(Path(file), device), files)))}


def _fill(path: Path, device: torch.device) -> None:
    generator = torch.Generator(device).manual_seed(zlib.crc32(path.name.encode()))
    staging = torch.empty(PIECE, dtype=torch.bfloat16, pin_memory=device.type == "cuda")
    buffer = staging.view(torch.uint8).numpy()
    with path.open("r+b") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        del entries["__metadata__"]
        for name, entry in entries.items():  # In the order of their data.
            total = math.prod(entry["shape"])
            for start in range(0, total, PIECE):
                values = torch.ones(min(PIECE, total - start), device=device)
                if "norm" not in name:
                    values.normal_(std=0.02, generator=generator)
                staging[: len(values)].copy_(values.bfloat16())
                file.write(buffer[: 2 * len(values)])
        # Read it once, so that the first contender finds the page cache as the later ones do.
        file.seek(0)
        while file.readinto(buffer):
            pass
