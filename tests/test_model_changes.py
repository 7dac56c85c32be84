"""Whatever a user does to a model is followed by the fast path, or sends the call to the model's own code."""

import contextlib
import copy
import gc
import inspect
import subprocess
import sys
import textwrap
import weakref
from functools import partial, wraps
from types import MethodType
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    masking_utils,
)
from transformers.cache_utils import DynamicLayer
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama import modeling_llama as llama

from hf_dsplugin import DSPlugin, why_not_fast
from hf_dsplugin.fast.path import FastPath
from tests.fused_families import passes
from tests.graphs import replays
from tests.models import DEVICE, assert_generates_as_stock, checkpoint, load, prompts, sharded, stock
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

CALL = {"max_new_tokens": 10, "min_new_tokens": 10}


def fresh(family, tp_size=1):
    path = checkpoint(family)
    return load(path, tp_size), AutoModelForCausalLM.from_pretrained(path).to(DEVICE)


def assert_follows(model, oracle, reason, **call):
    """Gives the tokens, which are stock's. Without a `reason` they came from the fused decoder."""
    call = prompts(24, 17) | CALL | call
    with passes() as sizes:
        tokens = assert_generates_as_stock(model, oracle, **call)
    found = why_not_fast(model, **call)
    assert (reason in (found or "")) if reason else found is None, found
    assert bool(sizes) == (reason is None)
    return tokens


def put(path, value):
    """Sets an attribute. A function makes its value from the model."""

    def change(model):
        *parents, name = path.split(".")
        owner = model
        for parent in parents:
            owner = getattr(owner, parent)
        setattr(owner, name, value(model) if inspect.isfunction(value) else value)

    return change


def noise(*shape):
    return nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE))


def mlp(model, layer=0):
    return model.model.layers[layer].mlp


def scaled(function, factor=-2):
    """A wrapper that passes for the function, and changes what it gives."""
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * factor)


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


class NegatedMLP(llama.LlamaMLP):
    def forward(self, x):
        return -super().forward(x)


