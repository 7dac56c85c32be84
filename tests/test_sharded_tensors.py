"""A sharded weight acts as the whole tensor: each operation is applied to ours and to stock's, and compared."""

import copy
import io
import random
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

from hf_dsplugin import DSPlugin, DSPluginError, local_shard, why_not_fast
from hf_dsplugin.distributed.channel import Channel
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor, full_tensor
from tests.layouts import LAYOUTS, TRAINABLE, ours_and_stock, under
from tests.models import DEVICE, assert_close, assert_generates_as_stock, checkpoint, prompts
from tests.ranks import on_ranks
from tests.sweep import tiny_checkpoint
from tests.training import assert_same, batch, loaded, plugin_for, shared_folder, weights_of


def noise(like):
    return torch.randn(like.shape, device=DEVICE) * 0.1


def some_rows(w):
    return torch.randint(len(w), (3,), device=DEVICE)


def a_span(w):
    start = int(torch.randint(len(w) - 1, ()))
    return slice(start, int(torch.randint(start + 1, len(w) + 1, ())))


def swap_and_restore(w):
    old = w.data
    w.data = noise(w)
    middle = w.data.sum()
    w.data = old
    return middle


def in_inference_mode(w):
    with torch.inference_mode():
        w[a_span(w)].mul_(0.5)
        return F.linear(w.new_ones(w.shape[-1]), w.reshape(-1, w.shape[-1])).tolist()


READS = [
    lambda w: w[int(some_rows(w)[0])],
    lambda w: w[a_span(w)],
    lambda w: w[some_rows(w)],
    lambda w: w[..., 1::3],
    lambda w: w[w > 0.1],
    lambda w: w.sum(),
    lambda w: w.mean(0),
    lambda w: w.abs().max(),
    lambda w: w.norm(),
    lambda w: w.norm(p=1),
    lambda w: torch.linalg.vector_norm(w, dim=-1),
    lambda w: (w**2).sum(-1).sqrt(),
    lambda w: w.flatten()[5:40].cumsum(0),
    lambda w: w @ noise(w).transpose(0, -1) if w.ndim < 3 else w[1] @ w[0].T,
    lambda w: F.linear(w.new_ones(2, w.shape[-1]), w.view(-1, w.shape[-1])),
    lambda w: w.transpose(0, -1).contiguous(),
    lambda w: torch.cat([w.flatten(), w.chunk(2)[1].flatten()]),
    lambda w: (w * 2 + w.tanh()).double().float(),
    lambda w: w * noise(w),
    lambda w: w.softmax(-1),
    lambda w: torch.stack(torch._foreach_norm([w, w * 3])),
]
WRITES = [
    lambda w: w.mul_(0.9),
    lambda w: w.data.add_(noise(w), alpha=0.5),
    lambda w: w.copy_(noise(w)),
    lambda w: w.detach().sub_(noise(w[0])),
    lambda w: w.data.__setitem__(int(some_rows(w)[0]), 0),
    lambda w: w.data.__setitem__(-1, w.data[1]),
    lambda w: w.__setitem__(a_span(w), 0.05),
    lambda w: w.__setitem__(some_rows(w).unique(), 0.01),
    lambda w: w.data.__setitem__((..., slice(2, 9)), -0.02),
    lambda w: w.masked_fill_(w.abs() < 0.02, 0),
    lambda w: w.__setitem__(w > 0.2, 0.2),
    lambda w: w.index_add_(0, some_rows(w), noise(w[:3])),
    lambda w: w.data.view(-1)[7:50].neg_(),
    lambda w: w.data.transpose(0, -1)[1].zero_(),
    lambda w: w.data.chunk(2, -1)[1].mul_(-1),
    lambda w: w.data.view(torch.int32).bitwise_and_(-256),
    lambda w: torch.mul(w, -0.7, out=w.data),
    lambda w: torch.add(noise(w), 0.01, out=w.data),
    lambda w: torch.cumsum(noise(w) / 9, 0, out=w.data),
    lambda w: torch._foreach_mul_([w], 0.8),
    lambda w: torch._foreach_lerp_([w], [noise(w)], 0.3),
    lambda w: torch._foreach_addcmul_([w], [w.clone()], [noise(w)], [0.5]),
    lambda w: nn.init.normal_(w, std=0.1),
    lambda w: nn.init.uniform_(w[a_span(w)], -0.1, 0.1),
    lambda w: nn.init.trunc_normal_(w, std=0.1),
    lambda w: nn.init.constant_(w[a_span(w)], 0.03),
    lambda w: nn.init.xavier_uniform_(w) if w.ndim > 1 else nn.init.ones_(w),
    lambda w: setattr(w, "data", noise(w)),
    lambda w: setattr(w, "data", w.data * 0.5 + 0.01),
    swap_and_restore,
    in_inference_mode,
]


