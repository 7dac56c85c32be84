"""A call as data, and whether it can be decoded in a batch with others."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import GenerationMode

from hf_dsplugin.fast.checks import why_not_at_length, why_overridden, why_patched
from hf_dsplugin.generation.prepared import KNOWN_CALLABLES
from hf_dsplugin.sharding.traits import is_causal

OWN_PROCESSORS = ("logits_processor", "prefix_allowed_tokens_fn")
PRIVATE_ARGUMENTS = (*OWN_PROCESSORS, "stopping_criteria", "streamer", "tokenizer")  # they never leave their rank
_BATCHABLE_ARGUMENTS = {"input_ids", "inputs", "attention_mask", "generation_config", *PRIVATE_ARGUMENTS}
_OTHER_SPECULATION = ("assistant_early_exit", "assistant_ensemble_weight", "use_mtp", "speculation_type")
# Our loop makes each step's inputs itself, and has no use for what these give.
_STEP_INPUTS = (
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_prepare_model_inputs",
    "_prepare_attention_mask_for_generation",
    "_prepare_position_ids_for_generation",
    "_prepare_cache_for_generation",
    "_expand_inputs_for_generation",
)


@dataclass
class Request:
    model: int  # its engine's number
    path: str  # of the module that is called
    kwargs: dict[str, Any]
    args: tuple[Any, ...] = ()
    defaults: GenerationConfig | None = None  # the caller's `model.generation_config`; None for a forward
    samples: bool = False
    batchable: bool = False
    autocast: str | None = None
    need: int = 0  # bytes besides weights, where the weights are paged
    is_empty: bool = False
    is_list: bool = False  # each row counts as a call of its own, without its padding
    private: dict[str, Any] = field(default_factory=dict)

    @property
    def has_own_processors(self) -> bool:
        return any(self.private.get(name) for name in OWN_PROCESSORS)

    def portable(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "private"}

    def identity(self) -> Any:
        """What decides the result. A streamer only watches, and `need` depends on the rank's slices."""
        deciding = {name: value for name, value in self.private.items() if name != "streamer"}
        return {**self.portable(), "need": 0, "kwargs": sorted({**self.kwargs, **deciding}.items())}


def autocast_dtype(device: torch.device) -> str | None:
    if torch.is_autocast_enabled(device.type):
        return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")
    return None


def prompt_of(kwargs: dict[str, Any]) -> Tensor | None:
    prompt = kwargs.get("inputs", kwargs.get("input_ids"))
    return prompt if isinstance(prompt, Tensor) else None


def is_empty_batch(model: Any, kwargs: dict[str, Any]) -> bool:
    inputs = (kwargs.get(name) for name in ("inputs", "input_ids", "inputs_embeds", model.main_input_name))
    return any(isinstance(value, Tensor) and value.shape[:1] == (0,) for value in inputs)


def longest_length(config: GenerationConfig, prompt: int) -> int:
    """At least that of the call's result."""
    length = prompt + config.max_new_tokens if config.max_new_tokens else max(prompt + 20, config.max_length)
    return math.ceil(min(length, 1 << 40))


def speculates(config: GenerationConfig, kwargs: dict[str, Any]) -> bool:
    return config.get_generation_mode(kwargs.get("assistant_model")) == GenerationMode.ASSISTED_GENERATION


def _has_valid_lookup(config: GenerationConfig) -> bool:
    sizes = (config.prompt_lookup_num_tokens, config.max_matching_ngram_size or None)
    return all(size is None or (isinstance(size, int) and size > 0) for size in sizes)


def _why_not_our_loop(model: Any, is_assisted: bool) -> str | None:
    """What the user has changed of the code that our loop stands in for."""
    loop = "_assisted_decoding" if is_assisted else "_sample"
    methods = (loop, *_STEP_INPUTS)
    return why_overridden(model, methods) or why_patched(KNOWN_CALLABLES, "__call__")


def why_not_batchable(model: Any, config: GenerationConfig, kwargs: dict[str, Any]) -> str | None:
    """`config` has the call's settings applied, and `kwargs` holds its arguments by name, none of them None."""
    known = {*_BATCHABLE_ARGUMENTS, "assistant_model"}
    if extra := [name for name in kwargs if name not in known and not hasattr(config, name)]:
        return f"the call passes `{extra[0]}`"
    mode = config.get_generation_mode(kwargs.get("assistant_model"))
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.ASSISTED_GENERATION):
        return f"the call uses {mode.value.replace('_', ' ')}"
    needs_stock = {
        "use_cache=False": not config.use_cache,
        "cache_implementation": config.cache_implementation not in (None, "dynamic"),
        "guidance_scale": config.guidance_scale not in (None, 1),
        **{
            name: getattr(config, name, None)
            for name in (
                "output_attentions",
                "output_hidden_states",
                "prefill_chunk_size",
                "token_healing",
                "compile_config",
                "is_assistant",
                *_OTHER_SPECULATION,
            )
        },
    }
    if setting := next((name for name, is_set in needs_stock.items() if is_set), None):
        return f"the call sets {setting}"
    if not is_causal(model.config.get_text_config()):
        return "attention is not causal"

    prompt, mask = prompt_of(kwargs), kwargs.get("attention_mask")
    if prompt is None or prompt.ndim != 2 or 0 in prompt.shape:
        return "the call has no prompt of token ids"
    if speculates(config, kwargs) and (len(prompt) > 1 or not _has_valid_lookup(config)):
        return "stock refuses this assisted call"
    if reason := (
        _why_not_our_loop(model, speculates(config, kwargs))
        or why_not_at_length(model, longest_length(config, prompt.shape[1]))
    ):
        return reason
    if mask is None:  # stock then takes pad tokens for padding, unless they also end a sequence
        ends = torch.as_tensor(config.eos_token_id if config.eos_token_id is not None else []).view(-1).tolist()
        if config.pad_token_id is None or config.pad_token_id in ends:
            return None
        mask = prompt != config.pad_token_id
    if not isinstance(mask, Tensor) or mask.shape != prompt.shape:
        return "the attention mask does not have the prompt's shape"
    mask = mask.cpu().long()
    if not ((mask[:, -1] == 1).all() and (mask.diff() >= 0).all() and (mask >= 0).all()):
        return "the prompt has padding other than on the left"
    return None
