"""How a tensor-parallel group serves its ranks' calls, whatever each of them asks.

Every call opens with an offer from each rank: a digest of its request, or none. Ranks with equal digests share one
computation. Batchable requests are decoded together, and the rest run in turn.
"""

import contextlib
import json
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from hf_dsplugin.distributed.channel import Patience
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation import turns
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.fingerprint import fingerprint
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.generation.requests import Request
from hf_dsplugin.generation.scope import Scope, entering

_DISMISSED = "dismissed"


class Offer(NamedTuple):
    model: int
    batchable: bool
    digest: str


class Service:
    def __init__(self, group: Group) -> None:
        self._group = group
        self.engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()

    def submit(self, timeout: float, make_request: Callable[[], Request | None]) -> Any:
        """This rank's result. The request is made inside the call, so that the peers hear of its errors."""
        with self._group.call(timeout):
            request = make_request()
            offer = request and Offer(request.model, request.batchable, fingerprint(request.identity()))
            return self._serve(request, self._group.meet(offer))

    def serve_until_dismissed(self, timeout: float) -> None:
        """Takes part in the first rank's calls, with no requests of its own. That rank reports their errors."""
        channel = self._group.channel
        while True:
            try:
                with self._group.call(timeout, Patience.IDLE):
                    offers = self._group.meet(None)
                    if offers[0] == _DISMISSED:
                        return
                    channel.patience = Patience.TIMEOUT
                    self._serve(None, offers)
            except Exception:
                if channel.lost or channel.ranks[0] in channel.given_up:
                    raise

    @contextlib.contextmanager
    def leading(self, timeout: float) -> Iterator[None]:
        """The counterpart of `serve_until_dismissed`, on the first rank."""
        try:
            yield
        finally:
            if not self._group.channel.lost:
                with self._group.call(timeout):
                    self._group.meet(_DISMISSED)

    def _serve(self, request: Request | None, offers: list[Any]) -> Any:
        members: dict[Offer, list[int]] = {}
        for rank, offer in enumerate(offers):
            if offer:
                members.setdefault(Offer(*offer), []).append(rank)
        own = next((offer for offer, ranks in members.items() if self._group.rank in ranks), None)

        result = None
        # Each request brings its own autocast state: this rank's must not reach the others' requests.
        with entering(self._group, Scope.SHARED), torch.autocast(self._group.device.type, enabled=False):
            for number in dict.fromkeys(offer.model for offer in members if offer.batchable):
                if own and own.batchable and own.model == number:
                    result = self._engine(number).decode(request, members[own])
                else:
                    self._engine(number).decode(None, ())
            for offer, ranks in members.items():
                if not offer.batchable and offer == own:
                    result = self._take_turn(request, ranks)
                elif not offer.batchable:
                    with torch.no_grad():
                        self._take_turn(None, ranks)
        return result

    def _take_turn(self, request: Request | None, members: list[int]) -> Any:
        group, leader = self._group, members[0]
        facts, payload = None, b""
        if request and group.rank == leader:
            randomness = state_for_request(group.device, group.dp_rank) if request.samples else None
            facts = [randomness, request.has_own_processors]
            payload = turns.pack(request.portable()) if len(members) < group.size else b""
        header, _, payload = group.channel.exchange(json.dumps(facts).encode() + b"\n" + payload)[leader].partition(
            b"\n"
        )
        randomness, has_own_processors = json.loads(header)
        request = request or Request(**turns.unpack(payload, group.device))
        with drawing_from(randomness, group.device):
            return self._engine(request.model).run(request, turns.Turn(group, members, has_own_processors))

    def _engine(self, number: int) -> Engine:
        if (engine := self.engines.get(number)) is None:
            raise UnsupportedError("A rank calls a model that this rank has deleted.")
        engine.check_intact()
        return engine


@cache
def service_of(group: Group) -> Service:
    return Service(group)
