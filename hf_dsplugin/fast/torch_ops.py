"""The fused decoder's operations in PyTorch: the CPU's fast path, and the definition of what the kernels compute."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_dsplugin.fast.cache import KVCache
from hf_dsplugin.fast.weights import Layer, Norm, Projection
from hf_dsplugin.quantization.int8 import int8_linear
from hf_dsplugin.sharding.layers import affine, dense_linear


@dataclass
class Step:
    """One pass of the decoder: `row_tokens` new tokens for each row of the cache."""

    cache: KVCache
    table: Tensor
    row_tokens: int
    heads: int
    kv_heads: int
    cos: Tensor  # [tokens, head width / 2]
    sin: Tensor
    masks: dict[int | None, Tensor | None] = field(default_factory=dict)  # by window
    turn: tuple[Tensor, Tensor] | None = None  # cos and sin, laid out for a whole head


class TorchOps:
    """Activations are [tokens, features]."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], norm.gain, norm.eps)

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        weight, bias = projection.weight, projection.bias
        if weight is None:
            result = torch.cat([affine(module, x, None) for module in projection.modules], dim=1)
            return result if bias is None else result.add_(bias)
        if projection.scales is not None:
            return int8_linear(x, weight, projection.scales, bias)
        return dense_linear(x, weight, bias)

    def project(
        self, x: Tensor, projection: Projection, norm: Norm | None = None, onto: Tensor | None = None
    ) -> Tensor:
        """`onto` is a residual, which this may overwrite."""
        result = self.product(self.norm(x, norm) if norm else x, projection)
        return result if onto is None else onto.add_(result)

    def gated(self, x: Tensor, layer: Layer) -> Tensor:
        gate, up = self.project(x, layer.gate_up, layer.mlp_norm).chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    def attention(self, x: Tensor, layer: Layer, index: int, step: Step) -> Tensor:
        heads, kv_heads, tokens, half = step.heads, step.kv_heads, step.row_tokens, step.cos.shape[1]
        qkv = self.project(x, layer.qkv, layer.attention_norm).view(-1, tokens, heads + 2 * kv_heads, 2 * half)
        qkv = qkv.transpose(1, 2)  # [rows, heads, tokens, width]
        qk = qkv[:, : heads + kv_heads]
        if layer.head_norms:
            for part, norm in zip(qk.split([heads, kv_heads], dim=1), layer.head_norms, strict=True):
                part.copy_(self.norm(part, norm))
        if step.turn is None:
            cos, sin = (part.view(-1, 1, tokens, half) for part in (step.cos, step.sin))
            step.turn = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        torch.addcmul(qk * step.turn[0], qk.roll(half, -1), step.turn[1], out=qk)

        end = step.cache.length + tokens
        cached = step.cache.layers[index][:, :, :end]
        cached[:, :, -tokens:] = qkv[:, heads:]
        keys, values = cached.chunk(2, dim=1)
        if layer.window not in step.masks:
            step.masks[layer.window] = _mask(step, layer.window, x.device)
        mask, queries = step.masks[layer.window], qkv[:, :heads]
        if tokens == 1:  # the heads that share a KV head go through it together, as if they were tokens
            queries = queries.view(-1, kv_heads, heads // kv_heads, 2 * half)
            return F.scaled_dot_product_attention(queries, keys, values, mask, scale=layer.scale).reshape(len(x), -1)
        result = F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=layer.scale, enable_gqa=True
        )
        return result.transpose(1, 2).reshape(len(x), -1)


def _mask(step: Step, window: int | None, device: torch.device) -> Tensor | None:
    """[rows, 1, tokens, columns], or None where plain causal attention is right."""
    cache, end = step.cache, step.cache.length + step.row_tokens
    if not any(cache.starts) and end <= (window or end) and (step.row_tokens == 1 or cache.length == 0):
        return None
    columns = torch.arange(end, device=device)
    age = columns[cache.length :, None] - columns
    unpadded = columns >= torch.tensor(cache.starts, device=device)[:, None, None, None]
    return (age >= 0) & (age < (window or end)) & unpadded
