"""A group whose first rank makes all the calls, while the others only take part."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from hf_dsplugin.distributed.channel import Patience
from hf_dsplugin.distributed.group import Group

_DISMISSED = "dismissed"


def follow(group: Group, timeout: float, take_part: Callable[[list[Any]], object]) -> None:
    """Joins call after call, with no offer of its own, until the first rank leaves `leading`."""
    channel = group.channel
    while True:
        try:
            with group.call(timeout, Patience.IDLE):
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
