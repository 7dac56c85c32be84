"""The Triton kernels against stock, on the GPU or under Triton's interpreter."""

import pytest
import torch

from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.fast.steppers import FusedStepper
from tests.models import DEVICE, ON_GPU, checkpoint, load, prompts, stock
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
        *[(family, None, torch.float32) for family in ("one-kv-head", "yarn", "qwen2", "qwen3")],
        ("llama", "int8", torch.float32),
    ],
)
@on_ranks(1)
def test_the_decoder_on_triton_kernels(rank, family, method, dtype):
    from hf_dsplugin.fast.triton_ops import TritonOps

    model = load(checkpoint(family), 1, dtype=dtype, quantization_config=method and config(method))
    oracle = dequantized(family, method) if method else stock(family)
    decoder = Decoder(model, model.ds_engine.plan, model.ds_engine.group, TritonOps())
    for lengths in ([73], [9, 4]):  # one row takes the GEMV kernel, and 73 keys take more than one split
        ids, mask = prompts(*lengths).values()
        with torch.no_grad():
            expected = oracle(ids, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, -3:]
        stepper = FusedStepper(decoder, None)
        logits = [stepper.start(ids[:, :-2], (mask == 0).sum(1).tolist(), ids.shape[1] - 2)]  # then it must grow
        logits += [stepper.step(tokens) for tokens in ids[:, -2:].T]
        assert_near(torch.stack(logits, 1), expected, dtype, roundings=6)


@pytest.mark.parametrize("dtype", DTYPES)
@on_ranks(1)
def test_products_of_several_tiles(rank, dtype):
    from hf_dsplugin.kernels import int8
    from hf_dsplugin.kernels.gemv import gemv

    torch.manual_seed(0)
    for outputs, inputs in [(70, 4096), (37, 2500)]:
        weight = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8, device=DEVICE)
        scales, bias = torch.rand(outputs, device=DEVICE), torch.randn(outputs, device=DEVICE).to(dtype)
        values, x = weight * scales[:, None] / 127, torch.randn(70, inputs, device=DEVICE).to(dtype)
        expected = x.float() @ values.T + bias
        assert_near(gemv(x[:1], weight, scales, bias), expected[:1], dtype, 2)
        assert_near(gemv(x[:1], values.to(dtype), None, bias), expected[:1], dtype, 2)
        assert_near(int8.dequantized_matmul(x, weight, scales, bias), expected, dtype, 2)
        for tokens in (3, 70):
            assert_near(int8.matmul(x[:tokens], weight, scales, bias), expected[:tokens], dtype, 2)
