"""What a call needs besides weights."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from hf_dsplugin.sharding.architectures import Role, family_of, head_counts
from hf_dsplugin.sharding.plan import Plan
from hf_dsplugin.sharding.traits import FUSED

PREFILL_TOKENS = 4096  # a longer prompt goes through the fused decoder in pieces of this size
PAGE = 64  # tokens
RESERVED_TOKENS = 256  # how far ahead a row takes pages
SCORE_BYTES = 16  # what choosing a row's token takes, for each token of the vocabulary
DEFAULT_CONTEXT = 2048
_CUBLAS_BYTES = 2 * (32 << 20)  # a workspace for the caller's stream, and one for the graph's


@dataclass(frozen=True)
class Workload:
    batch_size: int = 1
    context: int = DEFAULT_CONTEXT  # prompt and new tokens

    @classmethod
    def default_for(cls, model: PreTrainedModel) -> "Workload":
        return cls(context=min(DEFAULT_CONTEXT, max_context(model) or DEFAULT_CONTEXT))


def max_context(model: PreTrainedModel) -> int | None:
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def working_bytes(
    model: PreTrainedModel, plan: Plan, workload: Workload, on_gpu: bool, prompt: int | None = None
) -> tuple[int, int]:
    """A call's KV cache, and what it needs besides at its peak. With `prompt`, on the model's own forward."""
    config, itemsize = model.config.get_text_config(decoder=True), model.dtype.itemsize
    hidden = getattr(config, "hidden_size", 0)
    queries, keys, mlp, converted = hidden, hidden, 4 * hidden, 0  # a generous guess, for a family we don't know
    if plan.query_heads:
        queries, keys = (
            len(heads[plan.tp_rank]) * head_counts(config)[2] for heads in (plan.query_heads, plan.kv_heads)
        )
    ups = (plan.tensors[f"{name}.weight"] for name, role in plan.roles.items() if role is Role.MLP_IN)
    if up := next(ups, None):
        mlp = up.shard.local_shape[0]
        converted = mlp * hidden * itemsize if up.format else 0  # a long prompt multiplies by a 16-bit copy
    layers, rows = getattr(config, "num_hidden_layers", 0), workload.batch_size
    column = 2 * keys * rows * itemsize  # of one layer's cache

    tokens = rows * (prompt or workload.context)
    fused = prompt is None and family_of(type(model)) in FUSED
    # The MLP is the high point: copies of the hidden state, gate and up, and their product.
    width = (2 if fused else 4) * hidden + max(3 * mlp, 2 * (queries + keys))
    prefill = (min(tokens, max(PREFILL_TOKENS, rows)) if fused else tokens) * width * itemsize + converted
    prefill -= layers * column * (workload.context - (prompt or workload.context))  # the cache is not full yet
    decode = column * workload.context + 4 * rows * getattr(config, "vocab_size", 0) * 4  # a layer regrown; scores
    return layers * column * workload.context, max(prefill, decode) + on_gpu * _CUBLAS_BYTES
