"""One model's fast path: whether it may run now, and what it keeps from call to call."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.checks import constants_of, modules_of, why_not_stock
from hf_dsplugin.fast.checks import is_users_hook as is_users_hook
from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.fast.fused import FusedStepper
from hf_dsplugin.fast.graphs import StepGraphs
from hf_dsplugin.fast.reader import Layout, NotFusable, Reader
from hf_dsplugin.fast.replay import Replay, Replays
from hf_dsplugin.fast.selftest import TOLERANCE, probe
from hf_dsplugin.fast.torch_ops import TorchOps
from hf_dsplugin.fast.weights import Weights
from hf_dsplugin.kernels.fallback import describe
from hf_dsplugin.sharding.architectures import Role, family_of
from hf_dsplugin.sharding.plan import Plan
from hf_dsplugin.sharding.traits import FUSED

logger = logging.getLogger("hf_dsplugin")

_replay: ContextVar[tuple["FastPath", Replay] | None] = ContextVar("replay", default=None)


def _is_split_like_llama(plan: Plan) -> bool:
    outputs = {role for path, role in plan.roles.items() if path.endswith((".o_proj", ".down_proj"))}
    return "lm_head" in plan.roles and outputs == {Role.ATTENTION_OUT, Role.MLP_OUT}


class FastPath:
    """Judges the model afresh at each call. It keeps the decoder and its graphs while they fit what it finds."""

    def __init__(self, model: Any, plan: Plan, group: Group, enabled: bool) -> None:
        self._plan, self._group, self._enabled = plan, group, enabled
        self._never = None if enabled else "fast=False"
        if family_of(type(model)) not in FUSED or not _is_split_like_llama(plan):
            self._never = self._never or f"the fused decoder does not cover {type(model).__name__}"
        self._tested: list[Any] = []  # the settings that the last self-test ran on
        self._failure: str | None = None  # of that test
        self._addresses: list[Any] = []  # of the tensors that the decoder was built on
        self._decoder: Decoder | None = None
        self._graphs: StepGraphs | None = None
        self._replays = Replays(group)
        self._lock = threading.RLock()
        self._user: int | None = None  # the thread whose call is using the graphs' buffers
        self._stream: torch.cuda.Stream | None = None  # of the latest call

    def read(self, model: Any) -> Weights | None:
        """The model as the fused decoder would run it now, if it can."""
        try:
            return self._read(model, is_paged=False)
        except NotFusable as reason:
            logger.info(f"Not on the fused decoder: {reason}.")
            return None

    def why_not(self, model: Any, is_paged: bool = False) -> str | None:
        """What keeps the model from the fused decoder. With `is_paged`, once its weights have been fetched."""
        try:
            self._read(model, is_paged)
        except NotFusable as reason:
            return str(reason)
        return None

    def release(self) -> None:
        """Lets go of the weights."""
        if self._graphs:
            self._graphs.drop_graphs()
        self._addresses, self._decoder, self._graphs = [], None, None

    @contextlib.contextmanager
    def stepper(self, model: Any, weights: Weights, budget: int = 1 << 62) -> Iterator[FusedStepper | None]:
        """Collective. The fused stepper on what `read` gave, if it passes its self-test."""
        with self._in_use():
            own = [weights.settings != self._tested, weights.addresses() != self._addresses]
            is_untested, has_moved = map(any, zip(*self._group.channel.share(own), strict=True))
            if is_untested or has_moved:
                self._rebuild(model, weights, test=is_untested)
            yield FusedStepper(self._decoder, self._graphs, budget) if self._decoder else None

    @contextlib.contextmanager
    def replaying(self, model: Any, max_steps: int) -> Iterator[None]:
        """Collective. Goes around a call on the model's own forward, whose steps `replay` then serves."""
        kind = (constants_of(model), model.dtype) if self.may_replay(model) else None  # what a verdict holds for
        with contextlib.ExitStack() as stack:
            if self._group.can_capture and all(self._group.channel.share(kind is not None)):
                stack.enter_context(self._in_use())
                token = _replay.set((self, Replay(model, self._group, self._replays, kind, max_steps)))
                stack.callback(_replay.reset, token)
            yield

    def may_replay(self, model: Any) -> bool:
        """Whether to try to capture the model's own step."""
        if not (self._enabled and self._group.can_capture) or self._needs_python(model):
            return False
        attention = model.config.get_text_config(decoder=True)._attn_implementation
        return attention in ("sdpa", "eager") and not any(module._compiled_call_impl for module in modules_of(model))

    def replay(self) -> Replay | None:
        owner, replay = _replay.get() or (None, None)
        return replay if owner is self else None

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """One call at a time has the graphs' buffers, on the host and on the device."""
        device = self._group.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        with self._lock:
            if stream and self._stream and stream != self._stream:  # the last call may have left a step running
                stream.wait_stream(self._stream)
            self._user, self._stream = threading.get_ident(), stream
            try:
                yield
            finally:
                self._user = None

    @cached_property
    def _layout(self) -> Layout:
        return Layout.of(self._plan)

    def _read(self, model: Any, is_paged: bool) -> Weights:
        if reason := self._never or self._needs_python(model):
            raise NotFusable(reason)
        weights = Reader(model, self._layout, self._group, is_paged).read()
        if self._failure and (is_paged or weights.settings == self._tested):
            raise NotFusable(self._failure)
        return weights

    def _needs_python(self, model: Any) -> str | None:
        """Why the model's own code must run for every step."""
        if self._user == threading.get_ident():
            return "the call is made from inside another"
        if model.training:
            return "the model is in training mode"
        if torch.is_autocast_enabled(self._group.device.type):
            return "autocast is on"
        if model.dtype not in TOLERANCE or model.device != self._group.device:
            return f"the model is in {model.dtype} on {model.device}"
        return why_not_stock(model)

    def _rebuild(self, model: Any, weights: Weights, test: bool) -> None:
        """Collective. Afterwards every rank has a decoder, or none has."""
        self.release()
        failure = self._first(self._build(weights, test))
        if test and not failure:
            failure = self._first(self._test(model))
        self._tested, self._addresses, self._failure = weights.settings, weights.addresses(), failure
        if failure:
            self.release()
            logger.warning(f"Using the model's own forward: {failure}.")

    def _first(self, failure: str | None) -> str | None:
        """Collective."""
        return next(filter(None, self._group.channel.share(failure)), None)

    def _build(self, weights: Weights, prepare: bool) -> str | None:
        """Starts no collective, so a rank whose kernels fail leaves none of its peers waiting in one."""
        try:
            ops = TorchOps()
            if self._group.device.type == "cuda":
                from hf_dsplugin.fast.triton_ops import TritonOps

                ops = TritonOps()
            with torch.inference_mode(False):
                decoder = Decoder(weights, self._plan, self._group, ops)
            if prepare:
                ops.prepare(decoder)
        except torch.OutOfMemoryError:
            raise
        except Exception as cause:  # no Triton, no C compiler for it, or a card that it does not support
            return f"the fused decoder can't run on rank {self._group.channel.rank} ({describe(cause)})"
        self._decoder, self._graphs = decoder, StepGraphs(decoder) if self._group.can_capture else None
        return None

    def _test(self, model: Any) -> str | None:
        """Collective."""
        assert self._decoder
        try:
            error = probe(self._decoder, self._graphs, model)
        except Exception as cause:
            if self._group.size > 1 or isinstance(cause, torch.OutOfMemoryError):  # peers may be in a collective
                raise
            return f"the fused decoder's self-test failed ({describe(cause)})"
        if error > TOLERANCE[model.dtype]:
            return f"the fused decoder's logits differ from the model's own by {error:.2%}"
        return None
