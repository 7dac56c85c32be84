"""Finds each planned tensor in the checkpoint, saved plain or already quantized, before any weight is read."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from hf_dsplugin.checkpoint.stored import Stored
from hf_dsplugin.errors import CheckpointError
from hf_dsplugin.quantization.four_bit import BLOCK, NESTED_BLOCK, FourBit
from hf_dsplugin.sharding.plan import Plan, TensorPlan

Source = Stored | dict[str, Stored | float]  # a plain tensor, or the parts of a quantized one


class Sources:
    """`stored` holds the checkpoint's tensors under the model's names for them."""

    def __init__(self, plan: Plan, stored: Mapping[str, Stored], transposed: Collection[str]) -> None:
        self._stored = stored
        self.found: dict[str, Source] = {}
        self.mismatched: dict[str, Stored] = {}
        self.unused = stored.keys() - plan.tensors.keys()
        for name, tensor in plan.tensors.items():
            if name not in stored:
                continue
            if tensor.format and self._is_saved_quantized(tensor):
                self.found[name] = self._find_parts(tensor)
            elif tensor.dtype.is_floating_point and not stored[name].dtype.is_floating_point and tensor.parameter_of:
                raise CheckpointError(f"{name} in {stored[name].path} is quantized, but no config says so.")
            elif name in transposed and stored[name].shape == tensor.shard.shape[::-1]:
                self.found[name] = stored[name].transposed()
            elif name in transposed or stored[name].shape != tensor.shard.shape:
                self.mismatched[name] = stored[name]
            elif not ((twin := stored.get(tensor.tied_to or "")) and stored[name].equals(twin)):  # else stock ties them
                self.found[name] = stored[name]

    def _is_saved_quantized(self, tensor: TensorPlan) -> bool:
        module = tensor.name.removesuffix("weight")
        marks = (f"{module}SCB", f"{tensor.name}.absmax")
        return not self._stored[tensor.name].dtype.is_floating_point or any(mark in self._stored for mark in marks)

    def _take(self, name: str) -> Stored:
        if name not in self._stored:
            raise CheckpointError(f"The checkpoint is quantized, but lacks {name}.")
        self.unused.discard(name)
        return self._stored[name]

    def _find_parts(self, tensor: TensorPlan) -> dict[str, Stored | float]:
        name, module, format = tensor.name, tensor.name.removesuffix("weight"), tensor.format
        sources: dict[str, Stored | float] = {}
        if isinstance(format, FourBit):
            names = {"weight": name, "absmax": f"{name}.absmax", "nested_absmax": f"{name}.nested_absmax"}
            self.unused -= {f"{name}.quant_map", f"{name}.nested_quant_map"}  # constants of the format
            blob = self._take(f"{name}.quant_state.bitsandbytes__{format.quant_type}")
            state = json.loads(blob.read_bytes(range(blob.nbytes)))
            saved: Any = (tuple(state["shape"]), state["blocksize"], state.get("nested_blocksize"))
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
