"""A process's use of host memory and files, from /proc."""

import re
import threading
import time
from pathlib import Path
from typing import Self

from transformers import PreTrainedModel

MB = 1e6
_MAPPING = re.compile(rb" ([r-][w-][x-][ps]) [0-9a-f]{8,} .*?\nRss: +(\d+).*?\nAnonymous: +(\d+)", re.DOTALL)


class HostPeak:
    """The peak growth of private host memory inside a `with` block, in `bytes`.

    That is anonymous memory plus writable shared mappings, where pinned buffers live. RssShmem would not do for the
    latter: it also counts a checkpoint that is mapped from a memory-backed folder.
    """

    def __enter__(self) -> Self:
        self.bytes = 0
        self.bytes_read = 0  # By the sampling itself, which adds to the process's count.
        self._walk()
        self._baseline = self._now()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        done = False
        while not done:
            done = self._done.wait(0.01)
            if done or time.monotonic() > self._next_walk:
                self._walk()
            self.bytes = max(self.bytes, self._now() - self._baseline)

    def _walk(self) -> None:
        start = time.monotonic()
        mappings = _MAPPING.findall(self._read("smaps"))
        self._shared_kib = sum(int(resident) for mode, resident, _ in mappings if mode == b"rw-s")
        self._anonymous_kib = sum(int(anonymous) for mode, _, anonymous in mappings if mode != b"rw-s")
        # This visits every page, so it must be rare enough not to slow the load that is being timed.
        self._next_walk = start + min(20 * (time.monotonic() - start), 2)

    def _now(self) -> int:
        counter = re.search(rb"RssAnon:\s+(\d+)", self._read("status"))  # Sandboxes may lack it.
        return 1024 * (self._shared_kib + (int(counter[1]) if counter else self._anonymous_kib))

    def _read(self, name: str) -> bytes:
        content = Path("/proc/self", name).read_bytes()
        self.bytes_read += len(content)
        return content


def bytes_read() -> float:
    """What read calls have returned so far (rchar); pages of a mapped file don't count. NaN where it isn't kept."""
    counters = Path("/proc/self/io")
    return int(counters.read_text().split()[1]) if counters.exists() else float("nan")


def planned_peak(model: PreTrainedModel, batch: int, context: int) -> int:
    """What the planner predicts for this rank's device."""
    from hf_dsplugin.sharding.workspace import Workload, working_bytes

    plan = model.ds_engine.plan
    return plan.weight_bytes + sum(working_bytes(model, plan, Workload(batch, context), on_gpu=True))
