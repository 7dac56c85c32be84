"""Moves pieces of a checkpoint to the device on several threads, each through one small reusable buffer."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_dsplugin.checkpoint.stored import Files, Stored

PIECE_BYTES = 8 << 20  # a thread's task
_MAX_THREADS = 16
_MAX_QUANTIZING_THREADS = 12  # each holds some copies of its piece on the device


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

    def pieces(self, rows: range, nbytes: int) -> list[slice]:
        starts = rows[:: max(1, nbytes // self.row_bytes)] if self.columns else range(0)
        return [slice(start, min(start + starts.step, rows.stop)) for start in starts]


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
        threads = min(most, max(2, (os.cpu_count() or 1) // ranks_on_host))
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
        pieces = ((each, piece) for each in transfers for piece in each.pieces(each.wanted, self._piece_bytes))
        pending = [self._pool.submit(self._move, *piece) for piece in pieces]
        try:
            for moved in pending:
                self._on_progress(moved.result())
        finally:  # after a failure, no thread may go on writing to memory that the caller frees
            wait([moved for moved in pending if not moved.cancel()])

    @torch.inference_mode()  # the caller's mode is not this thread's, and only this one may write to any tensor
    def _move(self, transfer: Transfer, piece: slice) -> int:
        stored, target, rows = transfer.stored, transfer.target, transfer.rows[piece]
        with Files() as files:
            if self._device.type == "cpu" and isinstance(target, Tensor) and target.dtype == stored.dtype:
                in_place = target[piece].view(-1).view(torch.uint8).view(len(rows), -1)
                stored.read(rows, transfer.columns, in_place.numpy(), files)
            else:
                self._move_through_buffer(transfer, range(piece.start, piece.stop), files)
        return len(rows) * transfer.row_bytes

    def _move_through_buffer(self, transfer: Transfer, wanted: range, files: Files) -> None:
        """Each call into PyTorch or the system hands the interpreter lock over, so the loop makes few."""
        stored, target, on_gpu = transfer.stored, transfer.target, self._device.type == "cuda"
        # A plain copy goes in quarters: a smaller buffer stays in the processor's cache, and is pinned sooner.
        size = max(self._piece_bytes // (4 if isinstance(target, Tensor) else 1), transfer.row_bytes)
        if len(getattr(self._local, "buffer", ())) < size:
            self._local.buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        buffer = self._local.buffer[: size - size % transfer.row_bytes].view(-1, transfer.row_bytes)
        raw, typed = buffer.numpy(), buffer.view(stored.dtype)
        for part in transfer.pieces(wanted, size):
            rows = transfer.rows[part]
            stored.read(rows, transfer.columns, raw[: len(rows)], files)
            values = typed if len(rows) == len(raw) else typed[: len(rows)]
            if not isinstance(target, Tensor):
                target(part, values.to(self._device, non_blocking=True))
            elif target.dtype == stored.dtype:
                target[part].copy_(values)
                continue
            else:  # converted on the device
                target[part].copy_(values.to(self._device, non_blocking=True))
            if on_gpu:
                torch.cuda.current_stream().synchronize()  # the buffer is free again
