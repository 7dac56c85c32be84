"""The generate mixin."""

import contextlib
import copy
import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedTokenizerBase, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from hf_dsplugin.distributed import progress, timeline
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.fast.backends import without_cudnn_attention
from hf_dsplugin.fast.checks import why_not_stock
from hf_dsplugin.generation.assistants import why_not_assistant
from hf_dsplugin.generation.decoding import decode
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.prepared import Prepared, sets_a_length
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.generation.requests import (
    PRIVATE_ARGUMENTS,
    Request,
    autocast_dtype,
    is_empty_batch,
    longest_length,
    prompt_of,
    speculates,
    why_not_batchable,
)
from hf_dsplugin.generation.service import service_of
from hf_dsplugin.generation.stop_strings import criterion_for
from hf_dsplugin.generation.turns import Turn
from hf_dsplugin.integrations.entry_points import is_shared_call
from hf_dsplugin.machine.devices import on_device
from hf_dsplugin.sharding.architectures import family_of
from hf_dsplugin.sharding.layers import check_token_ids
from hf_dsplugin.sharding.tensor.sharded import full_tensor
from hf_dsplugin.sharding.traits import STEPPED

logger = logging.getLogger("hf_dsplugin")

_GENERATE_PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)

# What stock `generate`, on this thread, meets further down. Each names its model: an assistant is another one.
_decoder: ContextVar[tuple[Any, Callable[[Prepared], Any]] | None] = ContextVar("decoder", default=None)
_turn: ContextVar[tuple[Any, Turn] | None] = ContextVar("turn", default=None)


def _by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    own = inspect.signature(super(Generation, model).generate)  # type: ignore[misc]  # Whisper's differs, for one
    named = dict(own.bind_partial(*args).arguments, **kwargs)
    # Only sharding across replicas would need it, and stock would make it wait for the whole world.
    named.pop("synced_gpus", None)
    named = {name: value.item() if isinstance(value, np.generic) else value for name, value in named.items()}
    named = {name: full_tensor(value) if isinstance(value, Tensor) else value for name, value in named.items()}
    # For a setting such as `top_k`, None is a value that overrides the model's default.
    optional = (*_GENERATE_PARAMETERS, "input_ids", "attention_mask", "inputs_embeds", "tokenizer")
    return {name: value for name, value in named.items() if value is not None or name not in optional}


def _need(engine: Engine, config: GenerationConfig, kwargs: dict[str, Any]) -> int:
    inputs = next((value for value in kwargs.values() if isinstance(value, Tensor) and value.ndim > 1), None)
    rows, prompt = (1, 1) if inputs is None else inputs.shape[:2]
    return engine.need(
        rows * max(config.num_beams, config.num_return_sequences), prompt, longest_length(config, prompt)
    )


def _why_not_decoded(model: Any, config: GenerationConfig, kwargs: dict[str, Any]) -> str | None:
    """Why our loop can't take the call. Only the fused decoder checks guesses."""
    engine, reason = model.ds_engine, why_not_batchable(model, config, kwargs)
    if engine.group.size > 1:  # requests may be merged. The group sees to dropout, and a lone rank checks as it starts
        reason = reason or why_not_stock(model, may_train=True)
    if reason or not speculates(config, kwargs):
        return reason
    assistant = None if config.prompt_lookup_num_tokens else kwargs.get("assistant_model")
    return engine.fast_path.why_not(model, is_paged=bool(engine.pager)) or (
        assistant and why_not_assistant(assistant, engine)
    )


def _for(variable: ContextVar[Any], model: Any) -> Any:
    owner, value = variable.get() or (None, None)
    return value if owner is model else None


