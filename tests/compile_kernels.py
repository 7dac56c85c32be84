"""Compiles every Triton kernel for each kind of card, with no GPU, and holds it to that card's shared memory.

    python -m tests.compile_kernels [--cards 75 120] [--jobs 2]

The project's own launchers run on tensors with no data, over a grid of shapes, and their launches are noted. So tiles
and options are never listed here. A kernel that the grid does not reach is an error: add its launcher to `_launch_all`.
"""

import argparse
import contextlib
import importlib
import itertools
import multiprocessing
import os
import pkgutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import Mock, patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import KernelInterface

from hf_dsplugin import kernels
from hf_dsplugin.kernels import attention, common, dense_attention, gemv, matmul, pointwise, sampling
from hf_dsplugin.kernels.common import Card

CARDS = {
    card.architecture: card
    for card in [
        Card(75, 64 << 10, 40),  # T4, RTX 20
        Card(80, 163 << 10, 108),  # A100
        Card(86, 99 << 10, 82),  # A40, RTX 30
        Card(89, 99 << 10, 128),  # L40, RTX 40
        Card(90, 227 << 10, 132),  # H100
        Card(100, 227 << 10, 148),  # B200
        Card(120, 99 << 10, 170),  # RTX 50
    ]
}


class Launch(NamedTuple):
    kernel: Any
    arguments: dict[str, Any]
    is_on_its_device: bool

    def tile(self):
        """All that its shared memory depends on."""
        sizes = {name: value for name, value in self.arguments.items() if name.startswith(("BLOCK_", "num_", "TILE"))}
        tensors = [value for value in self.arguments.values() if isinstance(value, torch.Tensor)][:2]
        return self.kernel.fn.__name__, *sizes.items(), *(tensor.itemsize for tensor in tensors)

    def options(self):
        """What selects the kernel's code: each argument's dtype, or its value if that is no number."""
        for name, value in self.arguments.items():
            is_number = type(value) in (int, float, tuple)
            yield self.kernel.fn.__name__, name, getattr(value, "dtype", type(value) if is_number else value)

    def __str__(self):
        name, *sizes = self.tile()
        dtype = next(value.dtype for value in self.arguments.values() if isinstance(value, torch.Tensor))
        return f"{name}({dtype}, {', '.join('{}={}'.format(*size) for size in sizes if isinstance(size, tuple))})"


def entry_points():
    """The package's kernels, less those that other kernels call."""
    modules = (importlib.import_module(f"{kernels.__name__}.{m.name}") for m in pkgutil.iter_modules(kernels.__path__))
    found = {value for module in modules for value in vars(module).values() if isinstance(value, KernelInterface)}
    called = {name for kernel in found for name in kernel.fn.__code__.co_names}
    return {kernel for kernel in found if kernel.fn.__name__ not in called}


