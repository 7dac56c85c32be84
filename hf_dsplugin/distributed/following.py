"""Who makes a group's calls: all its ranks together, or the first, while the others only take part."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.distributed.waiting import Patience
from hf_dsplugin.errors import DisagreementError

_DISMISSED = "dismissed"


def follow(group: Group, timeout: float, take_part: Callable[[list[Any]], object]) -> None:
    """Joins call after call, with no offer of its own, until the first rank leaves `leading`."""
    channel = group.channel
    while True:
        try:
            with group.call(timeout, Patience.FOREVER):
                offers = group.meet(None)
                if offers[0] == _DISMISSED:
                    return
                channel.patience = Patience.TIMEOUT
                take_part(offers)
        except Exception:  # the first rank reports it, and its next call may be sound
            if channel.lost or channel.ranks[0] in channel.given_up:
                raise


@contextlib.contextmanager
def leading(group: Group, timeout: float) -> Iterator[None]:
    try:
        yield
    finally:
        if not group.channel.lost:
            with group.call(timeout):
                group.meet(_DISMISSED)


def refuse_other_business(group: Group, offers: Sequence[Any]) -> None:
    """A model call offers data. Any other call offers its name, and every rank must be making that one."""
    if len({offer if isinstance(offer, str) else None for offer in offers}) > 1:
        ranks = zip(group.channel.ranks, offers, strict=True)
        places = [f"rank {rank} is in {offer if isinstance(offer, str) else 'a model call'}" for rank, offer in ranks]
        raise DisagreementError(f"These ranks must make the same calls in the same order, but {', '.join(places)}.")


@contextlib.contextmanager
def together(group: Group, timeout: float, name: str, patience: Patience = Patience.TIMEOUT) -> Iterator[None]:
    """A call that every rank of the group makes."""
    with group.call(timeout, patience):
        refuse_other_business(group, group.meet(name))
        yield
