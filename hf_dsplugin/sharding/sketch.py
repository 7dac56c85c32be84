"""Compares tensors across ranks without sending them. Unlike a digest, a sketch forgives different rounding."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hf_dsplugin.distributed.group import Group

_WIDTH, _CHUNK = 4096, 1 << 22


class Sketch(NamedTuple):
    """Two tensors that differ by some share of their norm have projections that differ by about as much."""

    projection: float  # on a fixed pseudo-random direction
    norm: float

    def is_close(self, other: "Sketch", tolerance: float) -> bool:
        return all(abs(a - b) <= tolerance * max(self.norm, other.norm) for a, b in zip(self, other, strict=True))


@cache
def _direction(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(_WIDTH, generator=generator, dtype=torch.float32, device="cpu").to(device)


@torch.no_grad()
def sketch(tensors: Iterable[Tensor]) -> Sketch:
    """Of the tensors' elements, one after another. It waits for the device once."""
    sums: list[Tensor] = []
    pending: list[Tensor] = []
    count = 0
    for tensor in tensors:
        flat = tensor.reshape(-1)
        for piece in flat.split(_CHUNK) if len(flat) > _CHUNK else (flat,):
            if pending and (count + len(piece) > _CHUNK or piece.device != pending[0].device):
                sums.append(_sums(pending, count))
                pending, count = [], 0
            pending.append(piece)
            count += len(piece)
    sums += [_sums(pending, count)] if pending else []
    found = torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []
    return Sketch(sum(p * math.cos(index) for index, (p, _) in enumerate(found)), math.hypot(*(n for _, n in found)))


def _sums(pieces: list[Tensor], count: int) -> Tensor:
    with torch.autocast(pieces[0].device.type, enabled=False):
        flat = torch.cat([*pieces, pieces[0].new_zeros(-count % _WIDTH)]).real.float()
        rows = flat.nan_to_num_(0.5, 1, -1).clamp_(-1e9, 1e9).view(-1, _WIDTH)  # a mask's values would overflow
        signs = torch.arange(len(rows), dtype=torch.float32, device=rows.device).cos()
        return torch.stack([rows.mv(_direction(rows.device)).dot(signs), rows.norm()])


def rounding(tensors: Sequence[Tensor]) -> float:
    """How far apart two cards may come when they compute these from the same inputs."""
    return 1e-2 if any(tensor.itemsize < 4 for tensor in tensors) else 1e-3


def ranks_that_differ(group: Group, own: Sketch, tolerance: float) -> list[int]:
    """Collective. Those whose sketch is not the first rank's."""
    first, *others = (Sketch(*found) for found in group.channel.share(own))
    ranks = group.channel.ranks[1:]
    return [rank for rank, other in zip(ranks, others, strict=True) if not first.is_close(other, tolerance)]
