"""What a model holds in the place of its weights: stand-ins that fetch their block when anything computes with them.

No module needs a hook, so tied weights, weights used outside their own module and skipped experts all just work. The
same goes for backward: a fetched weight hands its gradient to the pager.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_dsplugin.checkpoint.buffers import new_buffer
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.blocks import Slot
from hf_dsplugin.sharding.layers import check_token_ids
from hf_dsplugin.zero3.gradients import Trained
from hf_dsplugin.zero3.pager import Pager

_METADATA_METHODS = {"size", "dim", "numel", "nelement", "element_size", "stride", "get_device", "data_ptr", "__len__"}
_METADATA_METHODS |= {"is_floating_point", "is_complex", "is_contiguous", "is_inference", "_is_view", "__hash__"}
_METADATA_METHODS |= {"_has_compatible_shallow_copy_type"}
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "real"}
_IN_PLACE = re.compile(r".*[^_]_|__set__|__setitem__|__i(add|sub|mul|div|truediv|pow)__|register_.*hook")
_AUTOCAST = {F.linear, F.conv1d, F.conv2d, torch.addmm, torch.matmul}  # they would save a 16-bit copy for backward


def _refuse(action: str) -> NoReturn:
    raise UnsupportedError(
        f"A weight under zero_stage=3 or offload is changed only by a prepared optimizer: no {action}."
    )


class PagedWeight(Tensor):
    """Has a weight's shape, dtype and device, and no memory."""

    pager: Pager
    key: str  # its name in the plan
    places: list[tuple[int, Slot]]  # a block and a slot; several for the rows of a huge matrix
    looks_up_sparsely: bool

    @staticmethod
    def __new__(
        cls: Any,
        pager: Pager,
        key: str,
        places: list[tuple[int, Slot]],
        looks_up_sparsely: bool,
        dtype: torch.dtype | None = None,
    ) -> Any:
        part, shape = places[0][1].part, places[0][1].part.shard.local_shape
        if len(places) > 1:
            shape = (sum(slot.part.shard.local_shape[0] for _, slot in places), *shape[1:])
        with torch.inference_mode(False):
            weight: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype or part.dtype, device=pager.device)
        weight.pager, weight.key, weight.places, weight.looks_up_sparsely = pager, key, places, looks_up_sparsely
        return weight

    def frozen(self, dtype: torch.dtype | None = None) -> "PagedWeight":
        """A stand-in for the same bytes, that takes no gradient and may convert them as they arrive."""
        return PagedWeight(self.pager, self.key, self.places, self.looks_up_sparsely, dtype or self.dtype)  # type: ignore[call-overload]

    @property
    def rests_on_disk(self) -> bool:
        return not isinstance(self.pager.shares[self.places[0][0]], Tensor)

    @cached_property
    def trained(self) -> Trained:
        if self.rests_on_disk:
            raise UnsupportedError(f'{self.key} can\'t be trained with offload="disk". Freeze it, or use "cpu".')
        return Trained(self.pager, self.places)

    @property
    def grad(self) -> Tensor | None:
        """Of this rank's share, so it is flat."""
        return self.trained.values.grad if "trained" in vars(self) else None

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None or "trained" in vars(self):
            self.trained.values.grad = gradient

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PagedWeight({tuple(self.shape)}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse("copy or pickle")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        _refuse("copy or pickle")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        first: Any = args[0] if args else None
        if name == "__get__":  # a property
            name = getattr(func.__self__, "__name__", "")
            is_metadata = name not in _VALUE_PROPERTIES
        else:
            is_metadata = name in _METADATA_METHODS
        if name in ("data", "detach"):
            return first.frozen() if first.requires_grad else first
        if name == "to" and isinstance(first, cls) and first._stays(args[1:], kwargs):
            return first
        sets = getattr(func.__self__, "__name__", "") if name == "__set__" else None
        if name == "requires_grad_" or sets == "requires_grad":
            first._require_grad(*args[1:], **kwargs)
            return first
        if is_metadata:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        is_plain = not any(kwargs.get(option) for option in ("max_norm", "scale_grad_by_freq"))
        if func is F.embedding and is_plain and isinstance(weight := args[1], cls):
            if weight._is_followed():
                return _LookUp.apply(weight.pager.gradients.anchor, [weight], first, kwargs.get("padding_idx"))
            return weight._look_up(first)
        if func is F.linear and not kwargs and isinstance(args[1], cls) and len(args[1].places) > 1:
            return args[1]._multiply(first, *args[2:])
        if isinstance(first, cls) and _IN_PLACE.fullmatch(name):
            if sets != "data":
                _refuse(f"setting {sets}" if sets else name)
            return first._become(args[1])
        if name == "__getitem__" and isinstance(first, cls) and not first.pager.is_open():
            with torch.inference_mode():  # so that writing to these rows is an error, not a change that gets lost
                return _on_values(func, args, kwargs).clone()
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.no_grad():  # autograd is above this, and has seen the stand-in
            return _on_values(func, args, kwargs or {})

    def _stays(self, args: Any, kwargs: Any) -> bool:
        """Whether `.to(...)` changes nothing."""
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        return not any(isinstance(value, PagedWeight) for value in args) and probe.to(*args, **kwargs) is probe

    def _become(self, values: Tensor) -> None:
        """`weight.data = values`. A norm or bias that is cast is small enough for every replica to keep whole."""
        if getattr(values, "places", None) is self.places:
            return
        is_cast = (values.shape, values.device) == (self.shape, self.device) and values.dtype != self.dtype
        if not is_cast or self.ndim > 1 or "trained" in vars(self):
            _refuse(f"replacing, moving or casting {self.key}. Pass dtype at load")
        self.pager.gradients.weights.pop(self.key, None)
        torch.utils.swap_tensors(self, nn.Parameter(values.detach().clone(), self.requires_grad))  # so ties hold
        self._post_accumulate_grad_hooks = None  # type: ignore[assignment]  # the swap leaves them, never to run

    def _require_grad(self, requires_grad: bool = True) -> None:
        if requires_grad and self.dtype != self.places[0][1].part.dtype:
            _refuse(f"training {self.key} in another dtype than it was loaded in")
        with torch._C.DisableTorchFunctionSubclass():
            Tensor.requires_grad_(self, requires_grad)
            if requires_grad and self.pager.gradients.weights.get(self.key) is not self:
                self.pager.gradients.weights[self.key] = self
                self.register_post_accumulate_grad_hook(_pass_on)

    def _is_followed(self) -> bool:
        return torch.is_grad_enabled() and self.requires_grad

    def fetch(self, piece: int | None = None) -> Tensor:
        """The current values, apart from autograd: all, or those of one of `places`."""
        with self.pager.open(), torch.inference_mode(False):
            if piece is not None or len(self.places) == 1:
                index, slot = self.places[piece or 0]
                return slot.view(self.pager.fetch(index)).to(self.dtype)
            whole = new_buffer(self.nbytes, self.device).view(self.dtype).view(self.shape)
            for rows, index, slot in self._pieces():
                whole[rows] = slot.view(self.pager.fetch(index))
                self.pager.drop(index)
            return whole

    def _operand(self, piece: int | None = None, autocasts: bool = False) -> Tensor:
        """`fetch`, for an operation that autograd may record."""
        if not torch.is_grad_enabled():
            return self.fetch(piece)
        dtype, kind = self.dtype, self.pager.device.type
        if autocasts and dtype not in (torch.float64, torch.int8) and torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)

        def fetch() -> Tensor:
            return self.fetch(piece).to(dtype)

        if self.requires_grad:
            values = _Fetch.apply(self.pager.gradients.anchor, fetch, partial(self._receive, piece))
        else:
            values = fetch()
        if self.pager.is_open():
            self.pager.recall.remember(values, fetch)
        return values

    def _receive(self, piece: int | None, gradient: Tensor) -> None:
        with self.pager.open(), self.pager.gradients.collecting():
            if piece is not None or len(self.places) == 1:
                self.pager.gradients.add(self.key, self.places[piece or 0][0], gradient.to_dense())
                return
            for rows, index, _ in self._pieces():
                self.pager.gradients.add(self.key, index, gradient[rows])

    def _pieces(self) -> Iterator[tuple[slice, int, Slot]]:
        start = 0
        for index, slot in self.places:
            yield slice(start, start := start + slot.part.shard.local_shape[0]), index, slot

    def _look_up(self, ids: Tensor) -> Tensor:
        """Moves only the rows asked for, or else only the blocks that hold them."""
        on_host = ids.cpu().long()
        check_token_ids(on_host, len(self))
        result = torch.empty(*ids.shape, self.shape[1], dtype=self.dtype, device=self.device)
        with self.pager.open():
            for rows, index, slot in self._pieces():
                inside = (on_host >= rows.start) & (on_host < rows.stop)
                if inside.any() or not self.looks_up_sparsely:
                    at_rest = self.pager.peek(index)
                    table = slot.view(self.pager.fetch(index) if at_rest is None else at_rest)
                    result[inside] = table[(on_host[inside] - rows.start).to(table.device)].to(result)
                    del table
        return result

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        with self.pager.open():
            bias = None if bias is None else bias.clone()
            products = [
                F.linear(x, self._operand(piece, autocasts=True), None if bias is None else bias[rows])
                for piece, (rows, _, _) in enumerate(self._pieces())
            ]
        return torch.cat(products, dim=-1)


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
    """Makes the table's gradient a block at a time. The table comes in a list, where autograd doesn't look."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, table: list[PagedWeight], ids: Tensor, padding: int | None) -> Tensor:
        ctx.table, ctx.ids, ctx.padding = table[0], ids, -1 if padding is None else padding % len(table[0])
        return table[0]._look_up(ids)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        table, ids = ctx.table, ctx.ids.masked_fill(ctx.ids == ctx.padding, -1)
        with table.pager.open(), table.pager.gradients.collecting():
            for piece, (rows, _, _) in enumerate(table._pieces()):
                count = rows.stop - rows.start  # and one row more, for the ids of other blocks
                local = (ids - rows.start).where((ids >= rows.start) & (ids < rows.stop), count)
                dense = torch.ops.aten.embedding_dense_backward(gradients[0], local, count + 1, count, False)
                table._receive(piece, dense[:count])
        return None, None, None, None


def values_of(weight: Tensor) -> Tensor:
    """This rank's slice, wherever it rests."""
    return weight.fetch() if isinstance(weight, PagedWeight) else weight.detach()


