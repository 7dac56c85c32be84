"""Sharded bf16 safetensors checkpoints of a shape, written once and then reused."""

import json
import math
from collections import defaultdict
from pathlib import Path

from .launch import Launch, launch
from .shapes import SHAPES, OtherShape, Shape

Sizes = dict[str, tuple[int, ...]]


def checkpoint(shape: str, root: Path, *, sparse: bool = False, start: Launch = launch) -> str:
    """The folder of a checkpoint with random weights, or with holes that read as zeros if `sparse`."""
    folder = root / f"{shape}{'-sparse' if sparse else ''}"
    config, marker = SHAPES[shape].config(), folder / "config.json"
    if marker.exists() and json.loads(marker.read_text()) == config:
        return str(folder)

    folder.mkdir(parents=True, exist_ok=True)
    marker.unlink(missing_ok=True)
    shards = _split(SHAPES[shape])
    for file, sizes in shards.items():
        _write_empty(folder / file, sizes)
    index = {
        "metadata": {"total_size": sum(map(_nbytes, SHAPES[shape].tensors().values()))},
        "weight_map": {name: file for file, sizes in shards.items() for name in sizes},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if not sparse:
        (outcome,) = start("weights", {"files": [str(folder / file) for file in shards]}, deadline=600)
        if "error" in outcome:
            raise SystemExit(f"Could not write {folder}: {outcome['error']}")
    marker.write_text(json.dumps(config))  # Last, so that a checkpoint cut short is never reused.
    return str(folder)


def _nbytes(size: tuple[int, ...]) -> int:
    return 2 * math.prod(size)


def _split(shape: Shape | OtherShape) -> dict[str, Sizes]:
    tensors = shape.tensors()
    total, offset = sum(map(_nbytes, tensors.values())), 0
    shards: dict[str, Sizes] = defaultdict(dict)
    for name, size in tensors.items():
        shards[f"model-{offset * shape.shards // total + 1:05}-of-{shape.shards:05}.safetensors"][name] = size
        offset += _nbytes(size)
    return shards


def _write_empty(path: Path, sizes: Sizes) -> None:
    entries: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, size in sizes.items():
        entries[name] = {"dtype": "BF16", "shape": size, "data_offsets": [offset, offset + _nbytes(size)]}
        offset += _nbytes(size)
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + offset)
