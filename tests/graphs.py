"""CUDA graphs for a machine without a GPU: a recording of tensor operations, replayed with no Python in between."""

import contextlib
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.fused import FusedStepper
from hf_dsplugin.fast.graphs import Graph
from hf_dsplugin.fast.own import OwnStepper
from tests.models import ON_GPU


class Recording(TorchDispatchMode):
    def __init__(self, work, group, sharing):
        super().__init__()
        self.operations = []
        with patch("torch.cuda.is_current_stream_capturing", return_value=True), self:
            self.output = work()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.operations:
            for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor):
                    kept.copy_(new)

    def destroy(self):
        self.operations = None


@contextlib.contextmanager
def as_on_a_gpu():
    """The loop starts each step before it has read the last one's tokens, and guesses cost little."""
    with contextlib.ExitStack() as stack:
        if not ON_GPU:
            stack.enter_context(patch.object(FusedStepper, "runs_ahead", True))
            stack.enter_context(
                patch.object(OwnStepper, "runs_ahead", property(lambda own: own._replay and own._replay.is_live))
            )
            stack.enter_context(patch.dict("hf_dsplugin.fast.fused._CHECKING_COST", cpu=(1.25, 0.005)))
            stack.enter_context(patch("torch.cuda.current_stream"))
            stack.enter_context(patch.object(Group, "wait_for"))
        yield


@contextlib.contextmanager
def replays():
    """Gives a mock that counts the replays of a model's own step."""
    kind = Graph if ON_GPU else Recording
    with (
        as_on_a_gpu(),
        patch.object(Group, "can_capture", True),
        patch("hf_dsplugin.fast.replay.Graph", kind),
        patch.object(kind, "replay", autospec=True, side_effect=kind.replay) as replay,
    ):
        yield replay
