"""Tells, by value, whether ranks make the same request.

The pickle protocol walks the arguments, and its output goes into a hash; nothing is ever unpickled. What it can't
walk counts as different on each rank, which costs time but never a wrong answer.
"""

import hashlib
import pickle
import secrets
import threading
import types
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, MaxTimeCriteria, PreTrainedModel, PreTrainedTokenizerBase

_HOST_BYTES = 1 << 20  # larger tensors are summed where they are
_STATELESS = (type(threading.Lock()), type(threading.RLock()))


def fingerprint(value: Any, unknown: str | None = None) -> str:
    """`unknown` is for a value that can't be walked, in the place of a digest that no other rank has."""
    digest = hashlib.blake2b(digest_size=16)
    walker = _Walker(types.SimpleNamespace(write=digest.update))
    walker.fast = True  # no memo, so equal values give equal bytes whether or not they are one object
    try:
        walker.dump(value)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError):
        return secrets.token_hex(16) if unknown is None else unknown
    return digest.hexdigest()


class _Walker(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """A set's order differs between processes."""
        return sorted(map(fingerprint, value)) if type(value) in (set, frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        stand_in = _stand_in(value)
        return NotImplemented if stand_in is None else (tuple, (stand_in,))


def _stand_in(value: Any) -> tuple[Any, ...] | None:
    """What identifies a value that pickle would refuse, or record by name alone."""
    if isinstance(value, Tensor):
        return str(value.dtype), tuple(value.shape), _checksum(value)
    if isinstance(value, type):
        return None if value is tuple else (value.__module__, value.__qualname__)
    if isinstance(value, types.FunctionType):
        code = value.__code__
        used = {name: value.__globals__.get(name) for name in code.co_names}
        data = {name: found for name, found in used.items() if not callable(found)}
        return code, value.__defaults__, value.__kwdefaults__, [c.cell_contents for c in value.__closure__ or ()], data
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.ModuleType):
        return (value.__name__,)
    if isinstance(value, PreTrainedModel):
        return type(value), value.name_or_path, value.generation_config
    if isinstance(value, GenerationConfig):  # it also keeps a `hash()`, which differs between processes
        return tuple(sorted((name, item) for name, item in vars(value).items() if name != "_original_object_hash"))
    if isinstance(value, PreTrainedTokenizerBase):
        return type(value), value.vocab_size
    if isinstance(value, MaxTimeCriteria):  # each rank started its clock at its own moment
        return type(value), value.max_time
    return (type(value),) if isinstance(value, _STATELESS) else None


def _checksum(tensor: Tensor) -> bytes | list[int]:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if len(data) <= _HOST_BYTES or len(data) % 2:
        return data.cpu().numpy().tobytes()
    weights = torch.arange(1, _HOST_BYTES + 1, device=data.device) * 0x2545F4914F6CDD1D  # wraps around, on purpose
    weights = (weights ^ (weights >> 29)) * 0x2545F4914F6CDD1D
    pieces = data.view(torch.int16).split(_HOST_BYTES)
    return torch.stack([(piece * weights[: len(piece)]).sum() for piece in pieces]).tolist()
