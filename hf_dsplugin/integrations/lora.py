"""PEFT's LoRA on split, paged or quantized layers.

An adapter is small, so every rank keeps it whole, and PEFT initialises, saves and loads it as it always does. Around a
slice, one factor is cut as it is used, and backward puts its gradient together again.
"""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel
from peft.tuners import lora, tuners_utils
from peft.utils import other, save_and_load
from torch import Tensor, nn

from hf_dsplugin.checkpoint.replacing import replacing
from hf_dsplugin.distributed.following import together
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.generation.vetting import Adapter
from hf_dsplugin.integrations.patching import Stock, override, replace_in_place
from hf_dsplugin.quantization.four_bit import FourBitLinear
from hf_dsplugin.quantization.int8 import Int8Linear
from hf_dsplugin.sharding.adapting import replace_tensors
from hf_dsplugin.sharding.collectives import summed
from hf_dsplugin.sharding.dropout import diverge, realign
from hf_dsplugin.sharding.layers import GatheredLinear, SlicedLinear, SplitEmbedding, SummedLinear
from hf_dsplugin.sharding.mixins import mix_in
from hf_dsplugin.sharding.scope import is_shared
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.sharding.tensor.sharded import full_tensor
from hf_dsplugin.training.engines import engines_in, sharded_engines
from hf_dsplugin.zero3.weights import PagedTensor