class NegatedTensor(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return -result if func is F.linear else result


def with_dynamic_rope(model):
    config = copy.deepcopy(model.config)
    config.max_position_embeddings = 20
    config.rope_parameters = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
    return type(model.model.rotary_emb)(config).to(DEVICE)


def with_doubled_positions(model):
    prepare = model.prepare_inputs_for_generation

    @wraps(prepare)
    def doubled(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        return inputs | {"position_ids": 2 * inputs["position_ids"]}

    return doubled


def with_forgetful_mask(model):
    def update(outputs, kwargs, *args, **others):
        kwargs = GenerationMixin._update_model_kwargs_for_generation(model, outputs, kwargs, *args, **others)
        kwargs["attention_mask"][:, :-4] = 0
        return kwargs

    return update


def drop_in_attention(model):
    model.model.layers[0].self_attn.train().attention_dropout = 0.5


def drop_in_residual(model):
    model.model.layers[0].resid_mlp_dropout.train().p = 0.5


def keep_second_layer(model):
    del model.model.layers[0]
    model.model.layers[0].self_attn.layer_idx, model.config.num_hidden_layers = 0, 1


ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
# The family, the change, and a word of the reason why the call is then not fast.
CHANGES = {
    "one bias of two": ("qwen3", put(f"{MLP}.up_proj.bias", lambda m: noise(90)), None),
    "a head bias": ("qwen3", put("lm_head.bias", lambda m: noise(211)), None),
    "a removed bias": ("llama", put(f"{ATTENTION}.v_proj.bias", None), None),
    "an untied head": ("llama", put("lm_head.weight", lambda m: noise(211, 72)), None),
    "a tied head": ("qwen3", put("lm_head.weight", lambda m: m.model.embed_tokens.weight), None),
    "a shared module": ("qwen3", put(MLP, lambda m: mlp(m, 1)), None),
    "a removed layer": ("llama", keep_second_layer, None),
    "fewer layers": ("llama", put("config.num_hidden_layers", 1), None),
    "an activation": ("gemma3", put(f"{MLP}.act_fn", nn.SiLU()), None),
    "an epsilon": ("llama", put("model.layers.1.input_layernorm.variance_epsilon", 50.0), None),
    "frequencies": ("llama", put("model.rotary_emb.inv_freq", lambda m: m.model.rotary_emb.inv_freq * 3), None),
    "a window": ("mistral", put("config.sliding_window", 3), None),
    "an embedding scale": ("gemma3", lambda m: m.model.embed_tokens.embed_scale.fill_(0.5), None),
    "a window of the mask alone": ("qwen2", put("config.sliding_window", 2), "sliding_window"),
    "a window of the cache alone": ("llama", put("config.sliding_window", 4), "sliding_window"),
    "layer types": ("qwen2", put("config.layer_types", ["full_attention"] * 2), "sliding_window"),
    "a head norm's epsilon": ("qwen3", put(f"{ATTENTION}.q_norm.variance_epsilon", 50.0), "epsilons"),
    "a scale for each head": ("llama", put(f"{ATTENTION}.scaling", torch.tensor(3.0)), "not a number"),
    "max_norm": ("qwen3", put("model.embed_tokens.max_norm", 0.1), "max_norm"),
    "a transposed weight": (
        "llama",
        put(f"{ATTENTION}.q_proj.weight.data", lambda m: m.model.layers[0].self_attn.q_proj.weight.data.T),
        "contiguous",
    ),
    "a tensor subclass": ("llama", put(f"{MLP}.up_proj.weight", lambda m: NegatedTensor(noise(90, 72).data)), "plain"),
    "a parametrization": (
        "llama",
        lambda m: parametrize.register_parametrization(mlp(m).up_proj, "weight", Negated()),
        "up_proj",
    ),
    "pruning": ("llama", lambda m: prune.l1_unstructured(mlp(m).up_proj, "weight", 0.9), "hook"),
    "a subclass": ("llama", put(f"{MLP}.__class__", NegatedMLP), "NegatedMLP"),
    "another family's module": (
        "llama",
        put("model.layers.0.input_layernorm", lambda m: Gemma2RMSNorm(72).to(DEVICE)),
        "Gemma2",
    ),
    "a forward": ("llama", put(f"{MLP}.forward", lambda m: scaled(mlp(m).forward)), "forward"),
    "a helper method": ("gemma3", put("model.norm._norm", lambda m: scaled(m.model.norm._norm)), "_norm"),
    "an activation's function": ("gemma3", put(f"{MLP}.act_fn.act", partial(torch.cos)), "activation"),
    "dynamic RoPE": ("llama", put("model.rotary_emb", with_dynamic_rope), "dynamic"),
    "attention dropout": ("llama", drop_in_attention, "training"),
    "residual dropout": ("window-phi3", drop_in_residual, "training"),
    "a step's inputs": ("llama", put("prepare_inputs_for_generation", with_doubled_positions), "prepare_inputs"),
    "the next step's mask": ("llama", put("_update_model_kwargs_for_generation", with_forgetful_mask), "_update_model"),
}


@pytest.mark.parametrize("name", CHANGES)
@on_ranks(1)
def test_a_change_to_one_model(rank, name):
    family, change, reason = CHANGES[name]
    models = fresh(family)
    before = assert_follows(*models, None)
    for model in models:
        change(model)
    assert not assert_follows(*models, reason).equal(before), "the change tests nothing"
    if reason is None:  # also before a first call
        change(model := fresh(family)[0])
        assert_follows(model, models[1], None)


@on_ranks(1)
def test_what_the_own_forward_does_not_read_is_not_followed(rank):
    for family, change in [
        ("llama", put("config.final_logit_softcapping", 0.1)),
        ("llama", put("config.hidden_act", "relu")),
        ("llama", put(f"{ATTENTION}.q_norm", nn.Tanh())),
        ("llama", put(f"{MLP}.forward", lambda m: MethodType(llama.LlamaMLP.forward, mlp(m)))),
        ("llama", lambda m: mlp(m).train()),
        ("gemma3", put(f"{ATTENTION}.attn_logit_softcapping", 0.1)),
    ]:
        model, oracle = fresh(family)
        change(model), change(oracle)
        assert_follows(model, oracle, None)


@on_ranks(1)
def test_tensors_that_share_memory_go_on_sharing_it(rank):
    models, aliases = fresh("qwen3"), []
    for model in models:
        attention = model.model.layers[0].self_attn
        attention.v_proj.weight, mlp(model, 1).up_proj.weight = attention.k_proj.weight, mlp(model).gate_proj.weight
        aliases.append(noise(96, 64).data / 8)
        model.model.layers[1].self_attn.q_proj.weight.data = aliases[-1]
    before = assert_follows(*models, None)
    for model, alias in zip(models, aliases, strict=True):
        for tensor in (alias, model.model.layers[0].self_attn.k_proj.weight.data, mlp(model).gate_proj.weight.data):
            tensor.neg_()
    assert not assert_follows(*models, None).equal(before)


@pytest.mark.parametrize("settings", [{"tp_size": 2}, {"tp_size": 1, "zero_stage": 3}], ids=str)
@on_ranks(2)
def test_sharded_weights_are_one_matrix_where_they_lie(rank, settings):
    model = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), ds_plugin=DSPlugin(**settings, timeout=60))
    with patch("hf_dsplugin.fast.torch_ops.affine", side_effect=AssertionError("a projection is in parts")):
        assert_follows(model, stock("llama"), None)