class Generation:
    """Stock `generate` prepares every call. Only its loop for greedy decoding and sampling is replaced."""

    ds_engine: Engine

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        progress.advance()  # ranks that have finished may be waiting
        engine = vars(self).get("ds_engine")
        if args or (replay := engine and engine.fast_path.replay()) is None:
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        return replay(super().__call__, kwargs)  # type: ignore[misc]

    @wraps(GenerationMixin.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        engine, kwargs = self.ds_engine, _by_name(self, args, kwargs)
        if engine.group.size > 1 and is_shared_call(engine):
            return super().generate(**kwargs)  # type: ignore[misc]

        prompt, output = prompt_of(kwargs), self._ds_submit(kwargs)
        if is_empty_batch(self, kwargs):
            return self._ds_empty_output(prompt, kwargs)
        if prompt is None:
            return output
        if isinstance(output, Tensor):
            return output.to(prompt.device)
        if hasattr(output, "sequences"):
            output.sequences = output.sequences.to(prompt.device)
        return output

    def can_generate_each(self: Any, settings: dict[str, Any]) -> bool:
        """Whether `generate_each` takes these settings. Runs no forward."""
        if self.ds_engine.pager or self.ds_engine.fast_path.why_not(self):
            return False
        prompt = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        kwargs = _by_name(self, (), {"input_ids": prompt, "attention_mask": prompt + 1, **settings})
        try:
            if any(map(sets_a_length, (*kwargs.get("stopping_criteria", ()), *kwargs.get("logits_processor", ())))):
                return False  # it would be taken for the config's, which counts from the padded prompt
            config = self._ds_config(kwargs)
            if "streamer" in kwargs or speculates(config, kwargs) or why_not_batchable(self, config, kwargs):
                return False
            prepared = self.generate_with(lambda prepared: replace(prepared, is_list=True), kwargs)
            # With no length given, stock adds its default to the padded prompt's.
            return prepared.is_rowwise and bool(
                config.max_new_tokens or prepared.config.max_length == config.max_length
            )
        except (ValueError, TypeError):  # a real call raises it again, where the other ranks hear of it
            return False

    def generate_each(self: Any, **kwargs: Any) -> list[Tensor] | None:
        """For each row of a left-padded batch, on the CPU, what `generate` gives for it alone; None if it can't."""
        kwargs = _by_name(self, (), kwargs)
        if (
            autocast_dtype(self.device)
            or why_not_batchable(self, self._ds_config(kwargs), kwargs)
            or why_not_stock(self)
        ):
            return None
        return self._ds_submit(kwargs, is_list=True)

    def _ds_submit(self: Any, kwargs: dict[str, Any], is_list: bool = False) -> Any:
        engine = self.ds_engine
        with on_device(engine.group.device), timeline.phase("prefill", self):
            if engine.group.size > 1:
                return service_of(engine.group).submit(engine, lambda: self._ds_request(kwargs, is_list))
            with engine.together(), without_cudnn_attention():
                request = self._ds_request(kwargs, is_list)
                with engine.weights(request.need):
                    return None if request.is_empty else self._ds_generate_alone(request)

    def _ds_config(self: Any, kwargs: dict[str, Any]) -> GenerationConfig:
        settings = {name: value for name, value in kwargs.items() if name not in _GENERATE_PARAMETERS}
        return self._prepare_generation_config(kwargs.get("generation_config"), **settings)[0]

    def _ds_request(self: Any, kwargs: dict[str, Any], is_list: bool) -> Request:
        engine, prompt = self.ds_engine, prompt_of(kwargs)
        if is_empty_batch(self, kwargs):
            return Request(engine.number, "", {}, is_empty=True)
        config, device = self._ds_config(kwargs), engine.group.device
        if engine.group.size > 1 and (config.compile_config or config.cache_implementation == "paged"):
            raise UnsupportedError(
                'compile_config and cache_implementation="paged" are not supported with tp_size > 1.'
            )
        batchable = family_of(type(self)) in STEPPED
        if batchable and prompt is not None:
            check_token_ids(prompt, self.config.get_text_config().vocab_size)
        if reason := _why_not_decoded(self, config, kwargs) if batchable else None:
            logger.info(f"Not on the fast path: {reason}.")
        autocast = autocast_dtype(device)
        kwargs = {name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in kwargs.items()}
        return Request(
            engine.number,
            "",
            {name: value for name, value in kwargs.items() if name not in PRIVATE_ARGUMENTS},
            defaults=self.generation_config,
            samples=bool(config.do_sample) or "temperature" in kwargs,  # which makes Whisper sample
            batchable=batchable and not reason and not autocast,
            autocast=autocast,
            need=_need(engine, config, kwargs) if engine.pager else 0,
            is_list=is_list,
            private={name: value for name, value in kwargs.items() if name in PRIVATE_ARGUMENTS},
        )

    def _ds_generate_alone(self: Any, request: Request) -> Any:
        engine, group = self.ds_engine, self.ds_engine.group
        if request.batchable:
            weights = engine.fast_path.read(self)
            # Our loop starts a step before the host has read the last one's tokens, which only pays with a graph.
            if weights or request.is_list or (not engine.pager and engine.fast_path.may_replay(self)):
                return decode(engine, request, [0], weights)
        branches = request.samples and group.dp_rank > 0
        with drawing_from(state_for_request(group.device, group.dp_rank) if branches else None, group.device):
            return self._ds_generate_as_stock({**request.kwargs, **request.private})

    def _ds_generate_as_stock(self: Any, kwargs: dict[str, Any]) -> Any:
        """Collective. Stock's own loop, on the model's own forward: in a CUDA graph, where that is safe."""
        engine = self.ds_engine
        with contextlib.ExitStack() as stack:
            if engine.group.can_capture and not engine.pager:
                config, prompt = self._ds_config(kwargs), prompt_of(kwargs)
                width = 0 if prompt is None or self.config.is_encoder_decoder else prompt.shape[-1]
                watches = config.output_attentions or config.output_hidden_states
                if not (watches or speculates(config, kwargs) or "custom_generate" in kwargs):
                    stack.enter_context(engine.fast_path.replaying(self, longest_length(config, width) - width))
            return super().generate(**kwargs)  # type: ignore[misc]

    def _ds_empty_output(self: Any, prompt: Tensor | None, kwargs: dict[str, Any]) -> Any:
        if prompt is None or prompt.is_floating_point():
            prompt = torch.zeros(0, 0, dtype=torch.long, device=self.device)
        if streamer := kwargs.get("streamer"):
            streamer.end()
        return GenerateDecoderOnlyOutput(prompt) if self._ds_config(kwargs).return_dict_in_generate else prompt

    def generate_with(self: Any, loop: Callable[[Prepared], Any], kwargs: dict[str, Any]) -> Any:
        """Stock `generate`, with `loop` for its own."""
        token = _decoder.set((self, loop))
        try:
            return super().generate(**kwargs)  # type: ignore[misc]
        finally:
            _decoder.reset(token)

    def generate_in_turn(self: Any, turn: Turn, defaults: GenerationConfig, kwargs: dict[str, Any]) -> Any:
        """Stock `generate`, on the owner's defaults and following the owner's decisions."""
        if "streamer" in kwargs:
            kwargs = {**kwargs, "streamer": turn.guard_streamer(kwargs["streamer"])}
        token, own_defaults, self.generation_config = _turn.set((self, turn)), self.generation_config, defaults
        try:
            return self._ds_generate_as_stock(kwargs)
        finally:
            _turn.reset(token)
            self.generation_config = own_defaults

    @wraps(GenerationMixin._sample)
    def _sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._ds_loop(super()._sample, *args, **kwargs)  # type: ignore[misc]

    @wraps(GenerationMixin._assisted_decoding)
    def _assisted_decoding(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._ds_loop(super()._assisted_decoding, *args, **kwargs)  # type: ignore[misc]

    def _ds_loop(
        self: Any,
        stock: Callable[..., Any],
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        if (loop := _for(_decoder, self)) is None:
            return stock(input_ids, logits_processor, stopping_criteria, generation_config, **kwargs)
        _decoder.set(None)  # a processor may start a call of its own
        mask, pad, streamer = kwargs.get("attention_mask"), generation_config._pad_token_tensor, kwargs.get("streamer")
        return loop(Prepared(input_ids, mask, generation_config, logits_processor, stopping_criteria, pad, streamer))

    def _get_logits_processor(self: Any, generation_config: GenerationConfig, *args: Any, **kwargs: Any) -> Any:
        processors = super()._get_logits_processor(generation_config, *args, **kwargs)  # type: ignore[misc]
        turn = _for(_turn, self)
        return turn.guard_processors(processors, generation_config) if turn else processors

    def _get_stopping_criteria(
        self: Any, generation_config: GenerationConfig, stopping_criteria: Any, tokenizer: Any = None, **kwargs: Any
    ) -> Any:
        turn, strings = _for(_turn, self), generation_config.stop_strings
        is_guest = turn and not turn.is_member  # the tokenizer stayed with the owner, whose verdict counts
        has_own = any(type(criterion) is StopStringCriteria for criterion in stopping_criteria or ())
        is_kept = strings and isinstance(tokenizer, PreTrainedTokenizerBase) and not has_own
        if is_guest or is_kept:
            generation_config = copy.copy(generation_config)
            generation_config.stop_strings = None
        criteria = super()._get_stopping_criteria(generation_config, stopping_criteria, tokenizer, **kwargs)  # type: ignore[misc]
        if is_kept:
            criteria.append(criterion_for(tokenizer, strings))
        return turn.guard_criteria(criteria) if turn else criteria

    def _valid_auto_compile_criteria(self: Any, *args: Any, **kwargs: Any) -> bool:
        return self.ds_engine.group.size == 1 and super()._valid_auto_compile_criteria(*args, **kwargs)  # type: ignore[misc]


def why_not_fast(model: Any, *args: Any, **kwargs: Any) -> str | None:
    """Why `model.generate(*args, **kwargs)` would not take the fast path, or None if it would. Runs nothing."""
    if not isinstance(model, Generation):
        return "the model was not loaded with a DSPlugin, or can't generate"
    kwargs = _by_name(model, args, kwargs)
    engine, config = model.ds_engine, model._ds_config(kwargs)
    if engine.pager and not engine.pager.holds_everything(_need(engine, config, kwargs)):
        return "the weights don't all fit the budget, so some are streamed"
    return engine.fast_path.why_not(model, is_paged=bool(engine.pager)) or _why_not_decoded(model, config, kwargs)
