"""`copy.deepcopy` of a model that is whole on this rank, as made for a reference or an average of weights."""

import copy
from typing import Any

from hf_dsplugin.generation.engine import Engine


class Copyable:
    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        engine: Engine = self.ds_engine
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy({**vars(self), "ds_engine": None}, memo))
        twin.ds_engine = Engine(engine.number, twin, engine.plan, engine.group, engine.settings, None)
        return twin
