"""One model's fast path: whether it may run now, and what it keeps from call to call."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import RankError
from hf_dsplugin.fast.checks import TOLERANCE, forwards_of, has_hooks, layout_of, modules_of, probe
from hf_dsplugin.fast.checks import is_users_hook as is_users_hook
from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.fast.fused import FusedStepper
from hf_dsplugin.fast.graphs import StepGraphs
from hf_dsplugin.fast.replay import Replay, Replays
from hf_dsplugin.fast.torch_ops import TorchOps
from hf_dsplugin.fast.weights import GATES, activation_of, addresses, structure
from hf_dsplugin.sharding.architectures import Role, family_of
from hf_dsplugin.sharding.plan import Plan
from hf_dsplugin.sharding.traits import FUSED, is_causal

logger = logging.getLogger("hf_dsplugin")

_EXACT_ATTENTION = ("sdpa", "eager", "flash_attention_2", "flash_attention_3", "flex_attention")
_KNOWN_PACKAGES = {"torch", "transformers", "peft", "hf_dsplugin"}  # their modules count no steps in Python

_replay: ContextVar[tuple["FastPath", Replay] | None] = ContextVar("replay", default=None)


def _is_split_like_llama(plan: Plan) -> bool:
    outputs = {role for path, role in plan.roles.items() if path.endswith((".o_proj", ".down_proj"))}
    return "lm_head" in plan.roles and outputs == {Role.ATTENTION_OUT, Role.MLP_OUT}


class FastPath:
    def __init__(self, model: Any, plan: Plan, group: Group, enabled: bool) -> None:
        self._plan, self._group, self._enabled = plan, group, enabled
        self._layout, self._forwards = layout_of(modules_of(model)), forwards_of(modules_of(model))
        self._never = None if enabled else "fast=False"
        if family_of(type(model)) not in FUSED or not _is_split_like_llama(plan):
            self._never = self._never or f"the fused decoder does not cover {type(model).__name__}"
        self._checked: list[Any] = []  # the structure that the last check ran on
        self._failure: str | None = None  # of that check
        self._addresses: list[int] = []  # of the tensors that the decoder was built on
        self._decoder: Decoder | None = None
        self._graphs: StepGraphs | None = None
        self._replays = Replays(group)
        self._lock = threading.RLock()
        self._user: int | None = None  # the thread whose call is using the graphs' buffers

    def why_not(self, model: Any) -> str | None:
        """What keeps the model, as it is now, from the fused decoder."""
        if self._never:
            return self._never
        config, modules = model.config.get_text_config(), modules_of(model)
        if layout_of(modules) != self._layout:
            return "a module was added or replaced"
        if reason := self._needs_python(model, modules):
            return reason
        if activation_of(config) not in GATES:
            return f"the activation is {activation_of(config)}"
        if config._attn_implementation not in _EXACT_ATTENTION or not is_causal(config):
            return f"attention is {config._attn_implementation}, or not causal"
        if len(model.lm_head.weight) != len(self._plan.tensors["lm_head.weight"].shard.span(0)):
            return "the vocabulary was resized"
        return self._failure if self._failure and structure(modules) == self._checked else None

    def staleness(self, model: Any) -> int:
        """0: ready. 1: the weights have moved. 2: the model has changed, so the check must run again."""
        modules = modules_of(model)
        return 2 if structure(modules) != self._checked else int(addresses(modules) != self._addresses)

    def release(self) -> None:
        """Lets go of the weights."""
        if self._graphs:
            self._graphs.drop_graphs()
        self._addresses, self._decoder, self._graphs = [], None, None

    @contextlib.contextmanager
    def stepper(self, model: Any, staleness: int, budget: int = 1 << 62) -> Iterator[FusedStepper | None]:
        """Collective. The fused stepper, if it passes its check."""
        with self._in_use():
            if staleness:
                self._rebuild(model, check=staleness > 1)
            yield FusedStepper(self._decoder, self._graphs, budget) if self._decoder else None

    @contextlib.contextmanager
    def replaying(self, model: Any, max_steps: int) -> Iterator[None]:
        """Collective. Goes around a call on the model's own forward, whose steps `replay` then serves."""
        kind = self.kind_of_step(model)
        with contextlib.ExitStack() as stack:
            if self._group.can_capture and all(self._group.channel.share(kind is not None)):
                stack.enter_context(self._in_use())
                token = _replay.set((self, Replay(model, self._group, self._replays, kind, max_steps)))
                stack.callback(_replay.reset, token)
            yield

    def kind_of_step(self, model: Any) -> Any:
        """What a verdict on capturing the model's own step holds for; None if that is not to be tried."""
        if not (self._enabled and self._group.can_capture):
            return None
        modules = modules_of(model)
        forwards = tuple(type(module).forward for module in modules)
        packages = {getattr(forward, "__module__", "").partition(".")[0] for forward in set(forwards)}
        attention = model.config.get_text_config(decoder=True)._attn_implementation
        if not packages <= _KNOWN_PACKAGES or attention not in ("sdpa", "eager") or self._needs_python(model, modules):
            return None
        if any(module._compiled_call_impl for module in modules):
            return None
        return hash(forwards), attention, model.dtype

    def replay(self) -> Replay | None:
        owner, replay = _replay.get() or (None, None)
        return replay if owner is self else None

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            self._user = threading.get_ident()
            try:
                yield
            finally:
                self._user = None

    def _needs_python(self, model: Any, modules: list[Any]) -> str | None:
        """Why the model's own code must run for every step."""
        if self._user == threading.get_ident():
            return "the call is made from inside another"
        if model.training:
            return "the model is in training mode"
        if torch.is_autocast_enabled(self._group.device.type):
            return "autocast is on"
        if model.dtype not in TOLERANCE or model.device != self._group.device:
            return f"the model is in {model.dtype} on {model.device}"
        if has_hooks(modules) or forwards_of(modules) != self._forwards:
            return "a module has a hook or a replaced forward"
        return None

    def _rebuild(self, model: Any, check: bool) -> None:
        self.release()
        try:
            ops = TorchOps()
            if self._group.device.type == "cuda":
                from hf_dsplugin.fast.triton_ops import TritonOps

                ops = TritonOps()
            with torch.inference_mode(False):
                decoder = Decoder(model, self._plan, self._group, ops)
            graphs, error = StepGraphs(decoder) if self._group.can_capture else None, 0.0
            if check:
                ops.prepare(decoder.layers[-1], decoder.head)
                error = probe(decoder, graphs, model)
        except (RankError, torch.OutOfMemoryError):
            raise
        except Exception as cause:  # no Triton, no C compiler for it, or a card that it does not support
            self._never = f"the fused decoder can't run here ({type(cause).__name__}: {cause})"
            logger.warning(f"Using the model's own forward: {self._never}")
            if self._group.size > 1:  # the peers are in a collective that this rank won't join
                raise
            return
        error = max(self._group.channel.share(error))
        modules = modules_of(model)
        self._checked, self._addresses, self._failure = structure(modules), addresses(modules), None
        if error <= TOLERANCE[model.dtype]:
            self._decoder, self._graphs = decoder, graphs
        else:
            self._failure = f"the fused decoder's logits differ from the model's own by {error:.2%}"
            logger.warning(f"Using the model's own forward: {self._failure}.")
