"""The Triton kernels against stock, on the GPU or under Triton's interpreter."""

from unittest.mock import patch

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.fast.fused import FusedStepper
from hf_dsplugin.fast.steppers import Prompt
from tests.fused_families import both
from tests.models import DEVICE, ON_GPU, checkpoint, load, prompts
from tests.ranks import on_ranks
from tests.test_quantization import config, dequantized

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]  # the interpreter has no bf16


def assert_near(ours, expected, dtype, roundings):
    error = (ours.float() - expected).norm() / expected.norm()
    assert error < max(1e-5, roundings * torch.finfo(dtype).eps), error


@pytest.mark.parametrize(
    ("family", "method", "dtype"),
    [
        *[("llama", None, dtype) for dtype in DTYPES],
        *[(family, None, torch.float32) for family in ("one-kv-head", "qwen3", "capped-gemma2", "gemma3", "long-phi3")],
        *[(family, None, torch.bfloat16) for family in ("qwen2", "capped-gemma2", "gemma3") if ON_GPU],
        ("llama", "int8", torch.float32),
    ],
)
@on_ranks(1)
def test_the_decoder_on_triton_kernels(rank, family, method, dtype):
    assert_decodes_as_stock(family, method, dtype)


@pytest.mark.parametrize(
    ("family", "method", "dtype"),
    [
        ("qwen2", "int8", torch.float32),
        *[(family, None, torch.float16) for family in ("llama", "one-kv-head", "capped-gemma2") if ON_GPU],
    ],
)
@on_ranks(1)
def test_below_sm_80_products_and_prompts_go_to_cublas_and_sdpa(rank, family, method, dtype):
    from hf_dsplugin.kernels import attention, common, gemv, matmul

    with (
        patch.object(common, "card_of", return_value=common.Card(75, 64 << 10, 8)),
        patch.object(gemv, "runs_ptx", return_value=ON_GPU),
        patch.object(matmul, "_streamed", side_effect=AssertionError),
        patch.object(attention, "_tile", wraps=attention._tile) as tile,
    ):
        assert_decodes_as_stock(family, method, dtype)
    assert {call.args[2] for call in tile.call_args_list} == {False}, "the kernel is for steps alone"


def assert_decodes_as_stock(family, method, dtype):
    from hf_dsplugin.fast.triton_ops import TritonOps

    model, oracle = both(family, 1, dtype)
    if method:
        model, oracle = load(checkpoint(family), 1, quantization_config=config(method)), dequantized(family, method)
    engine = model.ds_engine
    decoder = Decoder(engine.fast_path.read(model), engine.plan, engine.group, TritonOps())
    # One row takes the GEMV kernel. A long one has several pages and tiles, and its keys take more than one split.
    for lengths in ([330 if ON_GPU else 75], [9, 4]):
        ids, mask = prompts(*lengths).values()
        with torch.no_grad():
            expected = oracle(ids, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, -3:]
        stepper = FusedStepper(decoder, None)
        rows = [Prompt(row[-length:-2].tolist(), 0) for row, length in zip(ids, lengths, strict=True)]
        with patch("hf_dsplugin.fast.fused.PREFILL_TOKENS", 200 if ON_GPU else 70):
            logits = [stepper.add(rows), *(stepper.step(tokens) for tokens in ids[:, -2:].T)]
        assert_near(torch.stack(logits, 1), expected, dtype, roundings=6)


@pytest.mark.parametrize(("width", "window"), [(128, None), (96, 150), *[(256, 40), (64, 300)] * ON_GPU])
@on_ranks(1)
def test_attention_over_scattered_pages(rank, width, window):
    from hf_dsplugin.fast.cache import KVCache, Run, layer_entry, slots_of
    from hf_dsplugin.fast.pages import CachedRow
    from hf_dsplugin.kernels.attention import attend, tiles_of
    from hf_dsplugin.kernels.pointwise import Rotation

    torch.manual_seed(0)
    dtype, heads, end = DTYPES[-1], 3, 700 if ON_GPU else 300
    cache, row = (
        KVCache(torch.empty(2, 0, width, dtype=dtype, device=DEVICE), 1),
        CachedRow(0, 0, torch.randperm(12).tolist()),
    )
    cache.grow(12)
    cache.layers[0].fill_(torch.nan)
    keys, values = both = torch.randn(2, end, width, device=DEVICE).to(dtype)
    cache.layers[0][:, slots_of([row], [end], end)[0]] = both
    for count, is_tiled in ((50, True), (2, False)):
        queries = torch.randn(count, heads * width, device=DEVICE).to(dtype)
        to = Rotation(None, None, cache.table([Run(row, end - count, end)], count), layer_entry(0, count), heads, 1, 64)
        tiles = torch.tensor(tiles_of([count], queries, to), dtype=torch.int32, device=DEVICE) if is_tiled else None
        age = (torch.arange(end - count, end)[:, None, None] - torch.arange(end)).to(DEVICE)
        scores = queries.view(count, heads, width).float() @ keys.float().T * 0.2
        expected = scores.masked_fill((age < 0) | (age >= (window or end)), -torch.inf).softmax(-1) @ values.float()
        assert_near(attend(queries, to, tiles, 0.2, window, None), expected.flatten(1), dtype, 2)


