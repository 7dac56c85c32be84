"""How replicas that run different things still gather together.

They proceed in rounds. In each, every rank names the block that it needs next, or none if it has finished, and all
gather every block named. So no rank has to guess another's prompt length, strategy or experts, and one that has
finished serves its shares without running the model. In backward, a rank may name a block to reduce instead.
"""

import contextlib
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any, Protocol

from hf_dsplugin.distributed.following import refuse_other_business
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import DisagreementError, UnsupportedError
from hf_dsplugin.sharding.tensor import history


class Holder(Protocol):
    ledger: dict[str, history.Histories]

    def gather(self, index: int, is_wanted: bool) -> Any:
        """Collective. Starts to gather a block, and returns its arrival if this rank wants it."""

    def reduce(self, index: int, names: Collection[str], is_own: bool) -> None:
        """Collective. Reduces the gradients of a block's named tensors, to which this rank may have none to add."""


class Gatherer:
    """One for each data-parallel group, whatever the number of models."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.holders: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()  # by model
        self._user: int | None = None  # the thread that has a session open
        self._mixed: dict[int, str] = {}  # the models that the replicas have not changed alike, and where

    def is_open(self) -> bool:
        return self._user == threading.get_ident()

    @contextlib.contextmanager
    def session(self, timeout: float, need: int) -> Iterator[int]:
        """Collective. Gives the largest of the ranks' needs, and ends only when all of them have finished."""
        with self.group.call(timeout):
            if self.is_open():
                yield need
                return
            refuse_other_business(self.group, needs := self.group.meet(need))
            self._compare_histories()
            self._user = threading.get_ident()
            try:
                yield max(filter(None, needs), default=0)
                self.serve()
            finally:
                self._user = None

    def request(self, model: int, index: int, gradients: Sequence[str] = ()) -> Any:
        """A block's arrival; or with `gradients`, their reduction."""
        return self._round([model, index, list(gradients)])[1]

    def serve(self, offers: Sequence[Any] = ()) -> None:
        if offers:
            refuse_other_business(self.group, offers)
            self._compare_histories()
        self.pause(None)

    def pause(self, name: str | None) -> None:
        """Serves the others until they have all come to the same piece of common work, or with None, have finished."""
        entries = self._round(name)[0]
        while any(isinstance(entry, list) for entry in entries):
            entries = self._round(name)[0]
        refuse_other_business(self.group, entries)

    def _compare_histories(self) -> None:
        """Of every model, as each replica may call another. Only a call of one that differs is to fail."""
        group, holders, self._mixed = self.group, dict(self.holders), {}
        by_rank = group.channel.share({model: history.unconfirmed(group, h.ledger) for model, h in holders.items()})
        for model, holder in holders.items():
            try:
                if all(str(model) in theirs for theirs in by_rank):
                    history.confirm(group, holder.ledger, [theirs[str(model)] for theirs in by_rank])
            except DisagreementError as error:
                self._mixed[model] = str(error)

    def _round(self, own: list[Any] | str | None) -> tuple[list[Any], Any]:
        entries = self.group.channel.share(own)
        wanted: dict[tuple[int, int, bool], dict[str, None]] = {}
        for model, index, names in (entry for entry in entries if isinstance(entry, list)):
            wanted.setdefault((model, index, bool(names)), {}).update(dict.fromkeys(names))
        arrival = None
        for (model, index, reduces), names in wanted.items():
            if (holder := self.holders.get(model)) is None:
                raise UnsupportedError("A rank calls a model that this rank has deleted, or has not copied.")
            if model in self._mixed:
                raise DisagreementError(self._mixed[model])
            is_own = isinstance(own, list) and (own[0], own[1], bool(own[2])) == (model, index, reduces)
            if reduces:
                holder.reduce(index, names, is_own)
            else:
                arrival = holder.gather(index, is_own) or arrival
        return entries, arrival


@cache
def gatherer_of(group: Group) -> Gatherer:
    return Gatherer(group)
