"""A Llama-style decoder, written once over a small set of fused operations."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.cache import KVCache, Run, positions_in
from hf_dsplugin.fast.torch_ops import Step, TorchOps
from hf_dsplugin.fast.vocabulary import Vocabulary
from hf_dsplugin.fast.weights import Norm, Projection, Rope, Weights
from hf_dsplugin.sharding.layers import embed_share
from hf_dsplugin.sharding.plan import Plan


class Decoder:
    """One rank's part of a model's forward, on the model's own memory."""

    def __init__(self, weights: Weights, plan: Plan, group: Group, ops: TorchOps) -> None:
        self.group, self.ops = group, ops
        self.embedding, self.embedding_scale = weights.embedding, weights.embedding_scale
        self.vocabulary = Vocabulary(group, plan.tensors["lm_head.weight"].shard.spans, ops.argmax)
        self.heads, self.kv_heads = len(plan.query_heads[group.rank]), len(plan.kv_heads[group.rank])
        self.most_kv_heads = max(map(len, plan.kv_heads))
        self.head_width, self.ropes = weights.head_width, weights.ropes
        self.layers, self.head = weights.packed()
        self.final_norm, self.logit_cap = weights.final_norm, weights.logit_cap
        self._sums = True

    def without_collectives(self) -> "Decoder":
        """A twin that runs the same kernels on this rank alone. Its results mean nothing."""
        twin = copy.copy(self)
        twin._sums = False
        return twin

    def new_cache(self) -> KVCache:
        return KVCache(self.embedding.new_empty(2 * self.kv_heads, 0, self.head_width), len(self.layers))

    def forward(
        self, ids: Tensor, cache: KVCache, table: Tensor, runs: Sequence[Run], wanted: Tensor | None = None
    ) -> Tensor:
        """Packed tokens -> the final hidden states of those that are `wanted`, by default of all.

        Without `runs`, nothing here reads the host's state: positions come from `table`, and this advances them.
        """
        ops, positions = self.ops, positions_in(table, len(ids))
        turns = {kind: _turn(positions, rope) for kind, rope in self.ropes.items()}
        step = Step(cache, table, runs, self.heads, self.kv_heads, turns)
        x = self._embed(ids)  # [tokens, hidden]
        for index, layer in enumerate(self.layers):
            attended = ops.attention(x, layer, index, step)
            if wanted is not None and layer is self.layers[-1]:  # of the others, only keys and values are of use
                x, attended = x[wanted], attended[wanted]
            x = self._add(x, attended, layer.attention_out, layer.attention_out_norm)
            x = self._add(x, ops.gated(x, layer), layer.down, layer.down_norm)
        positions += 1
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """For this rank's share of the vocabulary."""
        logits = self.ops.project(hidden, self.head, self.final_norm)
        return logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap) if self.logit_cap else logits

    def _all_reduce(self, x: Tensor) -> Tensor:
        return self.group.all_reduce(x) if self._sums else x

    def _embed(self, ids: Tensor) -> Tensor:
        if self.group.size == 1:
            x = F.embedding(ids, self.embedding)
        else:
            x = self._all_reduce(embed_share(ids, self.embedding, self.vocabulary.own.start))
        return x if self.embedding_scale is None else x.mul_(self.embedding_scale.to(x.dtype))

    def _add(self, residual: Tensor, x: Tensor, projection: Projection, norm: Norm | None) -> Tensor:
        if self.group.size == 1 and not norm:
            return self.ops.project(x, projection, onto=residual)
        total = self._all_reduce(self.ops.project(x, projection))
        return self.ops.norm(total, norm, onto=residual) if norm else residual.add_(total)


def _turn(positions: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
    angles = torch.outer(positions, rope.frequencies.float())
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if rope.amplitude == 1 else (cos * rope.amplitude, sin * rope.amplitude)
