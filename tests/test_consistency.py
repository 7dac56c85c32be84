"""Ranks that compute together but differ in their model, loss or optimizer all say so, and mix nothing."""

import contextlib
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from transformers.models.llama import modeling_llama

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.errors import DisagreementError
from tests.layouts import ours_and_stock, under
from tests.models import DEVICE, checkpoint, prompts
from tests.ranks import on_ranks
from tests.test_backward import checkpointing
from tests.test_sharded_tensors import assert_same_model
from tests.training import DP, TP_DP, assert_same, batch, layouts, loaded, plugin_for, weights_of


def scale_forward(model, factor=3):
    mlp = model.model.layers[0].mlp
    own = mlp.forward
    mlp.forward = lambda x: own(x) * factor


CHANGES = {
    r"layers\.0\.mlp\.forward": scale_forward,
    r"self_attn\.scaling": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    r"norm\.variance_epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 0.1),
    r"config\.num_hidden_layers": lambda model: setattr(model.config, "num_hidden_layers", 1),
    r"class of model\.layers\.1\.mlp\.act_fn": lambda model: setattr(model.model.layers[1].mlp, "act_fn", nn.ReLU()),
    r"model\.norm\.weight has other values": lambda model: model.model.norm.weight.data.neg_(),
    r"inv_freq has other values": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    r"up_proj\.weight was not changed alike": lambda model: model.model.layers[0].mlp.up_proj.weight.data.mul_(1.5),
}


@pytest.mark.parametrize("named", CHANGES)
@on_ranks(2)
def test_a_change_on_one_rank_is_named_until_all_make_it(rank, named):
    ours, stock = ours_and_stock("llama", "tp2")
    ours.generate(**prompts(3), max_new_tokens=2)
    CHANGES[named](ours if rank else stock)
    for call in (lambda: ours.generate(**prompts(3), max_new_tokens=2), lambda: ours(**prompts(3))):
        with pytest.raises(DisagreementError, match=named):
            call()
    CHANGES[named](stock if rank else ours)
    assert_same_model(ours, stock)


@on_ranks(2)
def test_code_that_differs_in_a_number_or_in_what_it_calls(rank):
    ours, stock = ours_and_stock("llama", "tp2")
    ours.model.owner, ours.name_or_path = rank, f"/node{rank}"  # which no forward reads
    assert_same_model(ours, stock)
    rope = (lambda q, k, *_: (q, k)) if rank else modeling_llama.apply_rotary_pos_emb
    with (
        patch.object(modeling_llama, "apply_rotary_pos_emb", rope),
        pytest.raises(DSPluginError, match="LlamaAttention"),
    ):
        ours(**prompts(3))
    scale_forward(ours, 1 + rank)
    with pytest.raises(DisagreementError, match=r"mlp\.forward"):
        ours(**prompts(3))


@under("tp2", "zero2", "tp2-zero2")
@on_ranks()
def test_writes_that_differ_never_give_a_mixed_model(rank, world, layout):
    ours, stock = ours_and_stock("llama", layout)
    is_odd, weight = rank == world - 1, ours.model.layers[0].mlp.up_proj.weight
    for write in (
        lambda: is_odd and weight.data.zero_(),
        lambda: weight.data.mul_(1.01 if is_odd else 1.02),
        lambda: weight.data.sub_(weight.data * (1e-5 if is_odd else 2e-5)),
        lambda: ours.load_state_dict(loaded(checkpoint("llama", int(is_odd)), False).state_dict()),
    ):
        write()
        with pytest.raises(DSPluginError, match=r"was not changed alike|has other values"):
            ours(**prompts(3))
        ours.load_state_dict(stock.state_dict())
        assert_same_model(ours, stock)

    with pytest.raises(DSPluginError, match=r"written to .*up_proj\.weight\[3:4\] differs on rank"):
        weight.data[3] = float(is_odd)
    assert_same_model(ours, stock)
    for model, seed in ((ours, rank), (stock, 0)):  # the first rank's draw counts
        torch.manual_seed(seed)
        nn.init.normal_(model.model.layers[0].mlp.up_proj.weight, std=0.1)
    assert_same_model(ours, stock)


@under("tp2", "zero2")
@on_ranks()
def test_a_rank_that_uses_a_weight_alone_is_told(rank, world, layout):
    ours, stock = ours_and_stock("llama", layout)
    weight = ours.lm_head.weight
    with pytest.raises(DSPluginError, match=r"rank 0 is in .*embed_tokens\.weight.*rank 1 is in a model call"):
        ours(**prompts(3)) if rank else (weight * 2).sum()

    def main():
        with pytest.raises(DSPluginError, match="outside run_on_main"):
            weight.data.zero_()

    DSPlugin(ours.ds_engine.group.size).run_on_main(main)
    assert_same_model(ours, stock)

    impatient = loaded("llama", DSPlugin(2 if layout == "tp2" else 1, zero_stage=3 * (layout != "tp2"), timeout=2))
    for turn in range(2):  # the second comes too late
        with pytest.raises(DSPluginError, match=r"gave up on rank 1") if rank == turn else contextlib.nullcontext():
            rank == turn and impatient.lm_head.weight.sum()
        torch.distributed.barrier()
    assert_same_model(ours, stock)


