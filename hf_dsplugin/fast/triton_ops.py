"""The fused decoder's operations on a GPU. A single token takes one kernel for each matrix."""

from typing import Any

import torch
from torch import Tensor

from hf_dsplugin.fast.cache import layer_entry
from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.fast.fused import FusedStepper
from hf_dsplugin.fast.graphs import SIZES
from hf_dsplugin.fast.steppers import Prompt
from hf_dsplugin.fast.torch_ops import Step, TorchOps
from hf_dsplugin.fast.transfers import to_device
from hf_dsplugin.fast.weights import Layer, Norm, Projection
from hf_dsplugin.kernels import pointwise
from hf_dsplugin.kernels.attention import attend, tiles_of
from hf_dsplugin.kernels.common import has_fast_dot
from hf_dsplugin.kernels.gemv import gemv
from hf_dsplugin.kernels.matmul import beats_cublas, matmul
from hf_dsplugin.kernels.sampling import argmax
from hf_dsplugin.sharding.workspace import PAGE


def _folded(x: Tensor, projection: Projection, **work: Any) -> Tensor | None:
    """The product with `work` folded in, where one kernel can do both."""
    if len(x) > 1 or projection.weight is None:
        return None
    return gemv(x, projection.weight, projection.scales, projection.bias, **work)


class TritonOps(TorchOps):
    always_masks = True

    @torch.inference_mode()
    def prepare(self, decoder: Decoder) -> None:
        stepper = FusedStepper(decoder.without_collectives(), None)
        for rows in (1, 2):  # a prompt, then a step: of a lone row, and of a batch
            logits = stepper.add([Prompt([0] * 3, 8)])
            assert logits is not None
            stepper.step(torch.zeros_like(argmax(logits)).expand(rows))
        layer = decoder.layers[-1]
        for projection in (layer.qkv, layer.attention_out, layer.gate_up, layer.down, decoder.head):
            if projection.weight is not None:
                outputs, inputs = projection.weight.shape
                x = layer.mlp_norm.gain.new_zeros(2 * SIZES[-1], inputs)
                sizes = (2, 32) if projection.scales is None else (*SIZES[1:], len(x))
                for size in (size for size in sizes if projection.scales is not None or beats_cublas(x[:size])):
                    self.project(x[:size], projection)
                    if projection is layer.attention_out or projection is layer.down:
                        self.project(x[:size], projection, onto=x.new_zeros(size, outputs))

    def argmax(self, logits: Tensor) -> Tensor:
        return argmax(logits)

    def norm(self, x: Tensor, norm: Norm, onto: Tensor | None = None) -> Tensor:
        return pointwise.rms_norm(x, norm, onto)

    def project(
        self, x: Tensor, projection: Projection, norm: Norm | None = None, onto: Tensor | None = None
    ) -> Tensor:
        if (result := _folded(x, projection, norm=norm, residual=onto)) is not None:
            return result
        weight, scales = projection.weight, projection.scales
        x = self.norm(x, norm) if norm else x
        if weight is not None and (scales is not None or beats_cublas(x)):
            return matmul(x, weight, scales, projection.bias, onto)
        if onto is not None and weight is not None and projection.bias is None:
            return onto.addmm_(x, weight.T)
        return super().project(x, projection, None, onto)

    def gated(self, x: Tensor, layer: Layer) -> Tensor:
        if (result := _folded(x, layer.gate_up, norm=layer.mlp_norm, gate=layer.gate)) is not None:
            return result
        return pointwise.gate(self.project(x, layer.gate_up, layer.mlp_norm), layer.gate)

    def attention(self, x: Tensor, layer: Layer, index: int, step: Step) -> Tensor:
        cos, sin = step.turns[layer.rope]
        rotation = pointwise.Rotation(cos, sin, step.table, layer_entry(index, len(x)), step.heads, step.kv_heads, PAGE)
        queries = None
        # A head's norm needs the whole head, and a program of the product has only a few of its features.
        if not layer.head_norms and 2 * cos.shape[1] == step.cache.layers[index].shape[2]:
            queries = _folded(x, layer.qkv, norm=layer.attention_norm, rotation=rotation)
        if queries is None:
            queries = pointwise.rotate(self.project(x, layer.qkv, layer.attention_norm), rotation, layer.head_norms)
        is_prompt = 0 < len(step.runs) < len(x)
        if is_prompt and not has_fast_dot(x.device):
            return self.sdpa(queries.unflatten(1, (step.heads, -1)), layer, index, step)
        if is_prompt and "tiles" not in step.shared:
            tiles = tiles_of([run.end - run.start for run in step.runs], queries, rotation)
            step.shared["tiles"] = to_device(tiles, x.device, torch.int32)
        return attend(queries, rotation, step.shared.get("tiles"), layer.scale, layer.window, layer.cap)
