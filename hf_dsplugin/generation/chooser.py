"""A rank's own request in the decoding loop: its processors, sampling, stopping criteria and streamer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from hf_dsplugin.errors import RequestError
from hf_dsplugin.fast.transfers import to_device
from hf_dsplugin.generation.jobs import Job, Row
from hf_dsplugin.generation.prepared import Prepared
from hf_dsplugin.generation.progress import Progress
from hf_dsplugin.generation.sampler import INVALID, Sampler
from hf_dsplugin.sharding.layers import check_token_ids

STOP, FAILED = 1, 2  # flags that travel with a chosen token
_NO_TOKEN = 1 << 40  # left of a row that started late; no stop string holds it


class Chooser:
    """Does what Transformers' own sampling loop does between two forwards, without waiting for the device."""

    def __init__(self, prepared: Prepared, vocab_size: int, progress: Progress) -> None:
        self.prepared, self._vocab_size, self._progress = prepared, vocab_size, progress
        config, processors = prepared.config, prepared.other_processors
        returns = config.return_dict_in_generate
        self.sampler = Sampler(processors, bool(config.do_sample), bool(returns and config.output_scores))
        self.logits: tuple[Tensor, ...] | None = () if returns and config.output_logits else None
        self.rows: list[Row] = []  # of the whole request
        self._device, self._criteria = prepared.input_ids.device, prepared.other_criteria

        penalizes = any(type(processor) is RepetitionPenaltyLogitsProcessor for processor in processors)
        self._reads_tokens = not prepared.is_rowwise or penalizes or bool(self._criteria)
        self._drops_padding = prepared.is_list or (prepared.is_rowwise and prepared.ignores_padding)
        self._running = [] if self._drops_padding else list(range(len(prepared.input_ids)))
        self._sequences = prepared.input_ids.long()
        self._is_ragged = False  # whether `_sequences` holds `_NO_TOKEN`
        self._in_lockstep = True  # until a row starts late
        self._drawn: Tensor | None = None  # the running rows, once some have left
        self._finished: Tensor | None = None  # the rows that go on with padding
        self._finished_count = self._streamed = 0
        self._pad = 0 if prepared.pad is None else int(prepared.pad)

    def seat(self, rows: Sequence[Row]) -> None:
        """Says which rows the next logits are for."""
        running = [row.index for row in rows]
        if running == self._running:
            return
        places = {index: place for place, index in enumerate(self._running)}
        if all(index in places for index in running):
            if self._reads_tokens:
                self._sequences = self._sequences[to_device([places[index] for index in running], self._device)]
        else:
            self._in_lockstep = not self._running and len(rows) == len(self.prepared.input_ids)
            if self._reads_tokens:
                self._gather_sequences(rows)
        self._running = running
        is_part = self._in_lockstep and self.prepared.config.do_sample and len(rows) < len(self.prepared.input_ids)
        self._drawn = to_device(running, self._device) if is_part else None

    def choose(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary] -> [rows]"""
        if self.logits is not None:
            self.logits += (logits.to(torch.float32, copy=True),)
        ids = self._sequences
        if self._is_ragged:  # a penalty is the same however often a token occurs
            ids = torch.where(ids == _NO_TOKEN, ids[:, -1:], ids)
        tokens = self.sampler.pick(ids, logits, self._noise)
        return tokens if self._finished is None else torch.where(self._finished, self.prepared.pad, tokens)  # type: ignore[arg-type]

    def judge(self, tokens: Tensor) -> Tensor:
        """[rows] -> the tokens, and below them their flags, if any can be set: [1 or 2, rows]"""
        flags = None
        if self.prepared.config.do_sample:
            flags, tokens = (tokens == INVALID) * FAILED, tokens.clamp(min=0)
        if self._criteria:
            stops = self._criteria(torch.cat([self._sequences, tokens[:, None]], dim=1), self.sampler.scores) * STOP
            flags = stops if flags is None else flags | stops
        return tokens[None] if flags is None else torch.stack([tokens, flags])

    def commit(self, job: Job, tokens: Tensor, flags: Sequence[int]) -> None:
        """Takes the group's decision for this step, which the job's rows show already."""
        if any(flag & FAILED for flag in flags):
            raise RequestError("Can't sample: the scores hold NaN or inf, or the processors left no token.")
        prepared, self.rows = self.prepared, job.rows
        if self._reads_tokens:
            self._sequences = torch.cat([self._sequences, tokens[:, None]], dim=1)
        finished = [row.is_finished for row in job.running]
        is_over = all(finished) and not job.waiting
        if prepared.streamer is not None:
            self._stream()
        count = len(job.rows) - len(job.waiting) - finished.count(False)
        self._progress.show(count)
        if is_over:
            for criterion in prepared.lengths:  # it warns of a sequence past the model's limit
                length = prepared.input_ids.shape[1] + max(len(row.tokens) for row in job.rows)
                criterion(torch.empty(0, length - 1), None)
            if prepared.streamer is not None:
                prepared.streamer.end()
        elif prepared.pad is not None and count > self._finished_count:
            if not self._finished_count and not prepared.is_list:
                check_token_ids(torch.tensor(self._pad), self._vocab_size)
            self._finished_count = count
            if not prepared.is_rowwise:
                self._finished = to_device(finished, self._device, torch.bool)

    def sequences(self) -> Tensor:
        return torch.cat([self.prepared.input_ids, torch.tensor(self._padded(self.rows), device=self._device)], dim=1)

    def separate_sequences(self) -> list[Tensor]:
        """For each prompt of a list, what a call of its own would give."""
        size, prompts = self.prepared.config.num_return_sequences, self.prepared.prompts
        return [
            torch.from_numpy(
                np.array([prompts[first] + tokens for tokens in self._padded(self.rows[first : first + size])])
            )
            for first in range(0, len(prompts), size)
        ]

    def _padded(self, rows: Sequence[Row]) -> list[list[int]]:
        longest = max(len(row.tokens) for row in rows)
        return [row.tokens + [self._pad] * (longest - len(row.tokens)) for row in rows]

    def _noise(self, scores: Tensor) -> Tensor:
        """One process draws for its finished rows too."""
        rows = len(scores if self._drawn is None else self.prepared.input_ids)
        noise = scores.new_empty(rows, scores.shape[1], dtype=torch.float32).exponential_()
        return noise if self._drawn is None else noise[self._drawn]

    def _gather_sequences(self, rows: Sequence[Row]) -> None:
        prompts = self.prepared.prompts if self._drops_padding else self.prepared.padded
        sequences = [prompts[row.index] + row.tokens for row in rows]
        matrix = np.full((len(rows), max(map(len, sequences))), _NO_TOKEN)
        for line, sequence in zip(matrix, sequences, strict=True):
            line[-len(sequence) :] = sequence
        self._sequences, self._is_ragged = to_device(matrix, self._device), bool((matrix[:, 0] == _NO_TOKEN).any())

    def _stream(self) -> None:
        """A streamer takes a token of every row at once, so it waits for the rows that start late."""
        unfinished = [len(row.tokens) for row in self.rows if not row.is_finished]
        for step in range(self._streamed, min(unfinished) if unfinished else max(len(r.tokens) for r in self.rows)):
            column = [row.tokens[step] if step < len(row.tokens) else self._pad for row in self.rows]
            self.prepared.streamer.put(torch.tensor(column))
            self._streamed += 1
