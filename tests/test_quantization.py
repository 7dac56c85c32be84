from functools import cache
from unittest.mock import patch

import bitsandbytes as bnb
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from hf_dsplugin import DSPlugin, DSPluginError, local_shard, why_not_fast
from hf_dsplugin.checkpoint import streaming
from hf_dsplugin.quantization.four_bit import FourBit
from hf_dsplugin.quantization.int8 import int8_linear
from tests.models import (
    DEVICE,
    DEVICE_MAP,
    ON_GPU,
    SMOLLM,
    assert_close,
    assert_equal,
    assert_generates_as_stock,
    checkpoint,
    load,
    prompts,
    save,
    saved,
    stock,
)
from tests.ranks import on_ranks

CONFIGS = {
    "int8": {"load_in_8bit": True},
    "int8-skipping": {"load_in_8bit": True, "llm_int8_skip_modules": ["k_proj", "down_proj"]},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "nf4-double": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
}
TEXT = (
    "The river rises in the hills north of the town and runs south for ninety miles before it meets the sea. In the "
    "eighteenth century barges carried coal and grain along it, and mills stood at every weir. The railway took most "
    "of that trade, and by 1900 the locks had begun to decay. Volunteers have since restored all but two of them, and "
    "today the towpath is a popular route for walkers and cyclists. Herons nest on the islands, otters have returned "
    "to the upper reaches, and in autumn salmon can be seen leaping at the falls. The water is cleaner than at any "
    "time in living memory, although heavy rain still washes soil and fertiliser off the fields."
)


def config(method):
    return BitsAndBytesConfig(**CONFIGS[method])


@cache
def by_bitsandbytes(family, method):
    return AutoModelForCausalLM.from_pretrained(
        checkpoint(family), quantization_config=config(method), device_map=DEVICE_MAP
    )


