"""What a user may have done to a split model since it was loaded."""

import contextlib
from typing import Any

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.hooks import guarding_hooks


def vetted(engine: Engine) -> contextlib.AbstractContextManager[None]:
    """Collective. Refuses what the user has done to a split model that would make its ranks disagree."""
    for path in engine.plan.roles:  # an adapter around a slice would compute as if its own weights were whole
        parent, _, name = path.rpartition(".")
        if parent in engine.modules and engine.modules[parent]._modules.get(name) is not engine.modules.get(path):
            raise UnsupportedError(f"{path} is split across ranks, so it can't be wrapped or replaced, as by LoRA.")
    modules = list(engine.modules.items())
    if _has_dropout(engine.module().config) and any(module.training for _, module in modules):
        raise UnsupportedError("Dropout would differ between the ranks that split this model: call model.eval().")
    return guarding_hooks(modules, engine.group)


def _has_dropout(config: Any) -> bool:
    return any(value for key, value in vars(config).items() if key.endswith(("dropout", "drop")))
