"""A model's tensors under ZeRO-3 or offload. Each fetches its block when anything computes with it.

No module needs a hook, so tied weights, weights used outside their own module and skipped experts all just work. The
same goes for backward: a fetched weight hands its gradient to the pager.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_dsplugin.checkpoint.buffers import new_buffer
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.sharding.adapting import planned_parts, replace_tensors
from hf_dsplugin.sharding.blocks import make_blocks
from hf_dsplugin.sharding.plan import Plan
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.sharding.tensor.placement import Placement
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor, full_tensor
from hf_dsplugin.sharding.tensor.storage import ShardedStorage
from hf_dsplugin.zero3.pager import Pager
from hf_dsplugin.zero3.pages import Pages
from hf_dsplugin.zero3.shares import own_bytes

_AUTOCAST = {F.linear, F.conv1d, F.conv2d, torch.addmm, torch.matmul}  # they would save a 16-bit copy for backward
# What layers mostly do with a weight. None of them returns a view or writes, so a fetched copy can stand in for it.
_READS = {*_AUTOCAST, F.embedding, F.layer_norm, F.rms_norm, Tensor.add, Tensor.mul}


class PagedTensor(ShardedTensor):
    """Adds only speed and thrift: in a model call, the usual operations go straight to the fetched block."""

    _slice: "PagedTensor | None" = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func not in _READS or "out" in kwargs or kwargs.get("max_norm"):
                return func(*args, **kwargs)
            weight = args[1] if func in (F.embedding, F.linear) and len(args) > 1 else None
            pages = _pages_of(weight, outside_too=func is F.embedding and not torch.is_grad_enabled())
            if weight is not None and pages and pages.resident is None:
                if func is F.embedding and not kwargs.get("scale_grad_by_freq"):
                    return weight._look_up(args[0], kwargs.get("padding_idx"))
                if func is F.linear and not kwargs and len(pages.places) > 1:
                    return weight._multiply(args[0], *args[2:])

            def fetched(value: Any) -> Any:
                return value._fetched(autocasts=func in _AUTOCAST) if _pages_of(value) else value

            return func(*map(fetched, args), **{name: fetched(value) for name, value in kwargs.items()})

    @property
    def pages(self) -> Pages:
        return self.store.pages  # type: ignore[return-value]

    def slice(self) -> Tensor:
        store = self.store
        if store.pages is None:
            return super().slice()
        if store.pages.resident is not None:
            return store.pages.resident
        if not store.placement.shard.is_split:
            return self
        if self._slice is None:
            placement = replace(store.placement, shard=Shard(self.pages.shape), peers=None)
            self._slice = type(self).over(replace(store, placement=placement, histories={}))
            self._slice.is_held = True
            if self.trains_locally:
                self._slice.as_weight(self.requires_grad)
        return self._slice

    def requires_grad_(self, requires_grad: bool = True) -> Self:  # type: ignore[override]
        if self._slice is not None:
            self._slice.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

    def operand(self) -> Tensor:
        return self._fetched() if _pages_of(self) else super().operand()

    def widened(self, dtype: torch.dtype) -> "PagedTensor":
        """A frozen weight in its place, which rests as it is and is converted as it arrives."""
        self.pages.dtype = dtype
        return type(self).over(replace(self.store, dtype=dtype)).as_weight(False)

    def _fetched(self, piece: int | None = None, autocasts: bool = False) -> Tensor:
        """The fetched values, for an operation that autograd may record."""
        pages = self.pages
        if not torch.is_grad_enabled():
            return pages.fetch(piece)
        dtype, kind = self.dtype, self.device.type
        if autocasts and dtype not in (torch.float64, torch.int8) and torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)

        def fetch() -> Tensor:
            return pages.fetch(piece).to(dtype)

        if self.requires_grad:
            values = _Fetch.apply(pages.pager.gradients.anchor, fetch, partial(pages.add_gradient, piece=piece))
        else:
            values = fetch()
        pages.pager.recall.remember(values, fetch)
        return values

    def _look_up(self, ids: Tensor, padding: int | None) -> Tensor:
        if torch.is_grad_enabled() and self.requires_grad:
            return _LookUp.apply(self.pages.pager.gradients.anchor, self.pages, ids, padding)
        return self.pages.look_up(ids)

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        bias = None if bias is None else bias.clone()
        products = [
            F.linear(x, self._fetched(piece, autocasts=True), None if bias is None else bias[rows])
            for piece, (rows, _, _) in enumerate(self.pages.pieces())
        ]
        return torch.cat(products, dim=-1)


def _pages_of(value: Any, outside_too: bool = False) -> Pages | None:
    """Of a model's tensor that is no more than this rank's slice, inside a call."""
    if not (isinstance(value, PagedTensor) and value.is_held and value.store.pages):
        return None
    is_slice = value.pages.shape == value.store.placement.shard.shape
    return value.pages if is_slice and (outside_too or value.pages.pager.is_open()) else None


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, fetch: Callable[[], Tensor], receive: Callable[[Tensor], None]) -> Tensor:
        ctx.receive = receive
        return fetch().detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        ctx.receive(gradients[0])
        return None, None, None


class _LookUp(torch.autograd.Function):
    """Makes the table's gradient a block at a time."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, table: Pages, ids: Tensor, padding: int | None) -> Tensor:
        ctx.table, ctx.ids, ctx.padding = table, ids, -1 if padding is None else padding % table.shape[0]
        return table.look_up(ids)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        table, ids = ctx.table, ctx.ids.masked_fill(ctx.ids == ctx.padding, -1)
        with table.pager.open(), table.pager.gradients.collecting():
            for piece, (rows, _, _) in enumerate(table.pieces()):
                count = rows.stop - rows.start  # and one row more, for the ids of other blocks
                local = (ids - rows.start).where((ids >= rows.start) & (ids < rows.stop), count)
                dense = torch.ops.aten.embedding_dense_backward(gradients[0], local, count + 1, count, False)
                table.add_gradient(dense[:count], piece)
        return None, None, None, None


def page_tensors(model: nn.Module, plan: Plan, pager: Pager, tp_group: Group, names: Collection[str]) -> None:
    """Puts a `PagedTensor` in the place of each of these tensors, wherever it is tied."""
    paged: dict[int, PagedTensor] = {}
    for name, tensor, shard, is_quantized in planned_parts(model, plan, names):
        if id(tensor) not in paged:
            # TP peers hold different rows of an embedding, but must fetch in the same order.
            pages = Pages(pager, name, looks_up_sparsely=tp_group.size == 1)
            placement = Placement.of(shard, tp_group, pages.partition(), pager.timeout)
            store = ShardedStorage(
                name, placement, pages.dtype, pager.device, None, pages, is_quantized, pages.histories
            )
            paged[id(tensor)] = new = PagedTensor.over(store)
            new.is_held = True
            if isinstance(tensor, nn.Parameter):
                new.as_weight(tensor.requires_grad)
    replace_tensors(model, lambda tensor: paged.get(id(tensor)))


def repage(model: Any, plan: Plan, pager: Pager, tp_group: Group) -> None:
    """Collective. After some tensors have changed their shapes, makes their blocks anew. The others stay."""
    group = pager.gatherer.group
    blocks = make_blocks(plan, {name for block in pager.blocks for name in block.tensors}, group.size)
    shares, names = [], set()
    for block in blocks:
        if block in pager.blocks:
            shares.append(pager.shares[pager.blocks.index(block)])
            continue
        buffer = new_buffer(block.nbytes, pager.device)
        for name, slot in block.named_slots():
            slot.view(buffer).copy_(slot.part.shard.cut(full_tensor(model.get_parameter_or_buffer(name).detach())))
            names.add(name)
        shares.append(pager.new_share(block.nbytes // group.size).copy_(own_bytes(buffer, group)))
    for name in names:
        pager.ledger.pop(name, None)
        if pages := pager.pages.get(name):
            pages.is_replaced = True
    costs = [max(sizes) for sizes in zip(*tp_group.channel.share([block.nbytes for block in blocks]), strict=True)]
    pager.replace_blocks(blocks, shares, costs)
    page_tensors(model, plan, pager, tp_group, names)


@contextlib.contextmanager
def resident(pager: Pager) -> Iterator[None]:
    """Inside a session where everything fits, each slice is a plain tensor on the device, as the fast path needs."""
    held = [pages for name in pager.places if (pages := pager.pages.get(name))]
    try:
        for pages in held:
            pages.resident = pages.fetch()
        yield
    finally:
        for pages in held:
            pages.resident = None
