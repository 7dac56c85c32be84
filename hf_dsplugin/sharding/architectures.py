"""How a model family is described: the role of each of its modules."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from transformers import PreTrainedConfig


class Role(Enum):
    """What a module does, which decides how it is split."""

    QUERY = auto()  # outputs, by query head; also a norm, table or parameter that has something for each head
    KEY_VALUE = auto()  # the same, by KV head
    QKV = auto()  # outputs: all queries, then all keys, then all values
    QKV_BY_GROUP = auto()  # outputs: for each KV head its queries, its key and its value
    ATTENTION_OUT = auto()  # inputs, by query head; the ranks' results are summed
    MLP_IN = auto()  # outputs
    GATE_UP = auto()  # outputs: all gates, then all values
    MLP_OUT = auto()  # inputs; summed
    EXPERTS = auto()  # a stack of MLPs, each split as one is; summed
    EMBEDDING = auto()  # vocabulary; summed
    GATHERED = auto()  # outputs; concatenated. Right for any linear layer, at the cost of a collective of its own
    WHOLE = auto()  # inside attention or an MLP, but it sees no split activation


ATTENTION_IN = (Role.QUERY, Role.KEY_VALUE, Role.QKV, Role.QKV_BY_GROUP)
MLP_IN = (Role.MLP_IN, Role.GATE_UP)
SUMMED = (Role.ATTENTION_OUT, Role.MLP_OUT)

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Architecture:
    roles: Mapping[str, Role] = field(default_factory=dict)  # by the end of a name, with * for a layer's number
    per_head_arguments: tuple[str, ...] = ()  # of attention's forward, such as ALiBi's slopes
    whole_vocabulary: bool = False  # its code reads the embedding's weight directly
    refused_settings: tuple[str, ...] = ()  # of its config: they make it compute around its layers' forward
    required: tuple[str, ...] = ()  # the names that a user gave, each of which must match

    def role_of(self, name: str) -> Role | None:
        """The longest match counts."""
        ends = [name, _NUMBER.sub("*", name)]
        while ends[0]:
            for end in ends:
                if end in self.roles:
                    return self.roles[end]
            ends = [end.partition(".")[2] for end in ends]
        return None


def family_of(model_class: type) -> str:
    """Goes by the code, not by the config: remote code may borrow a family's name and compute something else."""
    package = model_class.__module__.split(".")
    return package[2] if package[:2] == ["transformers", "models"] else ""


def head_counts(config: PreTrainedConfig) -> tuple[int, int, int]:
    """Query heads, KV heads and their width."""
    config = config.per_layer_config[-1] if config.is_heterogeneous else config
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return heads, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads
