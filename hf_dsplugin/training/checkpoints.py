"""Weights and optimizer state as whole tensors in safetensors files, so that any layout can take up any other's.

Everything here is collective, inside a call of every group. Rank 0 writes, and each rank reads for itself.
"""

import contextlib
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim

from hf_dsplugin.checkpoint.replacing import replacing
from hf_dsplugin.checkpoint.stored import Stored, list_tensors
from hf_dsplugin.checkpoint.writing import write_safetensors
from hf_dsplugin.errors import CheckpointError, UnsupportedError
from hf_dsplugin.quantization.four_bit import FourBitLinear
from hf_dsplugin.quantization.int8 import Int8Linear
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor, full_tensor
from hf_dsplugin.training.optimizers import is_per_element, parameters_of

VERSION = 1  # of an optimizer's folder
_DESCRIPTION = "optimizer.json"
_TENSOR = "$tensor"
_QUANTIZED = Int8Linear | FourBitLinear


def _write(tensors: Mapping[str, Tensor], path: Path | None) -> None:
    """One whole tensor at a time. Without a path, only joins in."""
    wholes = ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())
    if path is None:
        for _ in wholes:
            pass
        return
    layout = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}
    write_safetensors({path: layout}, wholes)


def find_tensors(folder: Path, stem: str) -> dict[str, Stored]:
    if (single := folder / f"{stem}.safetensors").exists():
        return list_tensors([str(single)])
    files = _read_json(folder / f"{stem}.safetensors.index.json").get("weight_map", {}).values()
    return list_tensors(str(folder / Path(name).name) for name in sorted(set(files)))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"Can't read {path}: {error}") from None


def save_module(model: nn.Module, folder: Path, writes: bool) -> None:
    """For a module of the user's own: its `state_dict` as `model.safetensors`, with a tied tensor under one name."""
    if any(isinstance(module, _QUANTIZED) for module in model.modules()):
        raise UnsupportedError("A quantized model is saved by its own save_pretrained, or as a PEFT adapter.")
    state = model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    with replacing(folder, None) if writes else contextlib.nullcontext() as draft:
        _write({name: state[name] for name in reversed(first_names.values())}, draft and draft / "model.safetensors")


@torch.no_grad()
def restore_weights(model: nn.Module, stored: Mapping[str, Stored], source: Path) -> None:
    """Changes nothing unless the checkpoint suits the model. Quantized weights can't have changed, and are not read."""
    tensors = model.state_dict(keep_vars=True)
    quantized = tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, _QUANTIZED))
    found: dict[int, tuple[Tensor, Stored]] = {}
    for name, tensor in tensors.items():
        if name in stored and (name.endswith(".bias") or not name.startswith(quantized)):
            _check_shape(stored[name].shape, tensor.shape, f"{name} in {source}")
            found[id(tensor)] = tensor, stored[name]
    if missing := [name for name, tensor in tensors.items() if tensor.requires_grad and id(tensor) not in found]:
        raise CheckpointError(f"The checkpoint in {source} lacks {missing[0]}.")
    for tensor, saved in found.values():
        tensor.copy_(saved.read_whole())


def _check_shape(saved: Iterable[int], needed: Iterable[int], what: str) -> None:
    if tuple(saved) != tuple(needed):
        raise CheckpointError(f"{what} has the shape {tuple(saved)}; the model needs {tuple(needed)}.")


def save_optimizer(optimizer: optim.Optimizer, folder: Path, writes: bool) -> None:
    own, tensors = optimizer.state_dict(), {}

    def describe(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: describe(item, f"{path}.{key}") for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        tensors[path] = value
        return {_TENSOR: path}

    description = {
        "version": VERSION,
        "shapes": [parameter.shape for parameter in parameters_of(optimizer)],
        "param_groups": [describe(group, f"group{index}") for index, group in enumerate(own["param_groups"])],
        "state": {index: describe(state, str(index)) for index, state in sorted(own["state"].items())},
    }
    try:
        text = json.dumps(description)
    except TypeError as error:
        raise UnsupportedError(f"This optimizer's state is more than tensors and plain data: {error}.") from None
    draft = folder.with_name(f".{folder.name}.draft")
    if writes:
        draft.mkdir(parents=True, exist_ok=True)
    _write(tensors, draft / "state.safetensors" if writes else None)
    if writes:
        (draft / _DESCRIPTION).write_text(text)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)


def load_optimizer(optimizer: optim.Optimizer, source: Path) -> None:
    """From our folder, or from the file that one stock process wrote."""
    parameters, stored = parameters_of(optimizer), {}
    if source.is_dir():
        saved = _read_json(source / _DESCRIPTION)
        if (version := saved.get("version")) != VERSION:
            raise CheckpointError(f"{source} is in format {version!r}, and this hf_dsplugin reads format {VERSION}.")
        if missing := {"shapes", "param_groups", "state"} - saved.keys():
            raise CheckpointError(f"{source / _DESCRIPTION} lacks {', '.join(sorted(missing))}.")
        stored = find_tensors(source, "state")
    else:
        saved = torch.load(source, map_location="cpu", weights_only=True, mmap=True)
    sizes, needed = (
        [len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)
    )
    if sizes != needed:
        raise CheckpointError(f"{source} is for groups of {sizes} parameters, but this optimizer's have {needed}.")
    for index, shape in enumerate(saved.get("shapes", ())):
        _check_shape(shape, parameters[index].shape, f"Parameter {index} of {source}")

    def restore(key: str, value: Any, parameter: Tensor | None) -> Any:
        if isinstance(value, dict) and _TENSOR not in value:
            return {name: restore(name, item, parameter) for name, item in value.items()}
        if isinstance(value, dict):
            if value[_TENSOR] not in stored:
                raise CheckpointError(f"{source} lacks the tensor {value[_TENSOR]}.")
            value = stored[value[_TENSOR]].read_whole()
        if parameter is not None and is_per_element(key, value, parameter.shape):
            is_sharded = isinstance(parameter, ShardedTensor)
            return parameter.from_whole(value) if is_sharded else value.to(parameter.device, copy=True)  # type: ignore[attr-defined]
        return value

    groups = [
        {
            key: tuple(value) if isinstance(current.get(key), tuple) else value
            for key, value in restore("", group, None).items()
        }
        for group, current in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    state = {int(index): restore("", values, parameters[int(index)]) for index, values in saved["state"].items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups})
