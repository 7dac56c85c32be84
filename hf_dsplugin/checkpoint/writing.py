"""Writes safetensors files a tensor at a time, where the library would want all of a file's tensors at once."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from hf_dsplugin.checkpoint.stored import DTYPES
from hf_dsplugin.distributed import progress
from hf_dsplugin.errors import CheckpointError

Layout = Mapping[str, Tensor]  # only their shapes and dtypes count, so they may be on the meta device

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_safetensors(files: Mapping[Path, Layout], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """`tensors` gives each tensor of the layouts once, in any order."""
    pending = {
        name: (path, offset) for path, layout in files.items() for name, offset in _write_header(path, layout).items()
    }
    for name, tensor in tensors:
        path, offset = pending.pop(name)
        if (tensor.shape, tensor.dtype) != (files[path][name].shape, files[path][name].dtype):
            raise CheckpointError(f"{name} changed its shape or dtype while the model was being saved.")
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        progress.advance()
    if pending:
        raise CheckpointError(f"{next(iter(pending))} went missing while the model was being saved.")


def _write_header(path: Path, layout: Layout) -> dict[str, int]:
    """Returns where each tensor goes. The widest dtypes come first, which keeps every tensor aligned."""
    starts, entries, end = {}, {}, 0
    for name, tensor in sorted(layout.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (starts[name], end),
        }
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    return {name: 8 + len(header) + start for name, start in starts.items()}
