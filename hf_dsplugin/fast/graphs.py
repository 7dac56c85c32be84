"""Decode steps as CUDA graphs: one for each batch size, whatever the length of the cache."""

import functools
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_dsplugin.fast.cache import KVCache
from hf_dsplugin.fast.decoder import Decoder

MAX_GRAPHS = 16


@dataclass
class _Captured:
    graph: torch.cuda.CUDAGraph
    tokens: Tensor
    table: Tensor
    logits: Tensor


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # only one, because cuBLAS keeps a workspace for every stream that it meets


class StepGraphs:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._graphs: OrderedDict[int, _Captured] = OrderedDict()
        decoder.group.graph_owners.add(self)

    def drop_graphs(self) -> None:
        for captured in self._graphs.values():
            captured.graph.reset()  # a traceback may keep the object alive, and NCCL waits for its destruction
        self._graphs.clear()

    def step(self, tokens: Tensor, cache: KVCache, table: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, which the next step overwrites, and the table to pass to that step."""
        captured = self._graphs.get(len(tokens))
        if captured is None:
            # Running the step first compiles its kernels, and keeps the GPU busy during the capture.
            logits = self._decoder.forward(tokens[:, None], cache, table)
            return logits, self._capture(tokens, cache, table).table
        if table is not captured.table:
            captured.table.copy_(table)
            self._graphs.move_to_end(len(tokens))
        captured.tokens.copy_(tokens)
        self._decoder.group.count_collective()
        captured.graph.replay()
        return captured.logits, captured.table

    def _capture(self, tokens: Tensor, cache: KVCache, table: Tensor) -> _Captured:
        pool = next(iter(self._graphs.values())).graph.pool() if self._graphs else None
        graph, tokens, table = torch.cuda.CUDAGraph(), tokens.clone(), table.clone()
        # Not `torch.cuda.graph`: it waits for the device and empties every cache, which costs more than a call.
        with torch.cuda.stream(_capture_stream(tokens.device)):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                logits = self._decoder.forward(tokens[:, None], cache, table)
            except BaseException:
                graph.capture_end()
                graph.reset()
                raise
            graph.capture_end()
        self._graphs[len(tokens)] = captured = _Captured(graph, tokens, table, logits)
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)
        return captured
