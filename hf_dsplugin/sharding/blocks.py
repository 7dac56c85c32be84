"""Blocks: the units in which weights rest and travel. Each is one byte buffer, so its dtypes may be any mix."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from hf_dsplugin.sharding.plan import Part, Plan, TensorPlan, part_name
from hf_dsplugin.sharding.shard import Shard, split_evenly

ALIGNMENT = 256


class Slot(NamedTuple):
    """Where one part of a tensor lies in a block."""

    offset: int
    part: Part

    def view(self, buffer: Tensor) -> Tensor:
        memory = buffer[self.offset : self.offset + self.part.nbytes]
        return memory.view(self.part.dtype).view(self.part.shard.local_shape)


@dataclass(frozen=True)
class Block:
    tensors: dict[str, TensorPlan]  # a huge matrix spreads over several blocks, each with some of its rows
    slots: dict[str, dict[str, Slot]]  # by tensor, then by attribute
    nbytes: int  # divides evenly among the replicas

    def named_slots(self) -> Iterator[tuple[str, Slot]]:
        """By the name that the model has for each part."""
        for name, slots in self.slots.items():
            yield from ((part_name(name, attribute), slot) for attribute, slot in slots.items())

    @property
    def is_table(self) -> bool:
        """A step looks up a few of its rows, and needs none of the others."""
        return all(tensor.is_table for tensor in self.tensors.values())


def make_blocks(plan: Plan, names: Collection[str], dp_size: int) -> list[Block]:
    """In the order of the modules. Every rank of a TP group gets the same blocks, but for their sizes."""
    groups: dict[str, list[TensorPlan]] = {}
    for name, tensor in plan.tensors.items():
        if name in names and tensor.parameter_of is not None:
            groups.setdefault(tensor.parameter_of, []).append(tensor)
    layers = [tensors for key, tensors in groups.items() if key.rpartition(".")[2].isdigit()]
    limit = max((sum(map(_whole_bytes, tensors)) for tensors in layers), default=0)

    blocks = []
    for tensors in groups.values():
        # The buffers must hold the largest block, and an embedding or head can be the size of many layers.
        huge = [t for t in tensors if 0 < limit < _whole_bytes(t) and len(t.shard.shape) == 2 and not t.shard.dim]
        huge = [tensor for tensor in huge if not tensor.format]
        if rest := [tensor for tensor in tensors if tensor not in huge]:
            blocks.append(_lay_out(plan, rest, dp_size))
        for tensor in huge:
            rows, fewest = tensor.shard.span(0), min(map(len, tensor.shard.spans or [tensor.shard.span(0)]))
            for span in split_evenly(len(rows), min(fewest, math.ceil(_whole_bytes(tensor) / limit))):
                shard = Shard(tensor.shard.shape, 0, ((rows[span.start : span.stop],),))
                blocks.append(_lay_out(plan, [replace(tensor, shard=shard)], dp_size))
    return blocks


def _whole_bytes(tensor: TensorPlan) -> int:
    return replace(tensor, shard=Shard(tensor.shard.shape)).nbytes


def _lay_out(plan: Plan, tensors: Sequence[TensorPlan], dp_size: int) -> Block:
    by_name = {tensor.name: tensor for tensor in tensors}
    slots: dict[str, dict[str, Slot]] = {name: {} for name in by_name}
    end = 0
    for pack in plan.packs(by_name):
        for attribute in by_name[pack[0]].parts:
            end += -end % ALIGNMENT
            for name in pack:
                slots[name][attribute] = slot = Slot(end, by_name[name].parts[attribute])
                end += slot.part.nbytes
    return Block(by_name, slots, end + -end % (ALIGNMENT * dp_size))
