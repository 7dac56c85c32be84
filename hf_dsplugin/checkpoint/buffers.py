"""Large byte buffers on the host. They bypass malloc, so that what a rank frees is really returned."""

import contextlib
import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def _map(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, max(1, nbytes), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # only a hint: it saves 511 of 512 page faults
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def new_buffer(nbytes: int, device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    return torch.from_numpy(np.frombuffer(_map(nbytes), np.uint8, nbytes))


def new_vector(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if length * dtype.itemsize < _HUGE_PAGE:
        return torch.empty(length, dtype=dtype, device=device)
    return new_buffer(length * dtype.itemsize, device).view(dtype)


def pinned_buffer(nbytes: int) -> Tensor:
    """PyTorch's pinned allocator would round each size up to a power of two, and never give it back."""
    memory = _map(nbytes)
    array, runtime = np.frombuffer(memory, np.uint8, nbytes), torch.cuda.cudart()
    address = array.ctypes.data
    torch.cuda.check_error(runtime.cudaHostRegister(address, len(memory), 0))
    weakref.finalize(array, lambda still_mapped: runtime.cudaHostUnregister(address), memory).atexit = False
    return torch.from_numpy(array)


class BufferPool:
    """Buffers for streamed blocks. One is reused only once no tensor views it, so a weight held by the model's own
    code can never be overwritten. CUDA's caching allocator already works this way."""

    def __init__(self, largest: int, device: torch.device) -> None:
        self._largest, self._device = largest, device
        self._free: list[mmap.mmap] = []

    def take(self, nbytes: int) -> Tensor:
        if self._device.type == "cuda":
            return new_buffer(self._largest, self._device)[:nbytes]  # one size, so the allocator can't fragment
        memory = self._free.pop() if self._free else _map(self._largest)
        array = np.frombuffer(memory, np.uint8, nbytes)
        weakref.finalize(array, self._free.append, memory).atexit = False
        return torch.from_numpy(array)

    def release(self) -> None:
        self._free = []
