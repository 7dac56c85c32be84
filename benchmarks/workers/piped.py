"""A text-generation pipeline's call, beside `generate` on the same model and tokens."""

from collections.abc import Iterator
from statistics import median

from transformers import pipeline

from hf_dsplugin import DSPlugin

from .timing import timed

PROMPT = "The history of the printing press begins in the fifteenth century, when"


def run(path: str, new_tokens: int, repeats: int) -> Iterator[dict]:
    plugin = DSPlugin(DSPlugin().world().size)
    pipe = pipeline("text-generation", path, ds_plugin=plugin)
    inputs = pipe.tokenizer(PROMPT, return_tensors="pt").to(pipe.device)
    settings = {"do_sample": False, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    calls = (lambda: pipe.model.generate(**inputs, **settings), lambda: pipe(PROMPT, **settings))
    # They take turns, so that a machine that slows down slows both.
    _, *pairs = ([timed(call)[1] for call in calls] for _ in range(repeats + 1))
    plain, piped = map(median, zip(*pairs, strict=True))
    added = median(second / first - 1 for first, second in pairs)
    yield {"generate ms": 1e3 * plain, "pipeline ms": 1e3 * piped, "added %": 100 * added}
