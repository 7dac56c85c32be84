"""What the commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from hf_dsplugin.errors import CheckpointError, SettingError, UnsupportedError
from hf_dsplugin.integrations.load import empty_model
from hf_dsplugin.quantization.config import resolve_config

Model = Annotated[str, typer.Argument(help="A Hub repository or a folder.")]
TpSize = Annotated[int | None, typer.Option(min=1, help="Ranks that split each layer. Default: the fewest that fit.")]
Quantization = Annotated[Literal["none", "int8", "nf4", "fp4"], typer.Option(case_sensitive=False)]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], typer.Option(case_sensitive=False)]


def describe(name: str, dtype: str, quantization: str) -> tuple[Any, Any]:
    """The empty model and its quantization config, from config.json alone."""
    if name.startswith((".", "/")) and not Path(name).exists():
        raise SettingError(f"{name} does not exist.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Can't read the config of {name}: {error}") from None
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError(f"{name} ({config.model_type}) is not a causal language model.")
    resolved = resolve_config(config, None, None if quantization == "none" else quantization)
    return empty_model(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, dtype), resolved
