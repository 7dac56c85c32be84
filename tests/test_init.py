"""`hf-dsplugin init`: what it writes is read back by the plugin, and launched by Accelerate."""

import json
import shutil

import pytest
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from transformers import AutoConfig, AutoModelForCausalLM, CTRLConfig

from hf_dsplugin import DSPlugin
from hf_dsplugin.settings import Settings
from tests.commands import CARDS, FOUR_CARDS, LLAMA_70B, refusal, run, words
from tests.jobs import ROOT, Job
from tests.models import DEVICE, checkpoint
from tests.ranks import free_port

OPT = CARDS / "opt-1.3b"
EIGHT_CARDS = ["--gpus-per-node", 8, "--gpu-memory", "80GB"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name="ds_infer.yaml"):
    """The settings, and the ranks that Accelerate would start."""
    return DSPlugin.from_file(name).settings, load_config_from_file(name).num_processes


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ([], Settings(2)),
        (["--context-length", 100_000], Settings(4)),
        (["--dtype", "float32"], Settings(4)),
        (["--quantization", "NF4", "--max-memory", "30 GiB"], Settings(2, quantization="nf4", max_memory="30gib")),
        (["--max-memory", 30 << 30], Settings(8, max_memory=30 << 30)),
        (["--zero-stage", 3], Settings(1, zero_stage=3)),
        (["--tp-size", 8, "--zero-stage", 3, "--offload", "disk"], Settings(8, zero_stage=3, offload="disk")),
    ],
)
def test_the_planner_decides(options, settings):
    assert run("init", LLAMA_70B, *EIGHT_CARDS, *options)[0] == 0
    assert written() == (settings, 8)


def test_the_default_is_this_machine():
    status, output = run("init", checkpoint("llama"))
    assert status == 0 and "accelerate launch --config_file ds_infer.yaml" in output
    assert written() == (Settings(1), max(torch.cuda.device_count(), 1))
    assert DSPlugin.from_pretrained(".").settings == Settings(1)


def test_a_family_that_cannot_be_split_gets_zero3():
    CTRLConfig(n_embd=4096, dtype="bfloat16").save_pretrained("ctrl")
    assert run("init", "ctrl", "--gpus-per-node", 4, "--gpu-memory", "8GB")[0] == 0
    assert written() == (Settings(1, zero_stage=3), 4)


@pytest.mark.parametrize(
    ("model_type", "saved_as", "has_context"),
    [("t5", None, False), ("bert", "BertForMaskedLM", False), ("qwen3_5", "Qwen3_5ForConditionalGeneration", True)],
)
def test_other_kinds_of_model(model_type, saved_as, has_context):
    AutoConfig.for_model(model_type, architectures=saved_as and [saved_as]).save_pretrained("model")
    status, output = run("init", "model", "--gpu-memory", "80GB,80GB")
    assert (status, written(), "a context of" in output) == (0, (Settings(1), 2), has_context)


