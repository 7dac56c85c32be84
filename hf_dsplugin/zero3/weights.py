"""What a model holds in the place of its weights: stand-ins that fetch their block when anything computes with them.

No module needs a hook, so tied weights, weights used outside their own module and skipped experts all just work.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.blocks import Slot
from hf_dsplugin.sharding.layers import check_token_ids
from hf_dsplugin.zero3.buffers import new_buffer
from hf_dsplugin.zero3.pager import Pager

_METADATA_METHODS = {"size", "dim", "numel", "nelement", "element_size", "stride", "get_device", "data_ptr", "__len__"}
_METADATA_METHODS |= {"is_floating_point", "is_complex", "is_contiguous", "is_inference", "_is_view", "__hash__"}
_METADATA_METHODS |= {"_has_compatible_shallow_copy_type"}
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "real"}
_IN_PLACE = re.compile(r".*[^_]_|__set__|__setitem__|__i(add|sub|mul|div|truediv|pow)__")


def _refuse(action: str) -> NoReturn:
    raise UnsupportedError(f"A weight under zero_stage=3 or offload is read-only, and stays where it is: no {action}.")


class PagedWeight(Tensor):
    """Has a weight's shape, dtype and device, and no memory."""

    pager: Pager
    places: list[tuple[int, Slot]]  # a block and a slot; several for the rows of a huge matrix
    looks_up_sparsely: bool

    @staticmethod
    def __new__(cls: Any, pager: Pager, places: list[tuple[int, Slot]], looks_up_sparsely: bool) -> Any:
        part, shape = places[0][1].part, places[0][1].part.shard.local_shape
        if len(places) > 1:
            shape = (sum(slot.part.shard.local_shape[0] for _, slot in places), *shape[1:])
        with torch.inference_mode(False):
            weight: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=part.dtype, device=pager.device)
        weight.pager, weight.places, weight.looks_up_sparsely = pager, places, looks_up_sparsely
        return weight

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
        if name in ("data", "detach") or (name == "to" and isinstance(first, cls) and first._stays(args[1:], kwargs)):
            return first
        if is_metadata:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is F.embedding and kwargs.get("max_norm") is None and isinstance(args[1], cls):
            return args[1]._look_up(first)
        if func is F.linear and not kwargs and isinstance(args[1], cls) and len(args[1].places) > 1:
            return args[1]._multiply(first, *args[2:])
        if isinstance(first, cls) and _IN_PLACE.fullmatch(name):
            if name in ("__set__", "requires_grad_") and args[1:] and (args[1] is False or args[1] is first):
                return first  # no change
            _refuse(name)
        if name == "__getitem__" and isinstance(first, cls) and not first.pager.is_open():
            with torch.inference_mode():  # so that writing to these rows is an error, not a change that gets lost
                return _on_values(func, args, kwargs).clone()
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(func, args, kwargs or {})

    def _stays(self, args: Any, kwargs: Any) -> bool:
        """Whether `.to(...)` changes nothing."""
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        return not any(isinstance(value, PagedWeight) for value in args) and probe.to(*args, **kwargs) is probe

    def fetch(self) -> Tensor:
        with self.pager.open(), torch.inference_mode(False):
            if len(self.places) == 1:
                return self.places[0][1].view(self.pager.fetch(self.places[0][0]))
            nbytes = sum(slot.part.nbytes for _, slot in self.places)
            whole = new_buffer(nbytes, self.device).view(self.dtype).view(self.shape)
            for rows, index, slot in self._pieces():
                whole[rows] = slot.view(self.pager.fetch(index))
                self.pager.drop(index)
            return whole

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
                    result[inside] = table[(on_host[inside] - rows.start).to(table.device)].to(self.device)
                    del table
        return result

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        with self.pager.open():
            bias = None if bias is None else bias.clone()
            products = [
                F.linear(x, slot.view(self.pager.fetch(index)), None if bias is None else bias[rows])
                for rows, index, slot in self._pieces()
            ]
        return torch.cat(products, dim=-1)


def _on_values(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*map(_fetched, args), **{name: _fetched(value) for name, value in kwargs.items()})


def _fetched(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_fetched, value))
    return value.fetch() if isinstance(value, PagedWeight) else value


def _stand_ins(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, PagedWeight]]:
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            yield from ((tensors, key, value) for key, value in tensors.items() if isinstance(value, PagedWeight))


def install_stand_ins(model: nn.Module, pager: Pager, looks_up_sparsely: bool) -> None:
    """Replaces the model's empty tensors, wherever they are tied, by stand-ins for the pager's blocks."""
    places: dict[tuple[str, str], list[tuple[int, Slot]]] = {}
    for index, block in enumerate(pager.blocks):
        for name, slots in block.slots.items():
            for attribute, slot in slots.items():
                places.setdefault((name.rpartition(".")[0], attribute), []).append((index, slot))
    empty = {key: getattr(model.get_submodule(key[0]), key[1]) for key in places}
    stand_ins = {id(empty[key]): PagedWeight(pager, found, looks_up_sparsely) for key, found in places.items()}
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for key, value in tensors.items():
                if (weight := stand_ins.get(id(value))) is not None:
                    weight._is_param = isinstance(value, nn.Parameter)  # how a subclass counts as a Parameter
                    tensors[key] = weight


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
