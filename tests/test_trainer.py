"""`Trainer(..., ds_plugin=...)` evaluates, predicts and trains as one stock process does."""

import os
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import (
    AutoModelForSeq2SeqLM,
    LlamaForCausalLM,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from hf_dsplugin import DSPlugin, DSPluginError
from tests.callables import Boom
from tests.models import DEVICE, ON_GPU, assert_equal, build, checkpoint, prompts, save, saved
from tests.ranks import on_ranks
from tests.test_accelerator import Stream, on_every_rank
from tests.test_faults import assert_fails
from tests.test_quantization import config, dequantized
from tests.training import (
    DP,
    TP,
    TP_DP,
    TP_ZERO,
    ZERO,
    assert_same,
    batch,
    in_one_process,
    layouts,
    loaded,
    outcome,
    plugin_for,
    samples,
    shared_folder,
    trainer_for,
    weights_of,
)

CHECKPOINTING = next(n for n in ("activation_checkpointing", "gradient_checkpointing") if hasattr(TrainingArguments, n))


def predictions(trainer, data, **kwargs):
    """A padded row would show in the shapes, and in the loss."""
    output = trainer.predict(data, **kwargs)
    loss = trainer.evaluate(data, **kwargs)["eval_loss"]
    return output.predictions, output.label_ids, np.array([output.metrics["test_loss"], loss])


@layouts(TP, (3, 1, 3), TP_DP, gpu=TP)
@on_ranks()
def test_evaluate_and_predict(rank, world, tp_size, stage):
    def run(plugin, folder):
        model, best = loaded("llama", plugin), {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
        plain, of_tokens = trainer_for(model, plugin, folder), trainer_for(model, plugin, folder, extra=best)
        results = [predictions(plain, samples(count)) for count in (7, 1)]
        dropping = trainer_for(model, plugin, folder, dataloader_drop_last=True, eval_use_gather_object=True)
        return [*results, predictions(of_tokens, Stream(samples(9))), predictions(dropping, samples(5))]

    expected = in_one_process("predictions", lambda folder: run(False, folder))
    ours = run(plugin_for(tp_size, stage), shared_folder())
    assert [len(result[0]) for result in ours] == [7, 1, 9, 4]
    assert_same(ours, expected)


@layouts(TP_ZERO)
@on_ranks()
def test_evaluate_in_8_bits_with_no_argument(rank, world, tp_size, stage):
    expected = in_one_process(
        "int8-predictions", lambda to: predictions(trainer_for(dequantized("blocks", "int8"), False, to), samples(7))
    )
    model = loaded("blocks", plugin_for(tp_size, stage), quantization_config=config("int8"))
    trainer = trainer_for(model, None, shared_folder())
    assert_same(predictions(trainer, samples(7)), expected, 2e-3)
    with pytest.raises(DSPluginError, match="without adapters"):
        trainer.train()


@pytest.mark.parametrize(("world", "tp_size", "stage", "family"), [(*DP, "t5"), (3, 1, 3, "t5"), (*TP_DP, "llama")])
@on_ranks()
def test_predict_with_generate(rank, world, tp_size, stage, family):
    t5 = saved("any-t5", lambda folder: save(build("t5", auto_class=AutoModelForSeq2SeqLM), folder))

    def run(plugin, folder):
        model = loaded(t5, plugin, AutoModelForSeq2SeqLM) if family == "t5" else loaded(family, plugin)
        kinds = {"kind": Seq2SeqTrainer, "arguments": Seq2SeqTrainingArguments}
        trainer = trainer_for(model, plugin, folder, **kinds, predict_with_generate=True, generation_num_beams=2)
        return predictions(trainer, samples(7), max_new_tokens=4)

    expected = in_one_process(f"generated-{family}", lambda folder: run(False, folder))
    ours = run(plugin_for(tp_size, stage), shared_folder())
    assert len(ours[0]) == 7
    assert_same(ours, expected)


class Generating(TrainerCallback):
    def __init__(self):
        self.tokens = []

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step % 10 == 0:
            self.tokens.append(model.eval().generate(**prompts(5, 3), max_new_tokens=6, use_cache=True).cpu())


def trained(plugin, folder):
    """With accumulation, clipping, activation checkpointing and frozen layers; 20 steps cross three epochs."""
    model, generating = loaded("llama", plugin), Generating()
    model.model.layers[0].mlp.requires_grad_(False)
    untrained = model.generate(**prompts(5, 3), max_new_tokens=6).cpu()
    trainer = trainer_for(model, plugin, folder, extra={"callbacks": [generating]}, **{CHECKPOINTING: True})
    trainer.train()
    result = outcome(trainer)
    assert result["grad_norm"].min() > trainer.args.max_grad_norm and len(result["loss"]) == 20
    assert not torch.equal(untrained, generating.tokens[-1])
    return result | {"tokens": generating.tokens}


@layouts(TP, DP, ZERO, TP_DP, TP_ZERO, gpu=ZERO)
@on_ranks()
def test_training_follows_one_process(rank, world, tp_size, stage):
    expected = in_one_process("trained", lambda folder: trained(False, folder))
    assert_same(trained(plugin_for(tp_size, stage), shared_folder()), expected)


@layouts(TP_ZERO)
@on_ranks()
def test_bf16_autocast_over_mixed_dtypes(rank, world, tp_size, stage):
    class Mixed(LlamaForCausalLM):
        __module__ = LlamaForCausalLM.__module__
        _keep_in_fp32_modules_strict = ("norm", "down_proj", "k_proj")

    def run(plugin, folder):
        model = loaded("llama", plugin, Mixed, dtype=torch.bfloat16)
        assert {weight.dtype for weight in model.model.layers[0].parameters()} == {torch.bfloat16, torch.float32}
        before = weights_of(model, plugin)
        trainer = trainer_for(model, plugin, folder, bf16=True, optim="sgd", learning_rate=0.2)
        trainer.train()
        assert not torch.is_autocast_enabled(DEVICE)
        return {name: value.float() - before.get(name, 0) for name, value in outcome(trainer).items()}

    expected = in_one_process("mixed", lambda folder: run(False, folder))
    ours = run(plugin_for(tp_size, stage), shared_folder())
    for name in ("loss", "grad_norm"):
        torch.testing.assert_close(ours[name], expected[name], rtol=0.03, atol=0)
    for name in ("model.layers.1.mlp.down_proj.weight", "model.norm.weight", "model.layers.0.mlp.up_proj.weight"):
        assert (ours[name] - expected[name]).norm() < 0.2 * expected[name].norm()


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="Accelerate scales fp16 losses only on a GPU")
@layouts(ZERO)
@on_ranks()
def test_fp16_with_loss_scaling(rank, world, tp_size, stage):
    def run(plugin, folder):
        trainer = trainer_for(loaded("llama", plugin), plugin, folder, fp16=True, max_steps=4)
        trainer.accelerator.scaler = torch.amp.GradScaler(init_scale=2.0**40, backoff_factor=2.0**-30)
        trainer.train()
        return outcome(trainer)

    expected = in_one_process("fp16", lambda folder: run(False, folder))
    ours = run(plugin_for(tp_size, stage), shared_folder())
    assert not ours["grad_norm"][0].isfinite()
    for name in ("loss", "grad_norm"):
        assert_same(ours[name][1:], expected[name][1:], 0.01)


@pytest.mark.gpu
@on_ranks(2)
def test_a_stream_and_weights_that_rest_on_the_host(rank):
    def run(plugin, folder):
        trainer = trainer_for(
            loaded("deep", plugin), plugin, folder, extra={"train_dataset": Stream(samples(40))}, max_steps=3
        )
        trainer.train()
        return outcome(trainer)

    expected = in_one_process("streamed", lambda folder: run(False, folder))
    assert_same(run(plugin_for(1, 3, offload="cpu"), shared_folder()), expected)


@on_ranks(2)
def test_zero3_follows_fsdp2(rank):
    plugin = plugin_for(1, 3)
    ours, theirs = loaded("llama", plugin), loaded("llama", False)
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (*theirs.model.layers, theirs):
        fully_shard(module, mesh=mesh)
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4) for model in (ours, theirs)]
    Trainer(ours, TrainingArguments(str(shared_folder())), ds_plugin=plugin).accelerator.prepare(ours, optimizers[0])
    for step in range(20):
        seen = []
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            (loss := model(**batch(2, 2 * step + rank)).loss).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            seen.append([loss.item(), (norm.full_tensor() if model is theirs else norm).item()])
            optimizer.step(), optimizer.zero_grad()
        assert_same(*seen)
    assert_same(
        weights_of(ours, plugin), {name: weight.full_tensor().cpu() for name, weight in theirs.named_parameters()}
    )


