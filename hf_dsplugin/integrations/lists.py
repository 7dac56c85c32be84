"""A text-generation pipeline that hands a whole list of prompts to continuous batching."""

import copy
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset
from transformers import TextGenerationPipeline
from transformers.pipelines.pt_utils import PipelineIterator

from hf_dsplugin.integrations.generate import Generation
from hf_dsplugin.integrations.patching import override

_PROMPTS_AT_ONCE, _PADDED_TOKENS_AT_ONCE = 4096, 1 << 23


@override(TextGenerationPipeline, lambda pipe: isinstance(pipe.model, Generation))
class _ContinuousBatching:
    """Gives each prompt the result of a call of its own. A generator is left to stock, which does not read ahead."""

    def get_iterator(
        self: Any,
        stock: Callable[..., Any],
        inputs: Any,
        num_workers: int,
        batch_size: int,
        preprocess_params: dict[str, Any],
        forward_params: dict[str, Any],
        postprocess_params: dict[str, Any],
    ) -> Any:
        settings = _settings(self, forward_params) if _has_index(inputs) else None
        if settings is None or not self.model.can_generate_each(settings):
            arguments = (inputs, num_workers, batch_size, preprocess_params, forward_params, postprocess_params)
            return stock(*arguments)
        outputs = _Outputs(self, inputs, preprocess_params, forward_params, settings)
        return PipelineIterator(outputs, self.postprocess, postprocess_params)


def _has_index(inputs: Any) -> bool:
    return isinstance(inputs, Sized) and not isinstance(inputs, IterableDataset)


class _Listener:
    """Stands in for the model, to hear the settings that the pipeline passes to `generate`."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def generate(self, input_ids: Tensor, attention_mask: None, **settings: Any) -> Tensor:
        self.settings = settings
        return input_ids


def _settings(pipeline: Any, forward_params: dict[str, Any]) -> dict[str, Any] | None:
    if type(pipeline)._forward is not TextGenerationPipeline._forward:
        return None
    twin = copy.copy(pipeline)
    twin.model = _Listener(pipeline.model)
    twin._forward({"input_ids": torch.zeros(1, 1), "prompt_text": ""}, **forward_params)
    return twin.model.settings


class _Outputs:
    """What the pipeline's `forward` would give for each input."""

    def __init__(self, pipeline: Any, inputs: Any, preprocess_params: Any, forward_params: Any, settings: Any) -> None:
        self._pipeline, self._inputs, self._settings = pipeline, inputs, settings
        self._preprocess_params, self._forward_params = preprocess_params, forward_params

    def __len__(self) -> int:
        return len(self._inputs)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        pipeline = self._pipeline
        encoded = (pipeline.preprocess(self._inputs[index], **self._preprocess_params) for index in range(len(self)))
        for items in _portions(encoded):
            prompts = [_prompt(item) for item in items]
            with pipeline.device_placement():
                results = iter(self._generate([prompt for prompt in prompts if prompt is not None]))
            for item, prompt in zip(items, prompts, strict=True):
                if prompt is None or (sequences := next(results)) is None:
                    yield pipeline.forward(item, **self._forward_params)
                else:
                    yield {
                        "generated_sequence": sequences[None],
                        "input_ids": prompt[None],
                        "prompt_text": item["prompt_text"],
                    }

    def _generate(self, prompts: list[Tensor]) -> list[Tensor | None]:
        if not prompts:
            return []
        ids = pad_sequence(prompts, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
        results = self._pipeline.model.generate_each(input_ids=ids, attention_mask=mask, **self._settings)
        return results or [None] * len(prompts)


def _portions(items: Iterator[Any]) -> Iterator[list[Any]]:
    """`generate` takes a padded matrix, which must stay small however long the list is."""
    portion: list[Any] = []
    width = 0
    for item in items:
        width = max(width, length := item["input_ids"].shape[1])
        if portion and (len(portion) == _PROMPTS_AT_ONCE or len(portion) * width >= _PADDED_TOKENS_AT_ONCE):
            yield portion
            portion, width = [], length
        portion.append(item)
    if portion:
        yield portion


def _prompt(item: Any) -> Tensor | None:
    """None for one that is empty or padded, which stock treats in ways of its own."""
    ids, mask = item["input_ids"], item.get("attention_mask")
    return ids[0] if len(ids) == 1 and ids.numel() and (mask is None or mask.all()) else None
