"""The inverse of loading: a model's state dict made whole again on the job's first rank, a layer at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.sharding.collectives import joined
from hf_dsplugin.sharding.plan import layer_of
from hf_dsplugin.sharding.tensor.history import compare
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor

State = dict[str, Tensor]  # as in a `state_dict`

_PIECE_BYTES = 64 << 20  # gathered at a time: the device may have no room for a whole tensor


class Wholes:
    """Collective, inside a call of the group with its weights open."""

    def __init__(self, model: Any, engine: Engine, state: State, left_out: Iterable[str]) -> None:
        self._group, ties = engine.group, model.all_tied_weights_keys.items()
        left_out = {*left_out, *(name for name, to in ties if _is_tied(state.get(name), state.get(to)))}
        head = model.get_output_embeddings()
        alone = {path for path, module in model.named_modules() if isinstance(module, nn.Embedding) or module is head}
        self._layers: dict[str, State] = {}
        for name, tensor in state.items():
            if name not in left_out:
                layer = layer_of(name)
                self._layers.setdefault(layer if layer[-1].isdigit() or layer[1:] in alone else "", {})[name] = tensor
        sharded = {name: t.store.histories for name, t in state.items() if isinstance(t, ShardedTensor)}
        compare(self._group, sharded)

    def layouts(self) -> Iterator[State]:
        """What `layers` will give, with no values."""
        return self._states(_empty)

    def layers(self) -> Iterator[State]:
        """Only the first rank gets values."""
        return self._states(self._gather)

    def _states(self, whole: Callable[[Tensor], Tensor]) -> Iterator[State]:
        return ({name: whole(tensor) for name, tensor in layer.items()} for layer in self._layers.values())

    def _gather(self, tensor: Tensor) -> Tensor:
        group = self._group
        keeps = group.rank == group.dp_rank == 0
        if not isinstance(tensor, ShardedTensor):
            return tensor.cpu() if keeps else _empty(tensor)
        store, shard = tensor.store, tensor.store.placement.shard
        whole = torch.empty(shard.shape, dtype=store.dtype, device="cpu" if keeps else "meta")
        own = store.read_slice()
        across = next((dim for dim in reversed(range(own.ndim)) if dim != shard.dim), None)
        pieces: Iterable[tuple[Tensor, Tensor]] = [(whole, own)]
        if shard.is_split and across is not None:
            count = math.ceil(whole.nbytes / _PIECE_BYTES)
            pieces = zip(whole.chunk(count, across), own.chunk(count, across), strict=True)
        for target, piece in pieces:
            target.copy_(joined(group, piece, shard, shard.dim) if shard.is_split else piece)
            group.settle()
        return tensor.within(whole.view(-1), store.rows)


def _is_tied(one: Tensor | None, other: Tensor | None) -> bool:
    return one is not None and other is not None and one.data_ptr() == other.data_ptr()


def _empty(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")
