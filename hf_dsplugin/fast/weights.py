"""The fused decoder's view of a model: the same memory, with sibling projections seen as one matrix."""

import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_dsplugin.sharding.packs import fuse
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor


def own_tensor(module: nn.Module, name: str) -> Tensor | None:
    """This rank's part of a parameter or buffer. The fast path reads a module's tensors in no other way."""
    own = module.__dict__  # as for `getattr`, a plain attribute comes first
    space = own if name in own else own["_parameters"] if name in own["_parameters"] else own["_buffers"]
    tensor = space.get(name)
    return tensor.slice() if isinstance(tensor, ShardedTensor) and tensor.is_held else tensor


class Norm(NamedTuple):
    gain: Tensor
    eps: float
    offset: float  # added to the gain


class Rope(NamedTuple):
    frequencies: Tensor
    amplitude: float


class Linear(NamedTuple):
    module: weakref.ref[Any]  # weak, as a split layer leads back to the decoder
    weight: Tensor
    scales: Tensor | None  # of int8
    bias: Tensor | None


class Projection(NamedTuple):
    """Linear layers with one input, their outputs side by side: one matrix, or else `parts` that each multiply."""

    weight: Tensor | None = None
    scales: Tensor | None = None
    bias: Tensor | None = None
    parts: Sequence[Linear] = ()

    def packed(self, tied: Collection[int]) -> "Projection":
        """As one matrix, if the parts are alike and can lie back to back. `tied` are addresses with several uses."""
        if any(part.weight.dtype == torch.uint8 for part in self.parts):  # 4 bits have kernels of their own
            return self
        joined: dict[str, Any] = {}
        for name in ("weight", "scales", "bias"):
            tensors = [getattr(part, name) for part in self.parts]
            if any(tensor is not None for tensor in tensors):
                joined[name] = _joined(tensors, tied)
        return self if any(tensor is None for tensor in joined.values()) else Projection(**joined)

    @property
    def nbytes(self) -> int:
        return sum(part.weight.nbytes for part in self.parts) if self.weight is None else self.weight.nbytes


def _joined(tensors: Sequence[Any], tied: Collection[int]) -> Tensor | None:
    """One tensor over the memory of several. They are moved for that, unless a move would part one from an alias."""
    if any(tensor is None or tensor.dtype != tensors[0].dtype for tensor in tensors):
        return None
    if not any(tensor.data_ptr() in tied or _has_alias(tensor) for tensor in tensors):
        return fuse(tensors)
    in_place = fuse([tensor.detach() for tensor in tensors])
    return in_place if in_place.data_ptr() == tensors[0].data_ptr() else None


def _has_alias(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and `storage`


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Projection
    head_norms: tuple[Norm, Norm] | None  # of each query and key head
    rope: str  # which of the model's
    scale: float
    window: int | None
    cap: float | None  # scores go through tanh, so that they stay under it
    attention_out: Projection
    attention_out_norm: Norm | None
    mlp_norm: Norm
    gate_up: Projection
    gate: str
    down: Projection
    down_norm: Norm | None


@dataclass(frozen=True)
class Weights:
    """All that the fused decoder takes from a model."""

    embedding: Tensor
    embedding_scale: Tensor | None
    layers: list[Layer]
    head_width: int
    ropes: dict[str, Rope]
    final_norm: Norm
    head: Projection
    logit_cap: float | None
    settings: list[Any]  # every value that was read, apart from the tensors' contents
    tensors: list[Tensor]
    linears: list[weakref.ref[Any]]

    def addresses(self) -> list[Any]:
        """Changes when a weight is replaced. One that is updated in place needs no new decoder."""
        return [*map(Tensor.data_ptr, self.tensors), *self.linears]

    def packed(self) -> tuple[list[Layer], Projection]:
        """The layers and the head, with each projection as one matrix where it can be."""
        tied = {address for address, uses in Counter(map(Tensor.data_ptr, self.tensors)).items() if uses > 1}
        names = ("qkv", "attention_out", "gate_up", "down")
        layers = [layer._replace(**{n: getattr(layer, n).packed(tied) for n in names}) for layer in self.layers]
        return layers, self.head.packed(tied)