@cache
def dequantized(family, method):
    """Stock in fp32, with the values that bitsandbytes' unsharded weights stand for."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint(family)).to(DEVICE)
    for name, module in by_bitsandbytes(family, method).named_modules():
        if isinstance(module, bnb.nn.Linear8bitLt):
            model.get_submodule(name).weight.data = module.weight.data * module.weight.SCB[:, None] / 127
        elif isinstance(module, bnb.nn.Linear4bit):
            model.get_submodule(name).weight.data = bnb.functional.dequantize_4bit(
                module.weight.data, module.weight.quant_state
            )
    return model


def assert_computes_as(model, oracle, rank=0):
    inputs = prompts(7, seed=rank % 2)
    assert_close(model(**inputs).logits, oracle(**inputs).logits)
    assert_generates_as_stock(model, oracle, **inputs, max_new_tokens=6)


@pytest.mark.parametrize("tp_size", [1, 2, 3, 4])
@pytest.mark.parametrize("family", ["llama", "opt"])
@on_ranks()
def test_int8_weights_equal_bitsandbytes_at_any_tp_size(rank, family, tp_size):
    with patch.object(streaming, "PIECE_BYTES", 2000):
        model = load(checkpoint(family), tp_size, quantization_config=config("int8"))
    layers = {
        name: m for name, m in by_bitsandbytes(family, "int8").named_modules() if isinstance(m, bnb.nn.Linear8bitLt)
    }
    assert layers.keys() == {name for name, module in model.named_modules() if hasattr(module, "SCB")}
    for name, whole in layers.items():
        ours, shard = model.get_submodule(name), model.ds_engine.plan.tensors[f"{name}.weight"].shard
        rows, columns = list(shard.span(0)), list(shard.span(1))
        assert_equal(local_shard(ours.weight), whole.weight.data[rows][:, columns])
        assert_equal(local_shard(ours.SCB), whole.weight.SCB[rows])
    assert model.is_loaded_in_8bit
    assert_computes_as(model, dequantized(family, "int8"), rank)


@pytest.mark.parametrize("tp_size", [1, 3])
@pytest.mark.parametrize("method", CONFIGS)
@on_ranks()
def test_quantized_at_load_or_saved_by_bitsandbytes(rank, method, tp_size):
    already = saved(f"saved-{method}", lambda folder: save(by_bitsandbytes("blocks", method), folder))
    with patch.object(streaming, "PIECE_BYTES", 20_000):
        models = [load(checkpoint("blocks"), tp_size, quantization_config=config(method)), load(already, tp_size)]
    for model in models:
        assert_computes_as(model, dequantized("blocks", method), rank)
        assert why_not_fast(model, **prompts(3)) is None
        need = model.ds_engine.plan.weight_bytes
        assert need <= model.get_memory_footprint() < need + 200
        assert need < stock("blocks").get_memory_footprint() * 0.5 / tp_size * 1.3


@on_ranks(2)
def test_the_config_is_honoured_wherever_it_is(rank):
    path, on_config = checkpoint("llama"), AutoConfig.from_pretrained(checkpoint("llama"))
    on_config.quantization_config = config("int8").to_dict()
    for model in [
        load(path, 2, config=on_config),
        load(path, 2, quantization_config={"load_in_8bit": True}),
        AutoModelForCausalLM.from_pretrained(path, ds_plugin=DSPlugin(2, quantization="int8")),
    ]:
        assert_computes_as(model, dequantized("llama", "int8"))
    already = saved("saved-int8", lambda folder: save(by_bitsandbytes("blocks", "int8"), folder))
    assert_computes_as(load(already, 2, quantization_config=config("int8")), dequantized("blocks", "int8"))
    other_family = AutoModelForCausalLM.from_pretrained(checkpoint("gpt2"), ds_plugin=DSPlugin(quantization="int8"))
    assert other_family.transformer.h[0].mlp.c_fc.weight.dtype == torch.int8


@pytest.mark.parametrize("method", ["int8", "nf4", "nf4-double"])
@on_ranks(1)
def test_one_rank_saves_what_bitsandbytes_would(rank, method):
    path = saved(f"ours-{method}", load(checkpoint("blocks"), 1, quantization_config=config(method)).save_pretrained)
    reloaded = AutoModelForCausalLM.from_pretrained(path, device_map=DEVICE_MAP)
    torch.testing.assert_close(reloaded.state_dict(), by_bitsandbytes("blocks", method).state_dict(), atol=0, rtol=0)


@on_ranks(2)
def test_refused_by_name_before_any_weight_is_read(rank):
    already = saved("saved-int8", lambda folder: save(by_bitsandbytes("blocks", "int8"), folder))
    awq, bare = AutoConfig.from_pretrained(checkpoint("llama")), AutoConfig.from_pretrained(checkpoint("blocks"))
    awq.quantization_config = {"quant_method": "awq", "bits": 4}
    for path, kwargs, cause in [
        (checkpoint("llama"), {"config": awq}, "'awq' is not supported"),
        (checkpoint("llama"), {"quantization_config": {"quant_method": "gptq"}}, "'gptq' is not supported"),
        (checkpoint("llama"), {"quantization_config": BitsAndBytesConfig()}, "neither"),
        (
            checkpoint("llama"),
            {"quantization_config": BitsAndBytesConfig(True, llm_int8_has_fp16_weight=True)},
            "has_fp16",
        ),
        (checkpoint("llama"), {"quantization_config": config("nf4")}, "multiple of 64"),
        (already, {"quantization_config": config("nf4")}, "asks for int8 but quantization_config asks for nf4"),
        (already, {"quantization_config": config("int8-skipping")}, "llm_int8_skip_modules"),
        (
            checkpoint("blocks"),
            {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage="bfloat16")},
            "bnb_4bit_quant_storage",
        ),
        (already, {"config": bare}, "is quantized, but no config says so"),
    ]:
        with patch.object(streaming.Streamer, "run") as run, pytest.raises(DSPluginError, match=cause):
            load(path, 2, **kwargs)
        assert not run.called


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@on_ranks(1)
def test_int8_product_on_every_route(rank, dtype):
    torch.manual_seed(0)
    for inputs in (96, 45):
        weight = torch.randint(-127, 128, (300, inputs), dtype=torch.int8, device=DEVICE)
        scales, bias = torch.rand(300, device=DEVICE), torch.randn(300, device=DEVICE).to(dtype)
        for tokens in (1, 7, 40, 200, 600):
            x = (torch.randn(tokens, inputs, device=DEVICE) * 100).to(dtype).requires_grad_(tokens == 7)
            expected = x.float() @ (weight * scales[:, None] / 127).T + bias
            result = int8_linear(x, weight, scales, bias)
            assert result.dtype == dtype and (result - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()
            if x.requires_grad:
                ours, theirs = (torch.autograd.grad(y.sum(), x)[0].float() for y in (result, expected))
                assert (ours - theirs).norm() < 4 * torch.finfo(dtype).eps * theirs.norm()


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@on_ranks(1)
def test_4_bit_quantization_waits_for_the_loaders_stream(rank):
    format, values = FourBit("fp4", True, torch.float32), torch.randn(64, 256, device=DEVICE)
    expected, late = format.encode(values), torch.zeros_like(values)
    expected |= format.encode_absmax(expected["absmax"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        encoded = format.encode(late.copy_(values))
        encoded |= format.encode_absmax(encoded["absmax"])
        torch.testing.assert_close(encoded, expected, atol=0, rtol=0)


@on_ranks(1)
def test_smollm2_is_no_less_accurate_than_with_bitsandbytes(rank):
    ids = AutoTokenizer.from_pretrained(SMOLLM)(TEXT, return_tensors="pt").input_ids.to(DEVICE)
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).to(DEVICE)(ids).logits
        theirs = AutoModelForCausalLM.from_pretrained(
            SMOLLM, quantization_config=config("int8"), device_map=DEVICE_MAP
        )(ids, labels=ids)
        ours = load(SMOLLM, 1, quantization_config=config("int8"))(ids, labels=ids)
    assert (ours.logits - exact).norm() <= (theirs.logits - exact).norm()
    assert ours.loss <= theirs.loss
