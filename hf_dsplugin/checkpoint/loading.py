"""Reads one rank's slices into memory, quantizing them on the way if the plan says so."""

import importlib
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from hf_dsplugin.checkpoint.buffers import new_vector
from hf_dsplugin.checkpoint.sources import Source
from hf_dsplugin.checkpoint.stored import Stored
from hf_dsplugin.checkpoint.streaming import Streamer, Transfer
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.quantization.four_bit import FourBit
from hf_dsplugin.quantization.int8 import Int8
from hf_dsplugin.sharding.collectives import joined
from hf_dsplugin.sharding.packs import divide
from hf_dsplugin.sharding.plan import Plan, TensorPlan
from hf_dsplugin.sharding.shard import Shard, scale, shift

Parts = dict[str, Tensor]  # by attribute

_DOUBLE_QUANTIZED_AT_ONCE = 32  # packs; each keeps its fp32 absmax until its batch is read


def _rectangles(shard: Shard, local: Tensor) -> Iterator[tuple[range, range, Tensor]]:
    """Rows and columns of the whole tensor, as `Stored` sees it, and where in this rank's tensor they go."""
    shape, dim = shard.shape if len(shard.shape) > 1 else (math.prod(shard.shape), 1), shard.dim
    if not local.numel():
        return
    if shard.local_shape == shard.shape:
        yield range(math.prod(shape[:-1])), range(shape[-1]), local.view(-1, shape[-1])
    elif dim == len(shape) - 1:
        spans, matrix = shard.ranges(dim), local.view(-1, local.shape[-1])
        for span, target in zip(spans, matrix.split([*map(len, spans)], 1), strict=True):
            yield range(len(matrix)), span, target
    else:
        height, starts = math.prod(shape[dim + 1 : -1]), range(0, math.prod(shape[: dim + 1]), shape[dim])
        spans = scale(tuple(span for start in starts for span in shift(shard.ranges(dim), start)), height)
        for span, target in zip(spans, local.view(-1, shape[-1]).split([*map(len, spans)]), strict=True):
            yield span, range(shape[-1]), target


