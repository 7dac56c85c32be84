"""A Llama-style decoder, written once over a small set of fused operations."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.cache import KVCache
from hf_dsplugin.fast.torch_ops import Step, TorchOps
from hf_dsplugin.fast.weights import Layer, Norm, Projection
from hf_dsplugin.sharding.layers import embed_share
from hf_dsplugin.sharding.plan import Plan


class Decoder:
    def __init__(self, model: Any, plan: Plan, group: Group, ops: TorchOps) -> None:
        base = model.model
        self.group, self.ops = group, ops
        self.embedding = base.embed_tokens.weight.data
        self.vocabulary = plan.tensors["lm_head.weight"].shard.spans
        self.heads, self.kv_heads = len(plan.query_heads[group.rank]), len(plan.kv_heads[group.rank])
        self.frequencies, self.amplitude = base.rotary_emb.inv_freq, base.rotary_emb.attention_scaling
        layers = base.layers[: model.config.num_hidden_layers]
        self.layers = [Layer.of(layer, adds_summed_bias=group.rank == 0) for layer in layers]
        self.final_norm, self.head = Norm.of(base.norm), Projection.of(model.lm_head)

    def new_cache(self, starts: Sequence[int], max_length: int) -> KVCache:
        empty = self.embedding.new_empty(len(starts), 2 * self.kv_heads, 0, 2 * len(self.frequencies))
        return KVCache(empty, len(self.layers), starts, max_length)

    def forward(self, ids: Tensor, cache: KVCache, table: Tensor) -> Tensor:
        """[rows, tokens] -> the last token's logits, [rows, vocabulary].

        Nothing here reads the host's state on a GPU: positions come from `table`, whose length this advances.
        """
        ops, (rows, tokens) = self.ops, ids.shape
        positions = table[:1] - table[2 : 2 + rows, None]
        if tokens > 1:
            positions = positions + torch.arange(tokens, device=ids.device)
        angles = positions.view(-1, 1) * self.frequencies.float()
        cos, sin = angles.cos(), angles.sin()
        if self.amplitude != 1:
            cos, sin = cos * self.amplitude, sin * self.amplitude
        step = Step(cache, table, tokens, self.heads, self.kv_heads, cos, sin)

        x = self._embed(ids.reshape(-1))  # [rows x tokens, hidden]
        for index, layer in enumerate(self.layers):
            x = self._add(x, ops.attention(x, layer, index, step), layer.attention_out)
            x = self._add(x, ops.gated(x, layer), layer.down)
        logits = ops.project(x[tokens - 1 :: tokens].contiguous(), self.head, self.final_norm)
        table[:1] += tokens
        return self.group.concatenate(logits, 1, [len(span) for span in self.vocabulary])

    def _embed(self, ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return F.embedding(ids, self.embedding)
        return self.group.all_reduce(embed_share(ids, self.embedding, self.vocabulary[self.group.rank].start))

    def _add(self, residual: Tensor, x: Tensor, projection: Projection) -> Tensor:
        if self.group.size == 1:
            return self.ops.project(x, projection, onto=residual)
        return residual.add_(self.group.all_reduce(self.ops.project(x, projection)))
