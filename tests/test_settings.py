"""A setting is honoured or refused by name, whether it comes as an argument, from a file or from the launcher."""

import os
import re
import sys
from unittest.mock import Mock, patch

import psutil
import pytest

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.settings import MAX_FILE_BYTES, Settings, launched_with_plugin, parse_size
from tests.jobs import EXAMPLES

FILE = """\
distributed_type: MULTI_GPU
num_processes: 4
parallelism_config:
  parallelism_config_tp_size: 2
  parallelism_config_dp_replicate_size: 2
  role: "dsplugin:quantization=int8,timeout=30"
"""
IN_FILE = Settings(tp_size=2, quantization="int8", timeout=30)
HANDED_ON = {
    "WORLD_SIZE": "4",
    "ROLE_NAME": "dsplugin:quantization=int8,timeout=30",
    "PARALLELISM_CONFIG_TP_SIZE": "2",
    "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "2",
    "PARALLELISM_CONFIG_DP_SHARD_SIZE": "1",
}


def refused(cause):
    return pytest.raises(DSPluginError, match=re.escape(cause))


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "ds_infer.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def launch(write, tmp_path, monkeypatch):
    """Makes this process look like a rank of `accelerate launch`."""

    def launch(content, environment, command="--config_file ds_infer.yaml script.py"):
        write(content)
        words = ["python", "accelerate", "launch", *command.split()]
        launcher = Mock(cmdline=lambda: list(words), cwd=lambda: str(tmp_path))
        monkeypatch.setattr(psutil, "Process", lambda pid: launcher)
        monkeypatch.setattr(sys, "orig_argv", ["python", "-u", *words[words.index("script.py") :]])
        os.environ.update({"ACCELERATE_MIXED_PRECISION": "no", **environment})
        return launcher

    with patch.dict(os.environ):
        yield launch


def test_defaults():
    plugin = DSPlugin()
    assert (plugin.tp_size, plugin.zero_stage, plugin.offload, plugin.max_memory) == ("auto", 0, None, None)
    assert (plugin.timeout, plugin.fast, launched_with_plugin()) == (600, True, False)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "tp_size": [0, -1, 2.0, "2", True],
        "zero_stage": [1, 2, "3", False],
        "offload": ["nvme", True],
        "max_memory": [0, -1, 1.5, True, "", "22", "0GB", "-1GB", "nanGB", "infGB", {0: "1GB"}],
        "timeout": [0, -1, "60", None, True, float("inf"), float("nan")],
        "fast": [0, "false", None],
        "quantization": ["8bit", True],
    }.items(),
)
def test_wrong_values(name, values):
    for value in values:
        with pytest.raises(DSPluginError, match=f"^{name}"):
            DSPlugin(**{name: value})


@pytest.mark.parametrize(
    ("name", "hint"),
    [("tp_sise", "mean 'tp_size'"), ("TP_SIZE", "mean 'tp_size'"), ("max_mem", "mean 'max_memory'"), ("xyz", "Known")],
)
def test_a_misspelt_setting_gets_the_nearest_name(name, hint):
    with pytest.raises(DSPluginError, match=f"{name}.*{hint}"):
        DSPlugin(**{name: 2})


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [(123, 123), ("22GiB", 22 << 30), ("24GB", 24 * 10**9), (" 24 gb ", 24 * 10**9), ("1.5MiB", 3 << 19)],
)
def test_sizes(size, nbytes):
    assert parse_size(size) == nbytes


def test_the_example_files():
    assert DSPlugin.from_file(EXAMPLES / "ds_infer.yaml").settings == Settings(tp_size=2)
    for node in ("node0", "node1"):
        plugin = DSPlugin.from_file(EXAMPLES / "llama70b" / f"{node}.yaml")
        assert (plugin.tp_size, plugin.quantization, parse_size(plugin.max_memory)) == (4, "int8", 22 << 30)


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        FILE.replace("\n", "\r\n"),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("dsplugin:quantization=int8,", " DSPlugin: Quantization = INT8 ,, "),
        FILE.replace("num_processes: 4\n", ""),
    ],
    ids=["plain", "CRLF", "BOM", "UTF-16", "case and spaces", "no num_processes"],
)
def test_one_file_as_people_write_it(write, content):
    assert DSPlugin.from_file(write(content)).settings == IN_FILE


