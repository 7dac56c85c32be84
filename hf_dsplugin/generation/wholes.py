"""The inverse of loading: a model's tensors made whole again on its group's first rank, a layer at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.sharding.collectives import joined
from hf_dsplugin.sharding.plan import layer_of
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.zero3.weights import PagedWeight, values_of

State = dict[str, Tensor]  # as in a `state_dict`

_PIECE_BYTES = 64 << 20  # gathered at a time: the device may have no room for a whole tensor


class Wholes:
    def __init__(self, model: Any, engine: Engine, left_out: Iterable[str]) -> None:
        self._engine = engine
        self._planned = {module: path for path, module in engine.modules.items()}  # by identity, as it may be wrapped
        self._left_out = set(left_out)
        tensor_of = model.get_parameter_or_buffer
        self._left_out |= {name for name, to in model.all_tied_weights_keys.items() if tensor_of(name) is tensor_of(to)}
        self._layers: dict[str, list[tuple[str, nn.Module]]] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            layer = layer_of(f"{path}.weight")
            is_alone = (
                layer[-1].isdigit() or isinstance(module, nn.Embedding) or module is model.get_output_embeddings()
            )
            self._layers.setdefault(layer if is_alone else "", []).append((f"{path}.".lstrip("."), module))

    def layouts(self) -> Iterator[State]:
        """What `layers` will give, with no values."""
        return self._states(lambda held, shard: _empty(held, shard))

    def layers(self) -> Iterator[State]:
        """Collective, inside a call of the group with its weights open. Only its first rank gets values."""
        return self._states(lambda held, shard: _gather(held, shard, self._engine.group))

    def _states(self, whole: Callable[[Tensor, Shard], Tensor]) -> Iterator[State]:
        for modules in self._layers.values():
            state: State = {}
            for prefix, module in modules:
                self._twin(prefix, module, whole)._save_to_state_dict(state, prefix, False)
            yield state

    def _twin(self, prefix: str, module: Any, whole: Callable[[Tensor, Shard], Tensor]) -> Any:
        """The module as one process would hold it, which knows how its format is saved."""
        twin, path = object.__new__(type(module)), self._planned.get(module)
        shards: dict[str, Shard] = {}
        for name in (*module._parameters, *module._buffers):
            if planned := self._engine.plan.tensors.get(f"{path}.{name}".lstrip(".")):
                shards |= {attribute: part.shard for attribute, part in planned.parts.items()}

        def made_whole(name: str, held: Tensor | None) -> Tensor | None:
            if held is None or prefix + name in self._left_out or name in module._non_persistent_buffers_set:
                return None
            shard = shards[name] if name in shards and shards[name].is_split else Shard(tuple(held.shape))
            if held.shape != shard.local_shape:
                raise UnsupportedError(f"{prefix}{name} is split across ranks, and was replaced by another shape.")
            return whole(held, shard)

        vars(twin).update(vars(module))
        for table in ("_parameters", "_buffers"):
            vars(twin)[table] = {name: made_whole(name, held) for name, held in vars(module)[table].items()}
        if isinstance(vars(module).get("whole"), Shard):
            twin.whole = Shard(module.whole.shape)
        return twin


def _empty(like: Tensor, shard: Shard) -> Tensor:
    """A scalar has a value, which the 4-bit format writes out as text."""
    return torch.zeros(shard.shape, dtype=like.dtype, device="meta" if shard.shape else "cpu")


def _gather(held: Tensor, shard: Shard, group: Group) -> Tensor:
    own = values_of(held)
    keeps = group.rank == group.dp_rank == 0
    if not shard.is_split:
        return own.to("cpu", copy=isinstance(held, PagedWeight)) if keeps else _empty(own, shard)

    whole = torch.empty(shard.shape, dtype=own.dtype, device="cpu" if keeps else "meta")
    across = next((dim for dim in reversed(range(own.ndim)) if dim != shard.dim), None)
    count = math.ceil(whole.nbytes / _PIECE_BYTES)
    pieces = (
        [(whole, own)] if across is None else zip(whole.chunk(count, across), own.chunk(count, across), strict=True)
    )
    for target, piece in pieces:
        target.copy_(joined(group, piece, shard, shard.dim))
        group.settle()
    return whole
