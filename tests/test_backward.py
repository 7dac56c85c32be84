"""Gradients of split and paged models, without Accelerator or Trainer."""

import contextlib
import gc
import weakref
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator

from hf_dsplugin import DSPluginError, local_shard
from hf_dsplugin.zero3.pager import Pager
from tests.callables import Boom
from tests.models import DEVICE, assert_equal, build, prompts, save, saved, unlike_families
from tests.ranks import on_ranks
from tests.sweep import tiny_checkpoint
from tests.test_faults import assert_fails
from tests.training import TP, TP_ZERO, ZERO, assert_same, batch, layouts, loaded, plugin_for, weights_of


def checkpointing(model, **kwargs):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(kwargs or None)
    return model.train()


@contextlib.contextmanager
def watching_gathered(model):
    """Gives a function that tells whether any weight fetched in the block, or a cast of one, is still in memory."""
    pager, copies = model.ds_engine.pager, []
    fetch, remember = pager.fetch, pager.recall.remember

    def note(values):
        copies.append(weakref.ref(values.untyped_storage()))
        return values

    with (
        patch.object(pager, "fetch", lambda index: note(fetch(index))),
        patch.object(pager.recall, "remember", lambda values, again: remember(note(values), again)),
    ):
        yield lambda: any(copy() is not None for copy in copies)
    assert len(copies) > 15


def assert_gradients_follow(model, oracle, plugin, loss=lambda model, inputs: model(**inputs).loss):
    """Under ZeRO-3 each replica has its own batch, and the gradient is their mean."""
    seeds = range(plugin.dp_size) if plugin.zero_stage else [0]
    loss(model, batch(2, seeds[plugin.dp_rank % len(seeds)])).backward()
    for seed in seeds:
        (loss(oracle, batch(2, seed)) / len(seeds)).backward()
    assert_same(weights_of(model, plugin, gradients=True), weights_of(oracle, gradients=True))


@pytest.mark.parametrize("family", ["llama", "one-kv-head", "qwen3", "opt", "deep"])
@layouts(TP, (3, 1, 3), (4, 4, 0), TP_ZERO)
@on_ranks()
def test_gradients_add_up_as_in_one_process(rank, world, tp_size, stage, family):
    """With uneven and replicated heads, tied and huge matrices, a padding row, and norms of each head."""
    plugin = plugin_for(tp_size, stage)
    model, oracle = loaded(family, plugin), loaded(family, False)
    assert_gradients_follow(model, oracle, plugin)
    assert_gradients_follow(model, oracle, plugin, lambda model, inputs: model(**inputs).logits.sin().mean())
    for order in (2, 1, torch.inf):
        norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5, order) for each in (model, oracle)]
        assert_same(*norms)
    assert_same(weights_of(model, plugin, gradients=True), weights_of(oracle, gradients=True))


@layouts(TP, TP_ZERO)
@on_ranks(nodes=2)
def test_over_gloo(rank, world, tp_size, stage):
    plugin = plugin_for(tp_size, stage)
    assert_gradients_follow(loaded("deep", plugin), loaded("deep", False), plugin)


@unlike_families
@layouts(TP, ZERO)
@on_ranks()
def test_other_families(rank, world, tp_size, stage, family, auto_class):
    path = saved(f"any-{family}", lambda folder: save(build(family, auto_class=auto_class), folder))
    plugin = plugin_for(tp_size, stage)
    assert_gradients_follow(loaded(path, plugin, auto_class), loaded(path, False, auto_class), plugin)


@pytest.mark.parametrize("family", ["olmo2", "gpt_oss", "gpt_bigcode", "bloom", "deepseek_v3", "codegen"])
@on_ranks(3)
def test_other_ways_to_split(rank, family):
    """A norm over all heads, biased experts, fused weights with a repeated section, and layers that gather."""
    plugin, path = plugin_for(3), tiny_checkpoint("causal", family)
    assert_gradients_follow(loaded(path, plugin), loaded(path, False), plugin)