def test_a_config_without_a_dtype_is_planned_as_it_loads(tmp_path, capsys):
    shutil.copytree(checkpoint("llama"), "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"dtype": None}))
    loaded = str(AutoModelForCausalLM.from_pretrained("model").dtype).removeprefix("torch.")
    command = ["init", "model", "--force", "--gpu-memory", "8GB"]
    assert run(*command)[1].partition(". At")[0] == run(*command, "--dtype", loaded)[1].partition(". At")[0]
    assert "plans for float32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"hidden_size": "576"}, "'hidden_size' expected int"),
        ({"num_attention_heads": 7}, "not a multiple"),
        ({"dtype": "bf16"}, "'bf16'"),
        ({"hidden_act": "gelo"}, "'gelo'"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}, "code of its own"),
    ],
)
def test_a_wrong_model_config(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    assert cause in refusal("init", ".")


def test_each_node_launches_its_file():
    path, port = checkpoint("llama"), free_port()
    cluster = ["--nodes", 2, "--gpus-per-node", 1, "--gpu-memory", "8GB", "--main-address", "127.0.0.1"]
    assert run("init", path, *cluster, "--main-port", port, "--tp-size", 2, "--quantization", "int8")[0] == 0

    def node(number):
        launcher = [
            "-m",
            "accelerate.commands.accelerate_cli",
            "launch",
            "--config_file",
            f"ds_infer.node{number}.yaml",
        ]
        return Job(*launcher, ROOT / "tests/scripts/no_argument.py", path)

    with node(0) as first, node(1) as second:
        whole = AutoModelForCausalLM.from_pretrained(path, ds_plugin=DSPlugin(quantization="int8"))
        tokens = whole.generate(torch.tensor([[5, 6, 7]], device=DEVICE), max_new_tokens=8).tolist()
        for number, job in enumerate([first, second]):
            job.succeed()
            [report] = job.reports()
            assert report["rank"] == number
            assert report["default"] == {"plugin": True, "dtype": "torch.int8", "rows": 45, "tokens": tokens}


def test_no_file_is_replaced_unasked(tmp_path):
    command = ["init", checkpoint("llama"), *FOUR_CARDS]
    (own := tmp_path / "ds_infer.node1.yaml").write_text("mine")
    assert "ds_infer.node1.yaml exists and differs" in refusal(*command)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert run(*command, "--force")[1].count("Wrote") == 2
    own.write_bytes(resaved := b"\xef\xbb\xbf" + own.read_bytes().replace(b"\n", b"\r\n"))
    assert run(*command)[1].count("Unchanged") == 2 and own.read_bytes() == resaved


def test_a_name_stays_text(tmp_path):
    name = "x\nnum_processes: 99\u2028gpu_ids: 7\x07 #"
    shutil.copytree(checkpoint("llama"), name)
    assert run("init", name, *FOUR_CARDS, "--main-address", "no", "--output", "new/folder")[0] == 0
    document = yaml.safe_load((tmp_path / "new/folder/ds_infer.node1.yaml").read_text())
    assert (document["num_processes"], document["main_process_ip"], "gpu_ids" in document) == (4, "no", False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name a model"),
        (["./absent"], "does not exist"),
        (
            [LLAMA_70B, *FOUR_CARDS],
            "don't fit 2 nodes of 2 x 24 GB. What would fit: load_in_8bit (--quantization int8)",
        ),
        ([OPT, *EIGHT_CARDS, "--context-length", 4096], "the context can be 2,048 tokens, not 4,096"),
        ([OPT, *EIGHT_CARDS, "--tp-size", 3], "--tp-size 3 must divide"),
        ([OPT, "--max-memory", 22], "Give a unit"),
        ([OPT, "--main-port", 1234], "give --nodes"),
        ([OPT, *FOUR_CARDS, "--main-address", "a\nb: c"], "takes a host name"),
        ([OPT, "--output", "my.yaml"], "takes a folder"),
        (["--from-deepspeed", "ds_confg.json"], "ds_confg.json does not exist"),
        (["--from-deepspeed", "."], "is not a file"),
    ],
)
def test_refusals(tmp_path, arguments, cause):
    assert cause in refusal("init", *arguments) and not list(tmp_path.iterdir())


def from_deepspeed(tmp_path, config):
    (tmp_path / "ds_config.json").write_bytes((config if isinstance(config, str) else json.dumps(config)).encode())
    return ["init", "--from-deepspeed", "ds_config.json", *EIGHT_CARDS]


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, Settings()),
        ({"tensor_parallel": {"tp_size": 4}, "dtype": "torch.int8"}, Settings(4, quantization="int8")),
        ({"tp": {"tp_size": 4, "enabled": False}}, Settings()),
        ({"mp_size": 2, "dtype": "int8", "quant": {"weight": {"num_bits": 4}}}, Settings(2, quantization="nf4")),
        ({"tensor_parallel": {"autotp_size": 2}, "zero_optimization": {"stage": 3}}, Settings(2, zero_stage=3)),
        ({"zero": {"stage": 3, "offload_param": {"device": "nvme"}}}, Settings(zero_stage=3, offload="disk")),
        ({"zero_optimization": {"stage": 3, "cpu_offload_param": True}}, Settings(zero_stage=3, offload="cpu")),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, Settings()),
        ({"weight_quantization": {"post_init_quant": {"fc": {"num_bits": 8}}}}, Settings(quantization="int8")),
        ({"weight_quantization": {"quantized_initialization": {"num_bits": 4}}}, Settings(quantization="nf4")),
        (
            '\ufeff{\r\n // mine\r\n "Zero_Optimization": {"stage": 3, "offload_param": {"device": "CPU"},},\r\n}',
            Settings(zero_stage=3, offload="cpu"),
        ),
    ],
)
def test_a_deepspeed_config_is_translated(tmp_path, config, settings):
    assert run(*from_deepspeed(tmp_path, config))[0] == 0
    assert written() == (settings, 8)


