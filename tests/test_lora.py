"""LoRA through PEFT on split, paged and 8-bit models."""

import copy

import pytest
import torch
from peft import (
    IA3Config,
    LoraConfig,
    PeftModel,
    PrefixTuningConfig,
    PromptTuningConfig,
    get_peft_model,
    prepare_model_for_kbit_training,
)

from hf_dsplugin import DSPluginError
from tests.models import assert_equal, prompts
from tests.ranks import on_ranks
from tests.test_backward import assert_gradients_follow, watching_gathered
from tests.test_quantization import config, dequantized
from tests.training import (
    TP,
    TP_DP,
    TP_ZERO,
    ZERO,
    alone,
    assert_same,
    batch,
    in_one_process,
    layouts,
    loaded,
    outcome,
    plugin_for,
    shared_folder,
    trainer_for,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def with_lora(model, seed=0, **options):
    torch.manual_seed(seed)
    return get_peft_model(
        model, LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)
    )


def assert_computes_alike(model, oracle, tolerance=1e-4):
    assert_same(*(each.eval()(**batch(2)).logits for each in (model, oracle)), tolerance)
    assert_equal(*(each.generate(**prompts(5, 3), max_new_tokens=5) for each in (model, oracle)))


@pytest.mark.parametrize(
    ("world", "tp_size", "stage", "bits"),
    [(*TP_DP, 32), pytest.param(*TP, 8, marks=pytest.mark.gpu), (*ZERO, 8), (1, 1, 0, 8)],
)
@on_ranks()
def test_training_follows_one_process_and_stock_loads_the_adapter(rank, world, tp_size, stage, bits):
    def whole():
        return copy.deepcopy(dequantized("blocks", "int8")) if bits == 8 else loaded("blocks", False)

    def run(base, plugin, folder, seed=0):
        trainer = trainer_for(with_lora(base, seed), plugin, folder, max_steps=6, learning_rate=5e-3)
        trainer.train()
        return trainer

    expected = in_one_process(f"lora-{bits}", lambda folder: outcome(run(whole(), False, folder)))
    plugin, folder = plugin_for(tp_size, stage), shared_folder()
    base = loaded("blocks", plugin, **{"quantization_config": config("int8")} if bits == 8 else {})
    trainer = run(base, plugin, folder, seed=rank)  # every rank starts from the first one's adapter
    assert_same(outcome(trainer), expected, 1e-4 if bits == 32 else 2e-3)
    trainer.save_model()
    assert_computes_alike(trainer.model, PeftModel.from_pretrained(whole(), folder), 2e-3)


@layouts(TP_ZERO)
@on_ranks()
def test_an_fp32_adapter_on_a_16_bit_model(rank, world, tp_size, stage):
    def run(plugin, folder):
        trainer = trainer_for(with_lora(loaded("llama", plugin, dtype=torch.bfloat16)), plugin, folder, max_steps=4)
        trainer.train()
        trainer.save_model()
        return outcome(trainer)

    expected = in_one_process("lora-16", lambda folder: run(False, folder))
    ours = run(plugin_for(tp_size, stage), folder := shared_folder())
    for name in ("loss", "grad_norm"):
        torch.testing.assert_close(ours.pop(name), expected[name], rtol=0.03, atol=0)
    reloaded = PeftModel.from_pretrained(loaded("llama", False, dtype=torch.bfloat16), folder, is_trainable=True)
    assert_same(weights_of(reloaded), {name: value for name, value in ours.items() if "lora" in name}, 0)


@layouts(ZERO)
@on_ranks()
def test_the_usual_recipe_for_a_16_bit_model_in_8_bits(rank, world, tp_size, stage):
    def run(plugin):
        base = loaded("blocks", plugin, dtype=torch.bfloat16, quantization_config=config("int8"))
        model = with_lora(prepare_model_for_kbit_training(base))
        trainer = trainer_for(model, plugin, shared_folder(), max_steps=3, bf16=True)
        trainer.train()
        return outcome(trainer)["loss"]

    torch.testing.assert_close(run(plugin_for(tp_size, stage)), run(plugin_for(1)), rtol=0.01, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["int8", "nf4-double"])
