"""What we know about each model family, as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from transformers import PreTrainedConfig


class Role(Enum):
    """What a module does, which decides how it is split."""

    QUERY = auto()  # outputs, by query head
    KEY_VALUE = auto()  # outputs, by KV head
    ATTENTION_OUT = auto()  # inputs, by query head; the ranks' results are summed
    MLP_IN = auto()  # outputs
    MLP_OUT = auto()  # inputs; summed
    EMBEDDING = auto()  # vocabulary; summed
    HEAD = auto()  # vocabulary; concatenated


@dataclass(frozen=True)
class Architecture:
    roles: Mapping[str, Role]  # by the end of a module's name
    fused: tuple[tuple[str, ...], ...] = ()  # siblings stored back to back, so that one product serves them all

    def role_of(self, module_name: str) -> Role | None:
        return next((role for end, role in self.roles.items() if f".{module_name}".endswith(f".{end}")), None)


_COMMON = {
    "embed_tokens": Role.EMBEDDING,
    "self_attn.q_proj": Role.QUERY,
    "self_attn.k_proj": Role.KEY_VALUE,
    "self_attn.v_proj": Role.KEY_VALUE,
    "lm_head": Role.HEAD,
}
_LLAMA = Architecture(
    roles={
        **_COMMON,
        "self_attn.o_proj": Role.ATTENTION_OUT,
        "mlp.gate_proj": Role.MLP_IN,
        "mlp.up_proj": Role.MLP_IN,
        "mlp.down_proj": Role.MLP_OUT,
    },
    fused=(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")),
)

ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "opt": Architecture({**_COMMON, "self_attn.out_proj": Role.ATTENTION_OUT, "fc1": Role.MLP_IN, "fc2": Role.MLP_OUT}),
}


def family_of(model_class: type) -> str:
    """Goes by the code, not by the config: remote code may borrow a family's name and compute something else."""
    package = model_class.__module__.split(".")
    return package[2] if package[:2] == ["transformers", "models"] else ""


def architecture_of(model_class: type) -> Architecture | None:
    return ARCHITECTURES.get(family_of(model_class))


def head_counts(config: PreTrainedConfig) -> tuple[int, int, int]:
    """Query heads, KV heads and their width."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return heads, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads
