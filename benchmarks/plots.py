"""One figure for each race, and the README's."""

import matplotlib

matplotlib.use("Agg")
from matplotlib import pyplot

_OURS, _OTHERS = "#0b6e4f", "#9aa0a6"
_LINES = {"bare saver": _OTHERS, "SummarizationMiddleware, untrimmed": "#d1495b", "ours": _OURS}
_BARS = {
    "billed tokens, thousands": "Billed tokens, thousands",
    "CPU ms, mean": "CPU per turn, ms",
    "MB stored": "Stored, MB",
    "facts in view %": "Facts in view, %",
    "retrievable %": "Retrievable, %",
}


def plot(rows, title, path):
    bars = {key: label for key, label in _BARS.items() if rows[0][key] is not None}
    figure, axes = pyplot.subplot_mosaic(
        [["prompt"] * len(bars), [*bars]], figsize=(12, 6), layout="constrained", height_ratios=[2, 3]
    )
    figure.suptitle(title)
    for row in (row for row in rows if row["contender"] in _LINES):
        axes["prompt"].plot(row["prompt tokens"], label=row["contender"], color=_LINES[row["contender"]], linewidth=1.3)
    axes["prompt"].set(xlabel="model call", ylabel="prompt tokens", ylim=0)
    axes["prompt"].legend(frameon=False, ncols=2)
    names = [row["contender"] for row in rows]
    for i, (key, label) in enumerate(bars.items()):
        drawn = axes[key].barh(
            names, [row[key] for row in rows], color=[_OURS if name.startswith("ours") else _OTHERS for name in names]
        )
        axes[key].bar_label(drawn, fmt="%.1f" if key == "MB stored" else "%.0f", padding=2, fontsize=9)
        axes[key].set(title=label, xticks=[])
        axes[key].margins(x=0.25)
        axes[key].invert_yaxis()
        axes[key].tick_params(left=False, labelleft=i == 0)
        axes[key].spines["bottom"].set_visible(False)
    for each in axes.values():
        each.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
    pyplot.close(figure)


def plot_headline(waits, stored, path):
    """Each argument maps a contender's name to its series. `stored` has a value every ten turns."""
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
    looks = {
        "SummarizationMiddleware, untrimmed": {"label": "SummarizationMiddleware", "color": "#d1495b"},
        "ours": {"label": "CompactingSaver", "color": _OURS},
        "ours, time_travel=False": {"label": "with time_travel=False", "color": _OURS, "linestyle": "--"},
    }
    for name, seconds in waits.items():
        left.plot(seconds, **looks[name])
    for name, megabytes in stored.items():
        right.plot(range(0, 10 * len(megabytes), 10), megabytes, **looks[name])
    left.set(title="The wait before each model call of one long run", xlabel="model call", ylabel="seconds")
    right.set(title="What one thread has stored", xlabel="turn", ylabel="MB")
    right.legend(frameon=False)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
    pyplot.close(figure)
