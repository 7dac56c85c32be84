"""bitsandbytes' NF4 and FP4 formats, on its own kernels: two values a byte, and one absmax to a block of 64."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.layers import computing
from hf_dsplugin.sharding.plan import Part
from hf_dsplugin.sharding.shard import Shard, scale
from hf_dsplugin.sharding.tensor.sharded import for_kernel

BLOCK = 64
NESTED_BLOCK = 256  # double quantization: absmax values to one `nested_absmax`


@dataclass(frozen=True)
class FourBit:
    quant_type: str
    double: bool
    compute_dtype: torch.dtype

    def parts(self, shard: Shard) -> dict[str, Part]:
        """A split by inputs is widened to whole blocks, so every value keeps the absmax that it has unsplit."""
        if shard.shape[1] % BLOCK:  # blocks run on from row to row, so the matrix is one list of them
            shard = Shard((math.prod(shard.shape) // BLOCK, BLOCK))
        rows, blocks = shard.shape[0], shard.shape[1] // BLOCK
        absmax, packed = replace(shard, shape=(rows, blocks)), replace(shard, shape=(rows, blocks * BLOCK // 2))
        if shard.dim == 1:
            spans = tuple(range(span.start // BLOCK, -(-span.stop // BLOCK)) for span in shard.spans)
            absmax, packed = replace(absmax, sections=(spans,)), replace(packed, sections=(scale(spans, BLOCK // 2),))
        if not self.double:
            return {"weight": Part(packed, torch.uint8), "absmax": Part(absmax, torch.float32)}
        return {
            "weight": Part(packed, torch.uint8),
            "absmax": Part(absmax, torch.uint8),
            "nested_absmax": Part(Shard((-(-rows * blocks // NESTED_BLOCK),)), torch.float32),
            "nested_offset": Part(Shard(()), torch.float32),
        }

    def encode(self, rows: Tensor) -> dict[str, Tensor]:
        """The first quantization, of whole rows."""
        from bitsandbytes.functional import quantize_4bit

        rows = rows.contiguous()
        with _fenced(rows.device):
            packed, state = quantize_4bit(rows, blocksize=BLOCK, quant_type=self.quant_type)
        return {"weight": packed.view(len(rows), -1), "absmax": state.absmax.view(len(rows), -1)}

    def encode_absmax(self, absmax: Tensor) -> dict[str, Tensor]:
        """The second quantization. Its statistics span the whole matrix."""
        from bitsandbytes.functional import quantize_blockwise

        offset = absmax.flatten().mean()
        centred, code = absmax.flatten() - offset, _nested_map(absmax.device)
        with _fenced(absmax.device):
            codes, state = quantize_blockwise(centred, code, blocksize=NESTED_BLOCK)
        return {"absmax": codes.view_as(absmax), "nested_absmax": state.absmax, "nested_offset": offset}


@contextlib.contextmanager
def _fenced(device: torch.device) -> Iterator[None]:
    """bitsandbytes launches its blockwise quantizers on the default stream, whichever is current."""
    if device.type != "cuda":
        yield
        return
    current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    default.wait_stream(current)
    yield
    current.wait_stream(default)


@cache
def _nested_map(device: torch.device) -> Tensor:
    from bitsandbytes.functional import create_dynamic_map

    with torch.inference_mode(False):
        return create_dynamic_map().to(device)


class FourBitLinear(nn.Module):
    format: FourBit
    whole: Shard  # of the weight before quantization
    weight: Tensor
    absmax: Tensor
    nested_absmax: Tensor
    nested_offset: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return self.affine(x, self.bias)

    def affine(self, x: Tensor, bias: Tensor | None) -> Tensor:
        columns, dtype = self.whole.span(1), self.format.compute_dtype
        overhang = (columns.start % BLOCK, -columns.stop % BLOCK) if self.whole.is_split else ()
        inputs = (F.pad(x, overhang) if any(overhang) else x).to(dtype)
        bias = None if bias is None else bias.to(dtype)
        return _Product.apply(inputs, bias, self).to(x.dtype)

    def _state(self, dtype: torch.dtype, held: Shard) -> Any:
        """For the part of the weight that the tensors now stand for: a slice while computing, or else the whole."""
        from bitsandbytes.functional import QuantState

        rows, blocks = self.absmax.shape
        outputs = held.local_shape[0]
        shape = torch.Size((outputs, rows * blocks * BLOCK // outputs))
        state = QuantState(self.absmax.view(-1), shape, None, BLOCK, self.format.quant_type, dtype)
        if not self.format.double:
            return state
        nested_map, shard = _nested_map(self.weight.device), self.format.parts(held)["absmax"].shard
        first, others = shard.ranges(0)[0].start * blocks, shard.ranges(0)[1:]
        if blocks == shard.shape[1] and first % NESTED_BLOCK == 0 and (not others or not shard.is_split):
            nested = self.nested_absmax[first // NESTED_BLOCK :][: -(-rows * blocks // NESTED_BLOCK)]
            state.state2 = QuantState(nested, code=nested_map, blocksize=NESTED_BLOCK, dtype=torch.float32)
            state.offset, state.nested = self.nested_offset, True
        else:  # the slice cuts through nested blocks, so expand it for this one product
            every = self.nested_absmax.repeat_interleave(NESTED_BLOCK)[: math.prod(shard.shape)]
            scales = shard.cut(every.view(shard.shape))
            state.absmax = (nested_map[self.absmax.int()] * scales + self.nested_offset).view(-1)
        return state

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        from bitsandbytes.functional import get_4bit_type

        state = self._state(self.format.compute_dtype, Shard(self.whole.shape))
        state.code = get_4bit_type(self.format.quant_type, device=self.weight.device)
        destination[f"{prefix}weight"] = self.weight.detach().view(-1, 1)
        for key, value in state.as_dict(packed=True).items():
            is_json = key.startswith("quant_state.")  # padded, as a file is laid out before any value is known
            destination[f"{prefix}weight.{key}"] = F.pad(value, (0, -len(value) % 512), value=32) if is_json else value
        if self.bias is not None:
            destination[f"{prefix}bias"] = self.bias if keep_vars else self.bias.detach()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = {key: state.pop(key) for key in list(state) if key.startswith(f"{prefix}weight.")}
        if saved:
            from bitsandbytes.functional import QuantState

            given = QuantState.from_dict(saved, self.weight.device)
            if (given.quant_type, given.nested) != (self.format.quant_type, self.format.double):
                raise UnsupportedError(f"{prefix}weight was quantized with other settings than this model's.")
            parts = {"weight": state[f"{prefix}weight"], "absmax": given.absmax}
            parts |= {"nested_absmax": given.state2.absmax, "nested_offset": given.offset} if given.nested else {}
            state |= {prefix + name: value.view(getattr(self, name).shape) for name, value in parts.items()}
        super()._load_from_state_dict(state, prefix, *args)


class _Product(torch.autograd.Function):
    """Backward reads the weight from its layer again. bitsandbytes would keep it, and a paged one with its block."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: FourBitLinear) -> Tensor:
        from bitsandbytes import matmul_4bit

        ctx.layer = layer
        return matmul_4bit(x, for_kernel(layer.weight).view(-1, 1), layer._state(x.dtype, layer.whole), bias=bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        from bitsandbytes.functional import dequantize_4bit

        (gradient,), layer = gradients, ctx.layer
        with computing(layer):
            values = dequantize_4bit(for_kernel(layer.weight).view(-1, 1), layer._state(gradient.dtype, layer.whole))
        return gradient @ values, gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None