def test_auto_is_left_to_training_arguments_only_where_they_fill_it(tmp_path):
    config = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": "auto", "offload_param": {"device": "auto"}}}
    in_script, _, no_equivalent = run(*from_deepspeed(tmp_path, config))[1].partition("No equivalent:")
    assert "bf16.enabled" in in_script and "zero_optimization" not in in_script
    assert "--zero-stage sets it" in no_equivalent and "--offload sets it" in no_equivalent


def test_every_key_is_accounted_for(tmp_path):
    config = {
        "bf16": {"enabled": True},
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "zero_optimization": {
            "stage": 3,
            "offload_param": {"device": "nvme", "nvme_path": "/local", "pin_memory": True},
            "offload_optimizer": {"device": "cpu"},
            "stage3_prefetch_bucket_size": 5e8,
        },
        "from_the\nfuture": 1,
    }
    status, output = run(*from_deepspeed(tmp_path, config), OPT, "--offload", "cpu")
    assert status == 0 and written() == (Settings(1, zero_stage=3, offload="cpu"), 8)
    for text in (output, (tmp_path / "ds_infer.yaml").read_text().replace("#", "")):
        translated, _, rest = words(text).partition("Belongs in your script:")
        in_script, _, no_equivalent = rest.partition("No equivalent:")
        assert "zero_optimization.stage: zero_stage=3" in translated
        assert all(
            part in in_script for part in ('dtype="bfloat16"', "fp16.enabled", "optimizer: Tr", "offload_folder")
        )
        lost = ("loss_scale", "pin_memory", "offload_optimizer", "stage3_prefetch_bucket_size", "from_the future")
        assert all(key in no_equivalent for key in lost) and "Overridden by an option: offload=disk" in no_equivalent


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"zero_optimisation": {}}, "Did you mean 'zero_optimization'?"),
        ({"zero_optimization": {"stge": 3}}, "Unknown key 'zero_optimization.stge'. Did you mean"),
        ({"tensor_parallel": {"tp_sise": 2}}, "Did you mean 'tensor_parallel.tp_size'?"),
        ({"zero_optimization": {"stage": 4}}, "stage must be one of 0, 1, 2, 3, not 4"),
        ({"zero_optimization": {"stage": True}}, "not true"),
        ({"zero_optimization": 3}, "zero_optimization must be an object"),
        ({"mp_size": "two"}, "mp_size must be a whole number"),
        ({"mp_size": 2, "tp": {"tp_size": 4}}, "makes tp_size 4, but mp_size makes it 2"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "makes dtype bfloat16, but fp16.enabled"),
        ({"dtype": ["fp16"]}, "dtype must be one of"),
        ({"weight_quantization": {"post_init_quant": {"a": {"num_bits": 4}, "b": {"num_bits": 8}}}}, "the same one"),
        ({"weight_quantization": {"quantized_initialization": {"num_bits": 3}}}, "can have 8 or 4"),
        ('{"mp_size": 2, "MP_size": 2}', "appears twice"),
        ('{"mp_size": 2', "not valid JSON"),
        ('{"mp_size": 2 /* ', "not valid JSON"),
        ('{"mp_size": 1e999}', "not valid JSON"),
        ("[1]", "is a JSON object"),
        ("", "is a JSON object"),
        ({"model_type": "llama", "dtype": "float16"}, "a model's config"),
        ("deepspeed_config:\n  zero_stage: 3\ndistributed_type: DEEPSPEED\n", "a launch file of Accelerate"),
        pytest.param("[" * 10**5, "not valid JSON", id="deep"),
        pytest.param(" " * (11 << 20), "the limit is 10 MiB", id="large"),
    ],
)
def test_a_wrong_deepspeed_config(tmp_path, config, cause):
    message = refusal(*from_deepspeed(tmp_path, config))
    assert "ds_config.json" in message and cause in message and not (tmp_path / "ds_infer.yaml").exists()
