"""Fills an empty model with one rank's slices: the one ordered recipe."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from hf_dsplugin.checkpoint.stored import Stored
from hf_dsplugin.checkpoint.streaming import Streamer, Transfer
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import CheckpointError
from hf_dsplugin.quantization.config import quantize_layers
from hf_dsplugin.quantization.four_bit import BLOCK, NESTED_BLOCK, FourBit
from hf_dsplugin.quantization.int8 import Int8
from hf_dsplugin.sharding.layers import split_layers
from hf_dsplugin.sharding.plan import Plan, TensorPlan
from hf_dsplugin.sharding.shard import Shard, distinct_widths

_DOUBLE_QUANTIZED_AT_ONCE = 64  # tensors; each keeps its fp32 absmax until its batch is read


def _rectangle(shard: Shard) -> tuple[range, range]:
    """The shard as rows and columns of a matrix. Only matrices are split by columns."""
    rows = shard.span(0) if shard.shape else range(1)
    return rows, shard.span(1) if len(shard.shape) == 2 else range(math.prod(shard.shape[1:]))


def _cut(rows: Tensor, shard: Shard) -> Tensor:
    """This rank's columns of whole rows."""
    return rows[:, shard.span(1).start : shard.span(1).stop] if len(shard.shape) == 2 else rows


