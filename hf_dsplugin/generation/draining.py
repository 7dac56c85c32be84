"""For work that takes each rank another number of model calls: one that has finished goes on serving the others."""

import contextlib
from collections.abc import Iterator

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import RankError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.service import service_of


@contextlib.contextmanager
def draining(engine: Engine) -> Iterator[None]:
    """Collective. Ends, even in an error, only when the ranks that share the model have all reached their end."""
    try:
        yield
    except Exception:
        if not _is_broken(engine):
            with contextlib.suppress(RankError):
                _drain(engine)
        raise
    _drain(engine)


def _groups(engine: Engine) -> list[Group]:
    groups = [engine.pager.gatherer.group, engine.group] if engine.pager else [engine.group]
    return [group for group in groups if group.size > 1]


def _is_broken(engine: Engine) -> bool:
    return any(group.channel.lost or group.channel.given_up for group in _groups(engine))


def _drain(engine: Engine) -> None:
    is_done = not _groups(engine)
    while not is_done:
        try:
            is_done = _join_next_call(engine)
        except Exception:  # the rank that made the call reports it, and this one's results are sound
            if _is_broken(engine):
                raise


def _join_next_call(engine: Engine) -> bool:
    """Whether no rank had a call left to make."""
    group = engine.group
    with contextlib.ExitStack() as calls:
        for shared in _groups(engine):
            calls.enter_context(shared.call(engine.timeout))
        if group.size > 1 and any(offers := group.meet(None)):
            service_of(group).serve(offers)
            return False
        if engine.pager is None:
            return True
        gatherer = engine.pager.gatherer
        needs = gatherer.group.meet(None)
        if all(need is None for need in needs):
            return True
        gatherer.serve(needs)
        return False
