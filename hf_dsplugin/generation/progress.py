"""A progress bar for a job of many prompts, once it has run for a while."""

import time
from typing import Any

from transformers.utils import logging as hf_logging

_QUIET_SECONDS = 5.0
_LEAST_ROWS = 16


class Progress:
    def __init__(self, rows: int, is_wanted: bool) -> None:
        self._rows, self._is_wanted = rows, is_wanted and rows >= _LEAST_ROWS
        self._start, self._shown = time.monotonic(), 0
        self._bar: Any = None

    def show(self, finished: int) -> None:
        if self._bar is not None:
            self._bar.update(finished - self._shown)
        elif self._is_wanted and time.monotonic() - self._start > _QUIET_SECONDS:
            self._bar = hf_logging.tqdm(total=self._rows, initial=finished, desc="Generating", unit=" sequences")
        self._shown = finished

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
