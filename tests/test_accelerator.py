"""`Accelerator(ds_plugin=...)`: data and collectives by replica, and a loop that trains as one process does."""

import os
import random
from pathlib import Path
from unittest.mock import patch

import bitsandbytes
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import pipeline

from hf_dsplugin import DSPlugin, DSPluginError, local_shard
from hf_dsplugin.training import checkpoints
from tests.callables import Boom
from tests.jobs import tokenizer
from tests.models import DEVICE, ON_GPU, assert_equal, build, prompts, save, saved
from tests.ranks import on_ranks
from tests.training import (
    DP,
    TP,
    TP_DP,
    TP_ZERO,
    assert_same,
    batch,
    collate,
    forget_accelerate,
    in_one_process,
    layouts,
    loaded,
    plugin_for,
    samples,
    shared_folder,
    weights_of,
)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def on_every_rank(plugin, value):
    with plugin.world().channel.call(60):
        return plugin.world().channel.share(value)


@pytest.mark.parametrize("kind", ["list", "stream", "stream read by all", "hub stream", "dispatched", "split"])
@layouts(TP, (3, 1, 0), TP_DP)
@on_ranks()
def test_each_sample_comes_back_once_and_in_order(rank, world, tp_size, stage, kind):
    from datasets import Dataset

    plugin = plugin_for(tp_size)
    options = {
        "stream read by all": {"dispatch_batches": False},
        "dispatched": {"dispatch_batches": True},
        "split": {"split_batches": True},
    }
    accelerator = Accelerator(ds_plugin=plugin, dataloader_config=DataLoaderConfiguration(**options.get(kind, {})))
    for count in (1, 7, 12):
        data = [{"number": number} for number in range(count)]
        data = Dataset.from_list(data).to_iterable_dataset() if kind == "hub stream" else data
        data = Stream(data) if kind.startswith("stream") or kind == "split" else data
        loader = accelerator.prepare(DataLoader(data, batch_size=6 if kind == "split" else 2))
        own, numbers, texts = [], [], []
        for rows in loader:
            own.append(rows["number"].tolist())
            numbers += accelerator.gather_for_metrics(rows)["number"].tolist()
            texts += accelerator.gather_for_metrics([str(number) for number in own[-1]])
        assert numbers == list(range(count)) and texts == list(map(str, numbers))
        everyones = on_every_rank(plugin, own)
        assert all(everyones[peer] == own for peer in range(rank - plugin.tp_rank, rank - plugin.tp_rank + tp_size))
        assert len({len(batches) for batches in everyones}) == 1
        assert [rows["number"].tolist() for rows in accelerator.skip_first_batches(loader, 1)] == own[1:]


@pytest.mark.parametrize("is_stream", [False, True])
@on_ranks(4)
def test_peers_get_the_same_batch_whatever_their_seeds(rank, is_stream):
    plugin = plugin_for(2)
    accelerator, data = Accelerator(ds_plugin=plugin), list(range(16))
    torch.manual_seed(rank), random.seed(rank)

    def noisy(rows):
        return torch.tensor(rows) + random.random() / 2

    data = Stream(random.sample(data, 16)) if is_stream else data
    loader = accelerator.prepare(DataLoader(data, 2, shuffle=not is_stream, collate_fn=noisy))
    seen = on_every_rank(plugin, torch.cat(list(loader)).tolist())
    assert seen[0] == seen[1] and seen[2] == seen[3] and sorted(map(int, seen[0] + seen[2])) == list(range(16))


@on_ranks(4)
def test_collectives_go_by_replica(rank):
    plugin = plugin_for(2)
    accelerator, replica = Accelerator(ds_plugin=plugin), plugin.dp_rank
    assert (accelerator.num_processes, accelerator.process_index, accelerator.device.type) == (4, rank, DEVICE)
    own = torch.tensor(replica + 1.0, device=DEVICE)
    gathered = accelerator.gather({"scalar": own, "ragged": [torch.ones(replica, 2, dtype=torch.bool)]})
    assert gathered["scalar"].tolist() == [1, 2] and gathered["ragged"][0].tolist() == [[True, True]]
    assert [accelerator.reduce(own, way).item() for way in ("sum", "mean", "max")] == [3, 1.5, 2]
    padded = accelerator.pad_across_processes(own.repeat(1, replica + 1), dim=1, pad_index=-1, pad_first=True)
    assert accelerator.gather(padded).tolist() == [[-1, 1], [2, 2]]
    with pytest.raises(DSPluginError, match="pad_across_processes"):
        accelerator.gather(own.repeat(1, replica + 1))
    with pytest.raises(DSPluginError, match=r"is in gather, .* is in reduce"):
        accelerator.reduce(own) if replica else accelerator.gather(own)

    with accelerator.split_between_processes(list("abc")) as part:
        assert part == [["a", "b"], ["c"]][replica] and accelerator.gather_for_metrics(part) == list("abc")
    with accelerator.split_between_processes({"x": torch.arange(3), "y": (4, 5, 6)}, apply_padding=True) as part:
        assert (part["x"].tolist(), part["y"]) == [([0, 1], (4, 5)), ([2, 2], (6, 6))][replica]
    with accelerator.split_between_processes(torch.arange(1)) as part:
        assert accelerator.gather(part).tolist() == [0]
    if rank == 3:
        accelerator.set_trigger()
    assert [accelerator.check_trigger() for _ in range(2)] == [True, False]
    mark = shared_folder()
    with accelerator.main_process_first():
        assert mark.exists() == (rank > 0)
        mark.touch()
    with pytest.raises(DSPluginError, match="'wait_for_everyone' on rank 1"), accelerator.main_process_first():
        loaded("llama", plugin)