def plain(value):
    return full_tensor(value.detach()) if isinstance(value, torch.Tensor) else value


def on_both(models, seed, action):
    results = []
    for model in models:
        torch.manual_seed(seed)
        results.append(action(model))
    return results


def assert_same_model(ours, stock, layout=None):
    assert_same(*({name: plain(value) for name, value in each.state_dict().items()} for each in (ours, stock)), 1e-5)
    with torch.no_grad():
        assert_close(ours(**prompts(6, 4)).logits, stock(**prompts(6, 4)).logits)
    assert_generates_as_stock(ours, stock, **prompts(5), max_new_tokens=4)


def sharded_names(model):
    names = [name for name, weight in model.named_parameters() if isinstance(weight, ShardedTensor)]
    assert len(names) > 10
    return names


@pytest.mark.parametrize("family", ["deep", "gpt_oss", "gpt_bigcode"])
@under(*LAYOUTS, gpu=("tp2-zero2", "host"))
@on_ranks()
def test_random_reads_and_writes(rank, world, layout, family):
    """With huge matrices, stacked experts, and fused weights with a repeated section."""
    models = ours_and_stock(family if family == "deep" else tiny_checkpoint("causal", family), layout)
    names, choices = sharded_names(models[0]), random.Random(f"{layout} {family}")
    largest = sorted(names, key=lambda name: -models[0].get_parameter(name).numel())[:4]
    for step, operation in enumerate(choices.sample([*READS, *WRITES], len(READS) + len(WRITES))):
        name = choices.choice(choices.choice([names, largest]))
        weights = [model.get_parameter(name) for model in models]
        if weights[0].numel() < 50 or len(weights[0]) < 3:
            weights = [model.get_parameter(largest[0]) for model in models]
        with torch.no_grad():
            results = on_both(weights, step, operation)
        assert_same(*map(plain, results), 2e-5)
        assert_same(*map(plain, weights), 1e-6)
    assert_same_model(*models)


@under(*TRAINABLE, gpu=("tp2-zero2",))
@on_ranks()
def test_gradients_of_random_reads(rank, world, layout):
    """Beside the model's own, and under ZeRO-3 with another loss on each replica."""
    ours, stock = ours_and_stock("llama", layout)
    plugin, names = DSPlugin(ours.ds_engine.group.size), sharded_names(ours)

    def loss(model, replica):
        choices, total = random.Random(0), model(**batch(2, replica)).loss
        for step, read in enumerate(READS):
            torch.manual_seed(step)
            total = total + read(model.get_parameter(choices.choice(names))).sin().mean() * (1 + replica)
        return total

    replicas = range(plugin.dp_size if "zero" in layout else 1)
    loss(ours, plugin.dp_rank % len(replicas)).backward()
    for replica in replicas:
        (loss(stock, replica) / len(replicas)).backward()
    assert_same(weights_of(ours, gradients=True), weights_of(stock, gradients=True))


def replace_weight(model):
    layer = model.model.layers[0].mlp.down_proj
    layer.weight = nn.Parameter(noise(layer.weight))


def untie(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone() * 1.5)


def new_head(model):
    model.lm_head = nn.Linear(72, model.config.vocab_size, device=DEVICE)


def new_bias(model):
    layer = model.model.layers[1].self_attn.k_proj
    layer.bias = nn.Parameter(noise(layer.bias))


def load_another(model):
    other = loaded(checkpoint("llama", 1), False)
    other.resize_token_embeddings(model.config.vocab_size, mean_resizing=False)
    model.load_state_dict(other.state_dict(), strict=False)


