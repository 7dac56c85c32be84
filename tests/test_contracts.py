"""The private names of Transformers that hf_dsplugin/integrations relies on. An upgrade should fail here, by name."""

import inspect
from unittest.mock import patch

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    GenerationConfig,
    GenerationMixin,
    LlamaForCausalLM,
    PreTrainedModel,
    modeling_utils,
)
from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key, revert_weight_conversion
from transformers.models.auto.auto_factory import _BaseAutoModelClass
from transformers.utils.loading_report import LoadStateDictInfo

from tests.models import PAD, build, checkpoint, prompts, stock


def parameters(function):
    return list(inspect.signature(function).parameters)


@pytest.fixture(scope="module")
def load_steps():
    """The arguments and result of each step that we divert, in the order in which a stock load takes them."""
    steps = {}

    def spy(owner, name, wrap=lambda function: function):
        original = getattr(owner, name)

        def step(*args, **kwargs):
            steps[name] = (args, original(*args, **kwargs))
            return steps[name][1]

        return patch.object(owner, name, wrap(step))

    path = checkpoint("llama")
    with (
        spy(modeling_utils, "get_hf_quantizer"),
        spy(modeling_utils, "_get_resolved_checkpoint_files"),
        spy(PreTrainedModel, "_load_pretrained_model", staticmethod),
    ):
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float16)
    return steps


def calls_during_generate(name):
    """`generate` must look the method up on the model's class, where the mixin overrides it."""
    model = stock("llama")
    with patch.object(type(model), name, autospec=True, side_effect=getattr(GenerationMixin, name)) as method:
        model.generate(**prompts(2, 3), max_new_tokens=2, streamer=None)
    return [
        inspect.signature(getattr(GenerationMixin, name)).bind(*call.args, **call.kwargs).arguments
        for call in method.call_args_list
    ]


def test_the_order_of_a_load(load_steps):
    assert list(load_steps) == ["get_hf_quantizer", "_get_resolved_checkpoint_files", "_load_pretrained_model"]


def test_get_hf_quantizer(load_steps):
    args, result = load_steps["get_hf_quantizer"]
    assert parameters(modeling_utils.get_hf_quantizer)[:3] == ["config", "quantization_config", "device_map"]
    assert len(args) >= 3 and result == (None, args[0], None)


def test_get_resolved_checkpoint_files(load_steps):
    files, _ = load_steps["_get_resolved_checkpoint_files"][1]
    assert len(files) > 1 and all(file.endswith(".safetensors") for file in files)


def test_load_pretrained_model(load_steps):
    (model, state_dict, files, options), (report, _) = load_steps["_load_pretrained_model"]
    assert isinstance(inspect.getattr_static(PreTrainedModel, "_load_pretrained_model"), staticmethod)
    assert isinstance(model, LlamaForCausalLM) and state_dict is None and isinstance(report, LoadStateDictInfo)
    assert files == load_steps["_get_resolved_checkpoint_files"][1][0]
    assert (options.dtype, options.ignore_mismatched_sizes) == (torch.float16, False)
    assert options.pretrained_model_name_or_path == checkpoint("llama") and hasattr(options, "weight_mapping")


def test_load_state_dict_info():
    given = {"missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs", "conversion_errors", "skipped_pp_keys"}
    declared = inspect.signature(LoadStateDictInfo).parameters
    assert {name for name, field in declared.items() if field.default is field.empty} <= given <= declared.keys()


def test_base_auto_model_class():
    assert {AutoModel, AutoModelForCausalLM} <= set(_BaseAutoModelClass.__subclasses__())
    assert isinstance(inspect.getattr_static(AutoModelForCausalLM, "from_pretrained"), classmethod)


def test_from_config():
    with torch.device("meta"):
        model = LlamaForCausalLM._from_config(build("llama").config, dtype=torch.bfloat16)
    assert {(parameter.device.type, parameter.dtype) for parameter in model.parameters()} == {("meta", torch.bfloat16)}
    assert model.all_tied_weights_keys == {"lm_head.weight": "model.embed_tokens.weight"}


def test_attn_implementation():
    model = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), attn_implementation="eager")
    assert (model.config._attn_implementation, stock("llama").config._attn_implementation) == ("eager", "sdpa")


def test_is_hf_initialized():
    model = LlamaForCausalLM(build("llama").config)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    mlp = model.model.layers[0].mlp
    for weight, loaded in [(mlp.up_proj.weight, True), (mlp.down_proj.weight, False)]:
        weight.data.fill_(7)
        weight._is_hf_initialized = loaded
    model.initialize_weights()
    assert (mlp.up_proj.weight == 7).all() and not (mlp.down_proj.weight == 7).any()


def test_rename_source_key():
    renaming, known = WeightRenaming("gamma", "weight"), {"model.norm.weight": object()}
    assert rename_source_key("norm.gamma", [renaming], [], "model", known)[0] == "model.norm.weight"


def test_weight_conversions_are_kept_if_used_and_reverted_for_saving():
    model = stock("mixtral")
    assert model._weight_conversions and all(step.was_used() for step in model._weight_conversions)
    name = "model.layers.0.mlp.experts.down_proj"
    reverted = revert_weight_conversion(model, {name: model.get_parameter(name).to("meta")})
    assert list(reverted) == [f"model.layers.0.block_sparse_moe.experts.{index}.w2.weight" for index in range(4)]


def test_save_pretrained_writes_all_but_weights_when_there_are_none(tmp_path):
    model = build("llama")
    assert model.should_save_on_this_rank(True) and not model._keys_to_ignore_on_save
    with patch.object(model, "state_dict", dict):
        model.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "generation_config.json"}


def test_dot_natural_key():
    assert sorted(["layers.10.bias", "layers.2.bias"], key=dot_natural_key) == ["layers.2.bias", "layers.10.bias"]


def test_prepare_generation_config():
    config = stock("llama")._prepare_generation_config(GenerationConfig(top_k=3), num_beams=2, attention_mask=None)[0]
    assert (config.top_k, config.num_beams, config.pad_token_id) == (3, 2, PAD)


def test_sample():
    [call] = calls_during_generate("_sample")
    assert list(call)[1:5] == ["input_ids", "logits_processor", "stopping_criteria", "generation_config"]
    assert "streamer" in parameters(GenerationMixin._sample)
    assert call["model_kwargs"]["attention_mask"][0, :3].tolist() == [0, 1, 1]


def test_pad_token_tensor():
    [call] = calls_during_generate("_sample")
    assert call["generation_config"]._pad_token_tensor.item() == PAD


@pytest.mark.parametrize("name", ["_get_logits_processor", "_get_stopping_criteria"])
def test_the_lists_of_callables_are_built_once_from_the_config(name):
    [call] = calls_during_generate(name)
    assert list(call)[1] == "generation_config" and call["generation_config"].max_length == 5


def test_valid_auto_compile_criteria():
    assert calls_during_generate("_valid_auto_compile_criteria")