def _pass_on(weight: Any) -> None:
    """A custom autograd function is given the stand-in itself, so its gradient arrives where any leaf's does."""
    slot: Any = Tensor.grad
    with torch._C.DisableTorchFunctionSubclass():
        gradient = slot.__get__(weight)
        slot.__set__(weight, None)
    if gradient is not None:
        weight._receive(None, gradient)


def _on_values(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def fetched(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(fetched, value))
        return value._operand(autocasts=func in _AUTOCAST) if isinstance(value, PagedWeight) else value

    return func(*map(fetched, args), **{name: fetched(value) for name, value in kwargs.items()})


def _stand_ins(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, PagedWeight]]:
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            yield from ((tensors, key, value) for key, value in tensors.items() if isinstance(value, PagedWeight))


def install_stand_ins(model: nn.Module, pager: Pager, looks_up_sparsely: bool) -> None:
    """Replaces the model's empty tensors, wherever they are tied, by stand-ins for the pager's blocks."""
    places: dict[str, list[tuple[int, Slot]]] = {}
    for index, block in enumerate(pager.blocks):
        for name, slots in block.slots.items():
            for attribute, slot in slots.items():
                places.setdefault(f"{name.rpartition('.')[0]}.{attribute}".lstrip("."), []).append((index, slot))
    empty = {key: model.get_parameter_or_buffer(key) for key in places}  # type: ignore[operator]
    stand_ins = {id(empty[key]): PagedWeight(pager, key, found, looks_up_sparsely) for key, found in places.items()}  # type: ignore[call-overload]
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for key, value in tensors.items():
                if value is not None and (weight := stand_ins.get(id(value))) is not None:
                    weight._is_param = isinstance(value, nn.Parameter)  # how a subclass counts as a Parameter
                    tensors[key] = weight.requires_grad_(value.requires_grad)


@contextlib.contextmanager
def gathered(model: nn.Module, pager: Pager) -> Iterator[None]:
    """Inside a session where everything fits, the model holds ordinary tensors, as the fast path needs."""
    places, values = list(_stand_ins(model)), {}
    versions: dict[int, int] = {}
    try:
        for tensors, key, weight in places:
            if id(weight) not in values:
                values[id(weight)] = weight.fetch()
            tensors[key] = values[id(weight)]
        versions = {key: value._version for key, value in values.items()}
        yield
    finally:
        # The model may remember having made the change, as RWKV does its rescaling, so no later call is sound either.
        pager.is_spoiled = any(values[key]._version != version for key, version in versions.items())
        values.clear()
        for tensors, key, weight in places:
            tensors[key] = weight
    pager.check_sound()


def held_bytes(model: nn.Module, pager: Pager, with_buffers: bool) -> int:
    """Shares, on the device or the host, and the tensors that are not paged."""
    tensors = (*model.parameters(), *(model.buffers() if with_buffers else ()))
    ordinary = [tensor for tensor in tensors if not isinstance(tensor, PagedWeight)]
    return sum(tensor.nbytes for tensor in (*ordinary, *pager.shares) if isinstance(tensor, Tensor))
