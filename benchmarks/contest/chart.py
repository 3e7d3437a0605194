"""The chart of `benchmarks.compare`'s results."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_COLOURS = {"gpu_shuffle": "#1b7f5c", "plain copy": "#dddddd"}


def draw(results: dict[str, Any], path: Path) -> None:
    cases = results["cases"]
    figure = Figure(figsize=(12, 2.3 * -(-len(cases) // 3) + 0.6), layout="constrained")
    figure.suptitle(f"Million rows a second in a shuffled epoch, on {results['machine']} (median and range)")
    panels = figure.subplots(-(-len(cases) // 3), 3, squeeze=False).ravel()
    for panel, (title, case) in zip(panels, cases.items(), strict=False):
        speeds = {name: own["rows_a_second"] for name, own in case["contestants"].items() if "rows_a_second" in own}
        names = sorted(speeds, key=lambda name: speeds[name]["median"])
        low, median, high = ([speeds[name][key] / 1e6 for name in names] for key in ("min", "median", "max"))
        panel.barh(names, median, color=[_COLOURS.get(name, "#8c96a3") for name in names])
        panel.hlines(names, low, high, color="black", linewidth=0.8)
        for row, (value, end) in enumerate(zip(median, high, strict=True)):
            panel.text(end, row, f" {value:.3g}", va="center", fontsize=9)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.set(xlim=(0, 1.2 * max(high)), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    for panel in panels[len(cases) :]:
        panel.set_visible(False)
    figure.savefig(path, dpi=90)
