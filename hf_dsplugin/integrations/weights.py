"""Our loader in the place of Transformers': the same key names and conversions in, and the same report out."""

import copy
import re
import threading
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Any

from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.utils.loading_report import LoadStateDictInfo

from hf_dsplugin.checkpoint.sources import Sources
from hf_dsplugin.checkpoint.stored import Stored
from hf_dsplugin.errors import CheckpointError
from hf_dsplugin.sharding.plan import Plan, TensorPlan

_EXPERT = re.compile(r"(.*\.)(\d+)(\..*)")  # by the last number in its name
_QUANTIZATION_SUFFIX = re.compile(r"(?<=\.)(SCB|weight_format|weight\.(absmax|nested_\w+|quant_map|quant_state\.\w+))$")


def apply_dtype_plan(model: Any, dtype_plan: Mapping[str, Any]) -> None:
    """Gives the empty model's parameters the dtypes that they will be loaded in."""
    for name, parameter in model.named_parameters() if dtype_plan else ():
        for pattern, dtype in dtype_plan.items():
            if re.search(pattern.replace("*", ".*"), name) and parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)


def under_model_names(stored: Mapping[str, Stored], model: Any, plan: Plan, mapping: Any) -> dict[str, Stored]:
    transforms = copy.deepcopy(mapping or [])
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    conversions = _Conversions(model, plan, converters)
    renamed: dict[str, Stored] = {}
    for key in sorted(stored, key=dot_natural_key):
        suffix = _QUANTIZATION_SUFFIX.search(key)  # scales go wherever their weight goes
        weight = key[: suffix.start()] + "weight" if suffix else key
        name, pattern = rename_source_key(weight, renamings, converters, model.base_model_prefix, plan.tensors)
        if name not in plan.tensors and weight in plan.tensors:
            name, pattern = weight, None
        if pattern and name in plan.tensors:
            if suffix:
                raise CheckpointError(f"{key} is quantized, in a layout that the model first has to convert.")
            conversions.add(name, pattern, stored[key])
        else:
            renamed[name.removesuffix("weight") + suffix[0] if suffix else name] = stored[key]
    model._weight_conversions = [step for step in transforms if step.was_used()]  # saving undoes them
    return renamed | conversions.results()


class _Conversions:
    """Tensors that Transformers builds out of others, one at a time and whole, when they are read."""

    def __init__(self, model: Any, plan: Plan, converters: list[Any]) -> None:
        self._model, self._plan = model, plan
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self._inputs: dict[str, list[tuple[str, Stored]]] = {}
        self._lock = threading.Lock()
        self._convert = lru_cache(maxsize=2)(self._convert_once)

    def add(self, first_name: str, pattern: str, source: Stored) -> None:
        self._inputs.setdefault(first_name, []).append((pattern, source))

    def results(self) -> dict[str, Stored]:
        results = {}
        for first_name, inputs in self._inputs.items():
            pattern, source = inputs[0]
            converter, planned = self._converters[pattern], self._plan.tensors
            if stack := _as_stack(converter, inputs, planned[first_name].shard.shape):
                results[first_name] = stack
                continue
            targets = converter.target_patterns
            for name in {first_name.replace(targets[0], target) for target in targets} & planned.keys():
                get = partial(self._get, first_name, name)
                results[name] = replace(source, dtype=planned[name].dtype, shape=planned[name].shard.shape, source=get)
        return results

    def _get(self, first_name: str, name: str) -> Tensor:
        with self._lock:
            return self._convert(first_name)[name]

    def _convert_once(self, first_name: str) -> dict[str, Tensor]:
        inputs = self._inputs[first_name]
        converter = copy.deepcopy(self._converters[inputs[0][0]])
        for pattern, source in inputs:
            converter.add_tensor(first_name, source.name, pattern, source.read_whole)
        converted = {}
        for name, value in converter.convert(first_name, model=self._model, config=self._model.config).items():
            value, planned = value[0] if isinstance(value, list) else value, self._plan.tensors.get(name)
            if planned and value.shape != planned.shard.shape:
                raise CheckpointError(
                    f"{name} has the shape {tuple(value.shape)}; the model needs {planned.shard.shape}."
                )
            converted[name] = value.to(planned.dtype if planned else None).contiguous()
        return converted