@layouts(TP_ZERO)
@on_ranks()
def test_norms_and_biases_can_be_cast(rank, world, tp_size, stage):
    plugin = plugin_for(tp_size, stage)
    model, oracle = (loaded("llama", each) for each in (plugin, False))
    for each in (model, oracle):
        each.model.layers[0].input_layernorm.bfloat16().float()
        for bias in (layer.self_attn.k_proj.bias for layer in each.model.layers):
            bias.data = bias.data.half()
            bias.data = bias.data.float()
    Accelerator(ds_plugin=plugin).prepare(model)
    assert_gradients_follow(model, oracle, plugin)
    assert_equal(*(each.generate(**prompts(4), max_new_tokens=3) for each in (model, oracle)))
    with pytest.raises(DSPluginError, match=r"up_proj\.weight is sharded, so it can't be cast"):
        model.model.layers[0].mlp.up_proj.half()


@on_ranks(1)
def test_weights_that_are_used_where_they_rest(rank):
    """On a CPU nothing is copied, and the first gradient moves the shares of a huge matrix."""
    plugin = plugin_for(1, offload="cpu")
    assert_gradients_follow(loaded("deep", plugin), loaded("deep", False), plugin)


@on_ranks(2)
def test_replicas_that_use_different_weights(rank):
    plugin = plugin_for(1, 3)
    model, oracle = loaded("deep", plugin), loaded("deep", False)

    def loss(model, replica):
        return model(**batch(2), output_hidden_states=True).hidden_states[2 + 3 * replica].square().mean()

    loss(model, rank).backward()
    ((loss(oracle, 0) + loss(oracle, 1)) / 2).backward()
    assert_same(weights_of(model, plugin, gradients=True), weights_of(oracle, gradients=True))
    assert model.lm_head.weight.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
@layouts(TP_ZERO)
@on_ranks()
def test_activation_checkpointing(rank, world, tp_size, stage, reentrant):
    plugin = plugin_for(tp_size, stage)
    model = checkpointing(loaded("llama", plugin), use_reentrant=reentrant)
    assert_gradients_follow(model, loaded("llama", False), plugin)


@layouts(TP, ZERO)
@on_ranks()
def test_losses_that_use_the_model_in_other_ways(rank, world, tp_size, stage):
    plugin = plugin_for(tp_size, stage)
    model, oracle = loaded("llama", plugin), loaded("llama", False)

    def in_pieces(model, inputs):
        embeddings = model.get_input_embeddings()(inputs["input_ids"])
        first = model.model(inputs_embeds=embeddings * 2).last_hidden_state
        second, *_ = model(inputs["input_ids"].flip(1), return_dict=False, use_cache=False)
        return (model.lm_head(first) * second).mean() + model.model.norm.weight.square().sum()

    assert_gradients_follow(model, oracle, plugin, in_pieces)

    def saliency(model):
        embeddings = torch.ones(1, 3, 72, device=DEVICE).cumsum(1).requires_grad_()
        steering = torch.zeros(72, device=DEVICE, requires_grad=True)
        hook = model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + steering)
        loss = model(inputs_embeds=embeddings).logits[0, -1, 5]
        hook.remove()
        (first,) = torch.autograd.grad(loss, embeddings, retain_graph=True)
        assert all(weight.grad is None for weight in model.parameters())
        loss.backward()
        return first, embeddings.grad, steering.grad

    model.zero_grad(), oracle.zero_grad()
    assert_same(saliency(model), saliency(oracle))


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@on_ranks(2)
def test_the_graph_keeps_no_gathered_weight(rank, frozen, autocast):
    model = loaded("deep", plugin_for(1, 3))
    model.model.layers.requires_grad_(not frozen)
    with watching_gathered(model) as any_alive, torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        loss = model(**batch(2)).loss
    assert not any_alive()
    loss.backward()
    held = sum(local_shard(weight.grad).numel() for weight in model.parameters() if weight.requires_grad)
    assert 0.48 < held / model.num_parameters(only_trainable=True) < 0.52