@on_ranks(2)
def test_a_subclass_comes_before_the_plugin(rank):
    class Counting(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.counted = int(num_items_in_batch)
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def run(plugin, folder):
        options = {"max_steps": 1, "label_smoothing_factor": 0.1, "include_num_input_tokens_seen": "non_padding"}
        trainer = trainer_for(loaded("llama", plugin), plugin, folder, kind=Counting, **options)
        trainer.train()
        return trainer.counted, trainer.state.num_input_tokens_seen, trainer.get_total_train_batch_size(trainer.args)

    expected = in_one_process("counted", lambda folder: run(False, folder))
    assert run(plugin_for(2), shared_folder()) == expected == run(plugin_for(1), shared_folder())


@on_ranks(2)
def test_dropout_and_noise_leave_the_peers_alike(rank):
    plugin = plugin_for(2)
    model = loaded("opt", plugin, attention_dropout=0.2)
    trainer_for(model, plugin, shared_folder(), max_steps=3, neftune_noise_alpha=5.0, seed=rank).train()
    first, second = on_every_rank(plugin, model.model.decoder.final_layer_norm.weight.tolist())
    assert first == second != loaded("opt", False).model.decoder.final_layer_norm.weight.tolist()


@on_ranks(2)
def test_a_rank_that_leaves_the_loop_is_named(rank):
    class Leaving(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if rank == 1:
                raise Boom("planted")

    plugin = plugin_for(1, 3)
    trainer = trainer_for(loaded("llama", plugin), plugin, shared_folder(), extra={"callbacks": [Leaving()]})
    assert_fails(trainer.train, Boom if rank else DSPluginError, "planted", 20)


@on_ranks(2)
def test_what_is_refused(rank):
    plugin, folder = plugin_for(2), shared_folder()
    model = loaded("llama", plugin)
    for options, cause in [
        ({"optim": "adamw_bnb_8bit"}, "AdamW of bitsandbytes"),
        ({"optim": "lomo"}, 'optim="lomo"'),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"save_on_each_node": True}, "save_on_each_node"),
        ({"ddp_static_graph": True}, "static_graph"),
        ({"use_liger_kernel": True}, "use_liger_kernel"),
        ({"torch_compile": True}, "torch_compile"),
    ]:
        with pytest.raises(DSPluginError, match=cause), patch.dict(os.environ):  # torch_compile leaves a mark there
            trainer_for(model, plugin, folder, **options).train()
    (sampling := trainer_for(model, plugin, folder)).args.num_generations = 8  # as in GRPO's arguments
    with pytest.raises(DSPluginError, match="num_generations"):
        sampling.train()
    with pytest.raises(DSPluginError, match=r"tp_size=2.*from_pretrained"):
        trainer_for(loaded("llama", False), plugin, folder)
    with pytest.raises(DSPluginError, match=r"zero_stage=3.*from_pretrained"):
        trainer_for(model, DSPlugin(2, zero_stage=3), folder)
    with pytest.raises(DSPluginError, match="is sharded"):
        trainer_for(model, False, folder).train()
    assert_equal(model.model.norm.weight, loaded(checkpoint("llama"), False).model.norm.weight)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        total = torch.nn.functional.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:], reduction="sum")
        return total / num_items_in_batch * (self.accelerator.num_processes // self.get_tp_size())


@layouts(TP, DP, TP_ZERO)
@on_ranks()
def test_a_model_brings_its_layout_to_a_subclass_with_its_own_loss(rank, world, tp_size, stage):
    def train(plugin, folder):
        model, size = loaded("llama", plugin), 4 // (plugin.dp_size if plugin else 1)
        options = {"max_steps": 2, "per_device_train_batch_size": size, "optim": "adafactor"}
        (trainer := trainer_for(model, None, folder, kind=OwnLoss, **options)).train()
        return trainer

    expected = in_one_process("own-loss", lambda folder: outcome(train(False, folder)))
    trainer = train(plugin := plugin_for(tp_size, stage), shared_folder())
    assert_same(outcome(trainer)["loss"], expected["loss"])
    assert_same(outcome(trainer)["grad_norm"], expected["grad_norm"])
    assert trainer.get_tp_size() == (trainer.model.tp_size or 1) == tp_size
    if tp_size > 1:
        config, accelerator = trainer.accelerator.parallelism_config, trainer.accelerator
        assert (config.tp_size, config.total_size, config.data_parallel_size) == (tp_size, world, plugin.dp_size)
        assert (accelerator.tensor_parallel_rank, accelerator.data_parallel_shard_rank) == (rank % 2, rank // 2)
