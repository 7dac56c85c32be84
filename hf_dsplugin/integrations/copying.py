"""Copies and pickles of a model that is whole on this rank, as made for a reference or an average of weights."""

import copy
from typing import Any

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.sharding.layers import unmixed


class Copyable:
    def __copy__(self: Any) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """It opens as a stock model, since the engine belongs to this process."""
        if any(tensor.format for tensor in self.ds_engine.plan.tensors.values()):
            raise UnsupportedError("A quantized model can't be pickled: use save_pretrained.")
        state = {name: value for name, value in self.__getstate__().items() if name != "ds_engine"}
        return object.__new__, (unmixed(type(self)),), state

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        engine: Engine = self.ds_engine
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy({**vars(self), "ds_engine": None}, memo))
        twin.ds_engine = Engine(engine.number, twin, engine.plan, engine.group, engine.settings, None)
        return twin
