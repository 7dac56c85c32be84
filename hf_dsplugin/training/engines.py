"""Finds our models among a user's modules."""

import weakref

from torch import nn

from hf_dsplugin.generation.engine import Engine

sharded_engines: weakref.WeakSet[Engine] = weakref.WeakSet()  # of every living model that is split or paged


def engines_in(model: nn.Module) -> list[Engine]:
    """A model of the user's own, or PEFT's, may have ours among its parts."""
    return list(dict.fromkeys(vars(module)["ds_engine"] for module in model.modules() if "ds_engine" in vars(module)))


def is_sharded(model: nn.Module) -> bool:
    return any(engine in sharded_engines for engine in engines_in(model))