def train(plugin, steps, by_function=False, resume_from=None, save_to=None):
    """The loop of Accelerate's quick tour. Each sample has the same weight, so that replicas need no token count."""
    accelerator = Accelerator(ds_plugin=plugin, gradient_accumulation_steps=2)
    model = loaded("llama", plugin).train()
    model.model.layers[0].self_attn.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)
    replicas = plugin.dp_size if plugin else 1
    rows = [{name: ids[:4] for name, ids in row.items()} for row in samples(8 * 20)]
    loader = DataLoader(rows, 4 // replicas, collate_fn=collate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=len(loader) // 2)
    if by_function:  # which, unlike `total_iters`, no checkpoint holds
        length = len(loader) // 2
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - 0.9 * step / length)
    prepared, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    assert prepared is model is accelerator.unwrap_model(prepared)
    if resume_from:
        accelerator.load_state(resume_from)
    history = []
    for inputs in accelerator.skip_first_batches(loader, 2 * steps.start):
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**inputs).loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
                history.append([accelerator.reduce(loss, "mean").item(), norm.item(), schedule.get_last_lr()[0]])
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        if len(history) == len(steps):
            break
    if save_to:
        accelerator.save_state(save_to)
    moments = sum(local_shard(state["exp_avg"]).numel() for state in optimizer.state.values())
    return {"history": torch.tensor(history), "weights": weights_of(model, plugin), "moments": moments}


def unbroken():
    return in_one_process("loop", lambda folder: train(False, range(20)))


@layouts(DP, TP_ZERO)
@on_ranks()
def test_a_loop_follows_one_process(rank, world, tp_size, stage):
    expected, plugin = unbroken(), plugin_for(tp_size, stage)
    ours = train(plugin, range(20))
    assert_same((ours["history"], ours["weights"]), (expected["history"], expected["weights"]))
    shards = world if stage else tp_size
    assert 1 <= sum(on_every_rank(plugin, ours["moments"])) / expected["moments"] * shards / world < 1.02


@pytest.mark.parametrize(("is_stocks", "by_function"), [(False, False), (False, True), (True, False)])
@on_ranks(2)
def test_a_saved_state_resumes_under_another_layout(rank, is_stocks, by_function):
    expected, folder = unbroken(), shared_folder()
    if is_stocks:
        folder = in_one_process("state", lambda folder: (train(False, range(3), save_to=folder), folder)[1])
    else:
        train(plugin_for(2), range(3), by_function, save_to=folder)
    ours = train(plugin_for(1, 3), range(3, 6), by_function, resume_from=folder)
    assert_same(ours["history"], expected["history"][3:6])
    assert_same(ours["history"][:, 2] * 1e3, expected["history"][3:6, 2] * 1e3)


class Scorer(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head, self.unused = backbone, nn.Linear(72, 1), nn.Linear(2, 2)

    def forward(self, input_ids, attention_mask, labels):
        return self.head(self.backbone(input_ids, attention_mask).last_hidden_state[:, 0]).square().mean()


@layouts(TP_DP, TP_ZERO)
@on_ranks()
def test_a_model_of_the_users_own_around_ours(rank, world, tp_size, stage):
    """Its head starts from each rank's own seed, and the loop uses PyTorch's backward and clipping."""
    plugin, folder = plugin_for(tp_size, stage), shared_folder()
    accelerator = Accelerator(ds_plugin=plugin)
    whole = loaded("llama", plugin)
    torch.manual_seed(rank)
    model = Scorer(whole.model)
    torch.manual_seed(0)
    oracle = Scorer(loaded("llama", False).model).to(DEVICE)
    model, optimizer = accelerator.prepare(model, torch.optim.Adagrad(model.parameters(), 0.01, eps=1e-3))
    theirs = torch.optim.Adagrad(oracle.parameters(), 0.01, eps=1e-3)
    for step in range(3):
        model(**batch(2, 2 * step + plugin.dp_rank)).backward()
        (sum(oracle(**batch(2, 2 * step + replica)) for replica in range(2)) / 2).backward()
        if step:
            assert_same(*(torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, oracle)))
        assert model.unused.weight.grad is None
        optimizer.step(), theirs.step(), model.zero_grad(), oracle.zero_grad()
        if step == 1:
            accelerator.save_state(folder)
            at_save = weights_of(model, plugin)
    assert_same(accelerator.get_state_dict(model), {name: value.cpu() for name, value in oracle.state_dict().items()})
    accelerator.load_state(folder)
    assert_same(weights_of(model, plugin), at_save, 0)


