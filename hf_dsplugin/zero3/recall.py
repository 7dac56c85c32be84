"""Keeps autograd from holding gathered weights until backward: it saves how to fetch one again instead."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class _Note(NamedTuple):
    """A view of memory that `fetch` can fill again."""

    fetch: Callable[[], Tensor]
    dtype: torch.dtype
    start: int  # in bytes, from where the fetched tensor starts
    shape: torch.Size
    strides: tuple[int, ...]

    def view(self) -> Tensor:
        memory = self.fetch()
        offset = (_start(memory) + self.start) // self.dtype.itemsize
        return memory.new_empty(0, dtype=self.dtype).set_(memory.untyped_storage(), offset, self.shape, self.strides)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


class Recall:
    def __init__(self) -> None:
        self._fetchers = WeakIdKeyDictionary()  # by storage

    def remember(self, values: Tensor, fetch: Callable[[], Tensor]) -> None:
        """`fetch` gives `values` again, with the same bytes around them."""
        self._fetchers[values.untyped_storage()] = fetch, _start(values)

    @contextlib.contextmanager
    def saving_notes(self) -> Iterator[None]:
        # Only the innermost hooks run, and the caller may have some, to keep activations on the host for one.
        outer = torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]
        if outer and outer[0].__module__ == torch.utils.checkpoint.__name__:  # it keeps nothing, and counts it all
            yield
            return
        pack_other, unpack_other = outer or (_with_version, _if_unchanged)

        def pack(tensor: Tensor) -> Any:
            is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
            if is_plain and (known := self._fetchers.get(tensor.untyped_storage())):
                return _Note(known[0], tensor.dtype, _start(tensor) - known[1], tensor.shape, tensor.stride())
            return pack_other(tensor)

        def unpack(saved: Any) -> Tensor:
            return saved.view() if isinstance(saved, _Note) else unpack_other(saved)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield

    def forget(self) -> None:
        self._fetchers.clear()


def _with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def _if_unchanged(saved: tuple[Tensor, int]) -> Tensor:
    """Autograd leaves this check to whoever has hooks."""
    tensor, version = saved
    if tensor._version != version:
        raise RuntimeError(
            "A tensor that is needed for gradient computation has been modified by an inplace operation."
        )
    return tensor
