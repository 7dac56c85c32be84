"""Reads a model for the fused decoder, and refuses whatever the decoder would not compute as the model does.

It runs at every call, and takes nothing on trust from an earlier one: each module must be of the family's own class,
and each value that this class's forward reads is either passed on to the decoder or held to what the decoder assumes.
That the forward itself is unchanged is for `checks.why_not_stock` to say.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation, SiLUActivation

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.weights import Layer, Linear, Norm, Projection, Rope, Weights, own_tensor
from hf_dsplugin.sharding.architectures import family_of
from hf_dsplugin.sharding.mixins import unmixed
from hf_dsplugin.sharding.plan import Plan
from hf_dsplugin.sharding.traits import FUSED, is_causal

_EXACT_ATTENTION = ("sdpa", "eager", "flash_attention_2", "flash_attention_3", "flex_attention")
_GATES = {SiLUActivation: "silu", nn.SiLU: "silu", GELUTanh: "gelu", NewGELUActivation: "gelu"}
_PLAIN = (nn.Parameter, Tensor)
_NOT_FETCHED = torch.empty(0, device="meta")


class NotFusable(Exception):
    """Its text is the reason, as `why_not_fast` gives it."""


class Expected(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None: the model's, which a cast may have changed


class Layout(NamedTuple):
    """What the plan gives this rank, in a form that is quick to check a model against."""

    tensors: dict[str, list[Expected]]  # by a module's path, those that stand for its weight; `weight` itself is last
    outputs: dict[str, int]  # of each module
    heads: int
    kv_heads: int
    head_width: int

    @classmethod
    def of(cls, plan: Plan) -> "Layout":
        weights = {
            name.removesuffix(".weight"): each for name, each in plan.tensors.items() if name.endswith(".weight")
        }
        tensors = {
            path: [
                Expected(name, part.shard.local_shape, part.dtype if each.format else None)
                for name, part in sorted(each.parts.items(), key=lambda item: item[0] == "weight")
            ]
            for path, each in weights.items()
        }
        outputs = {path: each.shard.local_shape[0] for path, each in weights.items()}
        heads, kv_heads = len(plan.query_heads[plan.tp_rank]), len(plan.kv_heads[plan.tp_rank])
        return cls(tensors, outputs, heads, kv_heads, plan.attention[-1].width)


class _Node:
    """A module, with its name in the plan."""

    __slots__ = ("module", "path")

    def __init__(self, module: Any, path: str) -> None:
        self.module, self.path = module, path


class Reader:
    """For one reading. With `is_paged` it leaves the tensors where they rest, and only its refusals are of use."""

    def __init__(self, model: Any, layout: Layout, group: Group, is_paged: bool) -> None:
        self._model, self._is_paged = model, is_paged
        self._expected, self._outputs, self._heads, self._kv_heads, self._width = layout
        self._rank, self._device, self._dtype = group.rank, group.device, model.dtype
        self._traits, self._home = FUSED[family_of(type(model))], type(model).__module__
        self._known: set[tuple[type, type | str]] = set()  # classes that have passed for a kind
        self._settings: list[Any] = [self._dtype]
        self._tensors: list[Tensor] = []
        self._linears: list[weakref.ref[Any]] = []

    def read(self) -> Weights:
        traits, top = self._traits, _Node(self._model, "")
        is_multimodal = self._is(self._model, "ForConditionalGeneration")
        _require(is_multimodal or self._is(self._model, "ForCausalLM"), top, "is of another class")
        if is_multimodal:
            base = self._child(self._child(top, "model", "Model"), "language_model", "TextModel")
        else:
            base = self._child(top, "model", "TextModel" if traits.name == "Gemma3" else "Model")
        self._config = config = base.module.config
        self._implementation = config._attn_implementation
        if self._implementation not in _EXACT_ATTENTION or not is_causal(config):
            raise NotFusable(f"attention is {self._implementation}, or not causal")
        self._settings.append(self._implementation)

        stack = self._child(base, "layers", nn.ModuleList)
        names = list(stack.module._modules)[: config.num_hidden_layers]
        windows = self._windows(config, len(names))
        _require(names and windows == self._windows(self._model.config.get_text_config(), len(names)), stack)
        kinds = config.layer_types if traits.rope_by_layer_type else [None] * len(names)
        layers = [
            self._layer(self._child(stack, name, "DecoderLayer"), index, window, f"{kind}_" if kind else "")
            for index, (name, window, kind) in enumerate(zip(names, windows, kinds, strict=False))
        ]
        rotary = self._child(base, "rotary_emb", "RotaryEmbedding")
        ropes = {kind: self._rope(rotary, kind) for kind in dict.fromkeys(layer.rope for layer in layers)}
        cap = self._model.config.final_logit_softcapping if traits.caps_logits and not is_multimodal else None
        return Weights(
            *self._embedding(base),
            layers,
            self._width,
            ropes,
            self._norm(base, "norm"),
            self._projection(top, "lm_head"),
            self._cap(top, cap),
            self._settings,
            self._tensors,
            self._linears,
        )

    def _windows(self, config: Any, count: int) -> list[int | None]:
        """By layer, as the mask has them."""
        window = None if self._traits.window == "none" else config.sliding_window
        if self._traits.window != "by layer type":
            return [window] * count
        by_type = {"full_attention": None, "sliding_attention": window}
        kinds = config.layer_types[:count]
        if len(kinds) < count or not by_type.keys() >= set(kinds):
            raise NotFusable(f"the config's layer_types are {kinds}")
        return [by_type[kind] for kind in kinds]

    def _embedding(self, base: _Node) -> tuple[Tensor, Tensor | None]:
        is_scaled = self._traits.scales_embedding
        table = self._child(base, "embed_tokens", "TextScaledWordEmbedding" if is_scaled else nn.Embedding)
        _require(table.module.max_norm is None, table, "has a max_norm")
        scale = self._buffer(table, "embed_scale") if is_scaled else None
        _require(scale is None or scale.ndim == 0 or self._is_paged, table)
        return self._weight(table).data, scale

    def _rope(self, rotary: _Node, prefix: str) -> Rope:
        """LongRoPE changes its frequencies for long calls, which don't come here."""
        name = "original_inv_freq" if rotary.module.rope_type == "longrope" else "inv_freq"
        frequencies = self._buffer(rotary, prefix + name)
        turned = 2 * frequencies.numel()
        fits = turned == self._width or (self._traits.partial_rope and 0 < turned < self._width)
        _require((frequencies.ndim == 1 and fits) or self._is_paged, rotary)
        return Rope(frequencies, self._number(rotary, getattr(rotary.module, f"{prefix}attention_scaling")))

    def _layer(self, layer: _Node, index: int, window: int | None, rope: str) -> Layer:
        traits = self._traits
        attention, mlp = self._child(layer, "self_attn", "Attention"), self._child(layer, "mlp", "MLP")
        self._check_attention(attention, index, window)
        for name in ("resid_attn_dropout", "resid_mlp_dropout") if traits.residual_dropout else ():
            self._child(layer, name, nn.Dropout)
        head_norms = None
        if traits.norms_heads:
            head_norms = self._norm(attention, "q_norm"), self._norm(attention, "k_norm")
            _require(head_norms[0].eps == head_norms[1].eps, attention, "has head norms with different epsilons")
        is_capped = traits.caps_scores and self._implementation != "sdpa"  # stock's SDPA leaves the cap out
        after_attention = self._norm(layer, "post_attention_layernorm")
        self._settings += (window, rope)
        return Layer(
            self._norm(layer, "input_layernorm"),
            self._projection(
                attention, *(["qkv_proj"] if traits.joins_projections else ["q_proj", "k_proj", "v_proj"])
            ),
            head_norms,
            rope,
            self._number(attention, attention.module.scaling),
            window,
            self._cap(attention, attention.module.attn_logit_softcapping if is_capped else None),
            self._projection(attention, "o_proj", is_summed=True),
            after_attention if traits.norms_outputs else None,
            self._norm(layer, "pre_feedforward_layernorm") if traits.norms_outputs else after_attention,
            self._projection(mlp, *(["gate_up_proj"] if traits.joins_projections else ["gate_proj", "up_proj"])),
            self._gate(mlp),
            self._projection(mlp, "down_proj", is_summed=True),
            self._norm(layer, "post_feedforward_layernorm") if traits.norms_outputs else None,
        )

    def _check_attention(self, attention: _Node, index: int, window: int | None) -> None:
        module, traits = attention.module, self._traits
        assumed: dict[str, Any] = {
            "layer_idx": index,
            "head_dim": self._width,
            "num_key_value_groups": self._heads // self._kv_heads,
            "is_causal": True,
        }
        if traits.window == "by layer type":  # flash attention goes by this, and the others by the mask
            assumed["sliding_window"] = window
        if traits.joins_projections:
            assumed["num_key_value_heads"] = self._kv_heads
            _require(module.config.num_attention_heads == self._heads, attention, "has another number of heads")
        for name, value in assumed.items():
            if getattr(module, name, None) != value:
                raise NotFusable(f"{attention.path} has {name}={getattr(module, name, None)}, not {value}")
        if (config := module.config) is not self._config:
            is_alike = traits.window != "all layers" or config.sliding_window == window
            _require(is_alike and config._attn_implementation == self._implementation, attention, "has its own config")

    def _gate(self, mlp: _Node) -> str:
        activation = self._child(mlp, "activation_fn" if self._traits.joins_projections else "act_fn", None)
        gate = _GATES.get(type(activation.module))
        if type(activation.module) is GELUTanh:  # it keeps its function as an attribute
            act = activation.module.act
            is_tanh = type(act) is partial and act.func.__name__ == "gelu" and act.keywords == {"approximate": "tanh"}
            gate = gate if is_tanh or act == activation.module._gelu_tanh_python else None
        if gate is None:
            raise NotFusable(f"the activation of {mlp.path} is {type(activation.module).__name__}")
        self._settings.append(gate)
        return gate

    def _norm(self, parent: _Node, name: str) -> Norm:
        norm, offset = self._child(parent, name, "RMSNorm"), self._traits.gain_offset
        eps = norm.module.eps if offset else norm.module.variance_epsilon
        return Norm(self._weight(norm).data, self._number(norm, eps), offset)

    def _projection(self, parent: _Node, *names: str, is_summed: bool = False) -> Projection:
        parts = []
        for name in names:
            linear = self._child(parent, name, nn.Linear)
            module, weight = linear.module, self._weight(linear)
            scales = own_tensor(module, "SCB") if weight.dtype is torch.int8 else None
            if (bias := own_tensor(module, "bias")) is not None:
                bias = self._tensor(linear, "bias", (self._outputs[linear.path],), self._dtype)
            self._settings.append(bias is None)
            self._linears.append(reference := weakref.ref(module))
            # The ranks' results are summed, and the sum must hold the bias once.
            parts.append(Linear(reference, weight, scales, None if is_summed and self._rank else bias))
        return Projection(None, None, None, parts)

    def _weight(self, node: _Node) -> Tensor:
        """Checks it, along with the other tensors of its format."""
        if node.path not in self._expected:
            raise NotFusable(f"{node.path} was added")
        for name, shape, dtype in self._expected[node.path]:
            tensor = self._tensor(node, name, shape, dtype or self._dtype)
        return tensor

    def _tensor(self, node: _Node, name: str, shape: Sequence[int] | None, dtype: torch.dtype | None) -> Tensor:
        if self._is_paged:
            return _NOT_FETCHED
        tensor = own_tensor(node.module, name)
        if tensor is None or type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
            raise NotFusable(f"{node.path}.{name} is not a plain tensor")
        if shape and tensor.shape != shape:
            raise NotFusable(f"{node.path}.{name} was resized")
        if tensor.device != self._device or (dtype and tensor.dtype is not dtype):
            raise NotFusable(f"{node.path}.{name} is in {tensor.dtype} on {tensor.device}")
        if not tensor.is_contiguous():
            raise NotFusable(f"{node.path}.{name} is not contiguous")
        self._tensors.append(tensor)
        return tensor

    def _buffer(self, node: _Node, name: str) -> Tensor:
        """One that the plan does not list, in any dtype."""
        tensor = self._tensor(node, name, None, None)
        self._settings += (tensor.shape, tensor.dtype)
        return tensor.data

    def _number(self, node: _Node, value: Any) -> float:
        _require(type(value) is float or isinstance(value, Real), node, "has a constant that is not a number")
        self._settings.append(value)
        return float(value)

    def _cap(self, node: _Node, value: Any) -> float | None:
        self._settings.append(value is None)
        _require(value != 0, node, "has a soft cap of zero")
        return None if value is None else self._number(node, value)

    def _child(self, parent: _Node, name: str, kind: type | str | None) -> _Node:
        """`kind` is a class, or the end of the name of one of the family's."""
        own = parent.module.__dict__
        module = own[name] if name in own else own["_modules"].get(name)
        path = f"{parent.path}.{name}" if parent.path else name
        if kind and (type(module), kind) not in self._known:
            if not self._is(module, kind):
                raise NotFusable(f"{path} was replaced by a {type(module).__module__}.{type(module).__name__}")
            self._known.add((type(module), kind))
        return _Node(module, path)

    def _is(self, module: Any, kind: type | str) -> bool:
        stock = unmixed(type(module))
        if isinstance(kind, str):
            return stock.__module__ == self._home and stock.__name__ == self._traits.name + kind
        return stock is kind


def _require(condition: Any, node: _Node, otherwise: str = "does not fit the rest of the model") -> None:
    if not condition:
        raise NotFusable(f"{node.path or 'the model'} {otherwise}")
