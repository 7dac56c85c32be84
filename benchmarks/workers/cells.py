"""The kinds of work in the grid. The cell "batch-32" is `Cells.batch(32)`, and each gives its figures by name."""

import json
import random
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CompileConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

from ..contenders import Contender
from .loaders import pretrained
from .memory import planned_peak
from .timing import generate_seconds, random_prompts, timed

# Llama 3's own settings, and a penalty. Transformers adds its default top-k of 50.
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
LOOKUP = {"prompt_lookup_num_tokens": 10}


class Cells:
    def __init__(
        self, model: PreTrainedModel, contender: Contender, folder: Path, prompt: int, new_tokens: int, repeats: int
    ) -> None:
        self._model, self._folder, self._prompt, self._new, self._repeats = model, folder, prompt, new_tokens, repeats
        self._is_ours = contender.library == "dsplugin"
        # Without dynamic=False, a second batch size would get slower kernels, made for any size.
        static = {"cache_implementation": "static", "compile_config": CompileConfig(dynamic=False)}
        self._generate = partial(generate_seconds, model, **(static if contender.compiled else {}))
        self._is_first = True

    def first(self) -> dict:
        self._is_first = False
        return {"first call s": self._call(1)()}

    def batch(self, rows: int) -> dict:
        call = self._call(rows)
        figures = self.first() if self._is_first and rows == 1 else {}
        if not figures:
            call()
        if plans := self._is_ours and self._model.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        figures[f"batch {rows}"] = rows * self._new / self._median(call)
        if plans:
            planned = planned_peak(self._model, rows, self._prompt + self._new)
            figures[f"batch {rows} planned / peak"] = planned / torch.cuda.max_memory_allocated()
        return figures

    def sampling(self, rows: int, top_k: int = 50) -> dict:
        name = f"sampling batch {rows}" + ("" if top_k else ", no top-k")
        return {name: rows * self._new / self._warm(self._call(rows, **SAMPLING, top_k=top_k))}

    def stops(self) -> dict:
        """With a stop string, a streamer and a processor of the user's."""
        tokenizer = self._tokenizer()
        streamer = transformers.TextIteratorStreamer(tokenizer)
        extras = {"stop_strings": ["w1 w1 w2 w3"], "tokenizer": tokenizer, "streamer": streamer}
        return {"with callables": self._new / self._warm(self._call(1, logits_processor=[lambda _, x: x], **extras))}

    def beams(self, beams: int) -> dict:
        return {f"{beams} beams": self._new / self._warm(self._call(1, num_beams=beams))}

    def prefill(self, length: int) -> dict:
        prompt = random_prompts(self._model, 1, length)
        return {f"prefill {length} ms": 1000 * self._warm(partial(self._generate, prompt, 1))}

    def context(self, length: int) -> dict:
        """Decoding alone: the time of a call for one token is taken off."""
        prompt, steps, config = random_prompts(self._model, 1, length), self._new // 2, self._model.config
        whole, prefill = (self._warm(partial(self._generate, prompt, tokens)) for tokens in (1 + steps, 1))
        weights = self._model.get_memory_footprint()
        if not config.tie_word_embeddings:
            weights -= self._model.get_input_embeddings().weight.nbytes
        token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * self._model.dtype.itemsize
        rate = steps / (whole - prefill)
        return {f"context {length}": rate, f"context {length} GB/s": rate * (weights + token * length) / 1e9}

    def pipeline(self, count: int) -> dict:
        """Stock takes the list as one padded batch of up to 256, its fastest way."""
        pipe = transformers.pipeline("text-generation", self._model, tokenizer=self._tokenizer())
        texts = [" ".join(f"w{token}" for token in prompt) for prompt in self._ragged(count)]
        call = partial(pipe, texts, batch_size=min(count, 256), **self._exact_length())
        first, warm = (count * self._new / timed(call)[1] for _ in range(2))
        return {f"pipeline {count} first": first, f"pipeline {count}": warm}

    def paged(self, count: int) -> dict:
        """Transformers' own continuous batching, on the prompts of `pipeline`."""
        if self._model.device.type != "cuda":
            raise RuntimeError("on a CPU, generate_batch takes all of the machine's memory")
        config = GenerationConfig(max_new_tokens=self._new, do_sample=False, eos_token_id=-1, pad_token_id=0)
        call = partial(self._model.generate_batch, self._ragged(count), generation_config=config, progress_bar=False)
        runs = (timed(call) for _ in range(2))
        first, warm = (sum(len(row.generated_tokens) for row in rows.values()) / seconds for rows, seconds in runs)
        return {f"generate_batch {count} first": first, f"generate_batch {count}": warm}

    def predict(self, count: int) -> dict:
        """`Seq2SeqTrainer.predict`, in batches of 32."""
        rows = random_prompts(self._model, count, self._prompt).tolist()
        data = [{"input_ids": row, "attention_mask": [1] * len(row), "labels": row} for row in rows]
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.Seq2SeqTrainingArguments(
                folder, per_device_eval_batch_size=32, predict_with_generate=True, report_to=[], disable_tqdm=True
            )
            trainer = transformers.Seq2SeqTrainer(self._model, arguments, processing_class=self._tokenizer())
            call = partial(trainer.predict, data, **self._exact_length())
            return {f"predict {count}": count * self._new / self._warm(lambda: timed(call)[1])}

    def lookup(self) -> dict:
        """The gain from prompt lookup when the model is made to write SmolLM2's answers, or a text with no repeats."""
        transcripts = json.loads((self._folder / "transcripts.json").read_text())
        distinct = random.Random(0).sample(range(5, self._model.config.vocab_size), self._prompt + self._new)
        transcripts["no repeats"] = [[distinct[: self._prompt], distinct[self._prompt :]]]
        figures = {}
        for kind, pairs in transcripts.items():
            plain, guessed = (sum(self._recite(*pair, **extra) for pair in pairs) for extra in ({}, LOOKUP))
            figures[f"lookup gain, {kind}"] = plain / guessed
        return figures

    def assistant(self) -> dict:
        """The worst case: the 1B shape's random weights never guess right."""
        assistant = pretrained(str(self._folder / "1b"))(device_map=self._model.device)
        plain, helped = (self._warm(self._call(1, **extra)) for extra in ({}, {"assistant_model": assistant}))
        return {"gain from a useless assistant": plain / helped}

    def _call(self, rows: int, **settings: object) -> Callable[[], float]:
        return partial(self._generate, random_prompts(self._model, rows, self._prompt), self._new, **settings)

    def _median(self, call: Callable[[], float]) -> float:
        return statistics.median(call() for _ in range(self._repeats))

    def _warm(self, call: Callable[[], float]) -> float:
        call()
        return self._median(call)

    def _exact_length(self) -> dict:
        return {"do_sample": False, "min_new_tokens": self._new, "max_new_tokens": self._new, "pad_token_id": 0}

    def _ragged(self, count: int) -> list[list[int]]:
        lengths, rows = random.Random(0), random_prompts(self._model, count, 4 * self._prompt).tolist()
        return [row[: lengths.randint(self._prompt // 4, 4 * self._prompt)] for row in rows]

    def _tokenizer(self) -> PreTrainedTokenizerFast:
        """Token n is the word "wn". Stop strings need a tokenizer that knows "abcdef"."""
        words = {f"w{token}" if token else "abcdef": token for token in range(self._model.config.vocab_size)}
        tokenizer = Tokenizer(models.WordLevel(words, "abcdef"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="abcdef", padding_side="left")

    def _recite(self, prompt: list[int], answer: list[int], **settings: object) -> float:
        script = torch.tensor([prompt + answer], device=self._model.device)

        def dictate(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return scores.scatter(1, script[:, ids.shape[1], None], 1e4)

        settings |= {"logits_processor": [dictate], "eos_token_id": None, "min_new_tokens": None}
        call = partial(self._generate, script[:, : len(prompt)], len(answer), **settings)
        return min(call(), call())
