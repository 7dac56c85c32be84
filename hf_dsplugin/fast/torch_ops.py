"""The fused decoder's operations in PyTorch: the CPU's fast path, and the definition of what the kernels compute."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hf_dsplugin.fast.cache import KVCache, Run, slots_of
from hf_dsplugin.fast.transfers import to_device
from hf_dsplugin.fast.weights import Layer, Norm, Projection
from hf_dsplugin.quantization.int8 import int8_linear
from hf_dsplugin.sharding.layers import affine, dense_linear
from hf_dsplugin.sharding.workspace import PREFILL_TOKENS

_MASKED_QUERIES = 256  # at a time


@dataclass
class Step:
    """One pass of the decoder."""

    cache: KVCache
    table: Tensor
    runs: Sequence[Run]  # none in a graph
    heads: int
    kv_heads: int
    turns: dict[str, tuple[Tensor, Tensor]]  # by RoPE: cos and sin, [tokens, rotated features / 2]
    shared: dict[Any, Any] = field(default_factory=dict)  # what one layer works out for those after it


class TorchOps:
    """Activations are [tokens, features]. `onto` is a residual, which an operation adds and may overwrite."""

    always_masks = False  # otherwise a prompt with nothing to hide goes through SDPA's flash kernel for CPUs

    def prepare(self, decoder: Any) -> None:
        """Compiles and launches every kernel that the decoder will need, with no collective."""

    def argmax(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def norm(self, x: Tensor, norm: Norm, onto: Tensor | None = None) -> Tensor:
        if norm.offset:
            result = F.rms_norm(x.float(), x.shape[-1:], norm.gain.float() + norm.offset, norm.eps).to(x.dtype)
        else:
            result = F.rms_norm(x, x.shape[-1:], norm.gain, norm.eps)
        return result if onto is None else onto.add_(result)

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        weight, bias = projection.weight, projection.bias
        if weight is None:
            return torch.cat([affine(part.module(), x, part.bias) for part in projection.parts], dim=1)
        if projection.scales is not None:
            return int8_linear(x, weight, projection.scales, bias)
        return dense_linear(x, weight, bias)

    def project(
        self, x: Tensor, projection: Projection, norm: Norm | None = None, onto: Tensor | None = None
    ) -> Tensor:
        result = self.product(self.norm(x, norm) if norm else x, projection)
        return result if onto is None else onto.add_(result)

    def gated(self, x: Tensor, layer: Layer) -> Tensor:
        gate, up = self.project(x, layer.gate_up, layer.mlp_norm).chunk(2, dim=1)
        return (F.silu(gate) if layer.gate == "silu" else F.gelu(gate, approximate="tanh")).mul_(up)

    def attention(self, x: Tensor, layer: Layer, index: int, step: Step) -> Tensor:
        heads, kv_heads, cached = step.heads, step.kv_heads, step.cache.layers[index]
        qkv = self.project(x, layer.qkv, layer.attention_norm).view(len(x), heads + 2 * kv_heads, -1)
        qk = qkv[:, : heads + kv_heads]
        if layer.head_norms:
            for part, norm in zip(qk.split([heads, kv_heads], dim=1), layer.head_norms, strict=True):
                part.copy_(self.norm(part, norm))
        if layer.rope not in step.shared:
            cos, sin = (part[:, None] for part in step.turns[layer.rope])
            step.shared[layer.rope] = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        cos, sin = step.shared[layer.rope]
        turned = qk if cos.shape[2] == qk.shape[2] else qk[..., : cos.shape[2]]
        torch.addcmul(turned * cos, turned.roll(cos.shape[2] // 2, -1), sin, out=turned)

        blocks = self._blocks(step, layer, x)
        if "written" not in step.shared:
            step.shared["written"] = torch.from_numpy(np.concatenate([block.written for block in blocks]))
        cached.index_copy_(1, step.shared["written"], qkv[:, heads:].transpose(0, 1))
        return self.sdpa(qkv[:, :heads], layer, index, step)

    def sdpa(self, queries: Tensor, layer: Layer, index: int, step: Step) -> Tensor:
        """[tokens, heads, width] -> [tokens, heads x width]. Their own keys are in the cache."""
        blocks, cached = self._blocks(step, layer, queries), step.cache.layers[index]
        if len(blocks) == 1:
            return blocks[0].attend(queries, cached, layer)
        result = queries.new_empty(len(queries), queries[0].numel())  # small results would pin the heap between copies
        for block in blocks:
            result[block.tokens] = block.attend(queries[block.tokens], cached, layer)
        return result

    def _blocks(self, step: Step, layer: Layer, like: Tensor) -> list["_Block"]:
        """A pass's attention: blocks of rows for a decode step, else some for each run."""
        if (key := (layer.window, bool(layer.cap))) not in step.shared:
            runs, masks = step.runs, bool(self.always_masks or layer.cap)
            is_step = all(run.end == run.start + 1 for run in runs)
            pieces = ([piece] for run in runs for piece in _pieces(run, layer.window, masks))
            blocks = step.shared[key] = []
            for together in _neighbours(runs, layer) if is_step else pieces:
                blocks.append(_Block(together, blocks[-1].tokens.stop if blocks else 0, layer.window, masks, like))
        return step.shared[key]


