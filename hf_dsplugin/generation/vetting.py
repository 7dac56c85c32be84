"""What a user may have done to a split model since it was loaded."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_dsplugin.errors import DisagreementError, UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.fingerprint import fingerprint
from hf_dsplugin.generation.hooks import looking_only, users_hooks
from hf_dsplugin.sharding.dropout import has_dropout


class Adapter:
    """A mixin for a wrapper that computes rightly around a slice."""

    def ds_settings(self) -> Any:
        """What decides its result, apart from its weights."""
        raise NotImplementedError

    def ds_weights(self) -> Iterator[torch.Tensor]:
        raise NotImplementedError


class Mode(NamedTuple):
    is_training: bool
    has_dropout: bool


@contextlib.contextmanager
def vetted(engine: Engine) -> Iterator[Mode]:
    """Collective. Refuses what the user has done to a split model that would make its ranks disagree."""
    _check_wrappers(engine)
    modules = list(engine.module().named_modules())
    adapters = [(path, module) for path, module in modules if isinstance(module, Adapter)]
    hooks = users_hooks(modules)
    own = (
        str(engine.module().dtype),
        any(module.training for _, module in modules),
        sum(has_dropout(module) for _, module in modules),
        fingerprint([(path, adapter.ds_settings()) for path, adapter in adapters]) if adapters else "",
        _checksum([weight for _, adapter in adapters for weight in adapter.ds_weights()]),
        fingerprint([(hook.path, hook.function) for hook in hooks]),
    )
    dtypes, training, dropouts, settings, checksums, hooked = zip(*engine.group.channel.share(own), strict=True)
    if len(set(dtypes)) > 1:
        raise DisagreementError(f"The ranks of a TP group have cast the model differently: {', '.join(dtypes)}.")
    if len(set(dropouts)) > 1:
        raise DisagreementError("Dropout is on for only some ranks of a TP group: call train() or eval() on all.")
    if len(set(settings)) > 1 or not math.isclose(min(checksums), max(checksums), rel_tol=1e-6):
        raise DisagreementError("The ranks of a TP group compute together, so they need the same adapters, set alike.")
    with looking_only(hooks if len(set(hooked)) > 1 else []):
        yield Mode(any(training), dropouts[0] > 0)


def _check_wrappers(engine: Engine) -> None:
    """Any other wrapper around a slice would compute as if its own weights were whole."""
    for path in engine.plan.roles:
        parent, _, name = path.rpartition(".")
        found: nn.Module | None = engine.modules[parent]._modules.get(name) if parent in engine.modules else None
        if parent in engine.modules and found is not engine.modules.get(path) and not isinstance(found, Adapter):
            raise UnsupportedError(f"{path} is split across ranks, so only LoRA can wrap it, and nothing replace it.")


@torch.no_grad()
def _checksum(weights: list[torch.Tensor]) -> float:
    norms = torch.stack(torch._foreach_norm(weights, 1, torch.float32)).double() if weights else torch.zeros(0)
    return norms.nan_to_num(0, 0).sum().item()
