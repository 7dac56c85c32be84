"""A tensor with no memory of its own: a shape and strides over the whole of a `ShardedStorage`."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from hf_dsplugin.sharding.tensor.storage import ShardedStorage


class ShardedView(Tensor):
    store: ShardedStorage
    is_entire: bool  # it has the storage's own shape, order and dtype

    __torch_function__: Any = torch._C._disabled_torch_function_impl  # so that `shape` and the like cost no more

    @classmethod
    def over(cls, store: ShardedStorage, like: Tensor | None = None) -> Self:
        """With the strides of `like`; by default, the entire tensor."""
        shape = store.placement.shard.shape
        geometry: Any = (shape,) if like is None else (like.shape, like.stride(), like.storage_offset())
        dtype = store.dtype if like is None else like.dtype
        with torch.inference_mode(False):
            view: Any = Tensor._make_wrapper_subclass(cls, *geometry, dtype=dtype, device=store.device)  # type: ignore[misc]
        view.store = store
        view.is_entire = like is None or (like.shape == shape and like.is_contiguous() and dtype == store.dtype)
        return view

    def as_meta(self) -> Tensor:
        """A view of an empty whole, on which PyTorch can work out further views."""
        return self.within(torch.empty(self.store.nbytes, dtype=torch.uint8, device="meta"), self.store.rows)

    def covered_rows(self) -> range:
        """The rows of the whole that have all its elements."""
        if self.is_entire or not self.numel():
            return self.store.rows if self.is_entire else range(0)
        start = int(self.storage_offset())
        stop = start + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        return range(start * self.itemsize // self._row_bytes(), -(-stop * self.itemsize // self._row_bytes()))

    def within(self, flat: Tensor, rows: range) -> Tensor:
        """This view of a plain tensor that holds some rows of the whole."""
        if not self.numel():
            return flat.new_empty(self.shape, dtype=self.dtype)
        flat = flat.view(self.dtype)
        offset = self.storage_offset() - rows.start * self._row_bytes() // self.itemsize
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + offset)

    def _row_bytes(self) -> int:
        return math.prod(self.store.placement.shard.shape[1:]) * self.store.dtype.itemsize
