"""The README's chart, from the figures of `gpu`."""

from pathlib import Path

OURS = "hf_dsplugin"
PANELS = {  # by title: the figure, and the label of each row of the grid
    "Llama-3.1-8B, batch 1": (
        "batch 1",
        {"8b dsplugin": OURS, "8b transformers-compiled": "torch.compile", "8b transformers": "Transformers"},
    ),
    "Llama-3.1-8B in int8, batch 1": ("batch 1", {"8b dsplugin-int8": OURS, "8b bitsandbytes-int8": "bitsandbytes"}),
    "Llama-3.1-8B, batch 32": ("batch 32", {"8b dsplugin": OURS, "8b transformers": "Transformers"}),
    "Llama-3.1-8B, 256 prompts through a pipeline": (
        "pipeline 256",
        {"8b dsplugin": OURS, "8b transformers": "Transformers"},
    ),
    "Llama-3.2-1B, batch 1": ("batch 1", {"1b dsplugin": OURS, "1b transformers": "Transformers"}),
    "OPT-1.3B, batch 1": ("batch 1", {"opt-1.3b dsplugin": OURS, "opt-1.3b transformers": "Transformers"}),
}


def draw(results: dict[str, dict], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 10}):
        figure = Figure(figsize=(9, 4.2), layout="constrained")
        figure.suptitle("New tokens a second on one H100", fontweight="bold")
        for axes, (title, (column, rows)) in zip(figure.subplots(3, 2).flat, PANELS.items(), strict=True):
            rates = {label: results[row][column] for row, label in rows.items() if column in results.get(row, {})}
            colors = ["#1f6feb" if label == OURS else "#afb8c1" for label in rates]
            bars = axes.barh(list(rates), list(rates.values()), color=colors)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.set(xticks=[], xlim=(0, 1.15 * max(rates.values(), default=1)), ylim=(len(rates) - 0.4, -0.6))
            axes.set_title(title, loc="left", fontsize=10)
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        figure.savefig(path, metadata={"Date": None})