@on_ranks(2)
def test_deleting_a_trained_model_frees_it(rank):
    model = loaded("llama", plugin_for(1, 3))
    model(**batch(2)).loss.backward()
    pager = weakref.ref(model.ds_engine.pager)
    del model
    gc.collect()
    assert not isinstance(pager(), Pager)


@pytest.mark.gpu
@on_ranks(2)
def test_dropout_agrees_within_a_group_and_when_layers_run_again(rank):
    """Nine heads split unevenly, so the ranks draw different amounts; and their seeds differ."""
    plugin, gradients = plugin_for(2), []
    for runs_again in (False, True):
        model = loaded("llama", plugin, attention_dropout=0.3).train()
        for layer in model.model.layers:
            layer.post_attention_layernorm = torch.nn.Sequential(layer.post_attention_layernorm, torch.nn.Dropout(0.3))
        model = checkpointing(model) if runs_again else model
        torch.manual_seed(rank)
        first, second = (model(**batch(2), output_hidden_states=True, use_cache=False) for _ in range(2))
        assert first.loss != second.loss and torch.initial_seed() == rank
        first.loss.backward()
        gradients.append(weights_of(model, plugin, gradients=True))
        tokens = model.generate(**prompts(4), max_new_tokens=4, min_new_tokens=4)
        with model.ds_engine.group.call(60):
            for own in (first.hidden_states[-1].detach(), tokens):
                assert_equal(*model.ds_engine.group.all_gather(own))
    assert_same(*gradients, 1e-6)
    with pytest.raises(DSPluginError, match="Dropout is on for only some"):
        model.train(rank == 0)(**batch(2))


@layouts(TP, TP_ZERO, gpu=TP)
@on_ranks()
def test_a_fault_in_backward_ends_it_on_every_rank(rank, world, tp_size, stage):
    plugin = plugin_for(tp_size, stage)
    model, is_culprit = loaded("llama", plugin), rank == world - 1

    def explode(gradient):
        if int(torch.distributed.get_rank()) == world - 1:
            raise Boom("planted")

    hook = model.model.layers[1].mlp.register_forward_hook(
        lambda _, args, output: output.register_hook(explode) and None
    )
    assert_fails(model(**batch(2)).loss.backward, Boom if is_culprit else DSPluginError, "planted", 10)
    hook.remove()
    model.zero_grad()
    assert_gradients_follow(model, loaded("llama", False), plugin)


@on_ranks(2)
def test_what_would_give_a_wrong_gradient_is_refused(rank):
    model, kept = loaded("llama", plugin_for(2)), []
    with pytest.raises(DSPluginError, match="same batch"):
        model(**batch(2, seed=rank)).loss.backward()
    with pytest.raises(DSPluginError, match="create_graph"):
        torch.autograd.grad(model(**batch(2)).loss, model.model.norm.weight, create_graph=True)
    losses = [model(**batch(2)).loss for _ in range(2)]
    with pytest.raises(DSPluginError, match="the forward is"):
        losses[rank].backward()
    with pytest.raises(DSPluginError, match="rank 0 is in backward, rank 1 is in a model call"):
        model(**batch(2)) if rank else losses[1].backward()
    model.model.norm.register_forward_hook(lambda module, args, output: kept.append(output))
    model(**batch(2))
    with pytest.raises(DSPluginError, match="output_hidden_states"):
        kept[0].sum().backward()


@on_ranks(2)
def test_a_plain_loop_is_right(rank):
    plugin = plugin_for(2)
    models = loaded("llama", plugin), loaded("llama", False)
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for step in range(3):
            model(**batch(2, step)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(weights_of(models[0], plugin), weights_of(models[1]))
    assert_equal(*(model.generate(**prompts(5), max_new_tokens=5) for model in models))
