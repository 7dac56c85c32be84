"""Tensors that lie back to back in memory, so that one product serves them all.

Each has a storage of its own. Accelerate takes tensors that share one for tied weights, and saves only the first.
"""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

# By device and address. Its pieces keep each one alive.
_packs: weakref.WeakValueDictionary[tuple[torch.device, int], torch.UntypedStorage] = weakref.WeakValueDictionary()


def divide(memory: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Tensors of these shapes over a new tensor's memory."""
    if len(shapes) == 1:
        return [memory.view(shapes[0]).detach()]
    _packs[memory.device, memory.data_ptr()] = storage = memory.untyped_storage()
    pieces, end = [], 0
    for shape in shapes:
        start, end = end, end + math.prod(shape) * memory.itemsize
        pieces.append(memory.new_empty(0).set_(storage[start:end]).view(shape).detach())
    return pieces


def fuse(tensors: Sequence[Tensor]) -> Tensor:
    """One tensor over the memory of several. The loader puts them back to back; after `model.to()`, this does."""
    first, end = tensors[0].data, tensors[0].data_ptr()
    storage = _packs.get((first.device, end), first.untyped_storage())
    for tensor in tensors:
        if tensor.data_ptr() != end or not tensor.is_contiguous():
            break
        end += tensor.nbytes
    else:
        if end <= storage.data_ptr() + storage.nbytes():
            offset, length = (first.data_ptr() - storage.data_ptr()) // first.itemsize, sum(map(torch.numel, tensors))
            return first.new_empty(0).set_(storage)[offset : offset + length].view(-1, *first.shape[1:])
    fused = torch.cat([tensor.data for tensor in tensors]).contiguous()
    for tensor, piece in zip(tensors, divide(fused, [tensor.shape for tensor in tensors]), strict=True):
        tensor.data = piece
    return fused