def _rows_inside(target: Tensor, window: Tensor | None) -> range:
    """The rows of `target` that share memory with `window`."""
    if window is None or not target.nbytes:
        return range(len(target))
    start, row_bytes = window.data_ptr() - target.data_ptr(), target.stride(0) * target.itemsize
    return range(max(0, start // row_bytes), min(len(target), -(-(start + window.nbytes) // row_bytes)))


def _is_doubled(tensor: TensorPlan) -> bool:
    return isinstance(tensor.format, FourBit) and tensor.format.double


def _needs_bitsandbytes(tensor: TensorPlan, source: Source) -> bool:
    """To quantize the tensor now, or to multiply by it later."""
    return isinstance(tensor.format, FourBit) or (tensor.format is not None and isinstance(source, Stored))


def install(model: nn.Module, name: str, parts: Parts) -> None:
    path, _, own_name = name.rpartition(".")
    module = model.get_submodule(path)
    for attribute, value in parts.items():
        if attribute == own_name and isinstance(getattr(module, attribute), nn.Parameter):
            setattr(module, attribute, nn.Parameter(value, requires_grad=value.is_floating_point()))
        else:
            module.register_buffer(attribute, value)


class Loader:
    def __init__(self, plan: Plan, sources: Mapping[str, Source], group: Group, streamer: Streamer) -> None:
        self.plan, self.streamer, self._sources, self._group = plan, streamer, sources, group
        if any(_needs_bitsandbytes(plan.tensors[name], source) for name, source in sources.items()):
            # It registers its operators last. Threads that imported its submodules at once could call one too early.
            importlib.import_module("bitsandbytes")

    def bytes_to_read(self) -> int:
        total = 0
        for name, source in self._sources.items():
            tensor = self.plan.tensors[name]
            shape = tensor.shard.local_shape
            if isinstance(source, dict):
                total += tensor.nbytes
            else:
                total += (shape[0] * source.width if tensor.format else math.prod(shape)) * source.dtype.itemsize
        return total

    def reads_in_place(self, name: str) -> bool:
        """Whether the tensor is a plain copy out of a safetensors file, cheap enough to repeat for every token."""
        source = self._sources[name]
        if isinstance(source, dict):
            return all(part.is_in_file for part in source.values() if isinstance(part, Stored))
        return source.is_in_file and not self.plan.tensors[name].format

    def load(self, names: Iterable[str]) -> dict[str, Parts]:
        """Into new memory on the device."""
        loaded: dict[str, Parts] = {}

        def allocated(pack: list[str]) -> Iterator[tuple[TensorPlan, Parts]]:
            members = [self.plan.tensors[name] for name in pack]
            for attribute, part in members[0].parts.items():
                shapes = [member.parts[attribute].shard.local_shape for member in members]
                memory = new_vector(sum(map(math.prod, shapes)), part.dtype, self._group.device)
                for name, piece in zip(pack, divide(memory, shapes), strict=True):
                    loaded.setdefault(name, {})[attribute] = piece
            return ((member, loaded[member.name]) for member in members)

        packs = self.plan.packs(dict.fromkeys(names))
        step = _DOUBLE_QUANTIZED_AT_ONCE if any(map(_is_doubled, self.plan.tensors.values())) else len(packs) or 1
        for start in range(0, len(packs), step):
            self.fill(target for pack in packs[start : start + step] for target in allocated(pack))
        return loaded

    def fill(self, targets: Iterable[tuple[TensorPlan, Parts]], window: Tensor | None = None) -> None:
        """Into the given memory. With `window`, only the rows that lie in that stretch of it are read."""
        doubled: list[tuple[TensorPlan, Parts, Tensor]] = []

        def transfers() -> Iterator[Transfer]:
            for tensor, parts in targets:
                source = self._sources[tensor.name]
                if not (isinstance(source, Stored) and tensor.format):
                    yield from _copies(tensor, source, parts, window)
                elif _is_doubled(tensor):  # the second quantization needs every absmax of the first
                    blocks = tensor.parts["absmax"].shard
                    shape = (blocks.local_shape[0], blocks.shape[1])
                    absmax = torch.empty(shape, dtype=torch.float32, device=self._group.device)
                    doubled.append((tensor, parts, absmax))
                    yield from _quantizing(tensor, source, {"weight": parts["weight"], "absmax": absmax}, None)
                else:
                    yield from _quantizing(tensor, source, parts, window)

        self.streamer.run(transfers())
        if doubled:  # the only collective of a load; otherwise the group connects at its first call
            self._group.meet(None)
        for tensor, parts, absmax in doubled:
            assert isinstance(tensor.format, FourBit)
            shard = tensor.parts["absmax"].shard
            if shard.dim == 0 and shard.is_split:
                absmax = joined(self._group, absmax, shard, 0)
            encoded = tensor.format.encode_absmax(absmax)
            encoded["absmax"] = shard.cut(encoded["absmax"])
            for attribute, value in encoded.items():
                parts[attribute].copy_(value)


def _copies(tensor: TensorPlan, source: Source, targets: Parts, window: Tensor | None) -> Iterator[Transfer]:
    for attribute, part in tensor.parts.items():
        found = source if isinstance(source, Stored) else source[attribute]
        if isinstance(found, Stored):
            for rows, columns, target in _rectangles(part.shard, targets[attribute]):
                write = target if target.is_contiguous() else partial(_copy_rows, target)
                yield Transfer(found, rows, columns, write, _rows_inside(target, window))
        else:
            targets[attribute].fill_(found)


def _copy_rows(target: Tensor, rows: slice, values: Tensor) -> None:
    target[rows] = values


def _quantizing(tensor: TensorPlan, source: Stored, targets: Parts, window: Tensor | None) -> Iterator[Transfer]:
    """Reads whole rows, as scales depend on them, and keeps the columns that the targets have room for."""
    format, parts = tensor.format, tensor.parts
    assert isinstance(format, Int8 | FourBit)

    def quantize(section: Parts, piece: slice, values: Tensor) -> None:
        for attribute, encoded in format.encode(values.to(tensor.dtype)).items():
            target = section[attribute][piece]
            target.copy_(encoded if encoded.shape == target.shape else parts[attribute].shard.cut(encoded))

    shard, start = parts["weight"].shard, 0
    source = source.viewed_as((shard.shape[0], math.prod(source.shape) // shard.shape[0]), source.dtype)
    for rows in shard.ranges(0):
        section = {attribute: target[start : start + len(rows)] for attribute, target in targets.items()}
        spans = [span for target in section.values() if (span := _rows_inside(target, window))] or [range(0)]
        wanted = range(min(span.start for span in spans), max(span.stop for span in spans))
        yield Transfer(source, rows, range(source.width), partial(quantize, section), wanted)
        start += len(rows)
