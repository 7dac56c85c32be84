"""Prepared data loaders. Each replica gets its own batches, and the ranks of one replica the same."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Self

import torch
from accelerate.data_loader import DataLoaderShard, prepare_data_loader, skip_first_batches
from accelerate.utils import find_batch_size, send_to_device, slice_tensors
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from hf_dsplugin.distributed import parcels
from hf_dsplugin.distributed.following import together
from hf_dsplugin.distributed.waiting import Patience
from hf_dsplugin.errors import DisagreementError, SettingError, UnsupportedError
from hf_dsplugin.generation.fingerprint import fingerprint
from hf_dsplugin.integrations.patching import Stock, replace_in_place
from hf_dsplugin.training.replicas import Replicas


def prepare_loader(accelerator: Any, loader: Any, replicas: Replicas, on_device: bool, slice_fn: Any) -> "Loader":
    dataset, evaluates = loader.dataset, accelerator._ds_evaluates
    is_stream = isinstance(dataset, IterableDataset)
    dispatches = is_stream if accelerator.dispatch_batches is None else accelerator.dispatch_batches
    # Stock gives each replica some of a stream's files, if there are enough, so that none has to read them all.
    by_file = is_stream and getattr(dataset, "n_shards", 0) >= replicas.size and not accelerator.split_batches
    is_irregular = (
        accelerator.split_batches or loader.batch_sampler is None or isinstance(loader.sampler, RandomSampler)
    )
    in_rounds = dispatches or (is_stream and not by_file) or (evaluates and (is_stream or is_irregular))
    deals = evaluates and not in_rounds
    if in_rounds and accelerator.use_stateful_dataloader:
        raise UnsupportedError(
            "use_stateful_dataloader needs a map-style dataset and no dispatch_batches with ds_plugin."
        )
    drops_last = loader.drop_last
    if deals:
        loader = _with_batches(loader, _WholeBatches(loader.batch_sampler, replicas))
    prepared = prepare_data_loader(
        loader,
        accelerator.device,
        *((1, 0) if in_rounds or deals else (replicas.size, replicas.rank)),
        split_batches=accelerator.split_batches,
        put_on_device=on_device,
        rng_types=[],
        dispatch_batches=False,
        even_batches=accelerator.even_batches,
        use_seedable_sampler=accelerator.use_seedable_sampler,
        data_seed=accelerator.dataloader_config.data_seed,
        non_blocking=accelerator.non_blocking,
        use_stateful_dataloader=accelerator.use_stateful_dataloader,
    )
    if in_rounds:
        return _InRounds.around(
            prepared,
            replicas=replicas,
            dispatches=dispatches or not is_stream,
            cut=(slice_fn or slice_tensors) if accelerator.split_batches else None,
            drops_last=drops_last and not evaluates,
        )
    if deals:
        return _Dealt.around(prepared, replicas=replicas, shared_rngs=accelerator.rng_types, _drop_last=drops_last)
    return Loader.around(prepared, replicas=replicas, shared_rngs=accelerator.rng_types)


def _with_batches(loader: Any, batches: Any) -> DataLoader[Any]:
    kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
    kept += ("generator", "prefetch_factor", "persistent_workers", "in_order")  # type: ignore[assignment]
    return DataLoader(loader.dataset, batch_sampler=batches, **{name: getattr(loader, name) for name in kept})


class Loader(DataLoaderShard):
    """Peers load the same samples, but may shuffle, augment or mask them differently. Then the first one's count."""

    replicas: Replicas
    shared_rngs: Sequence[str] = ()  # Accelerate's `rng_types`
    is_filler = False  # whether the current batch is only there so that every replica has one

    @classmethod
    def around(cls, stock: DataLoaderShard, **own: Any) -> Self:
        loader = object.__new__(cls)
        loader.__dict__.update(vars(stock) | own, _ds_own=own)
        return loader

    def __iter__(self) -> Iterator[Any]:
        self._share_rngs()
        yield from map(self._agreed, super().__iter__())

    def _share_rngs(self) -> None:
        """Every rank shuffles as rank 0 does. Stock's broadcast would have no deadline of ours."""
        world = self.replicas.world
        known = {"torch": torch.default_generator, "generator": self.synchronized_generator}
        if world.device.type == "cuda":
            known["cuda"] = torch.cuda.default_generators[world.device.index]
        names = [getattr(name, "value", name) for name in self.shared_rngs]
        if unknown := set(names) - known.keys():
            raise SettingError(f"rng_types has {unknown.pop()!r}, but this job's generators are {', '.join(known)}.")
        for generator in filter(None, map(known.get, names)) if not world.main_runs_alone else ():
            with self.replicas.in_job("the start of a data loader", Patience.WORK):
                state = world.channel.exchange(generator.get_state().numpy().tobytes())[0]
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def _agreed(self, batch: Any) -> Any:
        group = self.replicas.peers
        if group.size == 1 or self.replicas.world.main_runs_alone:
            return batch
        with together(group, self.replicas.timeout, "a data loader"):
            digests, ends = zip(*group.channel.share([fingerprint(batch), self.end_of_dataloader]), strict=True)
            if len(set(ends)) > 1:
                raise DisagreementError("The ranks of a TP group have data loaders of different lengths.")
            if len(set(digests)) == 1:
                return batch
            parcel = group.channel.exchange(b"" if group.rank else parcels.pack(batch, "A batch"))[0]
            return parcels.unpack(parcel, group.device) if group.rank else batch

    def skipping(self, stock: Stock, count: int) -> Self:
        return self.around(stock(self, count), **self._ds_own)


