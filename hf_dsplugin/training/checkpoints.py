"""Weights and optimizer state as whole tensors in safetensors files, so that any layout can take up any other's.

Everything here is collective, inside a call of every group. Rank 0 writes, and each rank reads for itself.
"""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn, optim

from hf_dsplugin.checkpoint.stored import Stored, list_tensors
from hf_dsplugin.errors import CheckpointError, UnsupportedError
from hf_dsplugin.training.optimizers import is_per_element
from hf_dsplugin.training.placement import Placement, Placements, engines_in
from hf_dsplugin.zero3.weights import PagedWeight

VERSION = 1  # of an optimizer's folder
FILE_BYTES = 2 << 30  # what rank 0 keeps on the host at a time
_DESCRIPTION = "optimizer.json"
_TENSOR = "$tensor"


def write_tensors(tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str, writes: bool, limit: int) -> None:
    """In Transformers' layout: one file, or several and an index. The old files stay until the new ones are whole."""
    if not writes:
        for _ in tensors:
            pass
        return
    folder.mkdir(parents=True, exist_ok=True)
    drafts: dict[Path, list[str]] = {}
    total = 0
    for bundle in _bundles(tensors, limit):
        save_file(bundle, draft := folder / f".{stem}-{len(drafts)}.draft", {"format": "pt"})
        drafts[draft] = list(bundle)
        total += sum(tensor.nbytes for tensor in bundle.values())
        bundle.clear()
    for stale in (*folder.glob(f"{stem}.safetensors*"), *folder.glob(f"{stem}-*-of-*.safetensors")):
        stale.unlink()
    files: dict[str, str] = {}
    for number, (draft, names) in enumerate(drafts.items(), 1):
        part = f"-{number:05}-of-{len(drafts):05}" if len(drafts) > 1 else ""
        files |= dict.fromkeys(names, draft.rename(folder / f"{stem}{part}.safetensors").name)
    if len(drafts) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _bundles(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    bundle: dict[str, Tensor] = {}
    nbytes = 0
    for name, tensor in tensors:
        if bundle and nbytes + tensor.nbytes > limit:
            yield bundle
            bundle, nbytes = {}, 0
        bundle[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        nbytes += tensor.nbytes
    yield bundle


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


def whole_tensors(model: nn.Module, with_ties: bool) -> Iterator[tuple[str, Tensor]]:
    if any(tensor.format for engine in engines_in(model) for tensor in engine.plan.tensors.values()):
        raise UnsupportedError("A sharded, quantized model is saved by its own save_pretrained, or as a PEFT adapter.")
    placements, seen = Placements(), set()
    for name, tensor in named_tensors(model).items():
        if with_ties or id(tensor) not in seen:
            yield name, whole_value(placements[tensor])
        seen.add(id(tensor))


def whole_value(placement: Placement) -> Tensor:
    weight = placement.parameter
    return placement.join(weight.fetch() if isinstance(weight, PagedWeight) else weight.detach())


@torch.no_grad()
def restore_weights(model: nn.Module, stored: Mapping[str, Stored], source: Path) -> None:
    """Changes nothing unless the checkpoint suits the model. Weights that can't have changed are not read."""
    placements, tensors = Placements(), named_tensors(model)
    quantized = {id(engine.modules.get(name.rpartition(".")[0])) for engine in engines_in(model)
                 for name, tensor in engine.plan.tensors.items() if tensor.format}  # fmt: skip
    found: dict[int, tuple[Placement, Stored]] = {}
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        is_fixed = id(model.get_submodule(path)) in quantized and attribute != "bias"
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
    tensors: dict[str, tuple[Tensor, Placement | None]] = {}

    def describe(value: Any, path: str, placement: Placement | None) -> Any:
        if isinstance(value, dict):
            return {key: describe(item, f"{path}.{key}", placement) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        is_sharded = placement and is_per_element(path.rpartition(".")[2], value, placement.held)
        tensors[path] = value, placement if is_sharded else None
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
    whole = ((name, placement.whole(value) if placement else value) for name, (value, placement) in tensors.items())
    write_tensors(whole, draft, "state", writes, FILE_BYTES)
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
