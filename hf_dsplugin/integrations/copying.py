"""Copies and pickles of a model, as made for a reference or an average of weights. A copy keeps the layout."""

import copy
import operator
from dataclasses import dataclass
from typing import Any

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.service import service_of
from hf_dsplugin.integrations.autograd import watch_training
from hf_dsplugin.sharding.mixins import copying_model, shallow_copy, stock_state, unmixed
from hf_dsplugin.training.engines import sharded_engines


def attach(model: Any, engine: Engine) -> None:
    """Makes the model known to its group, and to the code that looks for sharded ones."""
    model.ds_engine = service_of(engine.group).engines[engine.number] = engine
    if engine.group.size > 1 or engine.pager:
        sharded_engines.add(engine)
        watch_training()


class Copyable:
    """Neither kind of copy needs traffic. Ranks that make the same copies give them the same numbers."""

    def __copy__(self: Any) -> Any:
        twin, engine = shallow_copy(self), self.ds_engine
        _start(object.__new__(Engine), engine, _next_number(engine), twin, dict(engine.modules), engine.pager)
        return twin

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """For `deepcopy` too. A wrapper such as PEFT's would hand on a `__deepcopy__`, and be left out of the copy."""
        return object.__new__, (_Class(type(self)),), _State(self)


@dataclass
class _Class:
    kind: type

    def __deepcopy__(self, memo: dict[int, Any]) -> type:
        return self.kind

    def __reduce__(self) -> Any:
        """A pickle opens as a stock model, since the engine belongs to this process."""
        return operator.getitem, ([unmixed(self.kind)], 0)


@dataclass
class _State:
    model: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        engine: Engine = self.model.ds_engine
        number, twin = _next_number(engine), memo[id(self.model)]
        memo[id(engine)], memo[id(engine.group)] = object.__new__(Engine), engine.group
        if engine.pager:
            memo[id(engine.pager)] = engine.pager.copy(number)
        token = copying_model.set(True)
        try:
            vars(twin).update(copy.deepcopy(self.model.__getstate__(), memo))
        finally:
            copying_model.reset(token)
        modules = {path: memo[id(module)] for path, module in engine.modules.items() if id(module) in memo}
        _start(memo[id(engine)], engine, number, twin, modules, memo.get(id(engine.pager)))
        return {}

    def __reduce__(self) -> Any:
        if any(tensor.format for tensor in self.model.ds_engine.plan.tensors.values()):
            raise UnsupportedError("A quantized model can't be pickled: use save_pretrained.")
        return dict, (stock_state(self.model),)


def _next_number(engine: Engine) -> int:
    engine.copies += 1
    return hash((engine.number, engine.copies))


def _start(new: Engine, original: Engine, number: int, twin: Any, modules: dict[str, Any], pager: Any) -> None:
    Engine.__init__(new, number, twin, original.plan, original.group, original.settings, pager)
    new.modules.update(modules | {"": twin})  # under an adapter, the plan's paths are no longer the model's
    new.folders = original.folders
    attach(twin, new)