def _empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def _rotation(tokens, heads, kv_heads, turned):
    cos, table = _empty(tokens, turned // 2), _empty(4096, dtype=torch.long)
    return pointwise.Rotation(cos, cos, table, 3, heads, kv_heads, 64)


def _launch_products(dtype):
    for (outputs, inputs), is_int8 in itertools.product(
        [(28672, 4096), (6144, 2048), (1536, 576), (4096, 8192)], (0, 1)
    ):
        weight = _empty(outputs, inputs, dtype=torch.int8 if is_int8 else dtype)
        scales, norm = _empty(outputs) if is_int8 else None, (_empty(inputs, dtype=dtype), 1e-5, 1.0)
        x, bias = _empty(1024, inputs, dtype=dtype), _empty(outputs, dtype=dtype)
        gemv.gemv(x[:1], weight, scales, bias, residual=bias[None])
        for gate in ("silu", "gelu"):
            gemv.gemv(x[:1], weight, scales, norm=norm, gate=gate)
        gemv.gemv(x[:1], weight, scales, norm=norm, rotation=_rotation(1, outputs // 128 - 4, 2, 128))
        for tokens in (2, 16, 32, 64, 128, 512, 1024):
            if is_int8 or matmul.beats_cublas(x[:tokens]):
                matmul.matmul(x[:tokens], weight, scales, None)
                matmul.matmul(x[:tokens], weight, scales, bias, _empty(tokens, outputs, dtype=dtype))


def _launch_attention(dtype):
    for width, group in [(64, 4), (96, 1), (128, 8), (128, 16), (256, 2), (256, 8)]:
        queries, to = _empty(4, 2 * group * width, dtype=dtype), _rotation(4, 2 * group, 2, width)
        cap, norm = 50.0 if width == 256 else None, (_empty(width, dtype=dtype), 1e-5, 0.0)
        attention.attend(queries, to, None, 0.1, None, cap)
        if common.has_fast_dot(queries.device):
            attention.attend(queries, to, _empty(1, 2, dtype=torch.int32), 0.1, None, cap)
        for norms in (None, (norm, norm)):
            pointwise.rotate(_empty(4, (2 * group + 4) * width, dtype=dtype), to, norms)
        query, keys = _empty(1, group, 1, width, dtype=dtype), _empty(1, 1, 256, width, dtype=dtype)
        for mask in (None, _empty(1, 1, 1, 256, dtype=dtype), _empty(1, 1, 1, 256, dtype=torch.bool)):
            dense_attention.attend_densely(query, keys, keys, mask, 0.1)


def _launch_all():
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        _launch_products(dtype)
        _launch_attention(dtype)
        x, logits = _empty(4, 8192, dtype=dtype), _empty(2, 262144, dtype=dtype)  # Gemma's vocabulary, the largest
        for residual in (None, x):
            pointwise.rms_norm(x, (x[0], 1e-5, 0.0), residual)
        for gate in ("silu", "gelu"):
            pointwise.gate(x, gate)
        sampling.argmax(logits)
        sampling.sample(logits, logits.float(), None, top_p=0.9)
        sampling.sample(logits, logits.float(), logits.byte(), top_k=50)


@cache
def launches_on(architecture):
    """A launch of each tile, and more until each option of each kernel is among them."""
    launches, guards = [], []

    @contextlib.contextmanager
    def device_of(tensor):
        guards.append(tensor)
        yield
        guards.pop()

    def note(kernel, grid):
        return lambda *args, **kwargs: launches.append(
            Launch(kernel, dict(zip(kernel.arg_names, args, strict=False)) | kwargs, bool(guards))
        )

    with (
        patch.object(common, "card_of", lambda device: CARDS[architecture]),
        patch.object(type(next(iter(entry_points()))), "__getitem__", note),
        patch.object(torch.cuda, "device_of", device_of),
    ):
        _launch_all()
    if missing := entry_points() - {launch.kernel for launch in launches}:
        missing -= set() if architecture >= 80 else {matmul._matmul, matmul._add_parts}
        assert not missing, f"`_launch_all` never reaches {sorted(kernel.fn.__name__ for kernel in missing)}"
    assert all(launch.is_on_its_device for launch in launches), "a function that starts kernels lacks `@launcher`"

    chosen, covered = [], set()
    for launch in launches:
        is_prompt = launch.arguments.get("tiles") is not None  # it is a loop of its own, with its own buffers
        if not covered >= (features := {(launch.tile(), is_prompt), *launch.options()}):
            chosen.append(launch)
            covered |= features
    return chosen


def _compile(architecture, index):
    """The bytes of shared memory that it takes, or the compiler's complaint."""
    driver = Mock(**{"get_current_device.return_value": architecture})  # Triton keeps its kernels by device
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(driver)
    launch = launches_on(architecture)[index]
    try:
        return launch.kernel.warmup(grid=(1,), **launch.arguments).metadata.shared
    except Exception as cause:
        return f"{type(cause).__name__}: {cause}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cards", type=int, nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--jobs", type=int, default=min(8, len(os.sched_getaffinity(0))))
    options, faults = parser.parse_args(), []
    launches = {architecture: launches_on(architecture) for architecture in options.cards}  # before the fork
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for architecture, chosen in launches.items():
            start, room = time.monotonic(), CARDS[architecture].shared_memory
            results = list(pool.map(_compile, itertools.repeat(architecture), range(len(chosen))))
            for launch, result in zip(chosen, results, strict=True):
                if isinstance(result, str) or result > room:
                    fault = result if isinstance(result, str) else f"takes {result} bytes of shared memory, of {room}"
                    faults.append(f"sm_{architecture}: {launch}: {fault}")
            most = max((result for result in results if isinstance(result, int)), default=0)
            print(
                f"sm_{architecture}: {len(chosen)} kernels in {time.monotonic() - start:.0f} s, "
                f"with up to {most / 1024:.1f} of {room >> 10} KiB of shared memory",
                flush=True,
            )
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
