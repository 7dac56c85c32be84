"""Layers that hold a slice and compute, with their group, what the whole layer would."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import RequestError
from hf_dsplugin.sharding.collectives import joined, summed
from hf_dsplugin.sharding.dropout import diverge
from hf_dsplugin.sharding.scope import Scope, current_scope
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.sharding.tensor.sharded import own_slice

_computing: ContextVar[nn.Module | None] = ContextVar("computing", default=None)
_as_whole: ContextVar[nn.Module | None] = ContextVar("as_whole", default=None)


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. For the two to four rows of merged requests, MKL is twice as fast the other way round."""
    is_few = x.is_cpu and x.dtype == torch.float32 and x.shape[-1] < x.numel() <= 4 * x.shape[-1]
    if not is_few or type(weight) not in (Tensor, nn.Parameter):
        return F.linear(x, weight, bias)
    result = torch.mm(weight, x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
    return result if bias is None else result.add_(bias)


def sliced(module: Any, name: str) -> Any:
    """A tensor of a split module, as this rank computes with it."""
    tensor, shard = getattr(module, name), vars(module).get("ds_shards", {}).get(name)
    return tensor if tensor is None or shard is None else own_slice(tensor, shard)


@contextlib.contextmanager
def _naming(variable: ContextVar[nn.Module | None], module: nn.Module) -> Iterator[None]:
    token = variable.set(module)
    try:
        yield
    finally:
        variable.reset(token)


def computing(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """In this thread, and apart from the modules that it calls, an `on_slices` module's tensors are its slices."""
    return _naming(_computing, module)


def called_as_whole(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For a layer that the user's code calls: it takes and gives whole activations, where it would slices."""
    return _naming(_as_whole, module)


@cache
def on_slices(base: Any, method: str) -> type:
    """A mixin for a module whose own code, in one method, is right for a slice: experts, or a quantized layer."""

    @wraps(getattr(base, method))
    def compute(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_by_itself = method == "forward" and current_scope(self.ds_group) is not Scope.SHARED  # so with whole inputs
        with contextlib.nullcontext() if is_by_itself else computing(self):
            return getattr(base, method)(self, *args, **kwargs)

    def __getattr__(self: Any, name: str) -> Any:
        found = base.__getattr__(self, name)
        shard = vars(self)["ds_shards"].get(name) if found is not None and _computing.get() is self else None
        return own_slice(found, shard) if shard else found

    return type("OnSlices", (), {method: compute, "__getattr__": __getattr__})


def affine(linear: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer's own product, quantized or not, with a bias of the caller's choice."""
    if hasattr(type(linear), "affine"):
        return linear.affine(x, bias)
    weight = sliced(linear, "weight")
    return dense_linear(x, weight.T if isinstance(linear, Conv1D) else weight, bias)


def _can_read(tensor: Tensor) -> bool:
    """Whoever captures a graph bounds its ids and positions."""
    return tensor.numel() > 0 and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_token_ids(ids: Tensor, vocab_size: int) -> None:
    """A split embedding would read a bad id as zeros, and a whole one on a GPU would wreck the CUDA context."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise RequestError(f"Token ids must be integers, not {ids.dtype}.")
    if _can_read(ids):
        for extreme in torch.stack(ids.aminmax()).tolist():
            if not 0 <= extreme < vocab_size:
                raise RequestError(f"Token id {extreme} is outside the vocabulary (0 to {vocab_size - 1}).")


def embed_share(ids: Tensor, weight: Tensor, first_id: int, padding_id: int | None = None) -> Tensor:
    """The rows of the ids that this rank holds, and zeros for the others."""
    local = ids - first_id
    held = local.clamp(0, len(weight) - 1)
    padding = padding_id - first_id if padding_id is not None and 0 <= padding_id - first_id < len(weight) else None
    return F.embedding(held, weight, padding).masked_fill((held != local)[..., None], 0)


class SplitLayer(nn.Module):
    """A layer that needs its group."""

    group: Group
    shard: Shard  # of the weight
    weight: Tensor
    bias: Tensor | None


class SlicedLinear(SplitLayer):
    """Column-parallel: its result is this rank's slice, so in the model's forward it needs no collective."""

    def forward(self, input: Tensor) -> Tensor:
        diverge(self.group.rank)
        own = affine(self, input, sliced(self, "bias"))
        return joined(self.group, own, self.shard, -1) if _as_whole.get() is self else own


class SummedLinear(SplitLayer):
    """Row-parallel."""

    def forward(self, input: Tensor) -> Tensor:
        own = self.shard.cut(input, -1) if _as_whole.get() is self else input
        total = summed(self.group, affine(self, own, None))
        return total if self.bias is None else total + self.bias.to(total.dtype)


class GatheredLinear(SplitLayer):
    def forward(self, input: Tensor) -> Tensor:
        return joined(self.group, affine(self, input, sliced(self, "bias")), self.shard, -1)


class SpanningNorm(SplitLayer):
    """Its statistics are of all the ranks' features. `shard` is its input's."""

    def forward(self, x: Tensor) -> Tensor:
        if _as_whole.get() is self:
            return super().forward(x)
        whole = super().forward(joined(self.group, x, self.shard, -1))
        diverge(self.group.rank)
        return self.shard.cut(whole, -1).contiguous()


class SummedExperts(SplitLayer):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        diverge(self.group.rank)
        if self.group.rank and (bias := self._parameters.get("down_proj_bias")) is not None:
            vars(self)["down_proj_bias"] = bias * 0  # hides the parameter: the sum must hold it once
        try:
            return summed(self.group, super().forward(*args, **kwargs))
        finally:
            vars(self).pop("down_proj_bias", None)


class SplitEmbedding(SplitLayer, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        check_token_ids(input, self.shard.shape[0])
        own = embed_share(input, sliced(self, "weight"), self.shard.span(0).start, self.padding_idx)
        return summed(self.group, own)


class CheckedTable(nn.Embedding):
    """A whole table, as of learned positions, in which one long request must not wreck the group's CUDA contexts."""

    def forward(self, input: Tensor) -> Tensor:
        if _can_read(input) and input.max() >= self.num_embeddings:
            raise RequestError(
                f"Index {input.max()} is past the end of a table of {self.num_embeddings}. "
                "Is the sequence longer than the model's max_position_embeddings?"
            )
        return super().forward(input)