def step_by_hand(model):
    model(**batch(2)).loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight.grad[:1] = 0
            weight.grad = weight.grad.clamp(-0.1, 0.1)
            weight -= 0.05 * weight.grad
    model.zero_grad()


def average_with_a_copy(model):
    twin = copy.deepcopy(model)
    twin.model.layers[0].apply(lambda module: getattr(module, "reset_parameters", int)())
    for own, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        own.data.lerp_(theirs.data, 0.3)


EDITS = [
    replace_weight,
    untie,
    new_head,
    new_bias,
    load_another,
    step_by_hand,
    average_with_a_copy,
    lambda model: model.resize_token_embeddings(model.config.vocab_size + 9),
    lambda model: model.model.layers[1].mlp.up_proj.reset_parameters(),
    lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.7),
    lambda model: model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()}),
    lambda model: torch._foreach_mul_([weight.data for weight in model.parameters()], 1.1),
    lambda model: model.model.layers.__delitem__(2) if len(model.model.layers) > 2 else model.tie_weights(),
]


@pytest.mark.parametrize("seed", range(2))
@under(*TRAINABLE)
@on_ranks()
def test_random_edits_of_a_model(rank, world, layout, seed):
    models = ours_and_stock("llama", layout)
    for step, edit in enumerate(random.Random(f"{layout} {seed}").sample(EDITS, len(EDITS))):
        on_both(models, step, edit)
        assert_same_model(*models)


@under(*LAYOUTS)
@on_ranks()
def test_it_has_the_whole_shape_and_holds_its_share(rank, world, layout):
    ours, stock = ours_and_stock("deep", layout)
    assert ours.num_parameters() == stock.num_parameters() and str(ours) == str(stock)
    assert [weight.shape for weight in ours.parameters()] == [weight.shape for weight in stock.parameters()]
    assert all(isinstance(weight, nn.Parameter) for weight in ours.parameters())
    held = sum(local_shard(weight).numel() for weight in ours.parameters()) / stock.num_parameters()
    assert 0.95 / world < held < 1.25 / world
    assert local_shard(stock.lm_head.weight) is stock.lm_head.weight
    if layout == "tp2":
        rows = (slice(501), slice(501, None))[rank]
        assert torch.equal(local_shard(ours.lm_head.weight), stock.lm_head.weight[rows])


@under("tp2", "tp2-zero2")
@on_ranks()
def test_elementwise_work_needs_no_traffic(rank, world, layout):
    (ours, stock), (other, _) = ours_and_stock("llama", layout), ours_and_stock("llama", layout)
    with patch.object(Channel, "exchange", side_effect=AssertionError("traffic")), torch.no_grad():
        for model in (ours, stock):
            twin = copy.deepcopy(other if model is ours else model)
            for weight, theirs in zip(model.parameters(), twin.parameters(), strict=True):
                weight.mul_(0.5).add_(theirs.square() - theirs, alpha=0.25)
            model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert_same_model(ours, stock)
    assert why_not_fast(ours, **prompts(3)) is None


@under(*LAYOUTS)
@on_ranks()
def test_a_state_dict_can_be_saved_and_loaded(rank, world, layout):
    ours, stock = ours_and_stock("deep", layout)
    torch.save(ours.state_dict(), file := io.BytesIO())
    (folder := shared_folder()).mkdir(exist_ok=True)
    accelerator = Accelerator(ds_plugin=plugin_for(**LAYOUTS[layout][1]))
    accelerator.save(ours.state_dict(), folder / "state.pt")
    accelerator.wait_for_everyone()
    assert not ours.lm_head.weight.numpy(force=True).flags.writeable  # a write to it would be lost
    for saved in (
        torch.load(folder / "state.pt", weights_only=True),
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        safetensors.torch.load(safetensors.torch.save(ours.state_dict())),
    ):
        assert {type(value) for value in saved.values()} == {torch.Tensor}
        assert_same({name: value.to(DEVICE) for name, value in saved.items()}, stock.state_dict(), 0)

    other = loaded(checkpoint("deep", 1), False)
    stock.load_state_dict(ours.state_dict())
    ours.load_state_dict(other.state_dict())
    assert_same_model(ours, other)
    assert_same(stock.state_dict(), loaded("deep", False).state_dict(), 0)

    torch.save(ours, file := io.BytesIO())
    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=False).to(DEVICE)
    assert all(type(module) is type(own) for module, own in zip(opened.modules(), other.modules(), strict=True))
    assert_same_model(opened, other)


