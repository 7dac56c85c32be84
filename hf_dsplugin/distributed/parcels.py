"""Batches and results as bytes, for other ranks. Tensors, arrays and plain data travel; code never does."""

import io
from typing import Any

import numpy as np
import torch
from transformers import BatchEncoding, BatchFeature

from hf_dsplugin.errors import UnsupportedError

_NUMPY = [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.int8().__reduce__()[0]]
_PORTABLE: list[Any] = [bytes, BatchFeature, *_NUMPY, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}]


def pack(value: Any, what: str) -> bytes:
    is_encoding = isinstance(value, BatchEncoding)  # it also holds the tokenizer's own objects
    try:
        torch.save((dict(value) if is_encoding else value, is_encoding), buffer := io.BytesIO())
        buffer.seek(0)
        with torch.serialization.safe_globals(_PORTABLE):
            unsafe = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(buffer))
    except Exception as error:  # pickling runs the value's own code
        unsafe = str(error)
    if unsafe:
        raise UnsupportedError(f"{what} can't be sent to other ranks ({unsafe}): use tensors, arrays and plain data.")
    return buffer.getvalue()


def unpack(parcel: bytes, device: torch.device) -> Any:
    """Tensors that were on a GPU come out on `device`."""

    def place(storage: Any, origin: str) -> Any:
        return storage if origin == "cpu" else storage.to(device=device)

    with torch.serialization.safe_globals(_PORTABLE):
        value, is_encoding = torch.load(io.BytesIO(parcel), place, weights_only=True)
    return BatchEncoding(value) if is_encoding else value
