"""One stream of random numbers for a request, whichever ranks compute it."""

import contextlib
from collections.abc import Iterator

import torch

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.sharding.dropout import generators_of

State = list[str]  # of the CPU's generator and the GPU's, in hex


def _encode(generators: list[torch.Generator]) -> State:
    return [generator.get_state().numpy().tobytes().hex() for generator in generators]


def _restore(generators: list[torch.Generator], state: State) -> None:
    for generator, text in zip(generators, state, strict=True):
        generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))


def state_for_request(device: torch.device, dp_rank: int) -> State:
    """The first replica draws exactly what one process would. The others branch off, even from the same seed."""
    generators = generators_of(device)
    if dp_rank:
        seed = int(torch.randint(1 << 62, (), device="cpu")) + dp_rank
        generators = [torch.Generator(generator.device).manual_seed(seed) for generator in generators]
    return _encode(generators)


@contextlib.contextmanager
def drawing_from(state: State | None, device: torch.device) -> Iterator[None]:
    """Unless `state` is this rank's own, its own is untouched afterwards."""
    generators = generators_of(device)
    if state is None or state == (own := _encode(generators)):
        yield
        return

    _restore(generators, state)
    try:
        yield
    finally:
        _restore(generators, own)


def seed_alike(group: Group) -> None:
    """Collective. From here on, every rank draws what the first does."""
    generators = generators_of(group.device)
    _restore(generators, group.channel.share(_encode(generators))[0])