@on_ranks(2)
def test_a_closure_and_saves_that_are_cut_short(rank):
    plugin, project = (
        plugin_for(1),
        ProjectConfiguration(shared_folder(), automatic_checkpoint_naming=True, total_limit=3),
    )
    accelerator, model = Accelerator(ds_plugin=plugin, project_config=project), loaded("llama", plugin)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    for _ in range(2):
        optimizer.step(lambda: model(**batch(2, seed=rank)).loss.backward())
        accelerator.save_state()
    assert_equal(*accelerator.gather(model.model.norm.weight[None]))
    trained = weights_of(model)
    optimizer.step()
    latest = Path(project.project_dir, "checkpoints", "checkpoint_1")
    for names_itself in (True, False):  # a save that is cut short, into a new folder and over the last state
        project.automatic_checkpoint_naming = names_itself
        with patch.object(checkpoints, "save_optimizer", side_effect=Boom), pytest.raises((Boom, DSPluginError)):
            accelerator.save_state(latest)
    project.automatic_checkpoint_naming = True
    accelerator.load_state()
    assert_same(weights_of(model), trained, 0)


@on_ranks(2)
def test_a_launch_file_needs_no_argument(rank):
    launched = {"ROLE_NAME": "dsplugin:quantization=int8", "PARALLELISM_CONFIG_DP_SHARD_SIZE": "2"}
    path = saved("chat-blocks", lambda folder: (save(build("blocks"), folder), tokenizer().save_pretrained(folder)))
    with patch.dict(os.environ, launched, ACCELERATE_USE_PARALLELISM_CONFIG="true"):
        forget_accelerate()
        accelerator, pipe = Accelerator(), pipeline("text-generation", path)
        assert accelerator.ds_plugin.zero_stage == 3 and pipe.model.is_quantized and pipe.model.ds_engine.pager
        with accelerator.split_between_processes(["a", "b", "c"]) as texts:
            results = accelerator.gather_for_metrics(pipe(texts, do_sample=False, max_new_tokens=2))
        assert results == pipe(["a", "b", "c"], split=True, do_sample=False, max_new_tokens=2)
        assert Accelerator(ds_plugin=False).ds_plugin is None
        assert not hasattr(pipeline("text-generation", path, ds_plugin=False).model, "ds_engine")


@on_ranks(2)
def test_the_layout_may_be_settled_after_the_accelerator_is_made(rank):
    forget_accelerate()
    Accelerator(ds_plugin=False)  # on CPUs, it leaves a state that counts one process
    accelerator = Accelerator(ds_plugin=(plugin := DSPlugin(zero_stage=3)))
    model = accelerator.prepare(loaded("llama", plugin))
    assert accelerator.num_processes == 2 and accelerator.gather(torch.tensor(rank)).tolist() == [0, 1]
    assert_equal(*(each.generate(**prompts(3), max_new_tokens=3) for each in (model, loaded("llama", False))))


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank, stage):
    plugin = plugin_for(1 if stage else 2, stage)
    model, scaler = loaded("llama", plugin), torch.amp.GradScaler(DEVICE, init_scale=4)
    accelerator = Accelerator(ds_plugin=plugin)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    before, weight = weights_of(model, plugin), model.model.layers[0].mlp.up_proj.weight
    weight.grad = torch.zeros_like(weight)
    local_shard(weight.grad).add_(torch.inf if rank else 0)
    assert weight.grad.isinf().any()
    with torch.autocast(DEVICE, torch.float16):
        loss = model(**batch(2)).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer.optimizer), scaler.update()
    assert scaler.get_scale() == 2
    assert_same(weights_of(model, plugin), before, 0)


@on_ranks(2)
def test_what_is_refused(rank):
    plugin = plugin_for(2)
    model, accelerator = loaded("llama", plugin), Accelerator(ds_plugin=plugin)
    on_disk = loaded("llama", DSPlugin(2, offload="disk"))
    for action, cause in [
        (lambda: accelerator.prepare(bitsandbytes.optim.Adam8bit(model.parameters())), "Adam8bit"),
        (lambda: accelerator.prepare(torch.optim.AdamW(on_disk.parameters())), 'offload="disk"'),
        (lambda: accelerator.join_uneven_inputs([model]), "join_uneven_inputs"),
        (lambda: accelerator.gather_for_metrics([object()]), "can't be sent"),
        (lambda: accelerator.load_state(shared_folder().parent), "whole state"),
        (lambda: Accelerator(ds_plugin=DSPlugin(1)).prepare(model), "tp_size=2"),
        (lambda: Accelerator(ds_plugin=plugin, parallelism_config=ParallelismConfig()), "parallelism_config"),
        (lambda: Accelerator().prepare(model), "Accelerator.ds_plugin=plugin"),
        (lambda: Accelerator(ds_plugin="yes"), "must be a DSPlugin"),
        *[(lambda: Accelerator(ds_plugin=plugin, cpu=True), "cpu=True")] * ON_GPU,
    ]:
        accelerator.prepare(model)
        with pytest.raises(DSPluginError, match=cause):
            action()