@on_ranks(2)
def test_a_processor_is_told_how_to_read_a_weight(rank):
    model = ours_and_stock("llama", "tp2")[0]

    def reading(ids, scores):
        return scores + model.lm_head.weight.sum(1)

    with pytest.raises(DSPluginError, match="full_tensor"):
        model.generate(**prompts(3), max_new_tokens=2, logits_processor=[reading] * (1 - rank))


@on_ranks(2)
def test_losses_that_differ(rank):
    ours = loaded("llama", plugin_for(2))
    ids = prompts(9, 9)["input_ids"]
    labels = ids.flatten().index_fill(0, torch.tensor([4], device=DEVICE), 5 + rank)
    for loss in (
        lambda: nn.functional.cross_entropy(ours(ids).logits.flatten(0, 1), labels),
        lambda: ours(ids, labels=ids).loss * (1 + rank / 50),
        lambda: ours.lm_head.weight[labels].sum(),
    ):
        with pytest.raises(DisagreementError, match="same labels"):
            loss().backward()
    assert all(weight.grad is None for weight in ours.parameters())


@under("tp2", "zero2", "tp2-zero2")
@on_ranks()
def test_optimizers_that_differ_change_nothing(rank, world, layout):
    ours, stock = ours_and_stock("llama", layout)
    is_odd = rank == world - 1
    ours(**batch(2)).loss.backward()
    with pytest.raises(DSPluginError, match="the optimizer's lr"):
        torch.optim.SGD(ours.parameters(), 0.1 + is_odd).step()
    with pytest.raises(DSPluginError, match="the optimizer is"):
        (torch.optim.Adam if is_odd else torch.optim.AdamW)(ours.parameters()).step()
    ours.lm_head.weight.grad.mul_(1 + is_odd)
    with pytest.raises(DSPluginError, match=r"the gradient of .* was not changed alike"):
        torch.optim.SGD(ours.parameters(), 0.1).step()
    assert_same_model(ours, stock)


@pytest.mark.parametrize("reentrant", [None, True])
@layouts(DP, TP_DP)
@on_ranks()
def test_a_plain_backward_averages_prepared_replicas_once(rank, world, tp_size, stage, reentrant):
    plugin = plugin_for(tp_size)
    accelerator, stock = Accelerator(ds_plugin=plugin), loaded("llama", False)
    model = accelerator.prepare(loaded("llama", plugin))
    model = checkpointing(model, use_reentrant=True) if reentrant else model
    group = accelerator._ds_replicas.counterparts
    before = group.channel.number
    with accelerator.no_sync(model):
        model(**batch(2, plugin.dp_rank)).loss.backward()
    (model(**batch(2, 2 + plugin.dp_rank)).loss + model(**batch(2, 4 + plugin.dp_rank)).loss).backward()
    assert group.channel.number == before + 1
    for seed in range(6):
        (stock(**batch(2, seed)).loss / 2).backward()
    assert_same(weights_of(model, gradients=True), weights_of(stock, gradients=True))


def share_of_equal_bits(masks):
    half = masks.shape[-1] // 2
    return (masks[..., :half] == masks[..., half:]).float().mean().item()


@on_ranks(2)
def test_the_slices_of_a_layer_get_independent_dropout_masks(rank):
    from peft import LoraConfig, get_peft_model

    model = loaded("qwen3", plugin_for(2), attention_dropout=0.5, attn_implementation="eager").train()
    weights = model(**prompts(60), output_attentions=True).attentions[0][0]
    assert 0.45 < share_of_equal_bits((weights[:, torch.ones(60, 60).tril().bool()] > 0).T) < 0.55

    model, kept = get_peft_model(model, LoraConfig(target_modules=["up_proj", "down_proj"], lora_dropout=0.5)), {}
    mlp = model.base_model.model.model.layers[0].mlp
    for name in ("up_proj", "down_proj"):
        factor = getattr(mlp, name).lora_A["default"]
        factor.register_forward_pre_hook(lambda _, args, name=name: kept.update({name: args[0] != 0}))
    model.train()(**prompts(60))
    assert kept["up_proj"].shape[-1] == 64 and kept["down_proj"].shape[-1] == 90
    assert 0.45 < share_of_equal_bits(kept["down_proj"]) < 0.55
