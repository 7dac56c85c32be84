"""The tensors in a checkpoint's files, readable a piece at a time."""

import contextlib
import json
import math
import mmap
import os
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hf_dsplugin.errors import CheckpointError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Stored:
    """A tensor, seen as a matrix: all its dimensions but the last, by the last. A vector is a column."""

    name: str
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    # An offset in the file; or tensors of one size that lie end to end in it, as experts do; or what gives it whole.
    source: "int | tuple[Stored, ...] | Callable[[], Tensor]"
    version: tuple[int, ...] = ()  # of the file, when its header was read

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def width(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def is_in_file(self) -> bool:
        """Whether its bytes can be read as they lie."""
        return self.source[0].is_in_file if isinstance(self.source, tuple) else isinstance(self.source, int)

    def viewed_as(self, shape: tuple[int, ...], dtype: torch.dtype) -> "Stored":
        view = replace(self, shape=shape, dtype=dtype)
        if view.nbytes != self.nbytes:
            raise CheckpointError(f"{self.name} in {self.path} has {self.nbytes} bytes; the model needs {view.nbytes}.")
        return view

    def read(self, rows: range, columns: range, out: np.ndarray, opened: "OpenFile") -> None:
        """Fills `out`, which is [rows, the columns' bytes]."""
        itemsize = self.dtype.itemsize
        row_bytes, wanted = self.width * itemsize, slice(columns.start * itemsize, columns.stop * itemsize)
        if isinstance(self.source, tuple):
            height = self.source[0].nbytes // row_bytes
            for index in range(rows.start // height, -(-rows.stop // height)):
                top, piece = index * height, self.source[index].viewed_as((height, self.width), self.dtype)
                inside = range(max(rows.start, top) - top, min(rows.stop, top + height) - top)
                piece.read(inside, columns, out[top + inside.start - rows.start :][: len(inside)], opened)
            return
        if callable(self.source):
            whole = self.source().reshape(-1).view(torch.uint8).view(-1, row_bytes)
            out[:] = whole.numpy()[rows.start : rows.stop, wanted]
            return

        start, length = self.source + rows.start * row_bytes, len(rows) * row_bytes
        try:
            file = opened.descriptor(self)
            if len(columns) == self.width:
                rest = out.data.cast("B")
                while rest:  # a call reads at most 2 GiB
                    if not (count := os.preadv(file, [rest], start + length - len(rest))):
                        raise OSError("the file ends early")
                    rest = rest[count:]
            else:  # one mapping copies just our columns, where reading would take a call for each row
                lead = start % mmap.ALLOCATIONGRANULARITY
                with mmap.mmap(file, lead + length, prot=mmap.PROT_READ, offset=start - lead) as pages:
                    out[:] = np.ndarray((len(rows), row_bytes), np.uint8, pages, lead)[:, wanted]
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Can't read {self.name} from {self.path}: {error}") from None

    def read_bytes(self, span: range) -> bytes:
        return self._read_span(span).numpy().tobytes()

    def read_whole(self) -> Tensor:
        return self._read_span(range(self.nbytes)).view(self.dtype).view(self.shape)

    def transposed(self) -> "Stored":
        return replace(self, shape=self.shape[::-1], source=lambda: self.read_whole().T.contiguous())

    def equals(self, other: "Stored") -> bool:
        spans = (range(start, min(start + (1 << 22), self.nbytes)) for start in range(0, self.nbytes, 1 << 22))
        alike = (self.dtype, self.shape) == (other.dtype, other.shape)
        return alike and all(self.read_bytes(span) == other.read_bytes(span) for span in spans)

    def _read_span(self, span: range) -> Tensor:
        buffer = torch.empty(len(span), dtype=torch.uint8, device="cpu")
        if span:
            with contextlib.closing(OpenFile()) as opened:
                self.viewed_as((self.nbytes,), torch.uint8).read(span, range(1), buffer.numpy()[:, None], opened)
        return buffer


class OpenFile:
    """Keeps the file that was read last open for the next read."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._descriptor = -1

    def descriptor(self, stored: Stored) -> int:
        if stored.path is not self._path:
            self.close()
            self._descriptor, self._path = os.open(stored.path, os.O_RDONLY), stored.path
            if stored.version not in ((), _version(self._descriptor)):
                self.close()
                raise OSError("the file has changed since the model was loaded")
        return self._descriptor

    def close(self) -> None:
        if self._path:
            self._path = None
            os.close(self._descriptor)


def _version(file: int) -> tuple[int, ...]:
    status = os.fstat(file)
    return status.st_size, status.st_mtime_ns


def list_tensors(files: Iterable[str]) -> dict[str, Stored]:
    """Reads and validates the headers, and no weights."""
    tensors: dict[str, Stored] = {}
    for path in map(Path, files):
        try:
            found = _list_safetensors(path) if path.suffix.lower() == ".safetensors" else _list_pytorch(path)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Can't read {path}: {error}") from None
        except KeyError as error:
            raise CheckpointError(f"Can't read {path}: it has a tensor of the unknown dtype {error}.") from None
        tensors |= {tensor.name: tensor for tensor in found}
    return tensors


def _list_safetensors(path: Path) -> list[Stored]:
    with safe_open(path, framework="np"), path.open("rb") as file:  # the library validates, but hides the offsets
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        start, version = file.tell(), _version(file.fileno())
        return [
            Stored(name, path, DTYPES[entry["dtype"]], tuple(entry["shape"]), start + entry["data_offsets"][0], version)
            for name, entry in header.items()
        ]


def _list_pytorch(path: Path) -> list[Stored]:
    # Only the zip format, the default since PyTorch 1.6, can be mapped. An older file is read whole.
    try:
        state = dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # bytes that are no pickle can raise anything
        reason = error.strerror if isinstance(error, OSError) else None
        reason = reason or "it is cut, or is not a PyTorch file of plain tensors. A Git LFS pointer, perhaps?"
        raise CheckpointError(f"Can't read {path}: {reason}") from error
    tensors = {name: value.detach() for name, value in state.items() if isinstance(value, Tensor)}
    return [Stored(name, path, value.dtype, tuple(value.shape), value.contiguous) for name, value in tensors.items()]