_QUANTIZED = Int8Linear | FourBitLinear
# Any other setting reads or changes the layer's weight, or computes something else than two products.
_PLAIN_SETTINGS = {"task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"}
_PLAIN_SETTINGS |= {"inference_mode", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"}
_PLAIN_SETTINGS |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
_PLAIN_SETTINGS |= {"fan_in_fan_out", "bias", "runtime_config"}


def _check_config(config: Any) -> None:
    where = "on a model that ds_plugin has split or quantized"
    if type(config) is not LoraConfig:
        raise UnsupportedError(f"{type(config).__name__} is not supported {where}. Use LoraConfig.")
    defaults = LoraConfig()
    for field in dataclasses.fields(config):
        value, default = getattr(config, field.name), getattr(defaults, field.name)
        is_random_start = field.name == "init_lora_weights" and value in (False, "gaussian")
        if field.name not in _PLAIN_SETTINGS and (value or default) and value != default and not is_random_start:
            raise UnsupportedError(f"LoraConfig({field.name}={value!r}) is not supported {where}.")


@override(tuners_utils.BaseTuner, lambda tuner: True)
class _Injecting:
    def inject_adapter(self: Any, stock: Stock, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        split = [engine for engine in engines_in(model) if engine.group.size > 1]
        if not split and not any(isinstance(module, _QUANTIZED) for module in model.modules()):
            stock(model, adapter_name, *args, **kwargs)
            return
        _check_config(self.peft_config[adapter_name])
        with _drawing_alike(split[0]) if split else contextlib.nullcontext():
            stock(model, adapter_name, *args, **kwargs)
        _check_config(self.peft_config[adapter_name])  # PEFT turns the names of experts into `target_parameters`
        for module in model.modules():
            if isinstance(module, lora.LoraLayer):
                _adapt(module)
            elif isinstance(module, other.ModulesToSaveWrapper) and not isinstance(module, Adapter):
                mix_in(module, _Copied)


@contextlib.contextmanager
def _drawing_alike(engine: Engine) -> Iterator[None]:
    group = engine.group
    with together(group, engine.timeout, "adding an adapter"):
        state = group.channel.share(state_for_request(group.device, 0))[0]
    with drawing_from(state, group.device):
        yield


def _adapt(layer: Any) -> None:
    base = layer.get_base_layer()
    if not isinstance(layer, _Layer):
        mix_in(layer, _Layer)
    if not isinstance(base, SlicedLinear | SummedLinear) or not base.shard.is_split:
        return  # its input and its output are whole
    factors, mixin = (layer.lora_A, _ByInputs) if isinstance(base, SummedLinear) else (layer.lora_B, _ByOutputs)
    for name, factor in factors.items():
        if not isinstance(factor, mixin):
            for module, own in ((factor, mixin), (layer.lora_dropout[name], _Dropout)):
                mix_in(module, own)
                vars(module).update(shard=base.shard, group=base.group, ds_gets_slice=mixin is _ByInputs)


class _Factor(nn.Module):
    shard: Shard  # of the base layer's weight
    group: Group
    weight: Tensor


class _ByInputs(_Factor):
    def forward(self, x: Tensor) -> Tensor:
        if not is_shared(self.group):  # the layer is called by itself
            return super().forward(x)
        return summed(self.group, F.linear(x, self.shard.cut(self.weight, 1)))


class _ByOutputs(_Factor):
    def forward(self, x: Tensor) -> Tensor:
        if not is_shared(self.group):
            return super().forward(x)
        diverge(self.group.rank)
        return F.linear(x, self.shard.cut(self.weight, 0))


class _Dropout(nn.Module):
    """It comes after the base layer, which has left the generators ready for its output."""

    group: Group
    ds_gets_slice: bool

    def forward(self, x: Tensor) -> Tensor:
        diverge(self.group.rank) if self.ds_gets_slice else realign()
        return super().forward(x)


class _Layer(Adapter):
    def ds_settings(self: Any) -> Any:
        return self.active_adapters, self.disable_adapters, self.merged_adapters, self.scaling

    def get_delta_weight(self: Any, adapter: str) -> Tensor:
        if isinstance(self.get_base_layer(), _QUANTIZED):
            raise UnsupportedError("An adapter can't be merged into quantized weights. Merge it into the 16-bit model.")
        return super().get_delta_weight(adapter)  # type: ignore[misc]


class _Copied(Adapter):
    def ds_settings(self: Any) -> Any:
        return self.active_adapters, self.disable_adapters


@override(other.ModulesToSaveWrapper, lambda wrapper: sharded_engines)
class _Copying:
    def update(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
        """`modules_to_save` trains a copy of a module, which is whole like the rest of the adapter."""
        original = self.original_module
        is_inner = "ds_shards" in vars(original) and not isinstance(original, GatheredLinear | SplitEmbedding)
        if is_inner or any(isinstance(m, _QUANTIZED) or "ds_whole" in vars(m) for m in original.modules()):
            raise UnsupportedError(
                f"modules_to_save can't copy this {type(original).__name__}, which is quantized or computes a slice. "
                "Name it in target_modules."
            )
        stock(*args, **kwargs)


def _adapter_state(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Collective if the adapter includes sharded weights of the model, as with `bias="all"`."""
    state = stock(*args, **kwargs)
    return {name: full_tensor(value) if isinstance(value, Tensor) else value for name, value in state.items()}


@override(PeftModel, engines_in)
class _Whole:
    def save_pretrained(self: Any, stock: Stock, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """Every rank may call it, or only one: all write the same, and take turns to put it in place."""
        with replacing(Path(save_directory)) as draft:
            if kwargs.get("is_main_process", True):
                with contextlib.suppress(FileNotFoundError):  # PEFT updates a model card that is there
                    shutil.copy(Path(save_directory, "README.md"), draft)
            stock(str(draft), *args, **kwargs)


def _prepare_for_kbit(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    """It freezes every weight and casts it to fp32. A paged one stays in 16 bits, and is cast as it is fetched."""

    def widened(weight: Tensor) -> Tensor | None:
        is_narrow = isinstance(weight, nn.Parameter) and weight.dtype in (torch.float16, torch.bfloat16)
        return weight.widened(torch.float32) if is_narrow and isinstance(weight, PagedTensor) else None

    replace_tensors(model, widened)
    return stock(model, *args, **kwargs)


replace_in_place(save_and_load.get_peft_model_state_dict, _adapter_state)
replace_in_place(other.prepare_model_for_kbit_training, _prepare_for_kbit)
