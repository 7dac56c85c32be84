"""The timed work: a load, and a whole `generate` call."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
from transformers import PreTrainedModel

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[T, float]:
    _synchronize()
    start = time.perf_counter()
    result = work()
    _synchronize()
    return result, time.perf_counter() - start


def random_prompts(model: PreTrainedModel, batch: int, length: int, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(5, model.config.vocab_size, (batch, length), generator=generator).to(model.device)


def generate_seconds(model: PreTrainedModel, prompts: torch.Tensor, new_tokens: int, **settings: object) -> float:
    """Times a call that makes exactly `new_tokens` tokens: greedily, unless `settings` say otherwise."""
    settings = {
        "do_sample": False,
        "min_new_tokens": new_tokens,
        "max_new_tokens": new_tokens,
        "eos_token_id": 2,
        **settings,
    }
    mask = torch.ones_like(prompts)
    output, seconds = timed(lambda: model.generate(prompts, attention_mask=mask, pad_token_id=0, **settings))
    expected = (len(prompts), (1 if model.config.is_encoder_decoder else prompts.shape[1]) + new_tokens)
    if output.shape != expected:
        raise RuntimeError(f"generate returned the shape {tuple(output.shape)}, not {expected}")
    return seconds


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
