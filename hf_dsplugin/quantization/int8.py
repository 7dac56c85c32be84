"""bitsandbytes' int8 format, with weight-only arithmetic: value = weight x SCB / 127, activations untouched."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_dsplugin.kernels.fallback import attempt
from hf_dsplugin.sharding.plan import Part
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.sharding.tensor.sharded import for_kernel

_CPU_KERNEL_TOKENS = 16
_CPU_PIECE = 1 << 18  # weights converted at a time: they stay in the cache for the product
_GPU_PIECE = 1 << 23  # the same where Triton can't run: few launches, and little memory


@dataclass(frozen=True)
class Int8:
    def parts(self, shard: Shard) -> dict[str, Part]:
        scales = replace(shard, shape=shard.shape[:1]) if shard.dim == 0 else Shard(shard.shape[:1])
        return {"weight": Part(shard, torch.int8), "SCB": Part(scales, torch.float32)}

    def encode(self, rows: Tensor) -> dict[str, Tensor]:
        """Takes whole rows, so the result doesn't depend on how they are split afterwards."""
        from bitsandbytes.functional import int8_vectorwise_quant

        weight, scales, _ = int8_vectorwise_quant(rows.to(torch.float16))
        return {"weight": weight, "SCB": scales}


class Int8Linear(nn.Module):
    weight: Tensor
    SCB: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return self.affine(x, self.bias)

    def affine(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight, scales, bias = map(for_kernel, (self.weight, self.SCB, bias))
        return int8_linear(x.reshape(-1, x.shape[-1]), weight, scales, bias).view(*x.shape[:-1], len(weight))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight_format"] = torch.tensor(0, dtype=torch.uint8)  # row-major

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        state.pop(f"{prefix}weight_format", None)
        super()._load_from_state_dict(state, prefix, *args)


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """x [tokens, in], weight [out, in], scales [out] -> [tokens, out]"""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _Differentiable.apply(x, weight, scales, bias)
    if x.is_cuda:
        result = attempt("int8 products", x, partial(_in_kernels, x, weight, scales, bias))
        return _by_cublas(x, weight, scales, bias) if result is None else result

    if x.dtype == torch.bfloat16 and len(x) <= _CPU_KERNEL_TOKENS and x.shape[1] % 16 == 0:
        # This kernel would round the scales to bf16, so they are applied after it.
        product = torch._weight_int8pack_mm(x.contiguous(), weight, x.new_ones(len(weight)))
    else:
        wide = x.float() if x.dtype == torch.float16 else x  # unscaled sums overflow fp16
        pieces = weight.split(max(256, _CPU_PIECE // weight.shape[1]))
        product = torch.cat([F.linear(wide, piece.to(wide.dtype)) for piece in pieces], dim=1)
    base = x.new_zeros(()) if bias is None else bias.detach()
    return torch.addcmul(base, product, scales, value=1 / 127, out=x.new_empty(product.shape))


def _in_kernels(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    from hf_dsplugin.kernels import gemv, matmul

    return gemv.gemv(x.contiguous(), weight, scales, bias) if len(x) == 1 else matmul.matmul(x, weight, scales, bias)


def _by_cublas(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    rows = max(1, _GPU_PIECE // weight.shape[1])
    pieces = zip(weight.split(rows), scales.split(rows), strict=True)
    product = torch.cat([F.linear(x, _values(*piece, x.dtype)) for piece in pieces], dim=1)
    return product if bias is None else product.add_(bias)


def _values(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (weight * (scales[:, None] / 127)).to(dtype)


class _Differentiable(torch.autograd.Function):
    """Gradients for the input and the bias, without a 16-bit copy of the weight kept for them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scales)
        return int8_linear(x, weight, scales, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (weight, scales) = gradients, ctx.saved_tensors
        values = _values(weight, scales, gradient.dtype)
        return gradient @ values, None, None, gradient.sum(0) if ctx.needs_input_grad[3] else None
