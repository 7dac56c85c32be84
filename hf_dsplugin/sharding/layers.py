"""Layers that hold a slice and compute, with their group, what the whole layer would."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import RequestError
from hf_dsplugin.sharding.architectures import Role
from hf_dsplugin.sharding.collectives import joined, summed
from hf_dsplugin.sharding.plan import SUMMED, Plan
from hf_dsplugin.sharding.shard import Shard


def mix_in(module: Any, mixin: type) -> None:
    """Puts `mixin` before the module's class. Transformers looks classes up by name, so the name stays."""
    module.__class__ = _mixed(mixin, module.__class__, named_after=module.__class__)


@cache
def _mixed(*bases: Any, named_after: Any) -> type:
    names = {name: getattr(named_after, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(named_after.__name__, bases, names)


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. For the two to four rows of merged requests, MKL is twice as fast the other way round."""
    is_few = x.is_cpu and x.dtype == torch.float32 and x.shape[-1] < x.numel() <= 4 * x.shape[-1]
    if not is_few or type(weight) not in (Tensor, nn.Parameter):
        return F.linear(x, weight, bias)
    result = torch.mm(weight, x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
    return result if bias is None else result.add_(bias)


def affine(linear: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer's own product, quantized or not, with a bias of the caller's choice."""
    return linear.affine(x, bias) if hasattr(linear, "affine") else dense_linear(x, linear.weight, bias)


def check_token_ids(ids: Tensor, vocab_size: int) -> None:
    """A split embedding would read a bad id as zeros, and a whole one on a GPU would wreck the CUDA context."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise RequestError(f"Token ids must be integers, not {ids.dtype}.")
    if ids.numel():
        for extreme in torch.stack(ids.aminmax()).tolist():
            if not 0 <= extreme < vocab_size:
                raise RequestError(f"Token id {extreme} is outside the vocabulary (0 to {vocab_size - 1}).")


def embed_share(ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    """The rows of the ids that this rank holds, and zeros for the others."""
    local = ids - first_id
    held = local.clamp(0, len(weight) - 1)
    return F.embedding(held, weight).masked_fill((held != local)[..., None], 0)


class _SlicedLinear(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return affine(self, input, self.bias)  # type: ignore[arg-type]


class SplitLayer(nn.Module):
    group: Group
    shard: Shard  # of the weight
    weight: Tensor
    bias: Tensor | None


class SummedLinear(SplitLayer):
    def forward(self, x: Tensor) -> Tensor:
        total = summed(self.group, affine(self, x, None))
        return total if self.bias is None else total + self.bias.to(total.dtype)


class SplitHead(SplitLayer):
    def forward(self, x: Tensor) -> Tensor:
        return joined(self.group, affine(self, x, self.bias), self.shard, -1)


class SplitEmbedding(SplitLayer):
    def forward(self, input: Tensor) -> Tensor:
        check_token_ids(input, self.shard.shape[0])
        return summed(self.group, embed_share(input, self.weight, self.shard.span(0).start))


class _CheckedPositions(nn.Embedding):
    """Goes underneath a learned position table, so that one long request can't wreck the group's CUDA contexts."""

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() and input.max() >= self.num_embeddings:
            raise RequestError("The sequence is longer than the model's max_position_embeddings.")
        return super().forward(input)


_LAYERS: dict[Role, type] = {
    Role.EMBEDDING: SplitEmbedding,
    Role.HEAD: SplitHead,
    **dict.fromkeys(SUMMED, SummedLinear),
}


def split_layers(model: nn.Module, plan: Plan, group: Group) -> None:
    """Makes a model that holds `plan`'s slices compute with them. A layer split by outputs needs no collective."""
    for table in model.modules():
        own: Any = type(table)
        if isinstance(table, nn.Embedding) and own is not nn.Embedding:
            table.__class__ = _mixed(own, _CheckedPositions, named_after=own)
    for name, role in plan.roles.items():
        module: Any = model.get_submodule(name)
        shard = plan.tensors[f"{name}.weight"].shard
        if role in _LAYERS:
            mix_in(module, _LAYERS[role])
            module.group, module.shard = group, shard
        elif group.device.type == "cpu":
            mix_in(module, _SlicedLinear)
        if role not in (Role.EMBEDDING, Role.HEAD):
            module.out_features, module.in_features = shard.local_shape
        if role is Role.QUERY:
            attention = model.get_submodule(name.rpartition(".")[0])
            heads, kv_heads = len(plan.query_heads[plan.tp_rank]), len(plan.kv_heads[plan.tp_rank])
            for attribute, value in {"num_heads": heads, "num_key_value_groups": heads // kv_heads}.items():
                if hasattr(attention, attribute):
                    setattr(attention, attribute, value)
