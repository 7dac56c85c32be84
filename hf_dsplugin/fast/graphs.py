"""Passes of the fused decoder as CUDA graphs: one for each of a few sizes, whatever the rows and their lengths."""

import bisect
import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.backends import switched_off
from hf_dsplugin.fast.cache import KVCache
from hf_dsplugin.fast.decoder import Decoder

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 513, 64))  # in tokens
_capturing = threading.Lock()


def padded_size(tokens: int) -> int:
    return SIZES[bisect.bisect_left(SIZES, tokens)]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # only one, because cuBLAS keeps a workspace for every stream that it meets


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """One capture at a time, and no garbage collection: freeing an old graph would spoil the new one."""
    with _capturing, switched_off(gc.isenabled(), lambda on: gc.enable() if on else gc.disable()):
        yield


class Graph:
    """Captures `work` without running it. Graphs that share memory must never run at the same time."""

    def __init__(self, work: Callable[[], Any], group: Group, sharing: "Graph | None") -> None:
        self._graph, self._group = torch.cuda.CUDAGraph(), group
        pool = sharing._graph.pool() if sharing else None
        # Not `torch.cuda.graph`: it waits for the device and empties every cache, which costs more than a call.
        with _undisturbed(), torch.cuda.stream(_capture_stream(group.device)), group.capturing() as self._traffic:
            # A capture takes hold of the generator, and another thread could not sample meanwhile. It gets a copy.
            generator = torch.cuda.default_generators[group.device.index]
            state = generator.graphsafe_get_state()
            generator.graphsafe_set_state(generator.clone_state())
            try:
                self._graph.capture_begin(pool, capture_error_mode="thread_local")
            finally:
                generator.graphsafe_set_state(state)
            try:
                self.output = work()
            except BaseException:
                self._graph.capture_end()
                self.destroy()
                raise
            self._graph.capture_end()

    def replay(self) -> Any:
        """The output, which the next replay overwrites."""
        self._group.count_replay(self._traffic)
        self._graph.replay()
        return self.output

    def destroy(self) -> None:
        self._graph.reset()  # a traceback may keep the object alive, and NCCL waits for its destruction


class StepGraphs:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._graphs: dict[int, tuple[Graph, Tensor, Tensor]] = {}  # with its ids and its table
        decoder.group.graph_owners.add(self)

    def drop_graphs(self) -> None:
        for graph, _, _ in self._graphs.values():
            graph.destroy()
        self._graphs.clear()

    def run(self, ids: Tensor, cache: KVCache, table: Tensor | None) -> Tensor:
        """The hidden states, until the next pass. With no table, each token follows its own of the last pass."""
        size = padded_size(len(ids))
        if size not in self._graphs:
            assert table is not None
            forward = functools.partial(
                self._decoder.forward, padded := F.pad(ids, (0, size - len(ids))), cache, table, ()
            )
            hidden = forward()  # this loads its kernels, and keeps the GPU busy during the capture
            sharing = next((graph for graph, _, _ in self._graphs.values()), None)
            self._graphs[size] = Graph(forward, self._decoder.group, sharing), padded, table
            return hidden[: len(ids)]
        graph, own_ids, own_table = self._graphs[size]
        if table is not None:
            own_table.copy_(table)
        own_ids[: len(ids)].copy_(ids)
        return graph.replay()[: len(ids)]
