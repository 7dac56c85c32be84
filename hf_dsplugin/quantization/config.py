"""From a `BitsAndBytesConfig` to the format of each weight, and to the layers that compute on it."""

import math
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from hf_dsplugin.errors import SettingError, UnsupportedError
from hf_dsplugin.quantization.four_bit import BLOCK, FourBit, FourBitLinear
from hf_dsplugin.quantization.int8 import Int8, Int8Linear
from hf_dsplugin.sharding.mixins import mix_in
from hf_dsplugin.sharding.plan import Format, Plan


def named_config(name: str | None, compute_dtype: torch.dtype | None = None) -> BitsAndBytesConfig | None:
    """What `quantization=int8`, `nf4` or `fp4` stands for."""
    if name in (None, "int8"):
        return BitsAndBytesConfig(load_in_8bit=True) if name else None
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=name, bnb_4bit_compute_dtype=compute_dtype)


def resolve_config(config: PreTrainedConfig, argument: Any, setting: str | None) -> BitsAndBytesConfig | None:
    """The one quantization that the model's config, the argument and the plugin's setting ask for."""
    text_config = config.get_text_config(decoder=True)
    own = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
    asked = {
        "the model's config": _parse(own),
        "quantization_config": _parse(argument),
        "the plugin": named_config(setting, config.dtype),
    }
    methods = {source: _method(found) for source, found in asked.items() if found is not None}
    if len(set(methods.values())) > 1:
        conflict = " but ".join(f"{source} asks for {method}" for source, method in methods.items())
        raise SettingError(f"Conflicting quantization: {conflict}.")
    saved, passed, _ = asked.values()
    if saved and passed:
        for name, value in passed.to_diff_dict().items():
            if value != saved.to_dict()[name]:
                raise SettingError(f"quantization_config sets {name}={value!r}, but the model's config decides it.")
    elif passed and passed.load_in_4bit and passed.bnb_4bit_quant_storage != torch.uint8:
        raise UnsupportedError("bnb_4bit_quant_storage is not supported: 4-bit weights are stored as uint8.")
    return next((found for found in asked.values() if found is not None), None)


def _method(config: BitsAndBytesConfig) -> str:
    return "int8" if config.load_in_8bit else config.bnb_4bit_quant_type


def _parse(config: Any) -> BitsAndBytesConfig | None:
    if config is None:
        return None
    values = config if isinstance(config, dict) else config.to_dict()
    method = values.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise UnsupportedError(
            f"Quantization method {getattr(method, 'value', method)!r} is not supported: only bitsandbytes' "
            "load_in_8bit and load_in_4bit are."
        )
    parsed = BitsAndBytesConfig.from_dict(values)
    if not (parsed.load_in_8bit or parsed.load_in_4bit):
        raise SettingError("The BitsAndBytesConfig sets neither load_in_8bit nor load_in_4bit.")
    if parsed.load_in_8bit and parsed.llm_int8_has_fp16_weight:
        raise UnsupportedError("llm_int8_has_fp16_weight is not supported: it keeps 16-bit weights for training.")
    if parsed.load_in_4bit and parsed.bnb_4bit_quant_type not in ("nf4", "fp4"):
        raise SettingError(f"bnb_4bit_quant_type must be 'nf4' or 'fp4', not {parsed.bnb_4bit_quant_type!r}.")
    return parsed


def weight_formats(model: PreTrainedModel, config: BitsAndBytesConfig | None) -> dict[str, Format]:
    """The weights that Transformers would quantize, by name."""
    if config is None:
        return {}
    skipped = HfQuantizer.get_modules_to_not_convert(model, config.llm_int8_skip_modules, model._keep_in_fp32_modules)
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    format = (
        Int8()
        if config.load_in_8bit
        else FourBit(config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant, config.bnb_4bit_compute_dtype)
    )
    formats: dict[str, Format] = {}
    for name, module in model.named_modules():
        # A head that is tied to the embedding has no weight of its own to quantize.
        if _is_plain_linear(module) and should_convert_module(name, skipped) and f"{name}.weight" not in tied:
            formats[f"{name}.weight"] = format
    return formats


def without_modules(model: PreTrainedModel, config: BitsAndBytesConfig, names: list[str]) -> BitsAndBytesConfig:
    """The config that also skips these. Naming any replaces the default, so that is spelt out."""
    skipped = HfQuantizer.get_modules_to_not_convert(model, config.llm_int8_skip_modules, None)
    return BitsAndBytesConfig.from_dict(config.to_dict() | {"llm_int8_skip_modules": sorted({*skipped, *names})})


def _is_plain_linear(module: nn.Module) -> bool:
    """A subclass computes something of its own, unless it is one that Transformers has just put there."""
    return getattr(module, "source_cls", type(module)) in (nn.Linear, Conv1D)


def smaller_formats(model: PreTrainedModel, config: BitsAndBytesConfig | None) -> dict[str, dict[str, Format]]:
    """What else could be asked for, to save memory."""
    names = {"load_in_8bit": "int8", "load_in_4bit": "nf4"} if config is None else {"load_in_4bit": "nf4"}
    if config is not None and config.load_in_4bit:
        return {}
    return {setting: weight_formats(model, named_config(name)) for setting, name in names.items()}


def quantize_layers(model: nn.Module, plan: Plan) -> None:
    for name, tensor in plan.tensors.items():
        if tensor.format:
            module: Any = model.get_submodule(name.rpartition(".")[0])
            mix_in(module, Int8Linear if isinstance(tensor.format, Int8) else FourBitLinear)
            module.format, module.whole = tensor.format, tensor.shard


def replace_conv1d(model: PreTrainedModel, config: BitsAndBytesConfig | None) -> list[str]:
    """Makes the Conv1D layers that will be quantized linear, and names their weights, which are saved transposed."""
    replaced = []
    for name in weight_formats(model, config):
        if isinstance(module := model.get_submodule(path := name.removesuffix(".weight")), Conv1D):
            model.set_submodule(path, nn.Linear(module.nx, module.nf, device="meta", dtype=module.weight.dtype))
            replaced.append(name)
    return replaced


def check_quantizable(plan: Plan) -> None:
    for name, tensor in plan.tensors.items():
        size = math.prod(tensor.shard.shape[tensor.shard.is_split :])
        if isinstance(tensor.format, FourBit) and size % BLOCK:
            raise UnsupportedError(
                f"{name} has {size} {'inputs' if tensor.shard.is_split else 'values'}, and 4-bit weights need a "
                f"multiple of {BLOCK}. Name it in llm_int8_skip_modules, or use load_in_8bit."
            )
