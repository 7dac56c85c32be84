"""Logits of which each rank holds a share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.sharding.collectives import joined
from hf_dsplugin.sharding.shard import Shard


@dataclass(frozen=True)
class Vocabulary:
    group: Group
    spans: Sequence[range]  # by rank, or only one if every rank has it all
    argmax: Callable[[Tensor], Tensor]

    @property
    def is_split(self) -> bool:
        return len(self.spans) > 1

    @property
    def own(self) -> range:
        return self.spans[self.group.rank if self.is_split else 0]

    def whole(self, logits: Tensor) -> Tensor:
        """Collective. [rows, share] -> [rows, vocabulary]"""
        return joined(self.group, logits, Shard.of_widths(map(len, self.spans)), 1) if self.is_split else logits

    def best(self, logits: Tensor) -> Tensor:
        """Collective. The `argmax` of the whole, for which each rank sends one token and its logit."""
        token = self.argmax(logits)
        if not self.is_split:
            return token
        value = logits.gather(1, token[:, None])[:, 0]
        offers = self.group.all_gather(torch.stack([value.double(), token.double() + self.own.start]))
        token = offers[:, 1].gather(0, offers[:, 0].argmax(0, keepdim=True))[0]
        return token.long().clamp_(0, self.spans[-1].stop - 1)  # an aborted collective leaves garbage
