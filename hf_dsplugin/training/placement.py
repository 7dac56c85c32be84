"""Where a parameter's elements are. Its gradient and its optimizer state are in the same places."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.sharding.collectives import joined
from hf_dsplugin.sharding.shard import Shard, distinct_widths
from hf_dsplugin.zero3.weights import PagedWeight

sharded_engines: weakref.WeakSet[Engine] = weakref.WeakSet()  # of every living model that is split or paged


def engines_in(model: nn.Module) -> list[Engine]:
    """A model of the user's own, or PEFT's, may have ours among its parts."""
    return list(dict.fromkeys(vars(module)["ds_engine"] for module in model.modules() if "ds_engine" in vars(module)))


def is_sharded(model: nn.Module) -> bool:
    return any(engine in sharded_engines for engine in engines_in(model))


@dataclass(frozen=True, eq=False)
class Placement:
    parameter: Tensor  # as the model holds it
    shard: Shard
    peers: Group | None = None  # that split it

    @property
    def replicas(self) -> Group | None:
        """That partition this rank's slice of it."""
        return self.parameter.pager.gatherer.group if isinstance(self.parameter, PagedWeight) else None

    @property
    def is_whole(self) -> bool:
        return self.peers is None and self.replicas is None

    @property
    def held(self) -> Tensor:
        """What an optimizer updates."""
        return self.parameter.trained.values if isinstance(self.parameter, PagedWeight) else self.parameter

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor with the whole parameter's shape."""
        return self._share_of(self.shard.cut(whole) if self.peers else whole)

    def whole(self, own: Tensor) -> Tensor:
        """Collective, inside calls of both groups. The inverse of `cut`."""
        if isinstance(weight := self.parameter, PagedWeight):
            own = weight.trained.paste(own, torch.zeros(weight.shape, dtype=own.dtype, device=weight.device))
            weight.pager.gatherer.group.all_reduce(own.view(-1).view(torch.uint8))  # each byte comes from one rank
        return self.join(own)

    def join(self, own_slice: Tensor) -> Tensor:
        return joined(self.peers, own_slice, self.shard, self.shard.dim) if self.peers else own_slice

    def without_repeats(self, own: Tensor) -> Tensor:
        """`own`, with zeros where a rank before this one has the same elements, as of a replicated KV head."""
        shard = self.shard
        firsts = [bool(distinct_widths(spans)[shard.rank]) for spans in shard.sections] if self.peers else []
        if all(firsts):
            return own
        widths = torch.tensor([len(span) for span in shard.ranges(shard.dim)])
        mask = torch.tensor(firsts).repeat_interleave(widths).view(-1, *[1] * (len(shard.shape) - shard.dim - 1))
        return own.where(self._share_of(mask.to(own.device).expand(shard.local_shape)), 0)

    def _share_of(self, own_slice: Tensor) -> Tensor:
        return self.parameter.trained.cut(own_slice) if isinstance(self.parameter, PagedWeight) else own_slice


class Placements:
    """Looks parameters up by identity, so adapters and wrappers may have renamed them."""

    def __init__(self, engines: Iterable[Engine] = sharded_engines) -> None:
        self._known: dict[int, Placement] = {}
        for engine in engines:
            for name, tensor in engine.plan.tensors.items():
                path, _, attribute = name.rpartition(".")
                module = engine.modules.get(path)
                if module is None or (parameter := module._parameters.get(attribute)) is None:
                    continue
                placement = Placement(parameter, tensor.shard, engine.group if tensor.shard.is_split else None)
                self._known[id(parameter)] = placement
                if "trained" in vars(parameter):
                    self._known[id(placement.held)] = placement

    def __getitem__(self, tensor: Tensor) -> Placement:
        """By the parameter, or by what is held of it."""
        return self._known.get(id(tensor)) or Placement(tensor, Shard(tuple(tensor.shape)))

    def by_gradient(self) -> dict[int, Placement]:
        return {id(found.parameter.grad): found for found in self._known.values()}
