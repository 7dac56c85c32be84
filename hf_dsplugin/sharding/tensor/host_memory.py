"""Host memory that doesn't weigh on the machine."""

import mmap
import os
import tempfile
import warnings

import torch
from torch import Tensor

from hf_dsplugin.errors import DoesNotFitError


def file_buffer(nbytes: int, folder: str | None = None) -> Tensor:
    """Bytes in a file with no name, which the kernel writes out when it needs the memory, and frees after a kill."""
    if not nbytes:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    folder = folder or tempfile.gettempdir()
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, nbytes)  # or a full disk would be a bus error later
        except OSError as error:
            raise DoesNotFitError(f"There is no room for {nbytes} bytes of weights in {folder}: {error}") from None
        return torch.from_file(f"/proc/self/fd/{file.fileno()}", True, nbytes, dtype=torch.uint8, device="cpu")


def reserved_addresses(nbytes: int) -> torch.UntypedStorage:
    """A range of addresses that nothing else has, with no memory behind it."""
    unreadable = mmap.mmap(-1, max(1, nbytes), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=0)
    with warnings.catch_warnings(action="ignore"):  # that it is not writable
        return torch.frombuffer(unreadable, dtype=torch.uint8).untyped_storage()
