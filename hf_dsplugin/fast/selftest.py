"""Runs a faster way to compute a model beside the model's own forward.

What the user has changed is found by structure, in `checks` and `reader`. This finds what no structure shows: a kernel
that is wrong on this card, or a release of Transformers that computes a family in a new way.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.fast.fused import FusedStepper
from hf_dsplugin.fast.graphs import StepGraphs
from hf_dsplugin.fast.steppers import Prompt

# How far the logits may be from the model's own, as a share of their spread: well above what rounding does.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.12}
_PROBE_PROMPT, _PROBE_STEPS = 12, 3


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