@on_ranks(1)
def test_one_token_attends_as_sdpa_does(rank):
    from hf_dsplugin.kernels.dense_attention import attend_densely

    torch.manual_seed(0)
    query, key, value = (
        torch.randn(2, size, heads, 24, device=DEVICE).transpose(1, 2) for size, heads in ((1, 4), (300, 2), (300, 2))
    )
    bias = torch.randn(1, 4, 1, 300, device=DEVICE)
    for mask in (None, bias, (torch.arange(300) >= torch.tensor([[0], [280]]))[:, None, None].to(DEVICE)):
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
        assert_near(attend_densely(query, key, value, mask, 0.3), expected, torch.float32, 2)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_p": 0.3},
        {"penalty": 1.5, "top_p": 0.02},
        {"top_k": 3, "top_p": 0.0},
        {"temperature": 2.0, "min_p": 0.4},
        {"top_k": 200, "top_p": 0.7},
        {"penalty": 1.5, "temperature": 0.6, "top_k": 50, "top_p": 0.9, "min_p": 0.01},
    ],
    ids=str,
)
@on_ranks(1)
def test_the_sampler_draws_what_stock_does(rank, settings):
    from hf_dsplugin.kernels.sampling import argmax, sample

    torch.manual_seed(0)
    rows, vocabulary = (200, 50001) if ON_GPU else (7, 3001)
    logits = torch.randn(rows, vocabulary, device=DEVICE).bfloat16().float()  # with many ties
    logits[0], logits[1, 5:], logits[2] = 0, -torch.inf, logits[2] - 20
    assert argmax(logits.half()).tolist() == logits.half().argmax(-1).tolist()
    ids, noise = logits.topk(9).indices, torch.empty_like(logits).exponential_()
    kinds = {
        "penalty": RepetitionPenaltyLogitsProcessor,
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    scores, stable = logits.double(), torch.sort
    with patch("torch.sort", lambda values, descending: stable(values, stable=True)):
        for name, value in settings.items():
            scores = kinds[name](value)(ids, scores)
    expected = (scores.softmax(-1) / noise).argmax(-1)
    logits[-1, 7], logits[-2], expected[-2:] = torch.nan, -torch.inf, -1
    seen = torch.zeros_like(logits, dtype=torch.uint8).scatter_(1, ids, 1) if "penalty" in settings else None
    assert sample(logits, noise, seen, **settings).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@on_ranks(1)
def test_products_of_several_tiles(rank, dtype):
    from hf_dsplugin.kernels.gemv import gemv
    from hf_dsplugin.kernels.matmul import matmul

    torch.manual_seed(0)
    for outputs, inputs in [(70, 4096), (37, 2500)]:
        weight = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8, device=DEVICE)
        scales, bias = torch.rand(outputs, device=DEVICE), torch.randn(outputs, device=DEVICE).to(dtype)
        values, x = weight * scales[:, None] / 127, torch.randn(520, inputs, device=DEVICE).to(dtype)
        expected = x.float() @ values.T + bias
        assert_near(gemv(x[:1], weight, scales, bias), expected[:1], dtype, 2)
        assert_near(gemv(x[:1], values.to(dtype), None, bias), expected[:1], dtype, 2)
        assert_near(matmul(x[:20], values.to(dtype), None, bias), expected[:20], dtype, 2)
        for tokens in (3, 30, 60, 130, 520) if ON_GPU else (3, 520):
            residual = torch.randn(tokens, outputs, device=DEVICE).to(dtype)
            product = matmul(x[:tokens], weight, scales, bias, residual.clone())
            assert_near(product, expected[:tokens] + residual, dtype, 2)
