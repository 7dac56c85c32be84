"""Whether a faster way to run a model computes what the model does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as torch_module

from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.fast.fused import FusedStepper
from hf_dsplugin.fast.graphs import StepGraphs
from hf_dsplugin.fast.steppers import Prompt

# How far the logits may be from the model's own, as a share of their spread: well above what rounding does.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.12}
_PROBE_PROMPT, _PROBE_STEPS = 12, 3


def modules_of(root: nn.Module) -> list[nn.Module]:
    """`root.modules()`, several times faster: this runs on every call."""
    found = [root]
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found


def layout_of(modules: Sequence[nn.Module]) -> list[tuple[str, str]]:
    return [(type(module).__module__, type(module).__name__) for module in modules]  # our mixins keep both


def forwards_of(modules: Sequence[nn.Module]) -> set[tuple[int, int]]:
    """The forwards that instances override their class's with. Transformers sets some at load, for Hub kernels."""
    own = ((module, vars(module).get("forward")) for module in modules)
    return {(id(module), id(getattr(forward, "__func__", forward))) for module, forward in own if forward}


def is_users_hook(hook: Any) -> bool:
    """Transformers leaves its own recorders behind after `output_hidden_states`; they do nothing unless asked."""
    return getattr(hook, "__name__", "") != "output_capturing_hook"


def has_hooks(modules: Sequence[nn.Module]) -> bool:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    tables = (table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks) if table)
    return any(is_users_hook(hook) for table in tables for hook in table.values())


def distance(ours: Tensor, own: Tensor) -> float:
    own = own.float()
    spread = (own - own.mean(-1, keepdim=True)).norm().clamp(min=1e-30)  # constant logits can still be equal
    return ((ours - own).norm() / spread).nan_to_num(1.0).item()


@torch.no_grad()
def probe(decoder: Decoder, graphs: StepGraphs | None, model: Any) -> float:
    """Collective. The decoder's distance from the model's own forward. This also compiles each of its kernels."""
    length, generator = _PROBE_PROMPT + _PROBE_STEPS, torch.Generator().manual_seed(0)
    ids = torch.randint(decoder.vocabulary.spans[-1].stop, (length,), generator=generator, device="cpu")
    prompt, ids = [Prompt(ids[:_PROBE_PROMPT].tolist(), length)], ids.to(decoder.group.device)

    stepper = FusedStepper(decoder, graphs)
    first = stepper.add(prompt)
    ours = [FusedStepper(decoder, None).add(prompt) if graphs else first]  # longer prompts go without a graph
    ours += [stepper.step(token) for token in ids[_PROBE_PROMPT:, None]]
    with sdpa_kernel(SDPBackend.MATH):  # the others spend longer choosing a plan than the whole check takes
        own = model(ids[None], use_cache=False, return_dict=True).logits[0, _PROBE_PROMPT - 1 :]
    return distance(decoder.vocabulary.whole(torch.cat(ours)), own)  # type: ignore[arg-type]
