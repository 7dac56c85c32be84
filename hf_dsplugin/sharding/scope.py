"""Whose code this thread is running: it decides what a call into a split model means."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum, auto

from hf_dsplugin.distributed.group import Group


class Scope(Enum):
    OUTSIDE = auto()  # a call is a new request, for the group to agree on
    SHARED = auto()  # every rank runs this code on the same values: a call just computes
    PRIVATE = auto()  # a processor, criterion or streamer of this rank alone: the others can't follow a call


_scopes: ContextVar[dict[Group, Scope]] = ContextVar("scopes")


def current_scope(group: Group) -> Scope:
    return _scopes.get({}).get(group, Scope.OUTSIDE)


def set_scope(group: Group, scope: Scope) -> None:
    _scopes.set({**_scopes.get({}), group: scope})


@contextlib.contextmanager
def entering(group: Group, scope: Scope) -> Iterator[None]:
    before = current_scope(group)
    set_scope(group, scope)
    try:
        yield
    finally:
        set_scope(group, before)
