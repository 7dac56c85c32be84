"""`run_on_main`: rank 0 has the requests, and the others only compute."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from hf_dsplugin.distributed.backends import in_background
from hf_dsplugin.distributed.channel import Patience
from hf_dsplugin.distributed.world import World
from hf_dsplugin.generation.service import Service, service_of

T = TypeVar("T")


def run_on_main(world: World, fn: Callable[[], T], timeout: float) -> T | None:
    if world.size == 1 or world.main_runs_alone:
        return fn()
    with world.channel.call(timeout):
        world.channel.agree({"the call": "run_on_main"})
        world.channel.patience = Patience.IDLE
        services = [service_of(group) for group in world.groups_with(0)]  # one for each tp_size in use
        if world.rank == 0:
            return _lead(world, services, fn, timeout)
        others = [in_background(partial(service.serve_until_dismissed, timeout)) for service in services[1:]]
        for service in services[:1]:  # on this thread, where Ctrl-C arrives
            service.serve_until_dismissed(timeout)
        for other in others:
            other.result()
    return None


def _lead(world: World, services: list[Service], fn: Callable[[], T], timeout: float) -> T:
    world.main_runs_alone = True
    try:
        with contextlib.ExitStack() as stack:
            for service in services:
                stack.enter_context(service.leading(timeout))
            return fn()
    finally:
        world.main_runs_alone = False
