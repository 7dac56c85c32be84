"""How each family can be decoded."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Traits:
    """How a family differs from Llama, where its modules don't show it."""

    gain_offset: float = 0.0  # a norm multiplies by this plus its weight
    norms_outputs: bool = False  # of attention and of the MLP, before they join the residual
    window_in_config: bool = False  # one window for all layers


_GEMMA = Traits(gain_offset=1.0, norms_outputs=True)

# The fused decoder computes these.
FUSED = {
    "llama": Traits(),
    "mistral": Traits(window_in_config=True),
    "qwen2": Traits(),
    "qwen3": Traits(),
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "phi3": Traits(window_in_config=True),
}
# The own forward of these gives a left-padded batch the results of its rows alone, so requests can share one.
STEPPED = {
    *FUSED,
    *("cohere", "gemma", "gpt2", "gpt_neox", "gptj", "granite", "ministral", "olmo2", "opt", "phi", "smollm3"),
    *("stablelm", "starcoder2"),
}


def is_causal(config: Any) -> bool:
    return getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
