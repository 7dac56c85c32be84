"""Moves pieces of a checkpoint to the device on several threads, each through one small reusable buffer."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_dsplugin.checkpoint.stored import Stored

PIECE_BYTES = 8 << 20
_MAX_THREADS = 12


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


def _prepare_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())


class Streamer:
    """Its threads end, and their buffers go, when it does."""

    def __init__(self, device: torch.device, ranks_on_host: int, quantizes: bool) -> None:
        self._device = device
        self._on_progress: Callable[[int], object] = lambda nbytes: None
        threads = min(_MAX_THREADS, max(2, (os.cpu_count() or 1) // ranks_on_host))
        # A piece takes a dozen Python calls, and with small ones many threads would queue for the interpreter lock.
        self._piece_bytes = PIECE_BYTES * (2 if (quantizes or device.type == "cuda") and threads > 4 else 1)
        self._pool = ThreadPoolExecutor(threads, "dsplugin-load", _prepare_thread, (device,))
        self._local = threading.local()

    @contextlib.contextmanager
    def reporting(self, on_progress: Callable[[int], object]) -> Iterator[None]:
        silent, self._on_progress = self._on_progress, on_progress
        try:
            yield
        finally:
            self._on_progress = silent

    def run(self, transfers: Iterable[Transfer]) -> None:
        """Starts on each transfer as the iterable yields it, so that allocation overlaps reading."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # our streams may be handed memory that earlier work still uses
        pending = [self._pool.submit(self._move, t, piece) for t in transfers for piece in t.pieces(self._piece_bytes)]
        try:
            for moved in pending:
                self._on_progress(moved.result())
        finally:  # after a failure, no thread may go on writing to memory that the caller frees
            wait([moved for moved in pending if not moved.cancel()])

    @torch.inference_mode()  # the caller's mode is not this thread's, and only this one may write to any tensor
    def _move(self, transfer: Transfer, piece: slice) -> int:
        stored, rows, target = transfer.stored, transfer.rows[piece], transfer.target
        on_gpu = self._device.type == "cuda"
        if not on_gpu and isinstance(target, Tensor) and target.dtype == stored.dtype:
            return stored.read(rows, transfer.columns, target[piece].view(-1).view(torch.uint8)).nbytes

        local, size = self._local, max(self._piece_bytes, transfer.row_bytes)
        if len(getattr(local, "buffer", ())) < size:
            local.buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        values = stored.read(rows, transfer.columns, local.buffer)
        if not isinstance(target, Tensor):
            target(piece, values.to(self._device, non_blocking=True))
        elif target.dtype == stored.dtype:
            return target[piece].copy_(values).nbytes
        else:  # converted on the device
            target[piece].copy_(values.to(self._device, non_blocking=True))
        if on_gpu:
            torch.cuda.current_stream().synchronize()  # the buffer is free again
        return values.nbytes
