"""The training arguments that the plugin can't honour, refused by name."""

from typing import Any, NoReturn

from accelerate.utils.modeling import is_peft_model

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor
from hf_dsplugin.training.engines import is_sharded
from hf_dsplugin.training.replicas import Replicas

_SPLITS_ITSELF = "the plugin splits the model itself"
_ALWAYS = {
    **dict.fromkeys(("deepspeed", "fsdp", "parallelism_config"), _SPLITS_ITSELF),
    "save_on_each_node": "rank 0 writes, so save where every rank can read",
}
_WITH_RANKS = {
    "auto_find_batch_size": "one rank would start again while the others go on",
    "enable_jit_checkpoint": "the signal reaches the ranks at different steps",
}


def refuse(option: str, reason: str) -> NoReturn:
    raise UnsupportedError(f"{option} is not supported with ds_plugin: {reason}.")


def check_arguments(arguments: Any) -> None:
    for name, reason in _ALWAYS.items():
        if getattr(arguments, name, None):
            refuse(name, reason)


def check_training(arguments: Any, model: Any, replicas: Replicas) -> None:
    for name, reason in _WITH_RANKS.items():
        if replicas.world.size > 1 and getattr(arguments, name, None):
            refuse(name, reason)
    if replicas.size > 1 and not arguments.accelerator_config.even_batches:
        refuse("even_batches=False", "every replica takes part in every step")
    if replicas.peers.size > 1 and getattr(arguments, "train_sampling_strategy", None) == "batch_rebalance":
        refuse('train_sampling_strategy="batch_rebalance"', "it gives the ranks of a TP group different batches")
    if replicas.peers.size > 1 and hasattr(arguments, "num_generations"):
        refuse("With tp_size > 1, num_generations", "TRL would count each rank of a TP group as another sample")
    if is_sharded(model) and arguments.use_liger_kernel:
        refuse("use_liger_kernel", "it replaces the layers that compute with a rank's part of a weight")
    has_adapters = is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False)
    if getattr(model, "is_quantized", False) and not has_adapters:
        refuse("Training a quantized model without adapters", "its weights are integers. Add LoRA with PEFT")

    optimizer = getattr(arguments.optim, "value", arguments.optim)
    trains_shards = any(weight.requires_grad and isinstance(weight, ShardedTensor) for weight in model.parameters())
    if (optimizer.endswith("lomo") or "layerwise" in optimizer) and (replicas.world.size > 1 or trains_shards):
        refuse(f'optim="{optimizer}"', "it steps during backward, before the ranks have combined their gradients")
