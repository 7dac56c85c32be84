"""The fused decoder's view of a model: the same memory, with fused siblings seen as one matrix."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_dsplugin.quantization.int8 import Int8Linear


class Norm(NamedTuple):
    gain: Tensor
    eps: float

    @classmethod
    def of(cls, module: Any) -> "Norm":
        return cls(module.weight.data, module.variance_epsilon)


@dataclass(frozen=True)
class Projection:
    """Linear layers with one input, their outputs side by side."""

    weight: Tensor | None
    scales: Tensor | None
    bias: Tensor | None
    modules: tuple[Any, ...] = ()  # in the place of `weight`, where they aren't one matrix: 4-bit, or mixed formats

    @classmethod
    def of(cls, *modules: Any, with_bias: bool = True) -> "Projection":
        bias = _fuse([module.bias for module in modules]) if with_bias and modules[0].bias is not None else None
        if all(isinstance(module, Int8Linear) for module in modules):
            return cls(_fuse([m.weight for m in modules]), _fuse([m.SCB for m in modules]), bias)
        if all(module.weight.is_floating_point() for module in modules):
            return cls(_fuse([module.weight for module in modules]), None, bias)
        return cls(None, None, bias, tuple(map(weakref.proxy, modules)))  # weakly, as they lead back to this


def _fuse(tensors: Sequence[Tensor]) -> Tensor:
    """One tensor over the memory of several. The loader puts them back to back; after `model.to()`, this does."""
    first, address = tensors[0].data, tensors[0].data_ptr()
    shape = (sum(map(len, tensors)), *first.shape[1:])
    for tensor in tensors:
        shares_storage = tensor.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (shares_storage and tensor.data_ptr() == address and tensor.is_contiguous()):
            break
        address += tensor.nbytes
    else:
        return first.as_strided(shape, first.stride())
    fused = torch.cat([tensor.data for tensor in tensors]).contiguous()
    for tensor, piece in zip(tensors, fused.split([len(tensor) for tensor in tensors]), strict=True):
        tensor.data = piece
    return fused


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Projection
    head_norms: tuple[Norm, Norm] | None  # of each query and key head
    scale: float
    window: int | None
    attention_out: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection

    @classmethod
    def of(cls, layer: Any, adds_summed_bias: bool) -> "Layer":
        attention, mlp = layer.self_attn, layer.mlp
        window = getattr(attention.config, "sliding_window", None) if attention.config.model_type == "mistral" else None
        return cls(
            Norm.of(layer.input_layernorm),
            Projection.of(attention.q_proj, attention.k_proj, attention.v_proj),
            (Norm.of(attention.q_norm), Norm.of(attention.k_norm)) if hasattr(attention, "q_norm") else None,
            attention.scaling,
            getattr(attention, "sliding_window", window),
            Projection.of(attention.o_proj, with_bias=adds_summed_bias),
            Norm.of(layer.post_attention_layernorm),
            Projection.of(mlp.gate_proj, mlp.up_proj),
            Projection.of(mlp.down_proj, with_bias=adds_summed_bias),
        )


_SCALARS = ("scaling", "variance_epsilon", "attention_scaling", "sliding_window")


def structure(modules: Sequence[nn.Module]) -> list[Any]:
    """Changes with anything but weights that the decoder was built from."""
    facts: list[Any] = [next(modules[0].parameters()).dtype]
    for module in modules:
        facts += (type(module).forward, *map(vars(module).get, _SCALARS))
    return facts


def addresses(modules: Sequence[nn.Module]) -> list[int]:
    """Changes when a weight is replaced. One that is updated in place needs no new decoder."""
    groups = (tensors for module in modules for tensors in (module._parameters, module._buffers))
    return [tensor.data_ptr() for tensors in groups for tensor in tensors.values() if tensor is not None]
