"""Random numbers in a split model. Dropout on an activation that every rank holds must draw the same on all of them.

Between two collectives the ranks draw for slices of different sizes, and their generators drift apart. So each
collective seeds them anew. The next seed follows from the last, which is part of the state that activation
checkpointing saves: a layer that is run again draws what it drew before.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import nn

_generators: ContextVar[Sequence[torch.Generator]] = ContextVar("generators", default=())


def generators_of(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def has_dropout(module: nn.Module) -> bool:
    """Whether a forward of this module alone may draw. Many keep a rate and call `F.dropout`."""
    if not module.training:
        return False
    settings = vars(module) | getattr(vars(module).get("config"), "__dict__", {})
    rates = [key for key, value in settings.items() if type(value) is float and value > 0]
    return any(key == "p" or "drop" in key or "jitter" in key for key in rates)


@contextlib.contextmanager
def aligned(device: torch.device, seed: int) -> Iterator[None]:
    """Afterwards the generators are as they were."""
    generators = generators_of(device)
    states, token = [generator.get_state() for generator in generators], _generators.set(generators)
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        _generators.reset(token)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def realign() -> None:
    for generator in _generators.get():
        generator.manual_seed((generator.initial_seed() * 6364136223846793005 + 1442695040888963407) % (1 << 63))
