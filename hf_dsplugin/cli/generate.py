"""`hf-dsplugin generate`"""

import os
from typing import Annotated, Any

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer, set_seed

from hf_dsplugin.cli import options, ranks
from hf_dsplugin.errors import CheckpointError, DSPluginError, RequestError
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.quantization.config import weight_formats
from hf_dsplugin.sharding.memory import Planner
from hf_dsplugin.sharding.plan import make_plan, max_tp_size
from hf_dsplugin.sharding.workspace import Workload


def generate(
    model: options.Model,
    prompt: Annotated[str, typer.Argument(help="The user's message, or with --no-chat the text to continue.")],
    tp_size: options.TpSize = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 decodes greedily.")] = 0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1)] = None,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = "none",
) -> None:
    """Stream a model's answer to a prompt. Starts as many ranks as the model needs."""
    if not prompt:
        raise RequestError("The prompt is empty.")
    if "RANK" not in os.environ:
        tp_size = _ranks_needed(model, dtype, quantization, tp_size)
        if tp_size > 1:
            raise typer.Exit(ranks.launch(tp_size))
    ranks.end_with_launcher()

    settings = {} if quantization == "none" else {"quantization": quantization}
    plugin = DSPlugin(tp_size or int(os.environ.get("WORLD_SIZE", 1)), **settings)

    def answer() -> None:
        if seed is not None:
            set_seed(seed)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        loaded.generate(**inputs, max_new_tokens=max_new_tokens, streamer=streamer, **sampling)

    try:
        tokenizer, inputs = _tokenize(model, prompt, chat)  # first, as the weights may take minutes
        loaded = AutoModelForCausalLM.from_pretrained(model, ds_plugin=plugin, dtype=dtype, trust_remote_code=False)
        plugin.run_on_main(answer)
    except (DSPluginError, OSError, ValueError):
        if plugin.is_main_process:
            raise
        raise typer.Exit(1) from None  # rank 0 prints the cause, once


def _tokenize(name: str, prompt: str, chat: bool) -> tuple[Any, Any]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Can't load the tokenizer of {name}: {error}") from None
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if inputs["input_ids"].numel() == 0:  # for some families, missing files give a tokenizer with no vocabulary
        raise RequestError(f"The prompt has no tokens. Does {name} have its tokenizer's files?")
    return tokenizer, inputs


def _ranks_needed(name: str, dtype: str, quantization: str, requested: int | None) -> int:
    """The fewest of this machine's devices that hold the model."""
    model, config = options.describe(name, dtype, quantization)
    formats, most = weight_formats(model, config), min(max(torch.cuda.device_count(), 1), max_tp_size(model))
    if requested:
        make_plan(model, formats, requested)  # refuse here, once, a size that the model can't take
        return requested
    # Asking what is free would leave this process a CUDA context on every card.
    budgets = [int(0.95 * torch.cuda.get_device_properties(index).total_memory) for index in range(most - 1)]
    for count in range(1, most):
        if Planner(model, formats, [""] * count, budgets[:count]).fits(count, Workload.default_for(model)):
            return count
    return most
