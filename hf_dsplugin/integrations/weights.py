"""Our loader in the place of Transformers': the same key names in, and the same report out."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils.loading_report import LoadStateDictInfo

from hf_dsplugin.checkpoint.loading import Loader
from hf_dsplugin.checkpoint.stored import Stored
from hf_dsplugin.errors import CheckpointError
from hf_dsplugin.sharding.plan import Plan

_QUANTIZATION_SUFFIX = re.compile(r"(?<=\.)(SCB|weight_format|weight\.(absmax|nested_\w+|quant_map|quant_state\.\w+))$")


def under_model_names(stored: Mapping[str, Stored], model: Any, plan: Plan, mapping: Any) -> dict[str, Stored]:
    renamings = [entry for entry in copy.deepcopy(mapping or []) if isinstance(entry, WeightRenaming)]
    renamed = {}
    for key in sorted(stored, key=dot_natural_key):
        suffix = _QUANTIZATION_SUFFIX.search(key)  # scales go wherever their weight goes
        weight = key[: suffix.start()] + "weight" if suffix else key
        name = rename_source_key(weight, renamings, [], model.base_model_prefix, plan.tensors)[0]
        name = weight if name not in plan.tensors and weight in plan.tensors else name
        renamed[name.removesuffix("weight") + suffix[0] if suffix else name] = stored[key]
    return renamed


def loading_report(model: Any, plan: Plan, loader: Loader, names: Mapping[str, Stored], options: Any) -> Any:
    """Stock initialises what is missing, with a warning. That suits a new task head, and nothing else."""
    found = set(loader.found)
    ties = model.all_tied_weights_keys
    supplied = found | {name for pair in ties.items() if found & set(pair) for name in pair}
    backbone = f"{model.base_model_prefix}." if model.base_model is not model else ""
    for name, tensor in plan.tensors.items():
        is_new_head = not name.startswith(backbone) and not tensor.shard.spans and not tensor.format
        if wrong := loader.mismatched.get(name):
            if not (is_new_head and options.ignore_mismatched_sizes):
                raise CheckpointError(
                    f"{wrong.name} in {wrong.path} has the shape {wrong.shape}; the model needs {tensor.shard.shape}."
                )
        elif name not in supplied and not is_new_head:
            raise CheckpointError(f"The checkpoint of {options.pretrained_model_name_or_path} lacks {name}.")
    return LoadStateDictInfo(
        missing_keys=plan.tensors.keys() - found - loader.mismatched.keys(),
        unexpected_keys=names.keys() - loader.used,
        mismatched_keys={
            (name, found.shape, plan.tensors[name].shard.shape) for name, found in loader.mismatched.items()
        },
        error_msgs=[],
        conversion_errors={},
        skipped_pp_keys=set(),
    )
