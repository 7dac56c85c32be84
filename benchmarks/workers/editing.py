"""A chat model edits real text, or writes its own, with and without guesses."""

import inspect
import json
import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from hf_dsplugin import DSPlugin

from .cells import LOOKUP
from .loaders import pretrained
from .timing import timed

_LICENSE = " ".join(Path(__file__).parents[2].joinpath("LICENSE").read_text().split())
_CLAUSE = _LICENSE[_LICENSE.index("In no event and under") : _LICENSE.index("9. Accepting")]
TASKS = {
    "editing": [
        f"Rename `data` to `values` in this function, and show all of it.\n\n{inspect.getsource(statistics.median)}",
        f"Add type hints to this function, and show all of it.\n\n{inspect.getsource(textwrap.indent)}",
        f'Rewrite this text with "Author" in the place of "Contributor". Change nothing else.\n\n{_CLAUSE}',
    ],
    "free text": ["Write a short story about a lighthouse keeper."],
}


def run(path: str, assistant_path: str, new_tokens: int, record: str) -> Iterator[dict]:
    model, assistant = (pretrained(name)(ds_plugin=DSPlugin(1)) for name in (path, assistant_path))
    tokenizer, transcripts = AutoTokenizer.from_pretrained(path), defaultdict(list)
    ways = {"plain": {}, "lookup": LOOKUP, "assistant": {"assistant_model": assistant}}
    model.generate(**tokenizer("Warm up", return_tensors="pt"), max_new_tokens=4, **ways["assistant"])
    for kind, tasks in TASKS.items():
        tokens, seconds = Counter(), Counter()
        for task in tasks:
            chat = [{"role": "user", "content": task}]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            prompt = inputs["input_ids"][0].tolist()
            for way, settings in ways.items():
                output, spent = timed(partial(model.generate, **inputs, max_new_tokens=new_tokens, **settings))
                tokens[way] += output.shape[1] - len(prompt)
                seconds[way] += spent
                if way == "plain":
                    transcripts[kind].append([prompt, output[0, len(prompt) :].tolist()])
        Path(record).write_text(json.dumps(transcripts))
        yield {f"{kind}, {way} tokens/s": tokens[way] / seconds[way] for way in ways}
