"""The fused decoder's KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MIN_GROWTH = 256


class KVCache:
    """A left-padded batch. It grows with the sequence, since most calls stop long before their `max_length`."""

    def __init__(self, empty: Tensor, layers: int, starts: Sequence[int], max_length: int) -> None:
        """`empty` is one layer with no columns: [rows, KV heads of keys then of values, 0, head width]."""
        self.layers = [empty] * layers
        self.starts = list(starts)  # each row's first column after its padding
        self.length = 0
        self._max_length = max_length

    @property
    def capacity(self) -> int:
        return self.layers[0].shape[2]

    def reserve(self, columns: int) -> bool:
        """Makes room for more columns, and says whether the layers moved."""
        needed = self.length + columns
        if needed <= self.capacity:
            return False
        capacity = max(needed, min(self._max_length, needed + max(_MIN_GROWTH, needed // 4)))
        for index, old in enumerate(self.layers):  # one at a time, so that the cache is never held twice
            self.layers[index] = old.new_empty(*old.shape[:2], capacity, old.shape[3])
            if self.length:
                self.layers[index][:, :, : self.length] = old[:, :, : self.length]
        return True

    def keep(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, device=self.layers[0].device)
        self.starts = [self.starts[row] for row in rows]
        for layer, old in enumerate(self.layers):
            self.layers[layer] = old[index]

    def table(self) -> Tensor:
        """What the kernels know of the cache; see `kernels.common`."""
        return torch.tensor([self.length, self.capacity, *self.starts, *(layer.data_ptr() for layer in self.layers)])

    def table_slot(self, layer: int) -> int:
        return 2 + len(self.starts) + layer