@on_ranks(1)
def test_a_cast_model_is_packed_again(rank):
    model = load(checkpoint("llama"), 1).half().float()
    assert_follows(model, copy.deepcopy(stock("llama")).half().float(), None)
    gate, up = mlp(model).gate_proj.weight, mlp(model).up_proj.weight
    assert up.data_ptr() == gate.data_ptr() + gate.nbytes


def edited_source():
    """As libraries do that patch a function's text."""
    source, space = textwrap.dedent(inspect.getsource(llama.LlamaMLP.forward)), {}
    exec(source.replace("return ", "return -"), vars(llama), space)
    return patch.object(llama.LlamaMLP, "forward", space["forward"])


@contextlib.contextmanager
def swapped_code():
    code, llama.rotate_half.__code__ = llama.rotate_half.__code__, (lambda x: x).__code__
    try:
        yield
    finally:
        llama.rotate_half.__code__ = code


def late_positions_merged():
    """The self-test's few tokens would not show it."""
    forward = llama.LlamaRotaryEmbedding.forward
    merged = wraps(forward)(lambda self, x, position_ids: forward(self, x, position_ids.clamp(max=16)))
    return patch.object(llama.LlamaRotaryEmbedding, "forward", merged)


def sharper_attention():
    sdpa = AttentionInterface()["sdpa"]
    sharper = wraps(sdpa)(lambda module, query, *args, **kwargs: sdpa(module, 4 * query, *args, **kwargs))
    return patch.dict(AttentionInterface._global_mapping, sdpa=sharper)


def narrower_mask():
    def mask(**kwargs):
        narrow = {"mask_function": masking_utils.sliding_window_causal_mask_function(3), "allow_is_causal_skip": False}
        return masking_utils.sdpa_mask(**kwargs | narrow)

    return patch.dict(AttentionMaskInterface._global_mapping, sdpa=mask)


def negated_values():
    update = DynamicLayer.update
    return patch.object(
        DynamicLayer, "update", lambda self, k, v, *args, **kwargs: update(self, k, -v, *args, **kwargs)
    )


