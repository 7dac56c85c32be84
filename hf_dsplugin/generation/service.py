"""How a tensor-parallel group serves its ranks' calls, whatever each of them asks.

Every call opens with an offer from each rank: a digest of its request, or none. Ranks with equal digests share one
computation. Batchable requests are decoded together, and the rest run in turn.
"""

import contextlib
import json
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.fast.backends import without_cudnn_attention
from hf_dsplugin.generation import turns
from hf_dsplugin.generation.decoding import decode
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.fingerprint import fingerprint
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.generation.requests import Request
from hf_dsplugin.generation.scope import Scope, entering
from hf_dsplugin.generation.vetting import vetted


class Offer(NamedTuple):
    model: int
    batchable: bool
    digest: str  # empty for an empty batch


class Service:
    def __init__(self, group: Group) -> None:
        self._group = group
        self.engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()

    def submit(self, engine: Engine, make_request: Callable[[], Request]) -> Any:
        """This rank's result. The request is made inside the call, so that the peers hear of its errors."""
        with engine.together(), self._group.call(engine.timeout):
            request = make_request()
            digest = "" if request.is_empty else fingerprint(request.identity())
            offer = Offer(request.model, request.batchable, digest)
            return self.serve(self._group.meet([offer, request.need]), request)

    def serve(self, offers: list[Any], request: Request | None = None) -> Any:
        members: dict[Offer, list[int]] = {}
        needs: dict[int, int] = {}  # by model
        for rank, entry in enumerate(offers):
            if entry:
                offer, need = Offer(*entry[0]), entry[1]
                needs[offer.model] = needs.get(offer.model, 0) + need * (offer not in members)
                members.setdefault(offer, []).append(rank)
        members = {offer: ranks for offer, ranks in members.items() if offer.digest}
        own = next((offer for offer, ranks in members.items() if self._group.rank in ranks), None)

        result = None
        # Each request brings its own autocast state: this rank's must not reach the others' requests.
        with (
            entering(self._group, Scope.SHARED),
            torch.autocast(self._group.device.type, enabled=False),
            without_cudnn_attention(),
            contextlib.ExitStack() as stack,
        ):
            for number, need in needs.items():
                stack.enter_context(vetted(self._engine(number)))
                stack.enter_context(self._engine(number).weights(need))
            for number in dict.fromkeys(offer.model for offer in members if offer.batchable):
                if own and own.batchable and own.model == number:
                    result = decode(self._engine(number), request, members[own])
                else:
                    decode(self._engine(number), None, ())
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
        return engine


@cache
def service_of(group: Group) -> Service:
    return Service(group)
