"""What one loaded model can do for a request, on this rank, once its group has agreed to serve it."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.fast.path import FastPath
from hf_dsplugin.fast.steppers import CACHE_FIELD, OwnStepper, Stepper
from hf_dsplugin.generation.chooser import Chooser, Prepared
from hf_dsplugin.generation.heads import Heads
from hf_dsplugin.generation.hooks import guarding_hooks
from hf_dsplugin.generation.lockstep import Entry, Lockstep
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.generation.requests import Request
from hf_dsplugin.generation.turns import Turn
from hf_dsplugin.settings import Settings
from hf_dsplugin.sharding.memory import Workload, working_bytes
from hf_dsplugin.sharding.plan import Plan
from hf_dsplugin.zero3.pager import Pager
from hf_dsplugin.zero3.weights import gathered


class Engine:
    """Holds its model weakly, so that `del model` frees the weights at once."""

    def __init__(
        self, number: int, model: Any, plan: Plan, group: Group, settings: Settings, pager: Pager | None
    ) -> None:
        self.number, self.plan, self.group, self.timeout = number, plan, group, settings.timeout
        self.pager = pager
        self._streams = False  # whether the open session leaves some weights where they rest
        self.fast_path = FastPath(model, plan, group, settings.fast)
        self._modules = weakref.WeakValueDictionary(model.named_modules())
        self._heads = Heads(plan, group)
        self._has_dropout = any(value for key, value in vars(model.config).items() if key.endswith(("dropout", "drop")))
        rotary = getattr(model.base_model, "rotary_emb", None)
        self._rotary: Any = rotary if getattr(rotary, "rope_type", None) == "dynamic" else None
        self._rope_states: list[Any] = [
            self._rotary and (self._rotary.inv_freq, self._rotary.max_seq_len_cached)
        ] * group.size

    def module(self, path: str = "") -> Any:
        if (module := self._modules.get(path)) is None:
            raise UnsupportedError("A rank calls a model, or a part of one, that this rank has deleted.")
        return module

    def vetted(self) -> contextlib.AbstractContextManager[None]:
        """Collective. Refuses what the user has done to a split model that would make its ranks disagree."""
        for path in self.plan.roles:  # an adapter around a slice would compute as if its own weights were whole
            parent, _, name = path.rpartition(".")
            if parent in self._modules and self._modules[parent]._modules.get(name) is not self._modules.get(path):
                raise UnsupportedError(f"{path} is split across ranks, so it can't be wrapped or replaced, as by LoRA.")
        modules = list(self._modules.items())
        if self._has_dropout and any(module.training for _, module in modules):
            raise UnsupportedError("Dropout would differ between the ranks that split this model: call model.eval().")
        return guarding_hooks(modules, self.group)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Goes around a whole call, so that the replicas which hold shares of these weights hear of its failure."""
        return self.pager.gatherer.group.call(self.timeout) if self.pager else contextlib.nullcontext()

    @contextlib.contextmanager
    def weights(self, need: int) -> Iterator[None]:
        """Collective over the replicas. Makes weights that rest elsewhere available; see `Pager.session`."""
        if self.pager is None or self.pager.is_open():
            yield
            return
        if need:
            need += max(self.group.channel.share(self.pager.shortfall()))
        with (
            self.pager.session(need) as everything,
            gathered(self.module(), self.pager) if everything else contextlib.nullcontext(),
        ):
            self._streams = not everything
            try:
                yield
            finally:
                self.fast_path.release()

    def need(self, rows: int, prompt: int, length: int) -> int:
        """The bytes that a `generate` call takes besides weights."""
        on_gpu = self.group.device.type == "cuda"
        return sum(working_bytes(self.module(), self.plan, Workload(rows, length), on_gpu, prompt)) + 1

    def is_fast(self) -> bool:
        return not self._streams and self.fast_path.why_not(self.module()) is None

    def decode(self, request: Request | None, members: Sequence[int]) -> Any:
        """Collective. Decodes the group's batchable requests together; `request` is this rank's, if it has one."""
        if request is None:
            return self._decode(None, members, False)
        decode = partial(self._decode, members=members, has_own_processors=request.has_own_processors)
        return self.module().generate_with(decode, {**request.kwargs, **request.private})

    @torch.no_grad()
    def _decode(self, prepared: Prepared | None, members: Sequence[int], has_own_processors: bool) -> Any:
        model, group = self.module(), self.group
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

        usable = self.is_fast()
        state = [entry and vars(entry), usable, self.fast_path.staleness(model) if usable else 0]
        described, all_usable, staleness = zip(*group.channel.share(state), strict=True)
        entries = [Entry(**fields) for fields in described if fields]
        randomness = next((entry.randomness for entry in entries if group.rank in entry.members), None)
        with contextlib.ExitStack() as stack:
            stepper: Stepper = OwnStepper(model)
            if all(all_usable):
                stepper = stack.enter_context(self.fast_path.stepper(model, max(staleness)))
            stack.enter_context(drawing_from(randomness, group.device))
            lockstep = Lockstep(group, stepper, entries, self._heads, model.config)
            lockstep.run(chooser)

        if chooser is None or not chooser.config.return_dict_in_generate:
            return chooser and chooser.sequences
        fields = {"scores": chooser.scores, "logits": chooser.logits, CACHE_FIELD: lockstep.cache}
        return GenerateDecoderOnlyOutput(sequences=chooser.sequences, **fields)

    def run(self, request: Request, turn: Turn) -> Any:
        """Collective. Runs stock Transformers on one request, which every rank has by now."""
        module = self.module(request.path)
        dtype = getattr(torch, request.autocast) if request.autocast else None
        with torch.autocast(self.group.device.type, dtype, enabled=dtype is not None), self._rope_of(turn.members):
            if request.defaults is None:
                call = partial(module.forward, *request.args, **request.kwargs)
            else:
                call = partial(module.generate_in_turn, turn, request.defaults, {**request.kwargs, **request.private})
            return self._heads.around(call, [*request.args, *request.kwargs.values()])

    @contextlib.contextmanager
    def _rope_of(self, members: Sequence[int]) -> Iterator[None]:
        """Dynamic RoPE remembers the longest call so far. A rank must not feel the calls that it ran for others."""
        if rotary := self._rotary:
            rotary.inv_freq, rotary.max_seq_len_cached = self._rope_states[members[0]]
        yield
        for member in members if rotary else ():
            self._rope_states[member] = (rotary.inv_freq, rotary.max_seq_len_cached)
