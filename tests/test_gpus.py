"""Cards other than the first, cards other than an H100, and machines on which Triton can't run."""

import ast
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import hf_dsplugin
from hf_dsplugin import why_not_fast
from hf_dsplugin.fast.torch_ops import TorchOps
from hf_dsplugin.generation.sampler import Sampler
from hf_dsplugin.kernels import fallback
from hf_dsplugin.quantization.int8 import int8_linear
from tests.fused_families import passes
from tests.models import DEVICE, ON_GPU, assert_close, assert_generates_as_stock, checkpoint, load, prompts, stock
from tests.ranks import on_ranks
from tests.test_quantization import config, dequantized

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

CALL = {"max_new_tokens": 10, "min_new_tokens": 10}
# Without an argument, each of these means the thread's current device.
NEED_A_DEVICE = {
    *("current_stream", "default_stream", "Stream", "synchronize", "mem_get_info", "memory_allocated"),
    *("memory_reserved", "get_device_capability", "get_device_name", "get_device_properties", "get_rng_state"),
}
SET_THEIR_DEVICE = ("distributed/", "checkpoint/streaming.py")


def test_no_code_asks_for_the_current_device():
    root, found = Path(hf_dsplugin.__file__).parent, []
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and not (node.args or node.keywords):
                owner, _, name = ast.unparse(node.func).rpartition(".")
                if (owner == "torch.cuda" and name in NEED_A_DEVICE) or name == "cuda":
                    found.append(f"{path.relative_to(root)}:{node.lineno}")
    assert not [place for place in found if not place.startswith(SET_THEIR_DEVICE)]


@contextlib.contextmanager
def tracking_devices():
    """One card can't show which is current. Gives a function that says which one this thread has entered, if any."""
    entered = threading.local()

    def enter(guard):
        vars(entered).setdefault("stack", []).append(guard.idx)

    with (
        patch.object(torch.cuda.device, "__enter__", enter),
        patch.object(torch.cuda.device, "__exit__", lambda *_: entered.stack.pop() is None),
    ):
        yield lambda: next(reversed(vars(entered).get("stack", ())), None)


@pytest.mark.parametrize("family", ["llama", "opt"])
@on_ranks(1)
def test_a_call_from_a_new_thread_runs_on_the_models_device(rank, family):
    model, seen = load(checkpoint(family), 1), []
    device = model.device if ON_GPU else torch.device("cuda", 1)

    def note(ids, scores):
        seen.append(current())
        return scores

    with (
        tracking_devices() as current,
        patch.object(model.ds_engine.group, "device", device),
        patch("hf_dsplugin.generation.randomness.generators_of", return_value=[torch.default_generator]),
        ThreadPoolExecutor(1) as thread,
    ):
        for settings in ({}, {"use_cache": False}):
            thread.submit(model.generate, **prompts(5), **CALL, **settings, logits_processor=[note]).result()
        assert seen == [device.index] * 20 and thread.submit(current).result() is None


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("family", ["blocks", "opt"])
@on_ranks(1)
def test_no_kernel_or_graph_starts_outside_the_models_device(rank, family):
    from triton.runtime.jit import JITFunction

    model, seen = load(checkpoint(family), 1, quantization_config=config("int8")), []

    def watched(owner, name):
        original = getattr(owner, name)
        return patch.object(owner, name, lambda *args, **kwargs: seen.append(current()) or original(*args, **kwargs))

    with (
        tracking_devices() as current,
        watched(JITFunction, "run"),
        watched(torch.cuda.CUDAGraph, "replay"),
        watched(torch.cuda.Event, "record"),
        ThreadPoolExecutor(1) as thread,
    ):
        thread.submit(model.generate, **prompts(5), **CALL, do_sample=True).result()
        thread.submit(lambda: model(**prompts(5)).logits.sum().item()).result()
    assert set(seen) == {model.device.index}


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@on_ranks(1)
def test_calls_on_different_streams_do_not_overlap_in_one_graph(rank):
    model = load(checkpoint("llama"), 1)
    calls = [prompts(5, seed=seed) | {"max_new_tokens": 20, "eos_token_id": list(range(40))} for seed in range(24)]

    def on_a_stream(call):
        with torch.cuda.stream(torch.cuda.Stream(model.device)):
            return model.generate(**call).tolist()

    expected = [stock("llama").generate(**call).tolist() for call in calls]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(on_a_stream, calls)) == expected


@on_ranks(1)
def test_every_kernel_is_in_the_ahead_of_time_compile_and_launches_on_its_tensors_device(rank):
    from tests.compile_kernels import entry_points, launches_on

    launches = launches_on(90)
    assert {launch.kernel for launch in launches} == entry_points()
    assert all(launch.is_on_its_device for launch in launches)


@contextlib.contextmanager
def without_a_compiler():
    from hf_dsplugin.kernels.gemv import _gemv

    with (
        patch.object(type(_gemv), "run", side_effect=RuntimeError("Failed to find C compiler.")) as run,
        patch.object(TorchOps, "prepare", run),  # the decoder of a CPU has no kernel to fail
        patch.object(fallback, "_failed", set()),
    ):
        yield run


@pytest.mark.parametrize(("tp_size", "method"), [(1, None), (2, None), (2, "int8")])
@on_ranks()
def test_all_ranks_fall_back_in_the_call_in_which_one_cannot_launch(rank, tp_size, method):
    model = load(checkpoint("llama"), tp_size, quantization_config=method and config(method))
    oracle = dequantized("llama", method) if method else stock("llama")
    with without_a_compiler() if rank == tp_size - 1 else contextlib.nullcontext():
        assert_generates_as_stock(model, oracle, **prompts(5 + rank, seed=rank), **CALL)
        with passes() as sizes:
            assert_generates_as_stock(model, oracle, **prompts(6), **CALL, do_sample=True)
    assert not sizes and f"rank {tp_size - 1} (RuntimeError: Failed to find C" in why_not_fast(model, **prompts(5))


class OnAGpu(torch.Tensor):
    is_cuda = True


@on_ranks(1)
def test_int8_products_need_no_kernel(rank):
    torch.manual_seed(0)
    weight = torch.randint(-127, 128, (50, 64), dtype=torch.int8, device=DEVICE)
    scales, bias, x = (torch.rand(shape, device=DEVICE) for shape in (50, 50, (9, 64)))
    expected = x @ (weight * scales[:, None] / 127).T + bias
    with without_a_compiler() as run, patch("hf_dsplugin.quantization.int8._GPU_PIECE", 1024):
        for rows in (1, 9):
            product = int8_linear(x[:rows].as_subclass(OnAGpu), weight, scales, bias)
            assert_close(product.as_subclass(torch.Tensor), expected[:rows])
    assert run.call_count == 1, "a failure is not repeated"


@on_ranks(1)
def test_sampling_draws_the_same_tokens_when_its_kernel_fails(rank):
    logits, sampler = torch.randn(4, 300, device=DEVICE), Sampler([], samples=True, keeps_scores=False)
    sampler.has_kernels = True

    def draw():
        torch.manual_seed(0)
        return sampler.pick(None, logits, lambda scores: torch.empty_like(scores).exponential_()).tolist()

    expected = draw()
    with without_a_compiler() as run:
        assert draw() == expected and run.called


@on_ranks(1)
def test_the_kernels_are_tried_out_for_doctor(rank):
    device = torch.empty(0, device=DEVICE).device
    assert fallback.why_no_kernels(device) is None
    with without_a_compiler():
        assert fallback.why_no_kernels(device) == "RuntimeError: Failed to find C compiler"
