"""A dataset through a pipeline with `split=True`, until every rank has every result."""

from collections.abc import Iterator

import torch
from transformers import pipeline

from hf_dsplugin import DSPlugin

from .timing import timed


def run(path: str, count: int, tokens: int) -> Iterator[dict]:
    pipe = pipeline("feature-extraction", path, dtype=torch.float32, ds_plugin=DSPlugin(1))
    ids = torch.randint(100, 10_000, (count, tokens), generator=torch.Generator().manual_seed(0))
    texts = pipe.tokenizer.batch_decode(ids)
    options = {"split": True, "return_tensors": True, "tokenize_kwargs": {"truncation": True, "max_length": tokens}}
    pipe(texts[:4], **options)
    results, seconds = timed(lambda: pipe(texts, **options))
    yield {"results": len(results), "seconds": seconds}
