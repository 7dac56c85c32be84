"""Greedy decoding and sampling, for all the requests of a group that can share a batch."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from hf_dsplugin.fast.steppers import CACHE_FIELD, OwnStepper, Stepper
from hf_dsplugin.generation.chooser import Chooser, Prepared
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.lockstep import Entry, Lockstep
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.generation.requests import Request


def decode(engine: Engine, request: Request | None, members: Sequence[int]) -> Any:
    """Collective. Decodes the group's batchable requests together; `request` is this rank's, if it has one."""
    if request is None:
        return _decode(engine, None, members, False)
    loop = partial(_decode, engine, members=members, has_own_processors=request.has_own_processors)
    return engine.module().generate_with(loop, {**request.kwargs, **request.private})


@torch.no_grad()
def _decode(engine: Engine, prepared: Prepared | None, members: Sequence[int], has_own_processors: bool) -> Any:
    model, group = engine.module(), engine.group
    chooser = entry = None
    if prepared:
        chooser = Chooser(prepared, model.config.vocab_size)
        if members[0] == group.rank:
            ids, mask, config = prepared.input_ids, prepared.attention_mask, prepared.config
            entry = Entry(
                list(members),
                ids.tolist(),
                [0] * len(ids) if mask is None else (mask == 0).sum(1).tolist(),
                chooser.max_length,
                chooser.eos,
                bool(config.return_dict_in_generate),
                has_own_processors,
                state_for_request(group.device, group.dp_rank) if config.do_sample else None,
            )

    usable = engine.is_fast()
    state = [entry and vars(entry), usable, engine.fast_path.staleness(model) if usable else 0]
    described, all_usable, staleness = zip(*group.channel.share(state), strict=True)
    entries = [Entry(**fields) for fields in described if fields]
    randomness = next((entry.randomness for entry in entries if group.rank in entry.members), None)
    with contextlib.ExitStack() as stack:
        stepper: Stepper = OwnStepper(model)
        if all(all_usable):
            stepper = stack.enter_context(engine.fast_path.stepper(model, max(staleness)))
        stack.enter_context(drawing_from(randomness, group.device))
        lockstep = Lockstep(group, stepper, entries, engine.heads, model.config)
        lockstep.run(chooser)

    if chooser is None or not chooser.config.return_dict_in_generate:
        return chooser and chooser.sequences
    fields = {"scores": chooser.scores, "logits": chooser.logits, CACHE_FIELD: lockstep.cache}
    return GenerateDecoderOnlyOutput(sequences=chooser.sequences, **fields)
