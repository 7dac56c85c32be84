"""One model's fast path: whether it may run now, and the check that it computes what the model does."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as torch_module

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import RankError
from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.fast.graphs import StepGraphs
from hf_dsplugin.fast.steppers import FusedStepper, OwnStepper, Stepper
from hf_dsplugin.fast.torch_ops import TorchOps
from hf_dsplugin.fast.weights import addresses, structure
from hf_dsplugin.sharding.architectures import family_of
from hf_dsplugin.sharding.plan import Plan
from hf_dsplugin.sharding.traits import FUSED

logger = logging.getLogger("hf_dsplugin")

# How far the logits may be from the model's own, as a share of their spread: well above what rounding does.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.12}
_PROBE_PROMPT, _PROBE_STEPS = 12, 3
_EXACT_ATTENTION = ("sdpa", "eager", "flash_attention_2", "flash_attention_3", "flex_attention")


def _modules(root: nn.Module) -> list[nn.Module]:
    """`root.modules()`, several times faster: this runs on every call."""
    found = [root]
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found


def _layout(modules: list[nn.Module]) -> list[tuple[str, str]]:
    return [(type(module).__module__, type(module).__name__) for module in modules]  # our mixins keep both


def _forwards(modules: list[nn.Module]) -> list[int]:
    """Which forward each instance overrides its class's with. Transformers sets some at load, for Hub kernels."""
    return [id(getattr(own, "__func__", own)) for own in (vars(module).get("forward") for module in modules)]


def is_users_hook(hook: Any) -> bool:
    """Transformers leaves its own recorders behind after `output_hidden_states`; they do nothing unless asked."""
    return getattr(hook, "__name__", "") != "output_capturing_hook"


def _is_hooked(module: nn.Module) -> bool:
    return any(map(is_users_hook, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))


class FastPath:
    def __init__(self, model: Any, plan: Plan, group: Group, enabled: bool) -> None:
        self._plan, self._group = plan, group
        self._layout, self._forwards = _layout(_modules(model)), _forwards(_modules(model))
        self._never = None if enabled else "fast=False"
        if family_of(type(model)) not in FUSED or "lm_head" not in plan.roles:
            self._never = self._never or f"the fused decoder does not cover {type(model).__name__}"
        self._checked: list[Any] = []  # the structure that the last check ran on
        self._failure: str | None = None  # of that check
        self._addresses: list[int] = []  # of the tensors that the decoder was built on
        self._decoder: Decoder | None = None
        self._graphs: StepGraphs | None = None
        self._lock = threading.RLock()
        self._user: int | None = None  # the thread whose call is using the graphs' buffers

    def why_not(self, model: Any) -> str | None:
        """What keeps the model, as it is now, off the fast path."""
        if self._never:
            return self._never
        config, modules = model.config, _modules(model)
        if self._user == threading.get_ident():
            return "the call is made from inside another"
        if model.training:
            return "the model is in training mode"
        if torch.is_autocast_enabled(self._group.device.type):
            return "autocast is on"
        if model.dtype not in _TOLERANCE or model.device != self._group.device:
            return f"the model is in {model.dtype} on {model.device}"
        if config.hidden_act not in ("silu", "swish"):
            return f"the activation is {config.hidden_act}"
        if config._attn_implementation not in _EXACT_ATTENTION or not getattr(config, "is_causal", True):
            return f"attention is {config._attn_implementation}, or not causal"
        if _layout(modules) != self._layout:
            return "a module was added or replaced"
        hooked = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
        if hooked or any(map(_is_hooked, modules)) or _forwards(modules) != self._forwards:
            return "a module has a hook or a replaced forward"
        if len(model.lm_head.weight) != len(self._plan.tensors["lm_head.weight"].shard.span(0)):
            return "the vocabulary was resized"
        return self._failure if self._failure and structure(modules) == self._checked else None

    def staleness(self, model: Any) -> int:
        """0: ready. 1: the weights have moved. 2: the model has changed, so the check must run again."""
        modules = _modules(model)
        return 2 if structure(modules) != self._checked else int(addresses(modules) != self._addresses)

    def release(self) -> None:
        """Lets go of the weights."""
        if self._graphs:
            self._graphs.drop_graphs()
        self._addresses, self._decoder, self._graphs = [], None, None

    @contextlib.contextmanager
    def stepper(self, model: Any, staleness: int) -> Iterator[Stepper]:
        """Collective. The fused stepper if it passes its check; else the model's own."""
        with self._lock:
            self._user = threading.get_ident()
            try:
                if staleness:
                    self._rebuild(model, check=staleness > 1)
                yield FusedStepper(self._decoder, self._graphs) if self._decoder else OwnStepper(model)
            finally:
                self._user = None

    def _rebuild(self, model: Any, check: bool) -> None:
        self.release()
        try:
            ops = TorchOps()
            if on_gpu := self._group.device.type == "cuda":
                from hf_dsplugin.fast.triton_ops import TritonOps

                ops = TritonOps()
            with torch.inference_mode(False):
                decoder = Decoder(model, self._plan, self._group, ops)
            graphs = StepGraphs(decoder) if on_gpu else None
            error = self._distance(FusedStepper(decoder, graphs), model) if check else 0.0
        except (RankError, torch.OutOfMemoryError):
            raise
        except Exception as cause:  # no Triton, no C compiler for it, or a card that it does not support
            self._never = f"the fused decoder can't run here ({type(cause).__name__}: {cause})"
            logger.warning(f"Using the model's own forward: {self._never}")
            if self._group.size > 1:  # the peers are in a collective that this rank won't join
                raise
            return
        error = max(self._group.channel.share(error))
        modules = _modules(model)
        self._checked, self._addresses, self._failure = structure(modules), addresses(modules), None
        if error <= _TOLERANCE[model.dtype]:
            self._decoder, self._graphs = decoder, graphs
        else:
            self._failure = f"the fused decoder's logits differ from the model's own by {error:.2%}"
            logger.warning(f"Using the model's own forward: {self._failure}.")

    @torch.no_grad()
    def _distance(self, fused: Stepper, model: Any) -> float:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(model.config.vocab_size, (1, _PROBE_PROMPT + _PROBE_STEPS), generator=generator)
        prompt, rest = ids.to(self._group.device).split([_PROBE_PROMPT, _PROBE_STEPS], dim=1)

        def logits(stepper: Stepper) -> Tensor:
            first = stepper.start(prompt, [0], ids.shape[1]).to(torch.float32, copy=True)
            return torch.cat([first, *(stepper.step(token).to(torch.float32, copy=True) for token in rest.T)])

        ours = logits(fused)
        with sdpa_kernel(SDPBackend.MATH):  # the others spend longer choosing a plan than the whole check takes
            own = model(ids.to(self._group.device), use_cache=False, return_dict=True).logits[0, _PROBE_PROMPT - 1 :]
        own = own.float()
        spread = (own - own.mean(-1, keepdim=True)).norm().clamp(min=1e-30)  # constant logits can still be equal
        return ((ours - own).norm() / spread).nan_to_num(1.0).item()
