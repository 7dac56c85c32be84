"""Greedy decoding and sampling, for all the requests of a group that can share a batch."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from hf_dsplugin.distributed import timeline
from hf_dsplugin.distributed.world import join
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.fast.fixed_cache import CACHE_FIELD
from hf_dsplugin.fast.fused import FusedStepper
from hf_dsplugin.fast.guessers import Draft, Lookup
from hf_dsplugin.fast.own import OwnStepper
from hf_dsplugin.fast.speculation import MOST_GUESSES, Guesser, Speculation
from hf_dsplugin.fast.steppers import Stepper
from hf_dsplugin.fast.weights import Weights
from hf_dsplugin.generation.assistants import fast_path_of
from hf_dsplugin.generation.chooser import Chooser
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.jobs import Entry, Job
from hf_dsplugin.generation.lockstep import Lockstep
from hf_dsplugin.generation.prepared import Prepared
from hf_dsplugin.generation.progress import Progress
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.generation.requests import Request
from hf_dsplugin.settings import parse_size
from hf_dsplugin.sharding.memory import available_bytes
from hf_dsplugin.sharding.workspace import PREFILL_TOKENS, Workload, working_bytes

_USABLE = 0.9  # of the free memory: the allocator loses some to fragments
_LISTED_ROWS = 16  # of a list at a time, on the model's own forward


def decode(engine: Engine, request: Request | None, members: Sequence[int], weights: Weights | None = None) -> Any:
    """Collective. Decodes the group's batchable requests together; `request` is this rank's, if it has one.

    A caller that has just read the model for the fused decoder passes the `weights`.
    """
    model = engine.module()
    with timeline.phase("prefill", model):
        loop = partial(_decode, engine, model, weights or engine.fast_path.read(model), request, members)
        return model.generate_with(loop, {**request.kwargs, **request.private}) if request else loop(None)


@torch.no_grad()
def _decode(
    engine: Engine,
    model: Any,
    weights: Weights | None,
    request: Request | None,
    members: Sequence[int],
    prepared: Prepared | None,
) -> Any:
    group = engine.group
    chooser = entry = assistant = None
    with contextlib.ExitStack() as stack:
        if request and prepared:
            prepared.is_list, assistant = request.is_list, request.kwargs.get("assistant_model")
            assert prepared.is_rowwise or not prepared.is_list, "`can_generate_each` comes first"
            progress = Progress(len(prepared.input_ids), members[0] == group.rank and group.dp_rank == 0)
            stack.callback(progress.close)
            chooser = Chooser(prepared, model.config.get_text_config().vocab_size, progress)
            entry = _entry(engine, request, members, prepared) if members[0] == group.rank else None

        described, fusable = zip(*group.channel.share([entry and vars(entry), weights is not None]), strict=True)
        jobs = [Job.of(Entry(**fields)) for fields in described if fields]
        if any(job.entry.assisted and len(job.members) < group.size for job in jobs):
            raise UnsupportedError(
                "`assistant_model` can't be sent to other ranks, so it needs the same call on all of a TP group."
            )
        stepper = stack.enter_context(_stepper(engine, model, weights if all(fusable) else None, jobs, assistant))
        if chooser:
            chooser.sampler.has_kernels = group.device.type == "cuda" and not isinstance(stepper, OwnStepper)
        randomness = next((job.entry.randomness for job in jobs if group.rank in job.members), None)
        stack.enter_context(drawing_from(randomness, group.device))
        lockstep = Lockstep(group, stepper, jobs, engine.heads, model.config)
        lockstep.run(chooser)

    if chooser is None:
        return None
    if chooser.prepared.is_list:
        return chooser.separate_sequences()
    if not chooser.prepared.config.return_dict_in_generate:
        return chooser.sequences()
    fields = {"scores": chooser.sampler.scores, "logits": chooser.logits, CACHE_FIELD: lockstep.cache}
    return GenerateDecoderOnlyOutput(sequences=chooser.sequences(), **fields)


def _entry(engine: Engine, request: Request, members: Sequence[int], prepared: Prepared) -> Entry:
    config, assistant = prepared.config, request.kwargs.get("assistant_model")
    lookup = config.prompt_lookup_num_tokens and (config.prompt_lookup_num_tokens, config.max_matching_ngram_size or 2)
    assisted = 0 if lookup or assistant is None else assistant.generation_config.num_assistant_tokens or MOST_GUESSES
    return Entry(
        members=list(members),
        prompts=prepared.prompts,
        width=prepared.input_ids.shape[1],
        most=prepared.most_tokens(),
        least=prepared.least_tokens(),
        eos=prepared.eos,
        is_list=prepared.is_list,
        is_rowwise=prepared.is_rowwise,
        needs_lockstep=bool(config.do_sample or prepared.streamer is not None) and not prepared.is_list,
        takes_best=prepared.is_rowwise and not config.do_sample and not prepared.other_processors,
        has_criteria=bool(prepared.other_criteria),
        returns_cache=bool(config.return_dict_in_generate),
        has_own_processors=request.has_own_processors and not prepared.is_rowwise,
        randomness=state_for_request(engine.group.device, engine.group.dp_rank) if config.do_sample else None,
        lookup=lookup,
        assisted=int(assisted),
    )


def _budget(engine: Engine, model: Any, jobs: Sequence[Job]) -> int:
    """Collective. The bytes that every rank has for the cache and the scores."""
    device, limit = engine.group.device, engine.settings.max_memory
    free = int(_USABLE * available_bytes(device, join(engine.timeout).ranks_on_device))
    if limit:
        free = min(free, parse_size(limit) - engine.plan.weight_bytes)
    tokens = sum(sum(map(len, job.entry.prompts)) + sum(job.entry.most) for job in jobs)
    prefill = Workload(1, min(tokens, PREFILL_TOKENS))
    workspace = working_bytes(model, engine.plan, prefill, device.type == "cuda")[1]
    return min(engine.group.channel.share(free - workspace))


@contextlib.contextmanager
def _stepper(
    engine: Engine, model: Any, weights: Weights | None, jobs: Sequence[Job], assistant: Any
) -> Iterator[Stepper]:
    """Collective. The fastest that every rank can use: there are `weights` if all can use the fused decoder."""
    fast_path = engine.fast_path
    enough_rows = _LISTED_ROWS if any(job.entry.is_list for job in jobs) else math.inf
    if weights:
        with fast_path.stepper(model, weights, _budget(engine, model, jobs)) as fused:
            if fused and fused.needs_rolling_cache([length for job in jobs for length in job.least_at_once()]):
                yield OwnStepper(model, engine.group, 1, None, rolls=True)
                return
            if fused:
                with _guesser(engine, jobs, fused, assistant) as guesser:
                    yield Speculation(fused, guesser, jobs[0].rows[0].tokens) if guesser else fused
                return
    steps = max(most for job in jobs for most in job.entry.most)
    with contextlib.nullcontext() if engine.pager else fast_path.replaying(model, steps):
        yield OwnStepper(model, engine.group, enough_rows, fast_path.replay())


@contextlib.contextmanager
def _guesser(engine: Engine, jobs: Sequence[Job], fused: FusedStepper, assistant: Any) -> Iterator[Guesser | None]:
    """Collective. Guesses serve a row that is decoded alone; they never change its tokens."""
    entry, group = jobs[0].entry, engine.group
    if len(jobs) > 1 or not (entry.lookup or entry.assisted):
        yield None
    elif entry.lookup:
        yield Lookup(*entry.lookup, fused)
    else:
        path = fast_path_of(assistant, engine)
        weights = path.read(assistant)
        is_fusable = all(group.channel.share(weights is not None))
        with path.stepper(assistant, weights) if weights and is_fusable else contextlib.nullcontext() as drafter:
            passed = all(group.channel.share(drafter is not None))
            yield Draft(entry.assisted, drafter, fused, group) if drafter and passed else None
