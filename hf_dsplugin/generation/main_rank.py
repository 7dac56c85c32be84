"""`run_on_main`: rank 0 has the requests, and the others only compute, or serve their shares of the weights."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from hf_dsplugin.distributed.following import follow, leading
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.distributed.waiting import Patience, in_background
from hf_dsplugin.distributed.world import World
from hf_dsplugin.generation.service import service_of
from hf_dsplugin.zero3.gathering import gatherer_of

T = TypeVar("T")


def run_on_main(world: World, fn: Callable[[], T], timeout: float) -> T | None:
    if world.size == 1 or world.main_runs_alone:
        return fn()
    with world.channel.call(timeout), contextlib.ExitStack() as stack:
        world.channel.agree({"the call": "run_on_main"})
        world.channel.patience = Patience.FOREVER
        # The first replica of each layout in use runs the model, and the others hold shares for it.
        duties: dict[Group, Callable[[list[Any]], object]] = {}
        duties |= {group: service_of(group).serve for group in world.shared_groups("tp") if group.dp_rank == 0}
        duties |= {group: gatherer_of(group).serve for group in world.shared_groups("dp")}
        for group in duties:
            if group.rank == 0:
                stack.enter_context(leading(group, timeout))
        if world.rank == 0:
            world.main_runs_alone = True
            stack.callback(setattr, world, "main_runs_alone", False)
            return fn()

        loops = [partial(follow, group, timeout, duty) for group, duty in duties.items() if group.rank]
        others = [in_background(loop) for loop in loops[1:]]
        for loop in loops[:1]:  # on this thread, where Ctrl-C arrives
            loop()
        for other in others:
            other.result()
    return None
