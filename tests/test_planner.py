"""The planner at load: it chooses `tp_size`, refuses what can't fit, and predicts what a rank will hold."""

from unittest.mock import patch

import pytest
from transformers import AutoModelForCausalLM, GPT2Config

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.checkpoint.streaming import Streamer
from hf_dsplugin.cli.options import empty
from hf_dsplugin.quantization.config import named_config, weight_formats
from hf_dsplugin.sharding.memory import Planner
from hf_dsplugin.sharding.workspace import Workload
from tests.models import assert_generates_as_stock, checkpoint, prompts, save, saved, stock
from tests.ranks import on_ranks
from tests.tiny import tiny_model


def load_within(budget, **settings):
    plugin = DSPlugin(max_memory=int(budget * stock("blocks").get_memory_footprint()), **settings)
    return plugin, AutoModelForCausalLM.from_pretrained(checkpoint("blocks"), ds_plugin=plugin)


@on_ranks(4)
def test_auto_takes_the_smallest_tp_size_that_fits(rank):
    for budgets, tp_size in [([1000] * 4, 1), ([0.6] * 4, 2), ([0.3] * 4, 4), ([1.1, 1.1, 0.6, 1.1], 2)]:
        plugin, model = load_within(budgets[rank])
        assert (plugin.tp_size, plugin.dp_size) == (tp_size, 4 // tp_size)
        assert_generates_as_stock(model, stock("blocks"), **prompts(4), max_new_tokens=2)


@on_ranks(4)
def test_what_cannot_fit_is_refused_everywhere_before_reading(rank):
    cures = r"tp_size=4; or load_in_8bit with tp_size=1.*load_in_4bit.*zero_stage=3.*offload="
    with (
        patch.object(Streamer, "run") as run,
        pytest.raises(DSPluginError, match=rf"rank 2 needs .* and has .*{cures}"),
    ):
        load_within(0.49 if rank == 2 else 1000, tp_size=2)
    assert not run.called


def gpt2_of_whole_blocks():
    """Its Conv1D layers keep their weights transposed, until they are quantized."""
    config = GPT2Config(vocab_size=200, n_positions=64, n_embd=192, n_layer=1, n_head=3)
    return saved("gpt2-blocks", lambda folder: save(tiny_model(AutoModelForCausalLM, config), folder))


@pytest.mark.parametrize("quantization", [None, "int8", "nf4"])
@pytest.mark.parametrize("transposed", [False, True])
@on_ranks(3)
def test_weights_are_predicted_from_the_config_alone(rank, transposed, quantization):
    path = gpt2_of_whole_blocks() if transposed else checkpoint("blocks")
    shapes = empty(path, "auto")
    planner = Planner(shapes, weight_formats(shapes, named_config(quantization)), [""] * 3, [0] * 3)
    model = AutoModelForCausalLM.from_pretrained(path, ds_plugin=DSPlugin(3, quantization=quantization))
    assert model.get_memory_footprint() == planner.needs(3, Workload())[rank].resident
