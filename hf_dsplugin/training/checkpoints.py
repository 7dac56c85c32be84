"""Weights and optimizer state as whole tensors in safetensors files, so that any layout can take up any other's.

Everything here is collective, inside a call of every group. Rank 0 writes, and each rank reads for itself.
"""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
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
from hf_dsplugin.training.optimizers import is_per_element
from hf_dsplugin.training.placement import Placement, Placements
from hf_dsplugin.zero3.weights import PagedWeight, values_of

VERSION = 1  # of an optimizer's folder
_DESCRIPTION = "optimizer.json"
_TENSOR = "$tensor"


def _write(tensors: Mapping[str, tuple[Sequence[int], Tensor, Callable[[], Tensor]]], path: Path | None) -> None:
    """Each tensor comes with its whole shape, and the collective that makes it whole. Without a path, only joins in."""
    wholes = ((name, whole()) for name, (_, _, whole) in tensors.items())
    if path is None:
        for _ in wholes:
            pass
        return
    layout = {name: torch.empty(shape, dtype=own.dtype, device="meta") for name, (shape, own, _) in tensors.items()}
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


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What a `state_dict` has, as the model holds it."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def placed_tensors(model: nn.Module) -> dict[str, Placement]:
    if _quantized_layers(model):
        raise UnsupportedError("A quantized model is saved by its own save_pretrained, or as a PEFT adapter.")
    placements = Placements()
    return {name: placements[tensor] for name, tensor in named_tensors(model).items()}


def _quantized_layers(model: nn.Module) -> set[nn.Module]:
    return {module for module in model.modules() if isinstance(module, Int8Linear | FourBitLinear)}


def save_module(model: nn.Module, folder: Path, writes: bool) -> None:
    """For a module of the user's own: its `state_dict` as `model.safetensors`, with a tied tensor under one name."""
    placed = placed_tensors(model)
    first_names = {id(placement.parameter): name for name, placement in reversed(placed.items())}
    tensors = {
        name: (placement.shard.shape, placement.parameter, partial(whole_value, placement))
        for name, placement in placed.items()
        if first_names[id(placement.parameter)] == name
    }
    with replacing(folder, None) if writes else contextlib.nullcontext() as draft:
        _write(tensors, draft and draft / "model.safetensors")


def whole_value(placement: Placement) -> Tensor:
    return placement.join(values_of(placement.parameter))


@torch.no_grad()
def restore_weights(model: nn.Module, stored: Mapping[str, Stored], source: Path) -> None:
    """Changes nothing unless the checkpoint suits the model. Weights that can't have changed are not read."""
    placements, tensors, quantized = Placements(), named_tensors(model), _quantized_layers(model)
    found: dict[int, tuple[Placement, Stored]] = {}
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        is_fixed = model.get_submodule(path) in quantized and attribute != "bias"
        if name in stored and not is_fixed and not (isinstance(tensor, PagedWeight) and tensor.rests_on_disk):
            _check_shape(stored[name].shape, placements[tensor].shard.shape, f"{name} in {source}")
            found[id(tensor)] = placements[tensor], stored[name]
    if missing := [name for name, tensor in tensors.items() if tensor.requires_grad and id(tensor) not in found]:
        raise CheckpointError(f"The checkpoint in {source} lacks {missing[0]}.")
    for placement, saved in found.values():
        placement.held.copy_(placement.cut(saved.read_whole()))


def _check_shape(saved: Iterable[int], needed: Iterable[int], what: str) -> None:
    if tuple(saved) != tuple(needed):
        raise CheckpointError(f"{what} has the shape {tuple(saved)}; the model needs {tuple(needed)}.")


def _placed(optimizer: optim.Optimizer) -> list[Placement]:
    """In the order by which PyTorch numbers an optimizer's parameters, which no layout changes."""
    placements = Placements()
    return [placements[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def save_optimizer(optimizer: optim.Optimizer, folder: Path, writes: bool) -> None:
    placed, own = _placed(optimizer), optimizer.state_dict()
    tensors: dict[str, Any] = {}

    def describe(value: Any, path: str, placement: Placement | None) -> Any:
        if isinstance(value, dict):
            return {key: describe(item, f"{path}.{key}", placement) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        if placement and is_per_element(path.rpartition(".")[2], value, placement.held):
            tensors[path] = placement.shard.shape, value, partial(placement.whole, value)
        else:
            tensors[path] = value.shape, value, value.detach
        return {_TENSOR: path}

    description = {
        "version": VERSION,
        "shapes": [placement.shard.shape for placement in placed],
        "param_groups": [describe(group, f"group{index}", None) for index, group in enumerate(own["param_groups"])],
        "state": {index: describe(state, str(index), placed[index]) for index, state in sorted(own["state"].items())},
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
    placed, stored = _placed(optimizer), {}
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
        _check_shape(shape, placed[index].shard.shape, f"Parameter {index} of {source}")

    def restore(key: str, value: Any, placement: Placement | None) -> Any:
        if isinstance(value, dict) and _TENSOR not in value:
            return {name: restore(name, item, placement) for name, item in value.items()}
        if isinstance(value, dict):
            if value[_TENSOR] not in stored:
                raise CheckpointError(f"{source} lacks the tensor {value[_TENSOR]}.")
            value = stored[value[_TENSOR]].read_whole()
        if placement and is_per_element(key, value, torch.Size(placement.shard.shape)):
            return placement.cut(value).to(placement.held.device, copy=True, memory_format=torch.contiguous_format)
        return value

    groups = [
        {
            key: tuple(value) if isinstance(current.get(key), tuple) else value
            for key, value in restore("", group, None).items()
        }
        for group, current in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    state = {int(index): restore("", values, placed[int(index)]) for index, values in saved["state"].items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups})
