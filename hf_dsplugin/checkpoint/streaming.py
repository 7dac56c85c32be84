"""Moves pieces of a checkpoint to the device on several threads, each through one small reusable buffer."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from hf_dsplugin.checkpoint.stored import OpenFile, Stored
from hf_dsplugin.distributed import progress

T = TypeVar("T")

PIECE_BYTES = 8 << 20
_MAX_THREADS = 16
_MAX_QUANTIZING_THREADS = 12  # each holds some copies of its piece on the device
_REPORT_SECONDS = 0.1


@dataclass(frozen=True)
class Transfer:
    """A rectangle of a stored tensor, and what becomes of it."""

    stored: Stored
    rows: range
    columns: range
    target: Tensor | Callable[[slice, Tensor], None]  # [rows, columns], or a function of some rows and their values
    wanted: range  # the target's rows that are to be filled

    @property
    def row_bytes(self) -> int:
        return len(self.columns) * self.stored.dtype.itemsize

    def pieces(self, nbytes: int) -> list[slice]:
        starts = self.wanted[:: max(1, nbytes // self.row_bytes)] if self.columns else range(0)
        return [slice(start, min(start + starts.step, self.wanted.stop)) for start in starts]


def _drained(queue: deque[T]) -> Iterator[T]:
    """Several threads may take from one queue."""
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()


def _prepare_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())


class Streamer:
    """Its threads end, and their buffers go, when it does."""

    def __init__(self, device: torch.device, ranks_on_host: int, quantizes: bool) -> None:
        self._device = device
        self._on_progress: Callable[[int], object] = lambda nbytes: None
        most = _MAX_QUANTIZING_THREADS if quantizes else _MAX_THREADS
        self._threads = min(most, max(2, (os.cpu_count() or 1) // ranks_on_host))
        # Quantizing a piece takes dozens of calls, and with small ones many threads would queue for the interpreter.
        self._piece_bytes = PIECE_BYTES * (2 if quantizes and self._threads > 4 else 1)
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process: a forked worker has none of its parent's threads
        self._local = threading.local()

    @contextlib.contextmanager
    def reporting(self, on_progress: Callable[[int], object]) -> Iterator[None]:
        silent, self._on_progress = self._on_progress, on_progress
        try:
            yield
        finally:
            self._on_progress = silent

    def run(self, transfers: Iterable[Transfer]) -> None:
        pieces = deque((transfer, piece) for transfer in transfers for piece in transfer.pieces(self._piece_bytes))
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # our streams may be handed memory that earlier work still uses
        moved: deque[int] = deque()
        if (pool := self._pools.get(pid := os.getpid())) is None:
            pool = self._pools[pid] = ThreadPoolExecutor(
                self._threads, "dsplugin-load", _prepare_thread, (self._device,)
            )
        working = {pool.submit(self._work, pieces, moved) for _ in range(min(self._threads, len(pieces)))}
        try:
            while working:
                finished, working = wait(working, _REPORT_SECONDS, FIRST_EXCEPTION)
                for worker in finished:
                    worker.result()
                self._on_progress(sum(_drained(moved)))
        finally:  # after a failure, no thread may go on writing to memory that the caller frees
            pieces.clear()
            wait(working)

    @torch.inference_mode()  # the caller's mode is not this thread's, and only this one may write to any tensor
    def _work(self, pieces: deque[tuple[Transfer, slice]], moved: deque[int]) -> None:
        """Each call into PyTorch or the system hands the interpreter lock over, so a plain copy makes very few."""
        buffer_for, on_gpu = cache(self._buffer_for), self._device.type == "cuda"
        with contextlib.closing(OpenFile()) as opened:
            for transfer, piece in _drained(pieces):
                stored, rows, target = transfer.stored, transfer.rows[piece], transfer.target
                if not on_gpu and isinstance(target, Tensor) and target.dtype == stored.dtype:
                    in_place = target[piece].view(-1).view(torch.uint8).view(len(rows), -1)
                    stored.read(rows, transfer.columns, in_place.numpy(), opened)
                else:
                    raw, values = buffer_for(stored.dtype, len(rows), transfer.row_bytes)
                    stored.read(rows, transfer.columns, raw, opened)
                    self._deliver(values, target, piece)
                moved.append(len(rows) * transfer.row_bytes)
                progress.advance()

    def _buffer_for(self, dtype: torch.dtype, rows: int, row_bytes: int) -> tuple[np.ndarray, Tensor]:
        """This thread's, as rows of bytes and of values."""
        local, size = self._local, max(self._piece_bytes, row_bytes)
        if len(getattr(local, "buffer", ())) < size:
            local.buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")
        buffer = local.buffer[: rows * row_bytes]
        return buffer.numpy().reshape(rows, -1), buffer.view(dtype).view(rows, -1)

    def _deliver(self, values: Tensor, target: Tensor | Callable[[slice, Tensor], None], piece: slice) -> None:
        """Afterwards the buffer is free again."""
        if not isinstance(target, Tensor):
            target(piece, values.to(self._device, non_blocking=True))
        elif target.dtype == values.dtype:
            target[piece].copy_(values)
            return
        else:  # converted on the device
            target[piece].copy_(values.to(self._device, non_blocking=True))
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
