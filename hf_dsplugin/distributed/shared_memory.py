"""Collectives through shared memory, for CPU ranks on one host: microseconds a call, where gloo takes hundreds.

A rank writes its piece into its slot, then raises its counter. When every counter has reached its own, it reads all
the slots. Two sets of slots alternate: nobody can begin round n + 2 before everybody has finished reading round n.
"""

import mmap
import os
import platform
import secrets
from functools import lru_cache

import torch
from torch import Tensor

from hf_dsplugin.distributed.channel import Channel
from hf_dsplugin.errors import DisagreementError

SLOT_BYTES = 1 << 20
_HEADER_BYTES = 1 << 16
_LINE = 16  # 8-byte words between counters, so that no two share a cache line


def stores_are_ordered() -> bool:
    """Python has no memory fence. Only on x86 does a reader that sees the counter also see the piece."""
    return platform.machine().lower() in ("x86_64", "amd64")


class SharedMemory:
    def __init__(self, memory: mmap.mmap, channel: Channel) -> None:
        self._channel = channel
        self._rank, self._size = channel.ranks.index(channel.rank), len(channel.ranks)
        self._round = 0
        self._words = memoryview(memory)[:_HEADER_BYTES].cast("q")
        self._lines = [_LINE * (1 + rank) for rank in range(self._size)]
        with torch.inference_mode(False):
            slots = torch.frombuffer(memory, dtype=torch.uint8, offset=_HEADER_BYTES).view(2, self._size, SLOT_BYTES)

        @lru_cache(maxsize=64)  # making the views costs more than the collective
        def views(parity: int, dtype: torch.dtype, count: int) -> tuple[Tensor, tuple[Tensor, ...]]:
            with torch.inference_mode(False):
                pieces = slots[parity].view(dtype)[:, :count]
                return pieces, tuple(pieces[rank] for rank in range(self._size))

        self._views = views

    @classmethod
    def open(cls, channel: Channel) -> "SharedMemory | None":
        """Collective. None, on every rank, if any of them can't use the memory.

        The memory is an anonymous file that peers open through /proc. It has no name to clean up: the kernel frees
        it with the last process, however that ends.
        """
        if not all(channel.share(stores_are_ordered() and hasattr(os, "memfd_create"))):
            return None
        size = _HEADER_BYTES + 2 * len(channel.ranks) * SLOT_BYTES
        with open(os.memfd_create("hf_dsplugin"), "r+b", buffering=0) as own:
            os.fchmod(own.fileno(), 0o600)
            own.truncate(size)
            own.write(cookie := secrets.token_bytes(16))
            path, wanted = channel.share([f"/proc/{os.getpid()}/fd/{own.fileno()}", cookie.hex()])[0]
            memory = None
            try:
                with open(path, "r+b", buffering=0) as file:
                    if os.pread(file.fileno(), 16, 0).hex() == wanted:  # in another container, it's another file
                        memory = mmap.mmap(file.fileno(), size)
            except OSError:
                pass
            usable = all(channel.share(memory is not None))
        return cls(memory, channel) if usable and memory is not None else None

    def all_reduce(self, tensor: Tensor) -> None:
        for piece in _pieces(tensor):
            stacked, rows = self._swap(piece)
            # Every rank adds in the same order, so all get the same bits.
            if self._size == 2:
                torch.add(*rows, out=piece)
            else:
                torch.sum(stacked, 0, out=piece)

    def all_gather(self, gathered: Tensor, tensor: Tensor) -> None:
        start = 0
        for piece in _pieces(tensor):
            gathered.view(self._size, -1)[:, start : start + len(piece)] = self._swap(piece)[0]
            start += len(piece)

    def reduce_scatter(self, own: Tensor, stacked: Tensor) -> None:
        step = SLOT_BYTES // own.itemsize // self._size
        for total, piece in zip(own.view(-1).split(step), stacked.view(self._size, -1).split(step, 1), strict=True):
            parts = self._swap(piece)[0].unflatten(1, piece.shape)[:, self._rank]
            if self._size == 2:
                torch.add(parts[0], parts[1], out=total)
            else:
                torch.sum(parts, 0, out=total)

    def close(self) -> None:
        """Nothing to do: no thread can be blocked in here, and the mapping goes with this object."""

    def _swap(self, piece: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        self._round = turn = self._round + 1
        words, parity, nbytes = self._words, turn % 2, piece.nbytes
        stacked, rows = self._views(parity, piece.dtype, piece.numel())
        (rows[self._rank] if piece.ndim == 1 else rows[self._rank].view(piece.shape)).copy_(piece)
        own = self._lines[self._rank]
        words[own + 1 + parity] = nbytes
        words[own] = turn
        for rank, line in enumerate(self._lines):
            if words[line] < turn:
                self._channel.wait_until(lambda line=line: words[line] >= turn)  # type: ignore[misc]
            if words[line + 1 + parity] != nbytes:
                raise DisagreementError(f"Rank {self._channel.ranks[rank]} sums a tensor of another size.")
        return stacked, rows


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    flat = tensor.view(-1)
    return (flat,) if flat.nbytes <= SLOT_BYTES else flat.split(SLOT_BYTES // flat.itemsize)
