"""Random numbers in a split model. Dropout on an activation that every rank holds must draw the same on all of them,
and dropout on their slices of one must not.

So a layer that gives out a slice seeds the generators by rank, and each collective seeds them alike again. The next
seed follows from the last, which is part of the state that activation checkpointing saves: a layer that is run again
draws what it drew before.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import nn

_SEEDS, _BRANCH_STEP = 1 << 48, 0x9E3779B97F4B

_generators: ContextVar[Sequence[torch.Generator]] = ContextVar("generators", default=())


def generators_of(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def has_dropout(module: nn.Module) -> bool:
    """Whether a forward of this module alone may draw. Many keep a rate and call `F.dropout`."""
    if not module.training:
        return False
    settings = [*vars(module).items(), *getattr(vars(module).get("config"), "__dict__", {}).items()]
    rates = [key for key, value in settings if type(value) is float and value > 0]
    return any(key == "p" or "drop" in key or "jitter" in key for key in rates)


@contextlib.contextmanager
def aligned(device: torch.device, seed: int) -> Iterator[None]:
    """Afterwards the generators are as they were."""
    generators = generators_of(device)
    states, token = [generator.get_state() for generator in generators], _generators.set(generators)
    try:
        for generator in generators:
            generator.manual_seed(seed % _SEEDS)
        yield
    finally:
        _generators.reset(token)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def realign() -> None:
    _reseed(0)


def diverge(rank: int) -> None:
    _reseed(rank + 1)


def _reseed(branch: int) -> None:
    """A seed's high bits name its branch, so that the common one can be told from it. A CPU reads only the low 32."""
    for generator in _generators.get():
        last, seed = divmod(generator.initial_seed(), _SEEDS)
        common = (seed - last * _BRANCH_STEP) * 0x5DEECE66D + 11
        generator.manual_seed(branch * _SEEDS + (common + branch * _BRANCH_STEP) % _SEEDS)
