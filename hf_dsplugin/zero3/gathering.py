"""How replicas that run different things still gather together.

They proceed in rounds. In each, every rank names the block that it needs next, or none if it has finished, and all
gather every block named. So no rank has to guess another's prompt length, strategy or experts, and one that has
finished serves its shares without running the model. In backward, a rank may name a block to reduce instead.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any, Protocol

from hf_dsplugin.distributed.channel import Patience
from hf_dsplugin.distributed.following import refuse_other_business
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError


class Holder(Protocol):
    def gather(self, index: int, is_wanted: bool) -> Any:
        """Collective. Starts to gather a block, and returns its arrival if this rank wants it."""

    def reduce(self, index: int, names: Collection[str], is_own: bool) -> None:
        """Collective. Reduces the gradients of a block's named tensors, to which this rank may have none to add."""


class Gatherer:
    """One for each data-parallel group, whatever the number of models."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.holders: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()  # by model
        self._open = False

    @contextlib.contextmanager
    def session(self, timeout: float, need: int) -> Iterator[int]:
        """Collective. Gives the largest of the ranks' needs, and ends only when all of them have finished."""
        with self.group.call(timeout):
            if self._open:
                yield need
                return
            refuse_other_business(self.group, needs := self.group.meet(need))
            self._open = True
            try:
                yield max(filter(None, needs), default=0)
                self.serve()
            finally:
                self._open = False

    def request(self, model: int, index: int, gradients: Sequence[str] = ()) -> Any:
        """A block's arrival; or with `gradients`, their reduction."""
        return self._round([model, index, list(gradients)])[1]

    def serve(self, offers: Sequence[Any] = ()) -> None:
        refuse_other_business(self.group, offers)
        self.group.channel.patience = Patience.IDLE  # the others may generate for as long as they like
        while self._round(None)[0]:
            pass

    def _round(self, own: list[Any] | None) -> tuple[bool, Any]:
        wanted: dict[tuple[int, int, bool], dict[str, None]] = {}
        for model, index, names in filter(None, self.group.channel.share(own)):
            wanted.setdefault((model, index, bool(names)), {}).update(dict.fromkeys(names))
        arrival = None
        for (model, index, reduces), names in wanted.items():
            if (holder := self.holders.get(model)) is None:
                raise UnsupportedError("A rank calls a model that this rank has deleted.")
            is_own = own is not None and (own[0], own[1], bool(own[2])) == (model, index, reduces)
            if reduces:
                holder.reduce(index, names, is_own)
            else:
                arrival = holder.gather(index, is_own) or arrival
        return bool(wanted), arrival


@cache
def gatherer_of(group: Group) -> Gatherer:
    return Gatherer(group)