class NoActivation(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[0] if func is F.silu else func(*args, **kwargs or {})


PATCHES = {
    "LlamaRotaryEmbedding.forward": late_positions_merged,
    "LlamaMLP.forward": edited_source,
    "rotate_half": swapped_code,
    "apply_rotary_pos_emb": lambda: patch.object(llama, "apply_rotary_pos_emb", modeling_cohere.apply_rotary_pos_emb),
    "silu": lambda: patch.object(F, "silu", F.relu),
    "scaled_dot_product_attention": lambda: patch.object(
        F, "scaled_dot_product_attention", scaled(F.scaled_dot_product_attention)
    ),
    "ALL_ATTENTION_FUNCTIONS": sharper_attention,
    "ALL_MASK_ATTENTION_FUNCTIONS": narrower_mask,
    "DynamicLayer.update": negated_values,
    "EosTokenCriteria": lambda: patch.object(EosTokenCriteria, "__call__", lambda _, ids, scores: ids[:, -1] >= 0),
    "mode": NoActivation,
}


@pytest.mark.parametrize("name", PATCHES)
@on_ranks(1)
def test_a_patch_to_the_libraries(rank, name):
    model, oracle = sharded("llama", 1), stock("llama")
    before = assert_follows(model, oracle, None)
    with PATCHES[name]():
        assert not assert_follows(model, oracle, name).equal(before), "the patch tests nothing"
        if name != "mode":
            model = fresh("llama")[0]
            assert name in why_not_fast(model, **prompts(5)), "it was there before the load"
    assert_follows(model, oracle, None)


@on_ranks(1)
def test_an_inherited_method_that_was_put_back_is_no_patch(rank):
    inherited = GenerationMixin.prepare_inputs_for_generation
    with patch.object(llama.LlamaForCausalLM, "prepare_inputs_for_generation", inherited):
        assert_follows(sharded("llama", 1), stock("llama"), None)


def test_what_was_done_to_the_libraries_before_the_import():
    program = f"""
        import torch, transformers
        from transformers.models.llama import modeling_llama
        rotate_half, modeling_llama.rotate_half = modeling_llama.rotate_half, lambda x: x
        from hf_dsplugin import DSPlugin, why_not_fast
        model = transformers.AutoModelForCausalLM.from_pretrained({checkpoint("llama")!r}, ds_plugin=DSPlugin())
        assert "rotate_half" in why_not_fast(model, torch.tensor([[5]]))
        modeling_llama.rotate_half = rotate_half
        assert why_not_fast(model, torch.tensor([[5]])) is None
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, timeout=120)


@pytest.mark.parametrize("family", ["llama", "opt"])
@on_ranks(2)
def test_requests_are_not_merged_on_code_that_sees_the_batch(rank, family):
    model, oracle = sharded(family, 2), stock(family)
    kind = type(oracle.get_decoder().layers[0])
    forward = kind.forward

    def centred(layer, hidden, *args, **kwargs):
        return forward(layer, hidden - hidden.mean((0, 1)) / 2, *args, **kwargs)

    with patch.object(kind, "forward", wraps(forward)(centred)):
        assert_generates_as_stock(model, oracle, **prompts(5 + 4 * rank, seed=rank), **CALL)


@on_ranks(1)
def test_a_graph_of_the_own_step_is_not_taken_of_the_users_code(rank):
    model, oracle = fresh("opt")

    def count_steps(each):
        """It changes after the steps that the graph is tried on."""
        steps = []
        layer = each.model.decoder.layers[0]
        del layer.activation_fn
        layer.activation_fn = lambda x: steps.append(0) or (x.relu() if len(steps) < 7 else -5 * x)

    with replays() as replay:
        before, count = assert_generates_as_stock(model, oracle, **prompts(5), **CALL), replay.call_count
        count_steps(model), count_steps(oracle)
        assert not assert_generates_as_stock(model, oracle, **prompts(5), **CALL).equal(before)
    assert replay.call_count == count > 0


@on_ranks(1)
def test_an_adapter_counts_in_a_copy_and_a_merged_model_is_fast_again(rank):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, oracle = (peft.get_peft_model(each, config).eval() for each in fresh("llama"))
    oracle.load_state_dict(model.state_dict())
    tokens = assert_follows(copy.deepcopy(model.get_base_model()), oracle, "replaced")
    assert assert_follows(model.merge_and_unload(), oracle.merge_and_unload(), None).equal(tokens)


@on_ranks(1)
def test_a_shallow_copy_generates_as_itself(rank):
    originals = fresh("llama")
    twins = [copy.copy(model) for model in originals]
    for twin in twins:
        twin.generation_config = GenerationConfig(max_new_tokens=3, pad_token_id=1)
    del originals
    with passes() as sizes:
        assert assert_generates_as_stock(*twins, **prompts(5)).shape == (1, 8) and sizes


@on_ranks(1)
def test_an_assistant_is_judged_at_each_call(rank):
    model, assistant = sharded("llama", 1), fresh("llama")[1]
    call = prompts(9) | CALL | {"assistant_model": assistant}
    assert_follows(model, stock("llama"), None, **call)
    mlp(assistant).forward = scaled(mlp(assistant).forward)
    assert_follows(model, stock("llama"), "for the assistant", **call)


@on_ranks(1)
def test_an_unchanged_model_keeps_its_decoder_and_is_freed_at_once(rank):
    model = load(checkpoint("llama"), 1)
    model.generate(**prompts(5), **CALL)
    with patch.object(FastPath, "_rebuild") as rebuild:
        model.generate(**prompts(5), **CALL)
    assert not rebuild.called
    weight = weakref.ref(mlp(model).up_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