class _Block:
    """Runs of one length that attend together, as a left-padded batch."""

    def __init__(self, runs: Sequence[Run], first_token: int, window: int | None, masks: bool, like: Tensor) -> None:
        device = like.device
        self._rows, self._count = len(runs), runs[0].end - runs[0].start
        self.tokens = slice(first_token, first_token + self._rows * self._count)
        ends = [run.end for run in runs]
        self._columns = columns = min(max(ends), window + self._count - 1) if window else max(ends)
        slots = slots_of([run.row for run in runs], ends, columns)
        self.written = slots[:, -self._count :].ravel()

        # Rows that came together lie at even steps, and are read where they are.
        self._first, self._stride = int(slots[0, 0]), int(slots[min(1, len(runs) - 1), 0] - slots[0, 0])
        even = self._first + self._stride * np.arange(self._rows)[:, None] + np.arange(columns)
        self._slots = None if self._stride >= 0 and np.array_equal(slots, even) else to_device(slots.ravel(), device)
        self._mask = None
        if masks or min(ends) < columns or (window or columns) < columns:
            last = columns - self._count  # that the first query sees
            visible = like.new_ones(self._count, columns, dtype=torch.bool)
            visible.tril_(last).triu_(last - (window or columns) + 1)
            padding = columns - to_device(ends, device)[:, None, None, None]
            visible = visible & (torch.arange(columns, device=device) >= padding)
            self._mask = like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)

    def attend(self, queries: Tensor, cached: Tensor, layer: Layer) -> Tensor:
        """[tokens, heads, width] -> [tokens, heads x width]"""
        rows, (halves, capacity, width) = self._rows, cached.shape
        if self._slots is None:
            strides = (self._stride * width, capacity * width, width, 1)
            both = cached.as_strided((rows, halves, self._columns, width), strides, self._first * width)
        else:
            both = cached.index_select(1, self._slots).view(halves, rows, -1, width).transpose(0, 1)
        keys, values = both.chunk(2, dim=1)
        if self._count == 1 and not layer.cap:  # the heads that share a KV head go through it as if they were tokens
            queries = queries.view(rows, halves // 2, -1, width)
            result = F.scaled_dot_product_attention(queries, keys, values, self._mask, scale=layer.scale)
            return result.reshape(rows, -1)
        queries = queries.unflatten(0, (rows, -1)).transpose(1, 2)
        if layer.cap and self._mask is not None:
            result = _capped(queries, keys, values, self._mask, layer)
        elif self._mask is None and self._count < self._columns:
            result = _continued(queries, keys, values, layer.scale)
        elif queries.is_cuda:
            result = _ungrouped(queries, keys, values, self._mask, layer.scale)
        else:
            result = F.scaled_dot_product_attention(
                queries, keys, values, self._mask, is_causal=self._mask is None, scale=layer.scale, enable_gqa=True
            )
        return result.transpose(1, 2).reshape(rows * self._count, -1)


def _neighbours(runs: Sequence[Run], layer: Layer) -> Iterator[Sequence[Run]]:
    """A block copies its rows' keys, padded to the longest. That must fit in the room kept for a prompt."""
    first = columns = 0
    for index, run in enumerate(runs):
        seen = min(run.end, layer.window or run.end)
        if index and (index + 1 - first) * max(columns, seen) > PREFILL_TOKENS:
            yield runs[first:index]
            first, columns = index, 0
        columns = max(columns, seen)
    yield runs[first:]


def _pieces(run: Run, window: int | None, masks: bool) -> list[Run]:
    """Under a mask, SDPA computes the hidden scores too. A short piece has few of those."""
    if not (masks or run.end > (window or run.end)):
        return [run]
    starts = range(run.start, run.end, _MASKED_QUERIES)
    return [Run(run.row, start, min(start + _MASKED_QUERIES, run.end)) for start in starts]


def _continued(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Tokens that follow cached ones, with no mask: over the old keys, causally over their own, and the two joined."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # SDPA's kernel, which also gives its sums
    count, group = queries.shape[2], queries.shape[1] // keys.shape[1]
    grouped = queries.reshape(len(queries), keys.shape[1], group * count, -1)
    old, old_sums = flash(grouped, keys[:, :, :-count], values[:, :, :-count], scale=scale)
    own_keys, own_values = (part[:, :, -count:].repeat_interleave(group, 1) for part in (keys, values))
    new, new_sums = flash(queries, own_keys, own_values, is_causal=True, scale=scale)
    share = (old_sums.reshape(new_sums.shape) - new_sums).sigmoid()[..., None]
    return new.float().lerp_(old.reshape(new.shape).float(), share).to(new.dtype)


def _ungrouped(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """One row, with its KV heads as the batch: on older cards, SDPA's only fast kernel has no `enable_gqa`."""
    grouped = queries[0].unflatten(0, (keys.shape[1], -1))
    keys, values = (part.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for part in (keys, values))
    return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(0, 1)[None]


def _capped(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    assert layer.cap
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    scores = (grouped.flatten(2, 3) @ keys.mT).unflatten(2, grouped.shape[2:4]).float()
    weights = scores.mul_(layer.scale / layer.cap).tanh_().mul_(layer.cap).add_(mask[:, None]).softmax(-1)
    return (weights.to(values.dtype).flatten(2, 3) @ values).view(queries.shape)
