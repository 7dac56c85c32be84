"""Our loader in the place of Transformers': the same key names and conversions in, and the same report out."""

import copy
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils.loading_report import LoadStateDictInfo

from hf_dsplugin.checkpoint.sources import Sources
from hf_dsplugin.checkpoint.stored import Stored
from hf_dsplugin.errors import CheckpointError
from hf_dsplugin.sharding.plan import Plan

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
            renamed |= conversions.add(name, pattern, stored[key])
        else:
            renamed[name.removesuffix("weight") + suffix[0] if suffix else name] = stored[key]
    return renamed


class _Conversions:
    """Tensors that Transformers builds out of others, such as stacked experts: one at a time, when they are read."""

    def __init__(self, model: Any, plan: Plan, converters: list[Any]) -> None:
        self._model, self._plan = model, plan
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self._inputs: dict[str, list[tuple[str, Stored]]] = {}
        self._lock = threading.Lock()
        self._convert = lru_cache(maxsize=2)(self._convert_once)

    def add(self, first_name: str, pattern: str, source: Stored) -> dict[str, Stored]:
        self._inputs.setdefault(first_name, []).append((pattern, source))
        targets = self._converters[pattern].target_patterns
        names = [first_name.replace(targets[0], target) for target in targets]
        planned = [self._plan.tensors[name] for name in names if name in self._plan.tensors]
        return {
            t.name: replace(source, dtype=t.dtype, shape=t.shard.shape, source=partial(self._get, first_name, t.name))
            for t in planned
        }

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


def loading_report(model: Any, plan: Plan, sources: Sources, options: Any) -> Any:
    """Stock initialises what is missing, with a warning. That suits a new task head, and nothing else."""
    found = set(sources.found)
    ties = model.all_tied_weights_keys
    for _ in range(2):  # from a target to its source, and on to the source's other targets
        found |= {name for pair in ties.items() if found & set(pair) for name in pair}
    backbone = f"{model.base_model_prefix}." if model.base_model is not model else ""
    optional = [r"pooler\.", *(model._keys_to_ignore_on_load_missing or ())]
    for name, tensor in plan.tensors.items():
        is_new = not name.startswith(backbone) or not tensor.parameter_of or any(re.search(p, name) for p in optional)
        is_new = is_new and not tensor.shard.spans and not tensor.format
        if wrong := sources.mismatched.get(name):
            if not (is_new and options.ignore_mismatched_sizes):
                raise CheckpointError(
                    f"{wrong.name} in {wrong.path} has the shape {wrong.shape}; the model needs {tensor.shard.shape}."
                )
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
