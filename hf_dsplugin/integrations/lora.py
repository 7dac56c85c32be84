"""PEFT's LoRA on split, paged or quantized layers.

An adapter is small, so every rank keeps it whole, and PEFT initialises, saves and loads it as it always does. Around a
slice, one factor is cut as it is used, and backward puts its gradient together again.
"""

import contextlib
import copy
import dataclasses
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel
from peft.tuners import lora, tuners_utils
from peft.utils import other, save_and_load
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_dsplugin.distributed.following import together
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.generation.vetting import Adapter
from hf_dsplugin.integrations.adapters import taking_whole_tensors
from hf_dsplugin.integrations.patching import Stock, override, replace_in_place, replaced
from hf_dsplugin.quantization.four_bit import FourBitLinear
from hf_dsplugin.quantization.int8 import Int8Linear
from hf_dsplugin.sharding.collectives import summed
from hf_dsplugin.sharding.layers import SplitLayer, SummedLinear, mix_in
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.training.checkpoints import named_tensors, whole_value
from hf_dsplugin.training.placement import Placement, Placements, engines_in, is_sharded, sharded_engines
from hf_dsplugin.zero3.weights import PagedWeight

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
        placements = Placements(split)
        for module in model.modules():
            if isinstance(module, lora.LoraLayer):
                _adapt(module, placements[module.get_base_layer().weight])
            elif isinstance(module, other.ModulesToSaveWrapper) and not isinstance(module, Adapter):
                mix_in(module, _Copied)


@contextlib.contextmanager
def _drawing_alike(engine: Engine) -> Iterator[None]:
    group = engine.group
    with together(group, engine.timeout, "adding an adapter"):
        state = group.channel.share(state_for_request(group.device, 0))[0]
    with drawing_from(state, group.device):
        yield


def _whole_features(stock: Stock, module: Any) -> Any:
    weight = module._parameters.get("weight")
    if weight is None or not isinstance(module, nn.Linear | nn.Embedding | Conv1D):
        return stock(module)
    shard = next((found for engine in sharded_engines if (found := _shard_of(engine, module))), None)
    if shard is None:
        return stock(module)
    return shard.shape[::-1] if isinstance(module, nn.Linear) else shard.shape


def _shard_of(engine: Engine, module: nn.Module) -> Shard | None:
    path = next((path for path, own in engine.modules.items() if own is module), None)
    return None if path is None else engine.plan.tensors[f"{path}.weight"].shard


def _adapt(layer: Any, placement: Placement) -> None:
    base = layer.get_base_layer()
    if not isinstance(layer, _Layer):
        mix_in(layer, _Layer)
    layer.ds_shard = placement.shard
    if placement.peers is None or (isinstance(base, SplitLayer) and not isinstance(base, SummedLinear)):
        return  # its input and its output are whole
    factors, mixin = (layer.lora_A, _ByInputs) if isinstance(base, SummedLinear) else (layer.lora_B, _ByOutputs)
    for factor in factors.values():
        if not isinstance(factor, mixin):
            mix_in(factor, mixin)
            factor.shard, factor.group = placement.shard, placement.peers


class _Factor(nn.Module):
    shard: Shard  # of the base layer's weight
    group: Group
    weight: Tensor


class _ByInputs(_Factor):
    def forward(self, x: Tensor) -> Tensor:
        return summed(self.group, F.linear(x, self.shard.cut(self.weight, 1)))


class _ByOutputs(_Factor):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.shard.cut(self.weight, 0))


class _Layer(Adapter):
    ds_shard: Shard

    def ds_settings(self: Any) -> Any:
        return self.active_adapters, self.disable_adapters, self.merged_adapters, self.scaling

    def ds_weights(self: Any) -> Iterator[Tensor]:
        return (weight for name in self.adapter_layer_names for weight in getattr(self, name).parameters())

    def get_delta_weight(self: Any, adapter: str) -> Tensor:
        if isinstance(self.get_base_layer(), _QUANTIZED):
            raise UnsupportedError("An adapter can't be merged into quantized weights. Merge it into the 16-bit model.")
        return self.ds_shard.cut(super().get_delta_weight(adapter))  # type: ignore[misc]


class _Copied(Adapter):
    def ds_settings(self: Any) -> Any:
        return self.active_adapters, self.disable_adapters

    def ds_weights(self: Any) -> Iterator[Tensor]:
        return iter(self.modules_to_save.parameters())