class _WholeBatches(BatchSampler):
    """Deals out the batches that one process would see. A replica that has none in the last round repeats another's."""

    def __init__(self, batches: Any, replicas: Replicas) -> None:
        self.batches, self._replicas = batches, replicas
        self.sampler, self.batch_size = getattr(batches, "sampler", ()), getattr(batches, "batch_size", 0)

    def __len__(self) -> int:
        return math.ceil(len(self.batches) / self._replicas.size)

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self.batches)
        while dealt := list(islice(batches, self._replicas.size)):
            yield dealt[min(self._replicas.rank, len(dealt) - 1)]


class _Dealt(Loader):
    """For evaluation, where a sample that is repeated to fill a batch would change the batch's loss."""

    @property
    def total_batch_size(self) -> int:
        return int(self.batch_sampler.batch_size * self.replicas.size)

    def __iter__(self) -> Iterator[Any]:
        in_last_round = len(self.batch_sampler.batches) % self.replicas.size or self.replicas.size
        for batch in super().__iter__():
            self.is_filler = self.end_of_dataloader and self.replicas.rank >= in_last_round
            yield batch


class _InRounds(Loader):
    """Reads a batch for each replica at a time, and a round ahead: a stream doesn't say where it ends."""

    dispatches: bool  # only rank 0 reads, as a stream need not come out the same twice
    cut: Callable[..., Any] | None  # with `split_batches`
    drops_last: bool

    @property
    def _per_round(self) -> int:
        return 1 if self.cut else self.replicas.size

    @property
    def total_batch_size(self) -> int:
        return int(super().total_batch_size * self._per_round)

    def __len__(self) -> int:
        rounds = len(self.base_dataloader) / self._per_round
        return math.floor(rounds) if self.drops_last else math.ceil(rounds)

    def __iter__(self) -> Iterator[Any]:
        self.reset()
        self.gradient_state._add_dataloader(self)
        self.set_epoch(self.iteration)
        replicas, rounds = self.replicas, self._rounds()
        upcoming = self._receive(rounds)
        while current := upcoming:
            upcoming = self._receive(rounds)
            batch, rows = current
            self.is_filler = replicas.rank >= len(rows)
            if not upcoming:
                self.end_of_dataloader, self.remainder = True, sum(rows)
            batch = batch if self.dispatches else self._agreed(batch)
            yield batch if self.device is None else send_to_device(batch, self.device, self._non_blocking)
        self.iteration += 1
        self.end()

    def skipping(self, stock: Stock, count: int) -> Self:
        return super().skipping(stock, count * self._per_round)

    def _rounds(self) -> Iterator[list[Any]]:
        batches, size = islice(self.base_dataloader, self.skip_batches, None), self.replicas.size
        while dealt := list(islice(batches, self._per_round)):
            if self.cut:
                rows = find_batch_size(dealt[0])
                step = math.ceil(rows / size)
                spans = [slice(start, start + step) for start in range(0, rows, step)]
                dealt = [self.cut(dealt[0], span, process_index=i, num_processes=size) for i, span in enumerate(spans)]
            if len(dealt) == size or not self.drops_last:
                yield dealt

    def _receive(self, rounds: Iterator[list[Any]]) -> tuple[Any, list[int]] | None:
        """This replica's next batch, and the number of rows in each of the round's real ones."""
        world = self.replicas.world
        if not self.dispatches:
            dealt = next(rounds, [])
            return (dealt[min(self.replicas.rank, len(dealt) - 1)], list(map(_count_rows, dealt))) if dealt else None
        with self.replicas.in_job("a data loader"):
            world.channel.patience = Patience.WORK
            dealt = next(rounds, []) if world.rank == 0 else []
            rows = world.channel.share([_count_rows(batch) for batch in dealt])[0]
            sent = (parcels.pack(dealt[index], "A batch") if dealt else b"" for index in range(len(rows)))
            received = [world.channel.exchange(parcel)[0] for parcel in sent]
        return (parcels.unpack(received[min(self.replicas.rank, len(rows) - 1)], world.device), rows) if rows else None


def _count_rows(batch: Any) -> int:
    try:
        return int(find_batch_size(batch))
    except (TypeError, ValueError, IndexError):  # texts, as a list or by field
        return len(next(iter(batch.values())) if hasattr(batch, "values") else batch)


def _skip_first_batches(stock: Stock, dataloader: Any, num_batches: int = 0) -> Any:
    return dataloader.skipping(stock, num_batches) if isinstance(dataloader, Loader) else stock(dataloader, num_batches)


replace_in_place(skip_first_batches, _skip_first_batches)