@pytest.mark.parametrize(
    ("section", "settings"),
    [
        ("", {}),
        ("{}", {}),
        ("{parallelism_config_tp_size: 1}", {"tp_size": 1}),
        ("{parallelism_config_dp_replicate_size: 4}", {"tp_size": 1}),
        ("{parallelism_config_dp_shard_size: 4}", {"tp_size": 1, "zero_stage": 3}),
        ("{role: 'dsplugin:fast=False,offload=None,max_memory=4096'}", {"fast": False, "max_memory": 4096}),
    ],
)
def test_sections(write, section, settings):
    path = write(f"num_processes: 4\nparallelism_config: {section}")
    assert DSPlugin.from_file(path).settings == Settings(**settings)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "`key: value` lines"),
        ("- a list", "`key: value` lines"),
        ("parallelism_config: 2", "`key: value` lines"),
        (b"\xc3\x28", "invalid"),
        ("debug: 2020-13-45", "month"),
        ("[" * 5000, "recursion"),
        ("#" * (MAX_FILE_BYTES + 1), "at most"),
        ("debug: !!python/name:print", "constructor"),
        (FILE.replace("  role", "\trole"), "line 6"),
        (FILE.replace("  role", "role"), "role belongs under parallelism_config"),
        (FILE.replace("num_processes", "Num_Processes"), "mean 'num_processes'"),
        (FILE.replace("parallelism_config:", "paralelism_config:"), "mean 'parallelism_config'"),
        (FILE.replace("tp_size", "tp_sise"), "mean 'parallelism_config_tp_size'"),
        (FILE.replace("parallelism_config_tp_size", "tp_size"), "write parallelism_config_tp_size"),
        (FILE + "  max_memory: 1GB", 'write role: "dsplugin:max_memory=..."'),
        (FILE + "  parallelism_config_cp_size: 2", "cp_size must be 1"),
        (FILE.replace("tp_size: 2", "tp_size:"), "tp_size must be a positive integer, not None"),
        (FILE.replace("tp_size: 2", "tp_size: [2]"), "takes a single value"),
        (FILE.replace(": 4", ": 8"), "multiply to 4, but 8 ranks run"),
        (FILE.replace("MULTI_GPU", "MULTI_CPU"), "Write MULTI_GPU"),
        (FILE.replace("dsplugin", "ds_plugin"), "role must read"),
        (FILE.replace("quantization", "quantisation"), "mean 'quantization'"),
        (FILE.replace("=30", ""), "timeout must be"),
        (FILE.replace("timeout=30", "tp_size=4"), "also makes it 2"),
        (FILE + "parallelism_config:\n  role: dsplugin", "parallelism_config is repeated, on lines 3 and 7"),
        (FILE + "  'role': dsplugin", "role is repeated"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_wrong_file_is_refused_with_its_path_and_the_cause(write, content, cause):
    path = write(content)
    with refused(cause) as caught:
        DSPlugin.from_file(path)
    assert str(caught.value).startswith(str(path))


def test_the_file_beside_a_model(write, tmp_path):
    for read in (lambda: DSPlugin.from_pretrained(tmp_path), lambda: DSPlugin.from_file(tmp_path / "ds_infer.yaml")):
        with refused("ds_infer.yaml"):
            read()
    with refused("test/absent"):
        DSPlugin.from_pretrained("test/absent", local_files_only=True)
    write(FILE)
    assert DSPlugin.from_pretrained(tmp_path).settings == IN_FILE


@pytest.mark.parametrize(
    ("environment", "command"),
    [
        (HANDED_ON, "--config_file ds_infer.yaml script.py"),
        (HANDED_ON, "script.py"),
        ({"WORLD_SIZE": "4", "ROLE_NAME": HANDED_ON["ROLE_NAME"]}, "--multi_gpu --config-file=ds_infer.yaml script.py"),
    ],
    ids=["named file", "default file", "no sizes handed on"],
)
def test_arguments_override_the_launcher(launch, environment, command):
    launch(FILE, environment, command)
    assert launched_with_plugin() and DSPlugin().settings == IN_FILE
    assert DSPlugin(4, quantization=None).settings == Settings(tp_size=4, timeout=30)
    assert DSPlugin("auto").tp_size == "auto"


def test_the_launchers_flags_override_its_file(launch):
    launch(FILE, HANDED_ON | {"PARALLELISM_CONFIG_TP_SIZE": "1", "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "4"})
    assert DSPlugin().tp_size == 1


@pytest.mark.parametrize(("line", "tp_size"), [("parallelism_config_tp_size: 1", 1), ("", "auto")])
def test_a_size_of_one_is_not_an_absent_size(launch, line, tp_size):
    environment = {"WORLD_SIZE": "2", "ROLE_NAME": "dsplugin", "PARALLELISM_CONFIG_TP_SIZE": "1"}
    launch(f"parallelism_config:\n  role: dsplugin\n  {line}", environment)
    assert DSPlugin().tp_size == tp_size


@pytest.mark.parametrize(
    ("right", "wrong", "role", "cause"),
    [
        ("tp_size", "tp_sise", "dsplugin", "mean 'parallelism_config_tp_size'"),
        ("role", "rol", "default", "mean 'role'"),
        ("dsplugin", "ds-plugin", "ds-plugin", "role must read"),
        ("distributed_type", "parallelism_config:\ndistributed_type", "dsplugin", "is repeated"),
        ('=30"', '=30"\nparallelism_config:\n  parallelism_config_tp_size: 2', "default", "is repeated"),
    ],
)
def test_what_the_launcher_drops_is_refused(launch, right, wrong, role, cause):
    launch(FILE.replace(right, wrong), HANDED_ON | {"ROLE_NAME": role})
    assert launched_with_plugin()
    with refused(cause):
        DSPlugin()


@pytest.mark.parametrize(
    ("content", "command"),
    [
        ("num_processes: 1", "--config_file ds_infer.yaml script.py"),
        ("- not: [yaml", "--config_file ds_infer.yaml script.py"),
        (FILE, "--config_file deleted.yaml script.py"),
        (FILE, "script.py --config_file ds_infer.yaml"),
    ],
    ids=["stock file", "unreadable file", "deleted file", "the script's own flag"],
)
def test_other_jobs_are_left_alone(launch, content, command):
    launcher = launch(content, {}, command)
    assert not launched_with_plugin() and DSPlugin().settings == Settings()
    launcher.cmdline = Mock(side_effect=psutil.AccessDenied())
    assert not launched_with_plugin()


def test_a_setting_cannot_be_assigned():
    with pytest.raises(DSPluginError, match=r"DSPlugin\(fast=False\)"):
        DSPlugin().fast = False
