"""Every way in which a model's tensors can be sharded, for tests that hold under all of them."""

import pytest

from tests.training import loaded, plugin_for

LAYOUTS = {
    "tp2": (2, {"tp_size": 2}),
    "tp4": (4, {"tp_size": 4}),  # uneven, and with replicated KV heads
    "zero2": (2, {"tp_size": 1, "stage": 3}),
    "tp2-zero2": (4, {"tp_size": 2, "stage": 3}),
    "host": (1, {"tp_size": 1, "offload": "cpu"}),
    "tp2-disk": (2, {"tp_size": 2, "offload": "disk"}),
}
TRAINABLE = [name for name in LAYOUTS if "disk" not in name]


def under(*names, gpu=()):
    """Gives a test its `world` and `layout`. `gpu` are those that matter most on a GPU."""
    cases = [pytest.param(LAYOUTS[name][0], name, id=name, marks=[pytest.mark.gpu] * (name in gpu)) for name in names]
    return pytest.mark.parametrize(("world", "layout"), cases)


def ours_and_stock(family, layout, **kwargs):
    return loaded(family, plugin_for(**LAYOUTS[layout][1]), **kwargs), loaded(family, False, **kwargs)
