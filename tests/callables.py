"""Processors, criteria and streamers such as users write."""

import time

import torch
from transformers import LogitsProcessor, StoppingCriteria


class Favour(LogitsProcessor):
    """Depends on the whole sequence, so that padding it was not given, or another request's tokens, would show."""

    def __init__(self, offset):
        self.offset = offset

    def __call__(self, input_ids, scores):
        favoured = (input_ids.sum(1, keepdim=True) + input_ids.shape[1] + self.offset) % scores.shape[1]
        return scores.scatter_add(1, favoured, torch.full_like(scores[:, :1], 4.0))


class StopAt(StoppingCriteria):
    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores, **kwargs):
        return torch.full((len(input_ids),), input_ids.shape[1] >= self.length, device=input_ids.device)


class Recorder:
    def __init__(self, delay=0):
        self.pieces, self.ends, self.delay = [], 0, delay

    def put(self, value):
        time.sleep(self.delay)
        self.pieces.append(value.tolist())

    def end(self):
        self.ends += 1


class Boom(Exception):
    pass


class Explode:
    """A processor, criterion or streamer that fails on its nth use."""

    def __init__(self, after, kind="processor", error=Boom):
        self.left, self.kind, self.error = after, kind, error

    def put(self, value=None):
        self.left -= 1
        if self.left < 0:
            raise self.error("planted")

    def end(self):
        pass

    def __call__(self, input_ids, scores):
        self.put()
        return scores if self.kind == "processor" else torch.zeros_like(input_ids[:, 0], dtype=torch.bool)

    def as_kwargs(self):
        return {"processor": {"logits_processor": [self]}, "criterion": {"stopping_criteria": [self]}}.get(
            self.kind, {"streamer": self}
        )
