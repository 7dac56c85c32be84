"""The fused decoder's view of a model: the same memory, with fused siblings seen as one matrix."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_dsplugin.quantization.int8 import Int8Linear
from hf_dsplugin.sharding.packs import fuse
from hf_dsplugin.sharding.traits import Traits

GATES = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}  # by activation


class Norm(NamedTuple):
    gain: Tensor
    eps: float
    offset: float  # added to the gain

    @classmethod
    def of(cls, module: Any, traits: Traits) -> "Norm":
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return cls(module.weight.data, eps, traits.gain_offset)


class Rope(NamedTuple):
    frequencies: Tensor
    amplitude: float

    @classmethod
    def of(cls, rotary: Any, kind: str) -> "Rope":
        """LongRoPE changes its frequencies for long calls, which don't come here."""
        name = "original_inv_freq" if rotary.rope_type == "longrope" else "inv_freq"
        return cls(getattr(rotary, f"{kind}{name}"), getattr(rotary, f"{kind}attention_scaling"))


def activation_of(config: Any) -> str:
    return getattr(config, "hidden_activation", None) or config.hidden_act


@dataclass(frozen=True)
class Projection:
    """Linear layers with one input, their outputs side by side."""

    weight: Tensor | None
    scales: Tensor | None
    bias: Tensor | None
    modules: tuple[Any, ...] = ()  # in the place of `weight`, where they aren't one matrix: 4-bit, or mixed formats

    @classmethod
    def of(cls, *modules: Any, with_bias: bool = True) -> "Projection":
        bias = fuse([module.bias for module in modules]) if with_bias and modules[0].bias is not None else None
        if all(isinstance(module, Int8Linear) for module in modules):
            return cls(fuse([m.weight for m in modules]), fuse([m.SCB for m in modules]), bias)
        if all(module.weight.is_floating_point() for module in modules):
            return cls(fuse([module.weight for module in modules]), None, bias)
        return cls(None, None, bias, tuple(map(weakref.proxy, modules)))  # weakly, as they lead back to this

    @property
    def nbytes(self) -> int:
        return sum(module.weight.nbytes for module in self.modules) if self.weight is None else self.weight.nbytes


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Projection
    head_norms: tuple[Norm, Norm] | None  # of each query and key head
    rope: str  # which of the model's, as the prefix of its attributes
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

    @classmethod
    def of(cls, layer: Any, rotary: Any, traits: Traits, adds_summed_bias: bool) -> "Layer":
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        norm = partial(Norm.of, traits=traits)
        after_attention = norm(layer.post_attention_layernorm)
        # Stock's SDPA leaves the cap out.
        cap = None if config._attn_implementation == "sdpa" else getattr(attention, "attn_logit_softcapping", None)
        return cls(
            norm(layer.input_layernorm),
            Projection.of(*_children(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")),
            (norm(attention.q_norm), norm(attention.k_norm)) if hasattr(attention, "q_norm") else None,
            "" if hasattr(rotary, "inv_freq") else f"{attention.layer_type}_",
            float(attention.scaling),
            getattr(config if traits.window_in_config else attention, "sliding_window", None),
            cap and float(cap),
            Projection.of(attention.o_proj, with_bias=adds_summed_bias),
            after_attention if traits.norms_outputs else None,
            norm(layer.pre_feedforward_layernorm) if traits.norms_outputs else after_attention,
            Projection.of(*_children(mlp, "gate_up_proj", "gate_proj", "up_proj")),
            GATES[activation_of(config)],
            Projection.of(mlp.down_proj, with_bias=adds_summed_bias),
            norm(layer.post_feedforward_layernorm) if traits.norms_outputs else None,
        )


def _children(module: nn.Module, *names: str) -> list[nn.Module]:
    return [getattr(module, name) for name in names if hasattr(module, name)]


_SCALARS = ("scaling", "variance_epsilon", "eps", "attention_scaling", "sliding_window", "attn_logit_softcapping")
_SETTINGS = ("sliding_window", "final_logit_softcapping", "num_hidden_layers", "_attn_implementation")


def structure(modules: Sequence[Any]) -> list[Any]:
    """Changes with anything but weights that the decoder was built from."""
    config = modules[0].config.get_text_config()
    facts: list[Any] = [next(modules[0].parameters()).dtype, *(getattr(config, name, None) for name in _SETTINGS)]
    for module in modules:
        facts += (type(module).forward, *map(vars(module).get, _SCALARS))
    return facts


def addresses(modules: Sequence[nn.Module]) -> list[int]:
    """Changes when a weight is replaced. One that is updated in place needs no new decoder."""
    groups = (tensors for module in modules for tensors in (module._parameters, module._buffers))
    return [tensor.data_ptr() for tensors in groups for tensor in tensors.values() if tensor is not None]
