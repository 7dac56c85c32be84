"""A sharded model's graph is part of the user's: whatever they do with autograd gives stock's gradients."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.layouts import ours_and_stock, under
from tests.models import DEVICE, prompts
from tests.ranks import on_ranks
from tests.test_backward import checkpointing
from tests.training import assert_same, batch, weights_of


def vector(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE).requires_grad_()


def through_a_cache(model):
    ids, soft = prompts(9, 9)["input_ids"], vector(2, 4, 72)
    first = model(inputs_embeds=soft, labels=ids[:, :4], use_cache=True)
    second = model(ids[:, 4:], labels=ids[:, 4:], past_key_values=first.past_key_values)
    (first.loss + second.loss).backward()
    return soft.grad


def of_what_it_returns(model):
    output, seen = model(**batch(2), output_hidden_states=True), []
    hidden = output.hidden_states
    for tensor in (*hidden, output.logits):
        tensor.retain_grad()
    hidden[1].register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-1e-3, 1e-3))
    asked = torch.autograd.grad(output.loss, [hidden[0], hidden[2]], retain_graph=True)
    (output.loss + hidden[1].square().mean()).backward()
    return asked, seen, [tensor.grad for tensor in (*hidden, output.logits)]


def of_what_hooks_keep(model):
    kept, layer = [], model.model.layers[0]
    layer.mlp.act_fn.register_forward_hook(lambda _, __, output: kept.append(output))
    layer.self_attn.o_proj.register_forward_hook(lambda _, __, output: kept.append(output) or torch.ones_like(output))
    loss = model(**batch(2)).loss
    (loss + sum(each.square().mean() for each in kept)).backward()
    model(**batch(2))
    kept[-1].sin().sum().backward()


def of_a_computed_steering_vector(model):
    source = vector(72)
    (steering := source.tanh()).retain_grad()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + steering)
    loss = model(**batch(2)).loss + steering.norm()
    loss.backward(inputs=[source], retain_graph=True)
    assert all(weight.grad is None for weight in model.parameters())
    asked = torch.autograd.grad(loss, [source, model.lm_head.weight], retain_graph=True)[0]
    loss.backward()
    return source.grad, steering.grad, asked


def of_a_hook_that_calls_the_head(model):
    def lens(module, args, output):
        return output + model.lm_head(output)[..., :72].tanh()

    model.model.layers[0].register_forward_hook(lens)
    model(**batch(2)).loss.backward()


def of_weights_that_are_computed(model):
    scale = vector(1)
    weights = {name: weight * (1 + scale / 9) for name, weight in model.model.layers.named_parameters("model.layers")}
    torch.func.functional_call(model, weights, kwargs=batch(2)).loss.backward()
    return scale.grad


def beside_a_distance_between_weights(model):
    penalty = sum((weight - weight.detach() * 0.5).square().sum() for weight in model.parameters())
    (model(**batch(2)).loss + penalty / 100).backward()


def under_the_users_checkpoints(model):
    for reentrant in (False, True):
        hidden = checkpoint(
            lambda x: model.model(inputs_embeds=x)[0], soft := vector(2, 4, 72), use_reentrant=reentrant
        )
        losses = [checkpoint(lambda h: model.lm_head(h).sin().mean(), h, use_reentrant=reentrant) for h in hidden]
        sum(losses).backward()
    return soft.grad


def with_a_hook_inside_a_reentrant_checkpoint(model):
    gate = vector(90)
    checkpointing(model, use_reentrant=True).model.layers[1].mlp.up_proj.register_forward_hook(
        lambda _, __, out: out * gate
    )
    model(**batch(2), use_cache=False).loss.backward()
    return gate.grad


def after_a_write_to_data(model):
    loss = model(**batch(2)).loss
    model.model.layers[0].mlp.down_proj.weight.data.clamp_(-0.1, 0.1)
    loss.backward()


USES = [
    through_a_cache,
    of_what_it_returns,
    of_what_hooks_keep,
    of_a_computed_steering_vector,
    of_a_hook_that_calls_the_head,
    of_weights_that_are_computed,
    beside_a_distance_between_weights,
    under_the_users_checkpoints,
    with_a_hook_inside_a_reentrant_checkpoint,
    after_a_write_to_data,
]


@pytest.mark.parametrize("use", [use.__name__ for use in USES])
@under("tp2", "tp4", "zero2", "tp2-zero2", gpu=("tp2",))
@on_ranks()
def test_gradients(rank, world, layout, use):
    def run(model):
        return globals()[use](model), weights_of(model, gradients=True)

    assert_same(*map(run, ours_and_stock("llama", layout)))


@under("tp2", "zero2", "host")
@on_ranks()
def test_a_weight_that_changed_since_the_forward_ends_backward(rank, world, layout):
    def write(model):
        nn.init.normal_(model.lm_head.weight)

    def step(model):
        model(**batch(2, 1)).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    for model in ours_and_stock("llama", layout):
        for change in (write, step):
            loss = model(**batch(2)).loss
            change(model)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