@contextlib.contextmanager
def _joining(placements: list[Placement], name: str) -> Iterator[None]:
    """Collective only if a tensor is split. A paged one is fetched in a call of its own."""
    with contextlib.ExitStack() as calls:
        for group in dict.fromkeys(placement.peers for placement in placements if placement.peers):
            calls.enter_context(together(group, max(engine.timeout for engine in sharded_engines), name))
        yield


@override(other.ModulesToSaveWrapper, lambda wrapper: sharded_engines)
class _Copying:
    def update(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
        """`modules_to_save` trains a copy of a module, which is whole like the rest of the adapter."""
        original, placements = self.original_module, Placements()
        sharded = [placements[weight] for weight in original.parameters() if not placements[weight].is_whole]
        if not sharded:
            stock(*args, **kwargs)
            return
        is_slice = not isinstance(original, SplitLayer) or isinstance(original, SummedLinear)
        if any(isinstance(m, _QUANTIZED) for m in original.modules()) or (is_slice and any(p.peers for p in sharded)):
            raise UnsupportedError(
                f"modules_to_save can't copy this {type(original).__name__}, which is quantized or computes a slice. "
                "Name it in target_modules."
            )
        with _joining(sharded, "copying modules_to_save"):
            memo: dict[int, Any] = {id(p.parameter): nn.Parameter(whole_value(p).clone()) for p in sharded}
        twin = copy.copy(original)
        if isinstance(original, SplitLayer):
            twin.__class__ = next(kind for kind in type(original).__mro__ if not _has_our_mixin(kind))
            for name in ("group", "shard", "ds_engine", "ds_path"):
                vars(twin).pop(name, None)
            twin._state_dict_pre_hooks, twin._load_state_dict_pre_hooks = OrderedDict(), OrderedDict()  # a slice's
        self.original_module = copy.deepcopy(twin, memo)
        try:
            stock(*args, **kwargs)
        finally:
            self.original_module = original.requires_grad_(False)


def _has_our_mixin(kind: type) -> bool:
    return any(base.__module__.startswith("hf_dsplugin") for base in kind.__mro__)


def _adapter_state(stock: Stock, model: Any, state_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Collective if the adapter includes sharded weights of the model, as with `bias="all"`."""
    if state_dict is not None or not is_sharded(model):
        return stock(model, state_dict, *args, **kwargs)
    placements = Placements()
    chosen = {name: placements[value] for name, value in stock(model, named_tensors(model), *args, **kwargs).items()}
    with _joining(list(chosen.values()), "saving an adapter"):
        return {name: whole_value(p) if p.is_whole else whole_value(p).clone() for name, p in chosen.items()}


@override(PeftModel, engines_in)
class _Whole:
    def _setup_prompt_encoder(self: Any, stock: Stock, adapter_name: str) -> None:
        """It finds the embedding by its number of rows, which it looks for where DeepSpeed notes it too."""
        table = self.base_model.get_input_embeddings().weight
        with replaced(table, ds_shape=Placements()[table].shard.shape):
            stock(adapter_name)

    def save_pretrained(self: Any, stock: Stock, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """Every rank may call it, or only one: each file appears whole, and all write the same."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as draft:
            with contextlib.suppress(FileNotFoundError):  # PEFT updates a model card that is there
                shutil.copy(folder / "README.md", draft)
            stock(draft, *args, **kwargs)
            for file in [path for path in Path(draft).rglob("*") if path.is_file()]:
                (target := folder / file.relative_to(draft)).parent.mkdir(exist_ok=True)
                file.replace(target)


def _set_adapter_state(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    with taking_whole_tensors(model) if is_sharded(model) else contextlib.nullcontext():
        return stock(model, *args, **kwargs)


def _prepare_for_kbit(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    """It freezes every weight and casts it to fp32. A paged one stays in 16 bits, and is cast as it is fetched."""
    wider: dict[int, PagedWeight] = {}
    for module in model.modules():
        for name, weight in module._parameters.items():
            if isinstance(weight, PagedWeight) and weight.dtype in (torch.float16, torch.bfloat16):
                module._parameters[name] = twin = wider.setdefault(id(weight.places), weight.frozen(torch.float32))
                twin._is_param = True
    return stock(model, *args, **kwargs)


replace_in_place(tuners_utils._get_in_out_features, _whole_features)
replace_in_place(save_and_load.get_peft_model_state_dict, _adapter_state)
replace_in_place(save_and_load.set_peft_model_state_dict, _set_adapter_state)
replace_in_place(other.prepare_model_for_kbit_training, _prepare_for_kbit)