def _as_stack(converter: Any, inputs: list[tuple[str, Stored]], shape: tuple[int, ...]) -> Stored | None:
    """Stacking experts, each with its gate above its up, only lays matrices end to end, so slices can be read."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]) or len(shape) != 3:
        return None
    numbered = [(pattern, source, _EXPERT.fullmatch(source.name)) for pattern, source in inputs]
    first, patterns = inputs[0][1], converter.source_patterns
    if not all(match and source.dtype == first.dtype for _, source, match in numbered):
        return None
    names = {pattern: match for pattern, _, match in numbered if match}
    found = {(pattern, int(match[2])): source for pattern, source, match in numbered if match}
    pieces, expected = [], (shape[1] // len(patterns), shape[2])
    for expert, pattern in product(range(shape[0]), patterns):
        if (piece := found.pop((pattern, expert), None)) is None:
            like = names.get(pattern)
            name = f"{like[1]}{expert}{like[3]}" if like else f"{pattern} beside {first.name}"
            raise CheckpointError(f"The checkpoint in {first.path.parent} lacks {name}.")
        if piece.shape != expected:
            raise _wrong_shape(piece, expected)
        pieces.append(piece)
    if extra := next(iter(found.values()), None):
        raise CheckpointError(f"{extra.path} has {extra.name}, but the model has only {shape[0]} experts.")
    return replace(first, shape=shape, source=tuple(pieces))


def _wrong_shape(stored: Stored, needed: tuple[int, ...]) -> CheckpointError:
    return CheckpointError(f"{stored.name} in {stored.path} has the shape {stored.shape}; the model needs {needed}.")


def may_be_new(model: Any, tensor: TensorPlan) -> bool:
    """Stock initialises what is missing, with a warning. That suits a new task head, and nothing else."""
    optional = [r"pooler\.", *(model._keys_to_ignore_on_load_missing or ())]
    if not tensor.parameter_of or any(re.search(pattern, tensor.name) for pattern in optional):
        return True
    if model.base_model is model or tensor.name.startswith(f"{model.base_model_prefix}."):
        return False
    if not model.can_generate():
        return True
    is_head = model.get_submodule(tensor.name.rpartition(".")[0]) is model.get_output_embeddings()
    return not (is_head and tensor.name.endswith("weight")) and not tensor.parameter_of.rpartition(".")[2].isdigit()


def mark_loaded(model: Any, names: Collection[str]) -> None:
    """Keeps stock's initialisation off them. Some families get past a tensor's mark by writing to its rows."""
    for name in names:
        model.get_parameter_or_buffer(name)._is_hf_initialized = True
    for path, module in model.named_modules():
        own = [
            f"{path}.{name}" for name in (*module._parameters, *module._buffers) if getattr(module, name) is not None
        ]
        if (
            own
            and not module._modules
            and all(name in names or model.all_tied_weights_keys.get(name) in names for name in own)
        ):
            module._is_hf_initialized = True


def loading_report(model: Any, plan: Plan, sources: Sources, options: Any) -> Any:
    found = set(sources.found)
    ties = model.all_tied_weights_keys
    for _ in range(2):  # from a target to its source, and on to the source's other targets
        found |= {name for pair in ties.items() if found & set(pair) for name in pair}
    for name, tensor in plan.tensors.items():
        is_new = name not in sources.found and not tensor.format and may_be_new(model, tensor)
        if wrong := sources.mismatched.get(name):
            if not (is_new and options.ignore_mismatched_sizes):
                raise _wrong_shape(wrong, tensor.shard.shape)
        elif name not in found and not is_new:
            raise CheckpointError(f"The checkpoint of {options.pretrained_model_name_or_path} lacks {name}.")
    return LoadStateDictInfo(
        missing_keys=plan.tensors.keys() - sources.found.keys() - sources.mismatched.keys(),
        unexpected_keys=sources.unused,
        mismatched_keys={
            (name, wrong.shape, plan.tensors[name].shard.shape) for name, wrong in sources.mismatched.items()
        },
        error_msgs=[],
        conversion_errors={},
        skipped_pp_keys=set(),
    )