@under("tp2", "zero2", "tp2-zero2")
@on_ranks()
def test_hooks_and_autograd_grad_see_whole_gradients(rank, world, layout):
    def run(model):
        seen, names = {}, ["model.norm.weight", "model.layers.0.self_attn.k_proj.weight", "model.embed_tokens.weight"]
        found = torch.autograd.grad(model(**batch(2)).loss, list(model.parameters()))
        assert all(weight.grad is None for weight in model.parameters())
        for name in names:
            weight = model.get_parameter(name)
            weight.register_hook(lambda gradient: gradient * 2 + 1)
            weight.register_post_accumulate_grad_hook(lambda own, name=name: seen.update({name: own.grad[1].sum()}))
        for _ in range(2):
            (model(**batch(2)).loss + model.lm_head.weight[3].sum()).backward()
        return list(map(plain, found)), seen, weights_of(model, gradients=True)

    assert_same(*map(run, ours_and_stock("llama", layout)))


@pytest.mark.parametrize("kind", ["AdamW", "Adagrad", "Adafactor", "Muon"])
@under("tp2", "tp2-zero2", "host", gpu=("host",))
@on_ranks()
def test_any_optimizer_in_a_plain_loop(rank, world, layout, kind):
    def train(model):
        weights = [weight for weight in model.model.layers[0].parameters() if weight.ndim == 2]
        optimizer = getattr(torch.optim, kind)(weights, 1e-3, **{"eps": 1e-4} if kind in ("AdamW", "Adagrad") else {})
        for step in range(3):
            model(**batch(2, step)).loss.backward()
            nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 0.05)
            optimizer.step()
            model.zero_grad()
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return weights_of(model), [{key: plain(value) for key, value in optimizer.state[w].items()} for w in weights]

    assert_same(*map(train, ours_and_stock("llama", layout)), 1e-3 if kind == "Muon" else 1e-4)  # it steps in bf16


@under("tp2", "zero2")
@on_ranks()
def test_pruning_and_parametrizations(rank, world, layout):
    from torch.nn.utils import parametrizations, prune

    def run(model):
        mlp = model.model.layers[0].mlp
        prune.l1_unstructured(mlp.up_proj, "weight", 0.3)
        prune.remove(mlp.up_proj, "weight")
        parametrizations.weight_norm(mlp.down_proj)
        (loss := model(**batch(2)).loss).backward()
        return loss, weights_of(model, gradients=True)

    assert_same(*map(run, ours_and_stock("llama", layout)))


@pytest.mark.parametrize("method", ["int8", "nf4"])
@under("tp2", "zero2")
@on_ranks()
def test_a_quantized_weight_takes_only_its_own_format(rank, world, layout, method):
    def load(seed, **settings):
        return loaded(checkpoint("blocks", seed), plugin_for(**settings, quantization=method))

    ours, other = load(0, **LAYOUTS[layout][1]), load(1, tp_size=1)
    weight, before = ours.model.layers[0].mlp.up_proj.weight, ours(**prompts(4)).logits
    for write in (
        lambda: weight.data.zero_(),
        lambda: weight.data[3].fill_(1),
        lambda: weight.copy_(noise(weight)),
        lambda: setattr(weight, "data", noise(weight)),
        lambda: ours.load_state_dict(loaded(checkpoint("blocks", 1), False).state_dict(), strict=False),
    ):
        with pytest.raises(DSPluginError, match=r"proj\.weight is quantized"):
            write()
    assert torch.equal(ours(**prompts(4)).logits, before)
    assert ours.num_parameters() == loaded("blocks", False).num_parameters()

    ours.load_state_dict(other.state_dict())
    assert_same({name: plain(value) for name, value in ours.state_dict().items()}, dict(other.state_dict()), 0)
    assert_same(copy.deepcopy(ours)(**prompts(4)).logits, other(**prompts(4)).logits, 1e-3)
