"""The consistency check that opens each call of a TP group: its ranks compute together, so they need one model."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.distributed.waiting import name_ranks
from hf_dsplugin.errors import DisagreementError, UnsupportedError
from hf_dsplugin.generation.constants import constants
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.hooks import Hooks, hooked_paths, wrapped_paths
from hf_dsplugin.sharding.architectures import Role
from hf_dsplugin.sharding.dropout import has_dropout
from hf_dsplugin.sharding.sketch import Sketch, ranks_that_differ, sketch
from hf_dsplugin.sharding.tensor import history
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor

_TOLERANCE = 1e-5  # the ranks' copies of a whole tensor take the same steps, so little rounding comes between them
_LARGE = 1 << 20


class Adapter:
    """A mixin for a wrapper that computes rightly around a slice."""

    def ds_settings(self) -> Any:
        """What decides its result, apart from its weights."""
        raise NotImplementedError


class Mode(NamedTuple):
    is_training: bool
    has_dropout: bool
    hooks: Hooks


def vet(engine: Engine, serve: Callable[[list[Any]], object]) -> Mode:
    """Collective. Raises on every rank, naming what differs, unless they all have the same model."""
    _check_wrappers(engine)
    group, modules = engine.group, list(engine.module().named_modules())
    wholes, ledger = _tensors(modules)
    facts = constants(modules) | {f"{name}'s shape": tuple(tensor.shape) for name, tensor in wholes.items()}
    adapters = [(path, module.ds_settings()) for path, module in modules if isinstance(module, Adapter)]
    own = (
        str(engine.module().dtype),
        any(module.training for _, module in modules),
        [path for path, module in modules if has_dropout(module)],
        zlib.crc32(repr(adapters).encode()),
        zlib.crc32(repr(sorted(facts.items())).encode()),
        sketch(map(_abridged, wholes.values())),
        history.unconfirmed(group, ledger),
        hooked_paths(modules),
    )
    dtypes, training, dropouts, settings, digests, sketches, histories, hooked = zip(
        *group.channel.share(own), strict=True
    )
    if len(set(dtypes)) > 1:
        raise DisagreementError(f"The ranks of a TP group have cast the model differently: {', '.join(dtypes)}.")
    if len(set(settings)) > 1:
        raise DisagreementError("The ranks of a TP group compute together, so they need the same adapters, set alike.")
    if len(set(digests)) > 1:
        group.channel.agree(facts)
    if any(paths != dropouts[0] for paths in dropouts):
        raise DisagreementError("Dropout is on for only some ranks of a TP group: call train() or eval() on all.")
    if not all(Sketch(*sketches[0]).is_close(Sketch(*other), _TOLERANCE) for other in sketches):
        _name_the_tensor(group, wholes)
    history.confirm(group, ledger, histories)
    return Mode(any(training), bool(dropouts[0]), Hooks(hooked, wrapped_paths(modules), serve))


def _tensors(modules: Sequence[tuple[str, nn.Module]]) -> tuple[dict[str, Tensor], history.Ledger]:
    """Those that each rank has whole, which are compared by value; and the histories of the others."""
    wholes, ledger = {}, {}
    for path, module in modules:
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if isinstance(tensor, ShardedTensor):
                ledger[f"{path}.{name}"] = tensor.store.histories
            elif tensor is not None and not tensor.is_meta:
                wholes[f"{path}.{name}"] = tensor
    return wholes, ledger


def _abridged(tensor: Tensor) -> Tensor:
    """A vision tower, or a whole vocabulary, is read once and not copied: the sums of its rows stand for it."""
    if tensor.numel() < _LARGE or tensor.ndim < 2:
        return tensor
    pieces = tensor.detach().chunk(-(-tensor.numel() // (64 * _LARGE)))  # a CPU converts each before it sums
    return torch.cat([piece.flatten(1).sum(1, dtype=torch.float32) for piece in pieces])


def _name_the_tensor(group: Group, wholes: dict[str, Tensor]) -> None:
    for name, tensor in wholes.items():
        if odd := ranks_that_differ(group, sketch([_abridged(tensor)]), _TOLERANCE):
            raise DisagreementError(
                f"{name} has other values on {name_ranks(odd)} than on rank {group.channel.ranks[0]}. The ranks of a "
                "TP group compute together, so make each change on all of them, and seed them alike."
            )


def _check_wrappers(engine: Engine) -> None:
    """Any other wrapper around a slice would compute as if its own weights were whole."""
    for path, role in engine.plan.roles.items():
        parent, _, name = path.rpartition(".")
        if parent not in engine.modules or role in (Role.EMBEDDING, Role.GATHERED):  # these take and give wholes
            continue
        found = engine.modules[parent]._modules.get(name)
        if found is not engine.modules.get(path) and not isinstance(found, Adapter):
            raise UnsupportedError(f"{path} is split across ranks, so only LoRA can wrap it, and nothing replace it.")
