"""Identical and different requests in one group, with timers on the code that makes the ranks agree."""

import functools
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from hf_dsplugin import DSPlugin
from hf_dsplugin.distributed.channel import Channel
from hf_dsplugin.generation import service
from hf_dsplugin.generation.lockstep import Lockstep

from .loaders import pretrained
from .timing import generate_seconds, random_prompts

AGREEMENT = [(Channel, "exchange"), (service, "fingerprint"), (Lockstep, "share_choices")]


class Stopwatch:
    """Times each call of the functions that it watches. A call inside another counts once, as part of the outer."""

    def __init__(self) -> None:
        self.laps: list[float] = []
        self._running = False

    def watch(self, owner: object, name: str) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        def watched(*args: object, **kwargs: object) -> object:
            if self._running:
                return function(*args, **kwargs)
            self._running, start = True, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.laps.append(time.perf_counter() - start)
                self._running = False

        setattr(owner, name, watched)


def run(path: str, fast: bool, dtype: str, prompt_tokens: int, new_tokens: int, repeats: int) -> Iterator[dict]:
    stopwatch = Stopwatch()
    for owner, name in AGREEMENT:
        stopwatch.watch(owner, name)
    dist.init_process_group("gloo")
    model = pretrained(path, dtype)(ds_plugin=DSPlugin(tp_size=2, fast=fast))
    same = random_prompts(model, 1, prompt_tokens)
    own = same if dist.get_rank() == 0 else random_prompts(model, 1, prompt_tokens * 3 // 4, seed=1)

    def call(prompts: torch.Tensor) -> tuple[float, tuple[list[float], ...]]:
        """The slower rank's seconds, and each rank's laps."""
        dist.barrier()
        stopwatch.laps = []
        seconds = generate_seconds(model, prompts, new_tokens)
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, (seconds, stopwatch.laps))
        durations, laps = zip(*ranks, strict=True)
        return max(durations), laps

    # In turn, so that a drift in the machine's speed falls on both kinds. The first round warms up.
    _, *rounds = [(call(same), call(own)) for _ in range(1 + repeats)]
    identical = statistics.median(seconds for (seconds, _), _ in rounds)
    different = statistics.median(seconds for _, (seconds, _) in rounds)
    yield {"identical s": identical, "different s": different, "ratio": different / identical}

    # The rank that arrives first also waits for the other, so each step costs what the later one spends in it.
    steps = [[min(step) for step in zip(*laps, strict=True)] for (_, laps), _ in rounds]
    cost = statistics.median(map(sum, steps))
    yield {"agreement steps": len(steps[0]), "agreement ms": 1000 * cost, "agreement %": 100 * cost / identical}
    dist.destroy_process_group()
