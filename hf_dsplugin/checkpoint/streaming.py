"""Moves pieces of a checkpoint to the device on several threads, each through one small reusable buffer."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_dsplugin.checkpoint.stored import Stored

PIECE_BYTES = 8 << 20
_MAX_THREADS = 16


@dataclass(frozen=True)
class Transfer:
    """A rectangle of a stored tensor, and what becomes of it."""

    stored: Stored
    rows: range
    columns: range
    target: Tensor | Callable[[slice, Tensor], None]  # [rows, columns], or a function of some rows and their values

    @property
    def nbytes(self) -> int:
        return len(self.rows) * len(self.columns) * self.stored.dtype.itemsize

    def pieces(self) -> Iterator[slice]:
        step = max(1, PIECE_BYTES // (len(self.columns) * self.stored.dtype.itemsize or 1))
        return (slice(start, start + step) for start in range(0, len(self.rows) if self.columns else 0, step))


class Streamer(contextlib.AbstractContextManager["Streamer"]):
    def __init__(self, device: torch.device, ranks_on_host: int) -> None:
        self._device = device
        threads = min(_MAX_THREADS, max(2, (os.cpu_count() or 1) // ranks_on_host))
        self._pool = ThreadPoolExecutor(threads, "dsplugin-load", self._prepare_thread)
        self._local = threading.local()

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def run(self, transfers: Iterable[Transfer], on_progress: Callable[[int], None]) -> None:
        """Starts on each transfer as the iterable yields it, so that allocation overlaps reading."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # our streams may be handed memory that earlier work still uses
        pending = [self._pool.submit(self._move, t, piece) for t in transfers for piece in t.pieces()]
        for moved in pending:
            on_progress(moved.result())

    def _prepare_thread(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream())

    @torch.inference_mode()  # the caller's mode is not this thread's, and only this one may write to any tensor
    def _move(self, transfer: Transfer, piece: slice) -> int:
        stored, rows, target = transfer.stored, transfer.rows[piece], transfer.target
        on_gpu = self._device.type == "cuda"
        if not on_gpu and isinstance(target, Tensor) and target.dtype == stored.dtype:
            return stored.read(rows, transfer.columns, target[piece].view(-1).view(torch.uint8)).nbytes

        local, size = self._local, max(PIECE_BYTES, transfer.nbytes // len(transfer.rows))
        if len(getattr(local, "buffer", ())) < size:
            local.buffer = torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu)
        values = stored.read(rows, transfer.columns, local.buffer)
        if not isinstance(target, Tensor):
            target(piece, values.to(self._device, non_blocking=True))
        elif target.dtype == stored.dtype:
            target[piece].copy_(values, non_blocking=True)
        else:  # converted on the device
            target[piece].copy_(values.to(self._device, non_blocking=True))
        if on_gpu:
            torch.cuda.current_stream().synchronize()  # the buffer is free again
        return values.nbytes
