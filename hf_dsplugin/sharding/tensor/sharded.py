"""The tensor that users meet, and the plain slice that our layers take from it."""

import copy
import weakref
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.optim import optimizer
from torch.utils import _foreach_utils

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.mixins import copying_model
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.sharding.tensor import gradients, operations
from hf_dsplugin.sharding.tensor.host_memory import file_buffer, reserved_addresses
from hf_dsplugin.sharding.tensor.placement import Placement
from hf_dsplugin.sharding.tensor.storage import ShardedStorage
from hf_dsplugin.sharding.tensor.view import ShardedView

_native: Any = torch._C.TensorBase
_addresses: weakref.WeakKeyDictionary[ShardedStorage, torch.UntypedStorage] = weakref.WeakKeyDictionary()


class ShardedTensor(ShardedView):
    """A weight, gradient or optimizer state of which each rank holds a part, and which acts as the whole.

    Elementwise work between equal placements is local. Any other use is a call that the ranks make together.
    """

    is_held = False  # by a module, as a parameter or a buffer
    trains_locally = False  # a model's weight: its gradient is that of the local tensor, on which layers compute
    _gradient: "ShardedTensor | None" = None

    def __init_subclass__(cls) -> None:
        _allow_foreach(cls)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return operations.dispatch(func, args, kwargs or {})

    @classmethod
    def from_local(cls, name: str, placement: Placement, local: Tensor) -> Self:
        return cls.over(ShardedStorage(name, placement, local.dtype, local.device, local))

    def from_whole(self, whole: Tensor) -> "ShardedTensor":
        """A tensor that is placed like this one. Every rank passes the same values."""
        local = self.store.placement.cut(whole)
        local = local.to(self.store.local.device, copy=True, memory_format=torch.contiguous_format)
        return ShardedTensor.over(self.store.like(local))

    def as_weight(self, requires_grad: bool) -> Self:
        """Makes it a parameter of a model."""
        vars(self).update(_is_param=True, is_held=True, trains_locally=True)  # the first makes it a Parameter
        if self.store.pages is None and not isinstance(self.store.memory, nn.Parameter):
            self.store.memory = nn.Parameter(self.store.memory, requires_grad=False)
        if self.is_floating_point():
            _native.requires_grad_(self).register_post_accumulate_grad_hook(gradients.pass_on)
        return self.requires_grad_(requires_grad)

    def is_weight_of(self, shard: Shard) -> bool:
        """Whether `slice` is this rank's part of that shard."""
        has_slice = self.store.pages is not None or self.store.placement.partition is None
        return (
            has_slice
            and (self.trains_locally or not self.requires_grad)
            and self.is_entire
            and self.store.placement.shard == shard
        )

    def slice(self) -> Tensor:
        """What this rank's layers compute with."""
        return self.store.memory

    def full_tensor(self) -> Tensor:
        """Collective. A plain copy of the whole, through which gradients flow."""
        return _Gather.apply(self)

    def operand(self) -> Tensor:
        """Collective. Its values as a plain tensor that is only to be read."""
        return self.full_tensor()

    def to_host(self) -> Tensor:
        """Collective. The whole in a temporary file's memory, as a serializer holds all its tensors at once."""
        return file_buffer(self.nbytes).view(self.dtype).view(self.shape).copy_(self.detach())

    def requires_grad_(self, requires_grad: bool = True) -> Self:  # type: ignore[override]
        _native.requires_grad_(self, requires_grad)
        if self.trains_locally and self.store.pages is None:
            self.store.memory.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> Tensor | None:
        if not self.trains_locally:
            return _native.grad.__get__(self)
        store = self.store
        local = store.pages.gradient if store.pages else store.memory.grad
        if local is None:
            self._gradient = None
        elif (known := self._gradient) is None or known.store.memory is not local or known.dtype != local.dtype:
            self._gradient = ShardedTensor.over(store.like(local, f"the gradient of {store.name}"))
        return self._gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if not self.trains_locally:
            _native.grad.__set__(self, value)
        elif value is not None and value is not self._gradient:
            if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
                raise RuntimeError(f"A gradient for {self.store.name} needs its shape, dtype and device.")
            self._gradient = value = self._placed_alike(value)
            self.store.local.grad = value.store.local
        elif value is None and self.grad is not None:
            self.store.local.grad = self._gradient = None

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self._rebind(value)
        elif name == "requires_grad":
            self.requires_grad_(value)
        elif name == "_is_param" and not self.trains_locally:  # `nn.Parameter(tensor)`
            self._become_parameter()
        else:
            super().__setattr__(name, value)

    def _placed_alike(self, value: Tensor) -> "ShardedTensor":
        """`value` itself, if it is."""
        store = self.store
        is_alike = isinstance(value, ShardedTensor) and value.is_entire and value.store.placement == store.placement
        if is_alike and isinstance(value, ShardedTensor) and value.store.pages is None:
            return value
        empty = torch.empty(store.local.shape, dtype=value.dtype, device=store.local.device)
        placed = ShardedTensor.over(store.like(empty))
        placed.copy_(value.detach())
        return placed

    def _rebind(self, value: Tensor) -> None:
        """`tensor.data = value`. As in stock, the views that were taken before keep the old values."""
        old = self.store
        if isinstance(value, ShardedTensor) and value.store is old and value.is_entire and self.is_entire:
            return
        if (value.shape, value.device) != (self.shape, self.device) or not self.is_entire:
            self._refuse("given another shape or device. For more tokens, use resize_token_embeddings")
        old.before_write(is_same_format=value.dtype == old.dtype)
        if old.pages and value.dtype != old.dtype:
            if self.ndim > 1 or old.pages.gradient is not None:
                self._refuse("cast under zero_stage=3 or offload. Pass dtype at load")
            self._become_whole(value)  # a norm or a bias is small enough for every replica to keep
            return
        given, new, local = self._placed_alike(value).store, copy.copy(old), old.local
        old.leave_pages()
        new.dtype = value.dtype
        if new.pages:
            local.detach().copy_(given.local)
        else:
            local.data = given.local.detach()
            if local.grad is not None:
                local.grad.data = local.grad.data.to(local.dtype)
        new.remember(given.histories)
        _native.data.__set__(self, type(self).over(new))
        self.store = new

    def _become_parameter(self) -> None:
        if self.store.placement.partition or not self.is_entire:  # no block has it, so no replica could fetch it
            self._become_whole(self)
            return
        self.store = copy.copy(self.store)
        self.store.memory, self.store.histories = self.store.memory.detach(), dict(self.store.histories)
        self.as_weight(self.requires_grad)

    def _become_whole(self, value: Tensor) -> None:
        """In place, so that ties hold."""
        whole = nn.Parameter(_Gather.apply(value.detach()), self.requires_grad)
        torch.utils.swap_tensors(self, whole)
        self._post_accumulate_grad_hooks = None  # type: ignore[assignment]  # the swap leaves them, never to run

    def _refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(f"{self.store.name} is sharded, so it can't be {what}.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A module that is copied without its model has no ranks to compute with, so its tensors become whole."""
        if self.is_held and not copying_model.get():
            whole = full_tensor(self.detach())
            return nn.Parameter(whole, self.requires_grad) if self.trains_locally else whole
        twin = type(self).over(copy.deepcopy(self.store, memo), None if self.is_entire else self)
        twin.is_held = self.is_held
        return twin.as_weight(self.requires_grad) if self.trains_locally else twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Collective. It opens as a plain tensor."""
        whole = self.to_host()
        plain = nn.Parameter(whole, False) if isinstance(self, nn.Parameter) else whole
        return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedTensor({self.store.name}, shape={tuple(self.shape)}, {self.dtype}, {self.device})"

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(self.item(), spec)

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def tolist(self) -> Any:
        return self.detach().full_tensor().tolist()  # type: ignore[attr-defined]

    def untyped_storage(self) -> torch.UntypedStorage:
        """Libraries tell tied weights by their addresses. There is no memory at these."""
        if self.store not in _addresses:
            _addresses[self.store] = reserved_addresses(self.store.nbytes)
        return _addresses[self.store]

    def data_ptr(self) -> int:
        return self.untyped_storage().data_ptr() + int(self.storage_offset()) * self.itemsize


def _allow_foreach(kind: Any) -> None:
    """Clipping then takes the norms of all gradients in one call."""
    for known in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        if kind not in known:
            known.append(kind)


_allow_foreach(ShardedTensor)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def full_tensor(tensor: Tensor) -> Tensor:
    """Collective if it is sharded."""
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


def for_kernel(tensor: Any) -> Any:
    """A kernel takes addresses, and a weight that rests elsewhere has one only once it is fetched. None stays None."""
    if isinstance(tensor, ShardedTensor):
        return tensor.operand()
    return tensor if tensor is None else tensor.contiguous()


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a parameter, gradient or optimizer state, as a plain tensor over the same memory.

    Under TP it is the slice. Under ZeRO-3 or offload it is the rank's share of that: flat, and possibly empty. A tensor
    that is whole on this rank is returned as it is. What you write to a part is not compared between ranks.
    """
    if not isinstance(tensor, ShardedTensor):
        return tensor
    if not tensor.is_entire:
        raise UnsupportedError(f"local_shard takes all of {tensor.store.name}, not a view of it.")
    return tensor.store.local


def own_slice(tensor: Tensor, shard: Shard) -> Tensor:
    """What a split layer computes with. A user may have put a tensor of their own in its weight's place."""
    if isinstance(tensor, ShardedTensor) and tensor.is_weight_of(shard):
        return tensor.slice()
    if tensor.shape != shard.shape:
        raise UnsupportedError(
            f"A layer that is split across ranks needs a weight of shape {shard.shape}, not {tuple(tensor.shape)}."
        )
    return shard.cut(full_tensor(tensor))
