"""Stock's criterion for stop strings reads the whole vocabulary, which takes longer than a short call. It is kept."""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from transformers import StopStringCriteria

_KEPT = 4  # for each tokenizer; one takes some megabytes of the device
_makers: weakref.WeakKeyDictionary[Any, Callable[..., StopStringCriteria]] = weakref.WeakKeyDictionary()


def criterion_for(tokenizer: Any, strings: str | Sequence[str]) -> StopStringCriteria:
    if tokenizer not in _makers:
        weak = weakref.ref(tokenizer)
        _makers[tokenizer] = lru_cache(_KEPT)(lambda strings, added: StopStringCriteria(weak(), strings))
    added = tuple((token, str(text)) for token, text in tokenizer.added_tokens_decoder.items())
    return _makers[tokenizer]((strings,) if isinstance(strings, str) else tuple(strings), added)
