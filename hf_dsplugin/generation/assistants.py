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
    path = fast_path_of(assistant, engine)
    if reason := path.why_not(assistant):
        return f"for the assistant, {reason}"
    if own is None:  # not before: a plan that was made of an altered model would outlast the alteration
        _adopted[assistant] = path
    return None


def fast_path_of(assistant: Any, engine: Engine) -> FastPath:
    if own := getattr(assistant, "ds_engine", None):
        return own.fast_path
    if assistant in _adopted:
        return _adopted[assistant]
    world = join(engine.timeout)
    return FastPath(assistant, make_plan(assistant, {}), world.tp_group(Mesh.arrange(world.nodes, 1)), enabled=True)
