"""Compare how well this shuffle, a row-group shuffle and a shuffle buffer mix a source's rows."""

import argparse
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpu_shuffle.cli import options

if TYPE_CHECKING:
    from gpu_shuffle.cli.mixing import Numbers

# ruff: noqa: PLC0415 - Libraries load only when the command runs.

_TITLES = {
    "gpu_shuffle": "gpu_shuffle",
    "row_group_shuffle": "row-group shuffle",
    "shuffle_buffer": "shuffle buffer",
    "ideal": "(ideal)",
}
_FIGURES = {
    "correlation": ("correlation", "+.3f", "of a row's position in the epoch with its place in the source"),
    "spread": ("spread", ".1%", "how much of the source a batch ranges over, by standard deviation"),
    "row_groups_per_batch": ("row groups", ".1f", "how many a batch draws from"),
    "neighbours": ("neighbours", ".2%", "rows that share a batch with the next row of the source"),
}
_DOTS = 8000
_MAX_BUFFER = 100_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    options.add_batch_size(parser)
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw source row against position: .png, .svg or .pdf"
    )
    about = "rows in the shuffle buffer (default: %(default)s)"
    parser.add_argument("--buffer", type=options.count, default=10_000, metavar="N", help=about)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")


def run(args: argparse.Namespace) -> dict[str, Any]:
    import numpy as np

    from gpu_shuffle.cli import mixing
    from gpu_shuffle.common import checks
    from gpu_shuffle.sources.opening import open_source

    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise ModuleNotFoundError("--plot needs matplotlib. Run: pip install matplotlib")
    seed = checks.integer("--seed", args.seed, 0, checks.MAX_UINT64)
    capacity, scan = checks.integer("--buffer", args.buffer, 1, _MAX_BUFFER), open_source(args.paths)
    if scan.num_rows < 2:
        raise ValueError(f"{scan.description} has only one row, so there is nothing to mix.")
    batch_size = min(checks.integer("--batch-size", args.batch_size, 2), scan.num_rows)
    group_bounds = np.cumsum([0, *(fragment.num_rows for fragment in scan.fragments)])
    positions = mixing.sampled_batches(scan.num_rows, batch_size)
    orders = {
        "gpu_shuffle": mixing.global_shuffle(scan.num_rows, positions.ravel(), seed),
        "row_group_shuffle": mixing.row_group_shuffle(group_bounds, positions.ravel(), seed),
        "shuffle_buffer": mixing.buffer_shuffle(scan.num_rows, capacity, positions.ravel(), seed),
    }
    result = {
        "source": scan.description,
        "rows": scan.num_rows,
        "row_groups": len(scan.fragments),
        "batch_size": batch_size,
        "batches_measured": len(positions),
        "buffer": capacity,
        "shuffles": {
            name: mixing.figures(rows.reshape(positions.shape), positions, group_bounds)
            for name, rows in orders.items()
        },
        "ideal": mixing.ideal_figures(batch_size, group_bounds),
        "plot": str(args.plot) if args.plot else None,
    }
    if args.plot:
        _plot(result, positions.ravel(), orders)
    return result


def render(result: dict[str, Any]) -> str:
    rows = [
        (_TITLES[name], *(format(figures[key], style) for key, (_, style, _) in _FIGURES.items()))
        for name, figures in {**result["shuffles"], "ideal": result["ideal"]}.items()
    ]
    return "\n\n".join(
        [
            _heading(result),
            options.table([("", *(title for title, _, _ in _FIGURES.values())), *rows], right=range(1, 5)),
            options.table([(f"{title}:", about) for title, _, about in _FIGURES.values()]),
            *([f"The plot is in {result['plot']}."] if result["plot"] else []),
        ]
    )


def _heading(result: dict[str, Any]) -> str:
    return (
        f"{result['source']}: {result['rows']:,} rows in {options.counted(result['row_groups'], 'row group')}; "
        f"batches of {result['batch_size']:,}, a buffer of {result['buffer']:,}"
    )


def _plot(result: dict[str, Any], positions: "Numbers", orders: "dict[str, Numbers]") -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would look for a display.
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(12, 5.4), layout="constrained")
    panels, dots = figure.subplots(1, 3, sharex=True, sharey=True), slice(None, None, -(-len(positions) // _DOTS))
    for panel, colour, (name, rows) in zip(
        panels, ("tab:blue", "tab:orange", "tab:green"), orders.items(), strict=True
    ):
        panel.scatter(positions[dots], rows[dots], s=2, c=colour, linewidths=0, rasterized=True)
        panel.set(
            title=_TITLES[name], xlabel="position in the epoch", xlim=(0, result["rows"]), ylim=(0, result["rows"])
        )
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.yaxis.set_major_formatter(EngFormatter(sep=""))
        lines = [
            (title, format(result["shuffles"][name][key], style), f"(ideal {result['ideal'][key]:{style}})")
            for key, (title, style, _) in _FIGURES.items()
        ]
        panel.text(0, -0.17, options.table(lines, right=(1,)), transform=panel.transAxes, va="top", family="monospace")
    panels[0].set_ylabel("source row")
    figure.suptitle(_heading(result).replace("$", r"\$"), wrap=True)  # Dollars in a path are no formula.
    figure.savefig(result["plot"], dpi=120)