@on_ranks(2)
def test_backward_fetches_quantized_weights_again(rank, method):
    plugin = plugin_for(1, 3)
    model = with_lora(loaded("blocks", plugin, quantization_config=config(method)), init_lora_weights=False)
    oracle = with_lora(copy.deepcopy(dequantized("blocks", method)), init_lora_weights=False)
    with watching_gathered(model) as any_alive:
        loss = model(**batch(2)).loss
        assert loss.requires_grad and not any_alive()
    trainer_for(model, plugin, shared_folder()).accelerator.prepare(model)
    assert_gradients_follow(model, oracle, plugin)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"fan_in_fan_out": True, "bias": "all"}),
        ("one-kv-head", {"target_modules": ["embed_tokens", "k_proj", "lm_head"], "use_rslora": True}),
        ("deep", {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    ],
)
@layouts(TP_ZERO)
@on_ranks()
def test_what_else_an_adapter_can_hold(rank, world, tp_size, stage, family, options):
    plugin, folder, options = plugin_for(tp_size, stage), shared_folder(), options | {"init_lora_weights": False}
    model, oracle = (with_lora(loaded(family, each), **options).eval() for each in (plugin, False))
    trainer_for(model, plugin, folder).accelerator.prepare(model)
    assert_gradients_follow(model, oracle, plugin)
    with torch.no_grad():
        for weight in (weight for weight in oracle.parameters() if weight.requires_grad):
            weight.mul_(1.1)
    with alone():
        oracle.save_pretrained(theirs := folder / f"stock-{rank}")

    again = PeftModel.from_pretrained(loaded(family, plugin), theirs)
    assert_computes_alike(again, oracle)
    again.save_pretrained(folder / "ours")
    assert_computes_alike(PeftModel.from_pretrained(loaded(family, False), folder / "ours"), oracle)
    (native := loaded(family, plugin)).load_adapter(str(theirs))
    assert_computes_alike(native, oracle)


@pytest.mark.gpu
@on_ranks(2)
def test_switching_merging_and_transformers_own_door(rank):
    model, oracle = (with_lora(loaded("llama", each), init_lora_weights=False) for each in (plugin_for(2), False))
    assert_computes_alike(model, oracle)
    with model.disable_adapter():
        assert_computes_alike(model, loaded("llama", False))
    assert_computes_alike(model.merge_and_unload(), oracle)
    native = loaded("llama", plugin_for(2))
    torch.manual_seed(0)
    native.add_adapter(LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    assert_computes_alike(native, oracle)
    assert native.get_adapter_state_dict()["model.layers.0.self_attn.q_proj.lora_B.weight"].shape == (72, 4)


@pytest.mark.parametrize("kind", [PromptTuningConfig, PrefixTuningConfig])
@layouts(TP_ZERO)
@on_ranks()
def test_learned_prompts(rank, world, tp_size, stage, kind):
    plugin, models = plugin_for(tp_size, stage), []
    for each in (plugin, False):
        base = loaded("llama", each)
        torch.manual_seed(0)
        models.append(get_peft_model(base, kind(task_type="CAUSAL_LM", num_virtual_tokens=3)))
    trainer_for(models[0], plugin, shared_folder()).accelerator.prepare(models[0])
    assert_gradients_follow(*models, plugin)


@on_ranks(2)
def test_what_is_refused(rank):
    plugin = plugin_for(2)
    model = with_lora(loaded("llama", plugin))
    quantized = with_lora(loaded("blocks", plugin, quantization_config=config("int8")))
    for action, cause in [
        (lambda: with_lora(loaded("llama", plugin), use_dora=True), "use_dora=True"),
        (lambda: with_lora(loaded("llama", plugin), init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (lambda: with_lora(loaded("llama", plugin), target_modules=["q_proj"], modules_to_save=["up_proj"]), "slice"),
        (lambda: get_peft_model(loaded("llama", plugin), IA3Config()), "IA3Config"),
        (lambda: quantized.merge_and_unload(safe_merge=True), "quantized weights"),
    ]:
        with pytest.raises(DSPluginError, match=cause):
            action()
    model.base_model.disable_adapter_layers() if rank else None
    with pytest.raises(DSPluginError, match="same adapters"):
        model(**batch(2))
    model.base_model.enable_adapter_layers()
    next(weight for weight in model.parameters() if weight.requires_grad).data += rank
    with pytest.raises(DSPluginError, match=r"lora_A.default.weight has other values"):
        model.generate(**prompts(3))
