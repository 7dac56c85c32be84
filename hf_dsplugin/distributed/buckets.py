"""Collectives over many tensors, a few large ones at a time. Each is in place, inside a call of the group."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from hf_dsplugin.distributed.group import Group

BUCKET_BYTES = 25 << 20


def sum_each(group: Group, tensors: Iterable[Tensor]) -> None:
    _by_bucket(group, tensors, group.all_reduce)


def average_each(group: Group, tensors: Iterable[Tensor]) -> None:
    _by_bucket(group, tensors, lambda flat: group.all_reduce(flat.div_(group.size)))


def copy_from_first(group: Group, tensors: Iterable[Tensor]) -> None:
    """Bit for bit, whatever the dtype: the others add zero to each byte."""
    _by_bucket(group, tensors, lambda flat: group.all_reduce(flat.view(torch.uint8).mul_(group.rank == 0)))


@torch.no_grad()
def _by_bucket(group: Group, tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    for bucket in _buckets(tensors) if group.size > 1 else ():
        flat = torch.cat([tensor.reshape(-1).to(group.device) for tensor in bucket])
        collective(flat)
        for tensor, piece in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(piece.view(tensor.shape))


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            by_dtype.setdefault(tensor.dtype, []).append(tensor)
    for alike in by_dtype.values():
        bucket: list[Tensor] = []
        nbytes = 0
        for tensor in alike:
            if bucket and nbytes + tensor.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, nbytes = [], 0
            bucket.append(tensor)
            nbytes += tensor.nbytes
        yield bucket
