"""The fused decoder's KV cache: pages of 64 tokens, shared by all the rows of a call."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_dsplugin.fast.pages import CachedRow
from hf_dsplugin.fast.transfers import to_device
from hf_dsplugin.sharding.workspace import PAGE

_PADDING = -(1 << 30)  # a position that no number of steps brings up to zero


class Run(NamedTuple):
    """Consecutive tokens of one row, in a pass of the decoder."""

    row: CachedRow
    start: int
    end: int


class KVCache:
    """It grows with its rows, since most calls stop long before their `max_length`."""

    def __init__(self, empty: Tensor, layers: int) -> None:
        """`empty` is one layer with no slots: [KV heads of keys then of values, 0, head width]."""
        self.layers = [empty] * layers
        self.page_bytes = layers * PAGE * empty.shape[0] * empty.shape[2] * empty.itemsize
        self._lists: Tensor | None = None  # the latest table points into it

    @property
    def pages(self) -> int:
        return self.layers[0].shape[1] // PAGE

    def grow(self, pages: int) -> None:
        for index, old in enumerate(self.layers):  # one at a time, so that the cache is never held twice
            self.layers[index] = old.new_empty(old.shape[0], pages * PAGE, old.shape[2])
            if old.shape[1]:
                self.layers[index][:, : old.shape[1]] = old

    def copy_page(self, source: int, target: int) -> None:
        for layer in self.layers:
            layer.narrow(1, target * PAGE, PAGE).copy_(layer.narrow(1, source * PAGE, PAGE))

    def table(self, runs: Sequence[Run], tokens: int) -> Tensor:
        """What the kernels know of a pass that is padded to this many tokens; see `kernels.common`."""
        device = self.layers[0].device
        self._lists = to_device([page for run in runs for page in run.row.pages], device, torch.int32)
        counts = [run.end - run.start for run in runs]
        firsts = np.cumsum([0, *(len(run.row.pages) for run in runs[:-1])])
        places = np.full((tokens, 2), (_PADDING, self._lists.data_ptr()))
        places[: sum(counts), 0] = [position for run in runs for position in range(run.start, run.end)]
        places[: sum(counts), 1] += np.repeat(firsts, counts) * self._lists.itemsize
        addresses = [layer.data_ptr() for layer in self.layers]
        return to_device(np.concatenate([[self.pages * PAGE], places.ravel(), addresses]), device)


def positions_in(table: Tensor, tokens: int) -> Tensor:
    return table[1 : 1 + 2 * tokens : 2]


def layer_entry(layer: int, tokens: int) -> int:
    return 1 + 2 * tokens + layer


def slots_of(rows: Sequence[CachedRow], ends: Sequence[int], columns: int) -> np.ndarray:
    """[rows, columns]: where the tokens before each row's end lie. A shorter row repeats its first on the left."""
    pages = np.array([page for row in rows for page in row.pages])
    firsts = np.cumsum([0, *(len(row.pages) for row in rows[:-1])])[:, None]
    positions = np.maximum(np.array(ends)[:, None] + np.arange(-columns, 0), 0)
    return pages[firsts + positions // PAGE] * PAGE + positions % PAGE
