"""Which GPUs the loaded torch and NCCL were compiled for."""

import mmap
import re
import struct
from pathlib import Path
from typing import Literal, TypedDict

import torch

_FAT_BINARY = re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)) + b"(.{8})"  # magic, version, header size; size
_FAT_ENTRY = struct.Struct("<H2xIQ12xI")  # kind, header size, payload size, architecture
_PTX, _MACHINE_CODE = 1, 2


class Build(TypedDict):
    """An architecture is a compute capability times ten: 120 for an RTX 5090."""

    version: str
    machine_code: list[int]
    ptx: list[int]  # the driver can compile this at start-up, for the same architecture or any later one


def support(build: Build, architecture: int) -> Literal["machine code", "PTX only", "none", "unknown"]:
    if not build["machine_code"] and not build["ptx"]:
        return "unknown"
    if any(built // 10 == architecture // 10 and built <= architecture for built in build["machine_code"]):
        return "machine code"
    return "PTX only" if any(built <= architecture for built in build["ptx"]) else "none"


def torch_build() -> Build:
    targets = " ".join(torch.cuda.get_arch_list())
    machine_code, ptx = ([int(n) for n in re.findall(rf"{kind}_(\d+)", targets)] for kind in ("sm", "compute"))
    return {"version": str(torch.__version__), "machine_code": machine_code, "ptx": ptx}


def nccl_library() -> Path | None:
    """The file in use, which after an upgrade or a preload is not the version that torch reports."""
    found = re.search(r"/.*/libnccl\.so[.\d]*$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE)
    return Path(found[0]) if found else None


def nccl_build() -> Build | None:
    if library := nccl_library():
        return read_nccl_build(library)
    if torch.distributed.is_nccl_available():  # linked into torch, and compiled with it
        return torch_build() | {"version": ".".join(map(str, torch.cuda.nccl.version()))}
    return None


def read_nccl_build(library: Path) -> Build:
    """Walks the headers of the library's fat binaries, as cuobjdump would if it were installed."""
    found: dict[int, set[int]] = {_PTX: set(), _MACHINE_CODE: set()}
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        versions = re.findall(rb"NCCL version (\d[\w.]*\+[\w.]+)", data)
        for start, size in [(fat.end(), fat[1]) for fat in re.finditer(_FAT_BINARY, data, re.DOTALL)]:
            end = min(start + int.from_bytes(size, "little"), len(data))
            while start + _FAT_ENTRY.size <= end:
                kind, header, payload, architecture = _FAT_ENTRY.unpack_from(data, start)
                found.get(kind, set()).add(architecture)
                start += max(header, _FAT_ENTRY.size) + payload
    version = versions[0].decode() if versions else "unknown"
    return {"version": version, "machine_code": sorted(found[_MACHINE_CODE]), "ptx": sorted(found[_PTX])}
