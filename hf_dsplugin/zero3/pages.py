"""One tensor's place in a pager's blocks: how its slice is fetched, and where this rank's share and gradient lie."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_dsplugin.checkpoint.buffers import new_buffer
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.blocks import Slot
from hf_dsplugin.sharding.layers import check_token_ids
from hf_dsplugin.sharding.tensor.placement import Partition
from hf_dsplugin.zero3.pager import Pager


class Stretch(NamedTuple):
    """The elements of a weight that this rank has of one block, and where they are in three flat tensors."""

    in_share: slice  # of the block
    in_values: slice  # this rank's of the weight, over all its blocks
    in_weight: range


class Pages:
    """A huge matrix has several places, each with some of its rows. Any other tensor has one."""

    def __init__(self, pager: Pager, name: str, looks_up_sparsely: bool) -> None:
        self.pager, self.name, self.looks_up_sparsely = pager, name, looks_up_sparsely
        self.resident: Tensor | None = None
        self.is_replaced = False
        self.histories = pager.ledger.setdefault(name, {})
        self.dtype = self.stored_dtype = self.places[0][1].part.dtype
        shapes = [slot.part.shard.local_shape for _, slot in self.places]
        self.shape = shapes[0] if len(shapes) == 1 else (sum(shape[0] for shape in shapes), *shapes[0][1:])
        self._stretches = list(self._find_stretches())
        pager.pages[name] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pages | None":
        """A tensor that is copied without its model lies in no block."""
        if (pager := memo.get(id(self.pager))) is None:
            return None
        twin = Pages(pager, self.name, self.looks_up_sparsely)
        twin.dtype = self.dtype
        return twin

    @property
    def places(self) -> list[tuple[int, Slot]]:
        if self.is_replaced:
            raise UnsupportedError(f"This is {self.name} as it was before a resize. Take it from the model again.")
        return self.pager.places[self.name]

    def pieces(self) -> Iterator[tuple[slice, int, Slot]]:
        """Each place, with the rows that it has."""
        start = 0
        for index, slot in self.places:
            yield slice(start, start := start + slot.part.shard.local_shape[0]), index, slot

    def partition(self) -> Partition:
        size, itemsize = self.pager.gatherer.group.size, self.stored_dtype.itemsize
        cuts = [(self.pager.blocks[index].nbytes // itemsize, slot.offset // itemsize) for index, slot in self.places]
        held = tuple(stretch.in_weight for stretch in self._stretches)
        return Partition(self.pager.gatherer, tuple(cuts) if size > 1 else (), held)

    def stretch_in(self, block: int) -> Stretch:
        return self._stretches[block - self.places[0][0]]

    def _find_stretches(self) -> Iterator[Stretch]:
        group, itemsize = self.pager.gatherer.group, self.stored_dtype.itemsize
        count = before = 0
        for index, slot in self.places:
            width = self.pager.blocks[index].nbytes // group.size // itemsize
            first, length = slot.offset // itemsize - group.rank * width, slot.part.nbytes // itemsize
            start, stop = (min(max(edge, 0), width) for edge in (first, first + length))
            skipped = before + max(0, start - first)
            in_values = slice(count, count := count + stop - start)
            yield Stretch(slice(start, stop), in_values, range(skipped, skipped + stop - start))
            before += length

    @property
    def is_in_memory(self) -> bool:
        return all(isinstance(self.pager.shares[index], Tensor) for index, _ in self.places)

    @cached_property
    def share(self) -> Tensor:
        """Flat, and possibly empty. It is the memory that gathers read, so a write or a step needs no copy."""
        with torch.inference_mode(False):
            if len(self.places) == 1:
                memory = self.pager.writable_share(self.places[0][0])
                values = memory.view(self.stored_dtype)[self._stretches[0].in_share]
            else:
                values = self._move_together()[: self._stretches[-1].in_values.stop]
            return nn.Parameter(values, values.is_floating_point())

    def _move_together(self) -> Tensor:
        """A huge matrix has blocks to itself. Each share's padding, which nobody reads, lies under the next share."""
        pager, size = self.pager, self.pager.gatherer.group.size
        places = zip(self.places, self._stretches, strict=True)
        starts = {index: stretch.in_values.start * self.stored_dtype.itemsize for (index, _), stretch in places}
        memory = pager.new_share(max(start + pager.blocks[index].nbytes // size for index, start in starts.items()))
        for index, start in starts.items():
            share = pager.writable_share(index)
            pager.shares[index] = memory[start : start + len(share)].copy_(share)
        return memory.view(self.stored_dtype)

    def trained(self) -> Tensor:
        """`share`, for a gradient or an optimizer."""
        if self.pager.settings.offload == "disk":
            raise UnsupportedError(f'{self.name} can\'t be trained with offload="disk". Freeze it, or use "cpu".')
        if self.dtype != self.stored_dtype:
            raise UnsupportedError(f"Under zero_stage=3 or offload, {self.name} trains only in the dtype of its load.")
        return self.share

    @property
    def gradient(self) -> Tensor | None:
        return self.share.grad if "share" in vars(self) else None

    def before_write(self) -> None:
        if self.pager.is_open():
            raise UnsupportedError(
                f"Under zero_stage=3 or offload, {self.name} can't change while the model runs, as the replicas "
                "gather it at different moments. Change it between calls."
            )
        if self.pager.settings.offload and self.pager.device.type == "cuda":  # it may still be copying from the host
            torch.cuda.synchronize(self.pager.device)

    def fetch(self, piece: int | None = None) -> Tensor:
        """Collective. The slice's current values: all, or those of one of `places`."""
        if self.resident is not None and piece is None:
            return self.resident
        with self.pager.open(), torch.inference_mode(False):
            if piece is not None or len(self.places) == 1:
                index, slot = self.places[piece or 0]
                return slot.view(self.pager.fetch(index)).to(self.dtype)
            nbytes = self.shape[0] * self.shape[1] * self.dtype.itemsize
            whole = new_buffer(nbytes, self.pager.device).view(self.dtype).view(self.shape)
            for rows, index, slot in self.pieces():
                whole[rows] = slot.view(self.pager.fetch(index))
                self.pager.drop(index)
            return whole

    def read(self, spans: Sequence[range]) -> Tensor:
        wanted = range(min(span.start for span in spans), max(span.stop for span in spans))
        piece, start = self._piece_with(wanted)
        flat = self.fetch(piece).view(-1)
        parts = [flat[span.start - start : span.stop - start] for span in spans]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _piece_with(self, elements: range) -> tuple[int | None, int]:
        """The one place of a huge matrix that has them, and its first element."""
        is_free_to_choose = self.looks_up_sparsely and self.resident is None and len(self.places) > 1
        for piece, (rows, _, _) in enumerate(self.pieces()) if is_free_to_choose else ():
            if rows.start * self.shape[1] <= elements.start and elements.stop <= rows.stop * self.shape[1]:
                return piece, rows.start * self.shape[1]
        return None, 0

    def look_up(self, ids: Tensor) -> Tensor:
        """Moves only the rows asked for, or else only the blocks that hold them."""
        pager, on_host = self.pager, ids.cpu().long()
        check_token_ids(on_host, self.shape[0])
        result = torch.empty(*ids.shape, self.shape[1], dtype=self.dtype, device=pager.device)
        with pager.open():
            for rows, index, slot in self.pieces():
                inside = (on_host >= rows.start) & (on_host < rows.stop)
                if inside.any() or not self.looks_up_sparsely:
                    at_rest = pager.peek(index)
                    table = slot.view(pager.fetch(index) if at_rest is None else at_rest)
                    result[inside] = table[(on_host[inside] - rows.start).to(table.device)].to(result)
                    del table
        return result

    def add_gradient(self, gradient: Tensor, piece: int | None = None) -> None:
        gradients = self.pager.gradients
        with self.pager.open(), gradients.collecting():
            if piece is not None or len(self.places) == 1:
                gradients.add(self.name, self.places[piece or 0][0], gradient.to_dense())
                return
            for rows, index, _ in self.pieces():
                gradients.add(self.name, index, gradient[rows])
