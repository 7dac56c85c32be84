"""`hf-dsplugin generate`"""

import os
from typing import Annotated, Any

import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer, set_seed

from hf_dsplugin.cli import options, ranks
from hf_dsplugin.errors import CheckpointError, RequestError
from hf_dsplugin.plugin import DSPlugin


def generate(
    model: options.Model,
    prompt: Annotated[str, typer.Argument(help="The user's message, or with --no-chat the text to continue.")],
    tp_size: options.TpSize = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 decodes greedily.")] = 0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1)] = None,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
) -> None:
    """Stream a model's answer to a prompt. Starts as many ranks as the model needs."""
    if not prompt:
        raise RequestError("The prompt is empty.")
    settings = options.settings(None, quantization, None, None)
    if "RANK" not in os.environ:
        tp_size = ranks.needed(options.empty(model, dtype, causal=True), tp_size, settings)
        if tp_size > 1:
            raise typer.Exit(ranks.launch(tp_size))
    ranks.end_with_launcher()

    plugin = DSPlugin(tp_size or int(os.environ.get("WORLD_SIZE", 1)), **settings)

    def answer() -> None:
        if seed is not None:
            set_seed(seed)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        loaded.generate(**inputs, max_new_tokens=max_new_tokens, streamer=streamer, **sampling)

    with ranks.one_error_message(plugin):
        tokenizer, inputs = _tokenize(model, prompt, chat)  # first, as the weights may take minutes
        loaded = AutoModelForCausalLM.from_pretrained(model, ds_plugin=plugin, dtype=dtype, trust_remote_code=False)
        plugin.run_on_main(answer)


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
