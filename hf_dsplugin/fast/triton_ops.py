"""The fused decoder's operations on a GPU. A single token takes one kernel for each matrix."""

from typing import Any

from torch import Tensor

from hf_dsplugin.fast.torch_ops import Step, TorchOps
from hf_dsplugin.fast.weights import Layer, Norm, Projection
from hf_dsplugin.kernels import pointwise
from hf_dsplugin.kernels.attention import attend
from hf_dsplugin.kernels.gemv import gemv


def _folded(x: Tensor, projection: Projection, **work: Any) -> Tensor | None:
    """The product with `work` folded in, where one kernel can do both."""
    if len(x) > 1 or projection.weight is None:
        return None
    return gemv(x, projection.weight, projection.scales, projection.bias, **work)


class TritonOps(TorchOps):
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return pointwise.rms_norm(x, *norm)

    def project(
        self, x: Tensor, projection: Projection, norm: Norm | None = None, onto: Tensor | None = None
    ) -> Tensor:
        if (result := _folded(x, projection, norm=norm, residual=onto)) is not None:
            return result
        weight = projection.weight
        if onto is not None and weight is not None and projection.scales is projection.bias is norm is None:
            return onto.addmm_(x, weight.T)
        return super().project(x, projection, norm, onto)

    def gated(self, x: Tensor, layer: Layer) -> Tensor:
        result = _folded(x, layer.gate_up, norm=layer.mlp_norm, gated=True)
        return pointwise.gate(self.project(x, layer.gate_up, layer.mlp_norm)) if result is None else result

    def attention(self, x: Tensor, layer: Layer, index: int, step: Step) -> Tensor:
        slot, norms = step.cache.table_slot(index), layer.head_norms
        rotation = pointwise.Rotation(step.cos, step.sin, step.table, slot, step.heads, step.kv_heads)
        # A head's norm needs the whole head, and a program of the product has only a few of its features.
        queries = None if norms else _folded(x, layer.qkv, norm=layer.attention_norm, rotation=rotation)
        if queries is None:
            gains, eps = ((norms[0].gain, norms[1].gain), norms[0].eps) if norms else (None, 0.0)
            qkv = self.project(x, layer.qkv, layer.attention_norm)
            queries = pointwise.rotate(qkv, rotation, step.row_tokens, gains, eps)
        return attend(queries, rotation, step.row_tokens, layer.scale, layer.window)
