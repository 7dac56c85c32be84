"""How each family can be decoded."""

from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Traits:
    """How a family's code differs from Llama's."""

    name: str  # with which its classes begin
    gain_offset: float = 0.0  # a norm multiplies by this plus its weight
    norms_outputs: bool = False  # of attention and of the MLP, before they join the residual
    norms_heads: bool = False  # each query and key head
    scales_embedding: bool = False
    caps_scores: bool = False  # of attention, by tanh
    caps_logits: bool = False
    window: Literal["none", "all layers", "by layer type"] = "none"
    rope_by_layer_type: bool = False
    partial_rope: bool = False  # it may turn only a head's first features
    joins_projections: bool = False  # as `qkv_proj` and `gate_up_proj`
    residual_dropout: bool = False


_GEMMA = Traits("", 1.0, norms_outputs=True, scales_embedding=True, caps_logits=True, window="by layer type")

# The fused decoder computes these.
FUSED = {
    "llama": Traits("Llama"),
    "mistral": Traits("Mistral", window="all layers"),
    "qwen2": Traits("Qwen2", window="by layer type"),
    "qwen3": Traits("Qwen3", window="by layer type", norms_heads=True),
    "gemma2": replace(_GEMMA, name="Gemma2", caps_scores=True),
    "gemma3": replace(_GEMMA, name="Gemma3", norms_heads=True, rope_by_layer_type=True),
    "phi3": Traits("Phi3", window="all layers", partial_rope=True, joins_projections=True, residual_dropout=True),
}
# The own forward of these gives a left-padded batch the results of its rows alone, so requests can share one.
STEPPED = {
    *FUSED,
    *("cohere", "gemma", "gpt2", "gpt_neox", "gptj", "granite", "ministral", "olmo2", "opt", "phi", "smollm3"),
    *("stablelm", "starcoder2"),
}
# Of those, these mask what lies outside the config's sliding window.
WINDOWED = {"ministral", "smollm3", "starcoder2", *(name for name, traits in FUSED.items() if traits.window != "none")}


def is_causal(config: Any) -> bool:
    return getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
