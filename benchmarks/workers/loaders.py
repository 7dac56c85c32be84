"""How each library loads a model. Imports and start-up happen in `loader`, so that they stay off the clock."""

import importlib
import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig, PreTrainedModel

Load = Callable[..., PreTrainedModel]

QUANTIZATIONS = {
    "int8": {"load_in_8bit": True},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16},
}


def pretrained(path: str, dtype: str = "bfloat16", quantization: str | None = None) -> Load:
    """`from_pretrained`, with the arguments that are the same for every library."""
    common = {"dtype": getattr(torch, dtype)}
    if quantization:
        importlib.import_module("bitsandbytes")
        importlib.import_module("transformers.integrations.bitsandbytes")
        common["quantization_config"] = BitsAndBytesConfig(**QUANTIZATIONS[quantization])
    config = AutoConfig.from_pretrained(path)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    kind._model_mapping[type(config)]  # from_pretrained would import the model's code on the clock
    return lambda **own: kind.from_pretrained(path, **common, **own)


def loader(library: str, path: str, device: str, dtype: str, quantization: str | None) -> Load:
    """A function that loads the model, split over all ranks."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    prepare = {"dsplugin": _dsplugin, "transformers": _transformers, "deepspeed": _deepspeed}[library]
    load = prepare(pretrained(path, dtype, quantization), device, ranks)
    if ranks > 1 and not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.ones(1, device=device).item()  # Creates the CUDA context.
    return load


def _dsplugin(stock: Load, device: str, ranks: int) -> Load:
    from hf_dsplugin import DSPlugin

    return lambda: stock(ds_plugin=DSPlugin(tp_size=ranks))


def _transformers(stock: Load, device: str, ranks: int) -> Load:
    if ranks == 1:
        return partial(stock, device_map=device)
    from transformers.distributed import DistributedConfig

    return partial(stock, distributed_config=DistributedConfig(tp_size=ranks))


def _deepspeed(stock: Load, device: str, ranks: int) -> Load:
    os.environ.update(DS_ACCELERATOR=device, LOCAL_SIZE=str(ranks))  # Its CPU all-reduce crashes without LOCAL_SIZE.
    import deepspeed

    if ranks > 1:
        deepspeed.init_distributed()

    def load() -> PreTrainedModel:
        model = stock(device_map=device if ranks == 1 else None)
        return deepspeed.init_inference(model, dtype=model.dtype, tensor_parallel={"tp_size": ranks}).module

    return load
