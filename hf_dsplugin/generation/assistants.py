"""The fast path of an `assistant_model`, whether or not the plugin loaded it."""

import weakref
from typing import Any

from hf_dsplugin.distributed.mesh import Mesh
from hf_dsplugin.distributed.world import join
from hf_dsplugin.fast.path import FastPath
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.sharding.architectures import family_of
from hf_dsplugin.sharding.plan import make_plan
from hf_dsplugin.sharding.traits import FUSED

_adopted: weakref.WeakKeyDictionary[Any, FastPath] = weakref.WeakKeyDictionary()


def why_not_assistant(assistant: Any, engine: Engine) -> str | None:
    own = getattr(assistant, "ds_engine", None)
    if family_of(type(assistant)) not in FUSED or (own is None and getattr(assistant, "is_quantized", False)):
        return f"the fused decoder does not cover the assistant, a {type(assistant).__name__}"
    if own and (own is engine or own.pager or (own.group.size > 1 and own.group is not engine.group)):
        return "the assistant is the model itself, is paged, or is split over other ranks"
    reason = fast_path_of(assistant, engine).why_not(assistant)
    return reason and f"for the assistant, {reason}"


def fast_path_of(assistant: Any, engine: Engine) -> FastPath:
    if own := getattr(assistant, "ds_engine", None):
        return own.fast_path
    if assistant not in _adopted:
        world = join(engine.timeout)
        alone = world.tp_group(Mesh.arrange(world.nodes, 1))
        _adopted[assistant] = FastPath(assistant, make_plan(assistant, {}), alone, enabled=True)
    return _adopted[assistant]
