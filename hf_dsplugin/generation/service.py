"""How a tensor-parallel group serves its ranks' calls, whatever each of them asks.

Every call opens with an offer from each rank: a digest of its request, or none. Ranks with equal digests share one
computation. Batchable requests are decoded together, and the rest run in turn.
"""

import contextlib
import json
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from hf_dsplugin.distributed.following import refuse_other_business
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.fast.backends import without_cudnn_attention
from hf_dsplugin.generation import turns
from hf_dsplugin.generation.activations import Activations
from hf_dsplugin.generation.decoding import decode
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.fingerprint import fingerprint
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.generation.requests import Request
from hf_dsplugin.generation.vetting import Mode, vet
from hf_dsplugin.sharding import dropout
from hf_dsplugin.sharding.scope import Scope, entering


class Offer(NamedTuple):
    model: int
    batchable: bool
    digest: str  # empty for an empty batch


class Forward(NamedTuple):
    """How this rank's request was run, for the sake of its backward."""

    number: int  # of the call
    is_unanimous: bool
    mode: Mode


class Service:
    def __init__(self, group: Group) -> None:
        self._group = group
        self.engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
        self._own = threading.local()

    @property
    def latest(self) -> Forward:
        """Of this thread."""
        forward: Forward = self._own.forward
        return forward

    def submit(self, engine: Engine, make_request: Callable[[], Request]) -> Any:
        """This rank's result. The request is made inside the call, so that the peers hear of its errors."""
        with engine.together(), self._group.call(engine.timeout):
            request = make_request()
            digest = "" if request.is_empty else fingerprint(request.identity())
            offer = Offer(request.model, request.batchable, digest)
            return self.serve(self._group.meet([offer, request.need]), request)

    def serve(self, offers: list[Any], request: Request | None = None) -> Any:
        refuse_other_business(self._group, offers)
        members: dict[Offer, list[int]] = {}
        needs: dict[int, int] = {}  # by model
        for rank, entry in enumerate(offers):
            if entry:
                offer, need = Offer(*entry[0]), entry[1]
                needs[offer.model] = needs.get(offer.model, 0) + need * (offer not in members)
                members.setdefault(offer, []).append(rank)
        members = {offer: ranks for offer, ranks in members.items() if offer.digest}

        result = None
        # Each request brings its own autocast state: this rank's must not reach the others' requests.
        with (
            entering(self._group, Scope.SHARED),
            torch.autocast(self._group.device.type, enabled=False),
            without_cudnn_attention(),
            contextlib.ExitStack() as stack,
        ):
            modes: dict[int, Mode] = {}
            for number, need in needs.items():
                modes[number] = vet(self._engine(number), self.serve)
                stack.enter_context(self._engine(number).weights(need))
            members = {  # only a turn keeps the ranks' dropout alike
                offer._replace(batchable=offer.batchable and not modes[offer.model].has_dropout): ranks
                for offer, ranks in members.items()
            }
            own = next((offer for offer, ranks in members.items() if self._group.rank in ranks), None)
            for number in dict.fromkeys(offer.model for offer in members if offer.batchable):
                with modes[number].hooks.running_for(self._engine(number), ()):
                    if own and own.batchable and own.model == number:
                        result = decode(self._engine(number), request, members[own])
                    else:
                        decode(self._engine(number), None, ())
            for offer, ranks in members.items():
                if not offer.batchable and offer == own:
                    result = self._take_turn(request, ranks, modes[offer.model])
                elif not offer.batchable:
                    with torch.no_grad():
                        self._take_turn(None, ranks, modes[offer.model])
        return result

    def _take_turn(self, request: Request | None, members: list[int], mode: Mode) -> Any:
        group, leader = self._group, members[0]
        facts, payload = None, b""
        if request and group.rank == leader:
            draws = request.samples or mode.is_training
            randomness = state_for_request(group.device, group.dp_rank) if draws else None
            facts = [randomness, request.has_own_processors]
            payload = turns.pack(request.portable()) if len(members) < group.size else b""
        header, _, payload = group.channel.exchange(json.dumps(facts).encode() + b"\n" + payload)[leader].partition(
            b"\n"
        )
        randomness, has_own_processors = json.loads(header)
        request = request or Request(**turns.unpack(payload, group.device))
        engine = self._engine(request.model)
        with (
            drawing_from(randomness, group.device),
            mode.hooks.running_for(engine, members),
            contextlib.ExitStack() as stack,
        ):
            if mode.has_dropout:
                stack.enter_context(dropout.aligned(group.device, int(torch.randint(1 << 62, (), device="cpu"))))
            result = engine.run(request, turns.Turn(group, members, has_own_processors))
            if "ds_whole" in vars(module := engine.module(request.path)):  # attention, called by itself
                result = Activations(engine, module).join(result, is_output=True)[0]
        if group.rank in members:  # only now, as a hook may have made a call of its own
            self._own.forward = Forward(group.channel.number, len(members) == group.size, mode)
        return result

    def _engine(self, number: int) -> Engine:
        if (engine := self.engines.get(number)) is None:
            raise UnsupportedError("A rank calls a model that this rank has deleted, or has not copied.")
        return engine


@cache
def service_of(group: Group) -> Service:
    return Service(group)