class Loader:
    """`stored` holds the checkpoint's tensors under the model's names for them."""

    def __init__(self, plan: Plan, stored: Mapping[str, Stored], group: Group) -> None:
        self._plan, self._stored, self._group = plan, stored, group
        self.used: set[str] = set()  # names in `stored`
        self.mismatched: dict[str, Stored] = {}
        self._sources: dict[str, dict[str, Stored | float] | Stored] = {}
        for name, tensor in plan.tensors.items():
            if name not in stored:
                continue
            self.used.add(name)
            if tensor.format and self._is_saved_quantized(tensor):
                self._sources[name] = self._find_parts(tensor)
            elif tensor.dtype.is_floating_point and not stored[name].dtype.is_floating_point:
                raise CheckpointError(f"{name} in {stored[name].path} is quantized, but no config says so.")
            elif stored[name].shape != tensor.shard.shape:
                self.mismatched[name] = stored[name]
            else:
                self._sources[name] = stored[name]
        self._parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self._whole_absmax: dict[str, Tensor] = {}

    @property
    def found(self) -> Iterable[str]:
        return self._sources.keys()

    @property
    def nbytes(self) -> int:
        """What this rank will copy out of the files."""
        total = 0
        for name, source in self._sources.items():
            tensor = self._plan.tensors[name]
            if isinstance(source, dict):
                total += tensor.nbytes
            else:
                rows, columns = _rectangle(tensor.shard)
                total += len(rows) * (source.width if tensor.format else len(columns)) * source.dtype.itemsize
        return total

    def load(self, model: nn.Module, streamer: Streamer, on_progress: Callable[[int], None]) -> None:
        tensors = [self._plan.tensors[name] for name in self._sources]
        doubled = any(isinstance(tensor.format, FourBit) and tensor.format.double for tensor in tensors)
        step = _DOUBLE_QUANTIZED_AT_ONCE if doubled else len(tensors) or 1
        for start in range(0, len(tensors), step):
            batch = tensors[start : start + step]
            streamer.run((transfer for tensor in batch for transfer in self._transfers(tensor)), on_progress)
            self._quantize_absmax()

        for name, parts in self._parts.items():
            path, _, own_name = name.rpartition(".")
            module = model.get_submodule(path)
            for attribute, value in parts.items():
                if attribute == own_name and isinstance(getattr(module, attribute), nn.Parameter):
                    setattr(module, attribute, nn.Parameter(value, requires_grad=value.is_floating_point()))
                else:
                    module.register_buffer(attribute, value)
        quantize_layers(model, self._plan)
        if self._plan.tp_size > 1:
            split_layers(model, self._plan, self._group)

    def _is_saved_quantized(self, tensor: TensorPlan) -> bool:
        module = tensor.name.removesuffix("weight")
        marks = (f"{module}SCB", f"{tensor.name}.absmax")
        return not self._stored[tensor.name].dtype.is_floating_point or any(mark in self._stored for mark in marks)

    def _take(self, name: str) -> Stored:
        if name not in self._stored:
            raise CheckpointError(f"The checkpoint is quantized, but lacks {name}.")
        self.used.add(name)
        return self._stored[name]

    def _find_parts(self, tensor: TensorPlan) -> dict[str, Stored | float]:
        name, module, format = tensor.name, tensor.name.removesuffix("weight"), tensor.format
        sources: dict[str, Stored | float] = {}
        if isinstance(format, FourBit):
            names = {"weight": name, "absmax": f"{name}.absmax", "nested_absmax": f"{name}.nested_absmax"}
            self.used |= {f"{name}.quant_map", f"{name}.nested_quant_map"}  # constants of the format
            blob = self._take(f"{name}.quant_state.bitsandbytes__{format.quant_type}")
            state = json.loads(blob.read_bytes(range(blob.nbytes)))
            saved = (tuple(state["shape"]), state["blocksize"], state.get("nested_blocksize"))
            expected: Any = (tensor.shard.shape, BLOCK, NESTED_BLOCK if format.double else None)
            if format.double:
                sources["nested_offset"] = state.get("nested_offset")
        else:
            names = {"weight": name, "SCB": f"{module}SCB"}
            layout = f"{module}weight_format"
            saved = (self._stored[name].shape, layout in self._stored and any(self._take(layout).read_bytes(range(1))))
            expected = (tensor.shard.shape, False)
        if saved != expected:
            raise CheckpointError(f"{name} has the shape and layout {saved}, but the config describes {expected}.")
        for attribute, part in tensor.parts.items():
            if attribute not in sources:
                found = self._take(names[attribute])
                keeps_dtype = part.dtype.is_floating_point  # a scale may be saved in another precision
                sources[attribute] = found.viewed_as(part.shard.shape, found.dtype if keeps_dtype else part.dtype)
        return sources

    def _allocate(self, tensor: TensorPlan) -> dict[str, Tensor]:
        """Fused siblings get one allocation, so that the fast path sees them as one matrix without a copy."""
        if tensor.name not in self._parts:
            siblings = [
                self._plan.tensors[name] for name in self._plan.fused_with(tensor.name) if name in self._sources
            ]
            for _, alike in groupby(siblings, lambda sibling: (sibling.format, sibling.dtype)):
                pack = list(alike)
                for attribute, part in pack[0].parts.items():
                    shapes = [member.parts[attribute].shard.local_shape for member in pack]
                    sizes = [math.prod(shape) for shape in shapes]
                    memory = torch.empty(sum(sizes), dtype=part.dtype, device=self._group.device)
                    for member, shape, piece in zip(pack, shapes, memory.split(sizes), strict=True):
                        self._parts[member.name][attribute] = piece.view(shape).detach()
        return self._parts[tensor.name]

    def _transfers(self, tensor: TensorPlan) -> Iterator[Transfer]:
        source, targets = self._sources[tensor.name], self._allocate(tensor)
        if isinstance(source, Stored) and tensor.format:
            yield self._quantizing_transfer(tensor, source, targets)
            return
        for attribute, part in tensor.parts.items():
            found = source if isinstance(source, Stored) else source[attribute]
            if isinstance(found, Stored):
                rows, columns = _rectangle(part.shard)
                yield Transfer(found, rows, columns, targets[attribute].view(len(rows), len(columns)))
            else:
                targets[attribute].fill_(found)

    def _quantizing_transfer(self, tensor: TensorPlan, source: Stored, targets: dict[str, Tensor]) -> Transfer:
        """Reads whole rows, as scales depend on them, and keeps this rank's columns of the result."""
        format, parts, rows = tensor.format, tensor.parts, tensor.shard.span(0)
        assert isinstance(format, Int8 | FourBit)
        whole: dict[str, Tensor] = {}
        if isinstance(format, FourBit) and format.double:
            shape = (len(rows), source.width // BLOCK)
            whole["absmax"] = torch.empty(shape, dtype=torch.float32, device=self._group.device)
            self._whole_absmax[tensor.name] = whole["absmax"]

        def quantize(piece: slice, values: Tensor) -> None:
            for attribute, encoded in format.encode(values.to(tensor.dtype)).items():
                if attribute in whole:
                    whole[attribute][piece] = encoded
                else:
                    targets[attribute][piece] = _cut(encoded, parts[attribute].shard)

        return Transfer(source, rows, range(source.width), quantize)

    def _quantize_absmax(self) -> None:
        for name, absmax in self._whole_absmax.items():
            tensor = self._plan.tensors[name]
            assert isinstance(tensor.format, FourBit)
            shard, rows = tensor.shard, tensor.shard.span(0)
            if shard.dim == 0 and shard.is_split:
                absmax = self._group.concatenate(absmax, 0, distinct_widths(shard.spans))
            encoded = tensor.format.encode_absmax(absmax)
            encoded["absmax"] = _cut(encoded["absmax"][rows.start : rows.stop], tensor.parts["absmax"].shard)
            for attribute, value in encoded.items():
                self._parts[name][attribute].copy_(value)
        self._whole_absmax.clear()
