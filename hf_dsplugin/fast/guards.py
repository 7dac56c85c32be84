"""What lets code that was not written for a CUDA graph be captured, or stops it before it spoils the capture."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_dsplugin.kernels.fallback import attempt

aten = torch.ops.aten


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    from hf_dsplugin.kernels.gemv import gemv

    tensors = (input, weight) if bias is None else (input, weight, bias)
    # The kernel reads its weight while the one before it runs, so that must not be what computes it.
    is_plain = type(weight) is nn.Parameter and all(t.dtype == input.dtype and t.is_contiguous() for t in tensors)
    if not (is_plain and weight.shape[1:] == (input.numel(),) == input.shape[-1:] and input.itemsize <= 4):
        return None
    return gemv(input.view(1, -1), weight, None, bias).view(*input.shape[:-1], -1)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *more: Any,
    scale: float | None = None,
    **others: Any,
) -> Tensor | None:
    from hf_dsplugin.kernels.dense_attention import attend_densely

    is_step = query.ndim == 4 and query.shape[2] == 1 and key.shape == value.shape and len(key) == len(query)
    if not is_step or more or others.get("dropout_p") or others.get("is_causal") or query.shape[3] > 256:
        return None
    return attend_densely(query, key, value, attn_mask, query.shape[3] ** -0.5 if scale is None else scale)


_KERNELS: dict[Any, Callable[..., Tensor | None]] = {F.linear: _linear, F.scaled_dot_product_attention: _attention}


class HostNeeded(Exception):
    pass


class Substitutes(TorchFunctionMode):
    """Gives a few operations a form that a graph can hold, or one that is faster for a single token."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _KERNELS and args[0].is_cuda:
            launch = partial(_KERNELS[func], *args, **kwargs)
            if (result := attempt(f"a single token's {func.__name__}", args[0], launch)) is not None:
                return result
        if func is torch.tensor and kwargs.get("device") is not None:  # it copies from the host; `full` does not
            if not (args and isinstance(args[0], int | float)):
                raise HostNeeded("the step copies data from the host")
            return torch.full((), args[0], **kwargs)
        return func(*args, **kwargs)


class DeviceOnly(TorchDispatchMode):
    """Raises in the place of an operation that would wait for the device, or copy to it or from it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _needs_host(func, args, kwargs):
            raise HostNeeded(f"the step calls {func}, which needs the host")
        return func(*args, **kwargs)


def _needs_host(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    operation = func.overloadpacket
    if operation in (aten.index, aten.index_put, aten.index_put_):
        indices = (index for index in args[1] if index is not None)
        return any(index.dtype == torch.bool or index.device != args[0].device for index in indices)
    if operation is aten._to_copy:
        return torch.device(kwargs.get("device") or args[0].device).type != args[0].device.type
    if operation is aten.copy_:
        return len({tensor.device for tensor in tensors}) > 1
    if operation is aten._grouped_mm:  # otherwise it loops over the groups on the host
        return args[0].is_cuda and not (
            args[0].dtype == torch.bfloat16 and torch.cuda.get_device_capability(args[0].device)[0] in (9, 10)
        )
    if func is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    reads = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return operation in (aten.item, aten.is_nonzero) or any(tag in func.tags for tag in reads)
