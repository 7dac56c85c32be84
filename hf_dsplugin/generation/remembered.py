"""What a model remembers from one call to the next. A rank must not feel the calls that it ran for others."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

# Where images have shifted the positions, and a recurrent layer's state.
_STATE = ("rope_deltas", "conv1d_state", "recurrent_states")
_DYNAMIC_ROPE = ("inv_freq", "max_seq_len_cached")  # it stretches to the longest call so far


def _state_of(module: nn.Module) -> dict[str, Any]:
    is_dynamic = "dynamic" in str(vars(module).get("rope_type"))
    names = [name for name in (*vars(module), *module._buffers) if name.endswith(_STATE + _DYNAMIC_ROPE * is_dynamic)]
    return {name: getattr(module, name) for name in names}


class Remembered:
    def __init__(self, model: nn.Module, ranks: int) -> None:
        modules = model.modules() if ranks > 1 else ()
        self._states = weakref.WeakKeyDictionary({m: [state] * ranks for m in modules if (state := _state_of(m))})

    @contextlib.contextmanager
    def of(self, members: Sequence[int]) -> Iterator[None]:
        for module, states in self._states.items():
            for name in _state_of(module).keys() - states[members[0]].keys():
                delattr(module, name)
            for name, value in states[members[0]].items():
                setattr(module, name, value)
        yield
        for module, states in self._states.items():
            for member in members:
                states[member] = _state_of(module)
