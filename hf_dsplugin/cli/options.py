"""What the commands share."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import transformers
import typer
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoConfig,
)

from hf_dsplugin.errors import CheckpointError, SettingError, UnsupportedError
from hf_dsplugin.integrations.load import empty_model
from hf_dsplugin.recipes.hardware import Hardware
from hf_dsplugin.settings import Settings, parse_size

Model = Annotated[str, typer.Argument(help="A Hub repository or a folder.")]
TpSize = Annotated[int | None, typer.Option(min=1, help="Ranks that split each layer. Default: the fewest that fit.")]
Quantization = Annotated[Literal["none", "int8", "nf4", "fp4"] | None, typer.Option(case_sensitive=False)]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], typer.Option(case_sensitive=False)]
ZeroStage = Annotated[Literal["0", "3"] | None, typer.Option(help="3 partitions the weights across the replicas.")]
Offload = Annotated[
    Literal["cpu", "disk"] | None, typer.Option(case_sensitive=False, help="Where weights rest that don't fit.")
]
MaxMemory = Annotated[str | None, typer.Option(help="A rank's budget, such as 22GiB.")]
BatchSize = Annotated[int, typer.Option(min=1)]
ContextLength = Annotated[int | None, typer.Option(min=1, help="Prompt and new tokens. Default: 2048.")]
Nodes = Annotated[int, typer.Option(min=1)]
GpusPerNode = Annotated[int | None, typer.Option(min=1, help="Default: as on this machine.")]
GpuMemory = Annotated[
    str | None, typer.Option(help="Such as 24GB; or a list by card, such as 24GB,32GB. Default: what is free here.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist and differ.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, in bytes and seconds.")]


def settings(
    tp_size: int | None,
    quantization: str | None,
    zero_stage: str | None,
    offload: str | None,
    max_memory: str | None = None,
) -> dict[str, Any]:
    """The plugin's settings, for the options that were given."""
    budget: int | str | None = None
    if max_memory is not None:
        nbytes = _size("--max-memory", max_memory)
        budget = nbytes if max_memory.strip().isdecimal() else "".join(max_memory.split())
    given = {
        "tp_size": tp_size,
        "quantization": quantization,
        "zero_stage": zero_stage and int(zero_stage),
        "offload": offload,
        "max_memory": budget,
    }
    return {name: None if value == "none" else value for name, value in given.items() if value is not None}


def hardware(nodes: int, per_node: int | None, memory: str | None, asked: Settings) -> Hardware:
    if memory is None:
        return Hardware.like_this_machine(nodes, per_node, cpu_ranks=1 if asked.tp_size == "auto" else asked.tp_size)
    return Hardware.described(nodes, per_node, [_size("--gpu-memory", size) for size in memory.split(",")])


def _size(option: str, text: str) -> int:
    if not text.strip().isdecimal():
        return parse_size(text)
    if int(text) < 1024:
        raise SettingError(f"{option} {text} would be {text} bytes. Give a unit, as in 24GB.")
    return int(text)


def empty(name: str, dtype: str, causal: bool = False) -> Any:
    """The model without weights, from config.json alone: as one that generates text, if its family has one."""
    if name.startswith((".", "/")) and not Path(name).exists():
        raise SettingError(f"{name} does not exist.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # a config's class raises whatever a wrong value leads to
        if "trust_remote_code" in str(error):
            raise UnsupportedError(f"{name} needs code of its own, which this command never runs.") from None
        raise CheckpointError(f"Can't read the config of {name}: {error}") from None
    if dtype == "auto" and not (config.dtype or config.get_text_config().dtype):
        dtype = "float32"  # a load takes the weights' own, and checkpoints from before configs named it have this
        if not causal:
            print("The config names no dtype, so this plans for float32. --dtype names another.", file=sys.stderr)
    has_encoder = getattr(config, "is_encoder_decoder", False) and not causal
    language_models = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if has_encoder else MODEL_FOR_CAUSAL_LM_MAPPING
    model_class = language_models.get(type(config), None)
    if causal and model_class is None:
        raise UnsupportedError(f"{name} ({config.model_type}) is not a causal language model.")
    saved_as: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if not causal and hasattr(saved_as, "can_generate") and not (model_class and saved_as.can_generate()):
        model_class = saved_as
    if model_class is None:
        raise UnsupportedError(f"The config of {name} ({config.model_type}) names none of Transformers' model classes.")
    if model_class.config_class is config.sub_configs.get("text_config"):  # as the Auto classes load such a model
        quantization, config = getattr(config, "quantization_config", None), config.get_text_config()
        config.update({"quantization_config": quantization} if quantization else {})
    try:
        return empty_model(model_class, config, dtype)
    except (LookupError, ArithmeticError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"Can't build {model_class.__name__} from the config of {name}: {error!r}") from None
