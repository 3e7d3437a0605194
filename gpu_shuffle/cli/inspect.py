"""Show a source's columns, its packed size and engine, and the code that loads it."""

import argparse
import math
from typing import TYPE_CHECKING, Any

from gpu_shuffle.cli import options

if TYPE_CHECKING:
    import pyarrow as pa

    from gpu_shuffle.cli.profiles import Profile

# ruff: noqa: PLC0415 - Libraries load only when the command runs.

MAX_ROWS = 10_000_000
_TYPE_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    options.add_loading(parser)
    options.add_batch_size(parser)
    about = f"stop reading after about this many rows (default: {MAX_ROWS:,})"
    parser.add_argument("--max-rows", type=options.count, default=MAX_ROWS, metavar="N", help=about)


def run(args: argparse.Namespace) -> dict[str, Any]:
    from gpu_shuffle.backends.choice import Device
    from gpu_shuffle.cli.profiles import profile
    from gpu_shuffle.cli.suggestions import loader_code, suggest
    from gpu_shuffle.columns.batches import BatchColumns
    from gpu_shuffle.engines.choice import choose_engine
    from gpu_shuffle.sources.files.urls import public
    from gpu_shuffle.sources.opening import open_source
    from gpu_shuffle.storage.loading import Load

    device, scan = Device.choose(args.device), open_source(args.paths)
    profiles, rows_read = profile(scan, args.columns, args.max_rows)
    suggestions = suggest(scan, profiles, rows_read)
    columns = BatchColumns({name: spec for name, spec, _, _ in suggestions if spec}, scan)
    load = Load(scan, columns.rows, device.open(1))
    engine, reason = choose_engine(load)
    return {
        "source": scan.description,
        "rows": scan.num_rows,
        "rows_read": rows_read,
        "files": len({fragment.where for fragment in scan.fragments}),
        "row_groups": len(scan.fragments),
        "columns": [_figures(found) for found in profiles],
        "decoded_bytes": round(sum(map(scan.row_bytes, load.encoder.types)) * scan.num_rows),
        "packed_bytes": load.packed_bytes,
        "device": load.backend.device,
        "engine": type(engine).__name__,
        "engine_reason": reason,
        "code": loader_code([public(path) for path in args.paths], suggestions, args.batch_size),
    }


def render(result: dict[str, Any]) -> str:
    from gpu_shuffle.common.checks import readable_bytes

    rows, packed = result["rows"], result["packed_bytes"]
    table = [("column", "type", "nulls", "min", "max", ""), *map(_cells, result["columns"])]
    partly = f"\nThe figures are of the first {result['rows_read']:,} rows; --max-rows reads more."
    return "\n\n".join(
        [
            f"{result['source']}: {options.counted(rows, 'row')}, {options.counted(result['files'], 'file')}, "
            f"{options.counted(result['row_groups'], 'row group')}",
            options.table(table, right=(2, 3, 4)) + (partly if result["rows_read"] < rows else ""),
            f"Packed: about {readable_bytes(packed)}, or {readable_bytes(packed / rows)} a row "
            f"({readable_bytes(result['decoded_bytes'])} decoded).\n"
            f"Engine: {result['engine']} on {result['device']}, because {result['engine_reason']}.",
            result["code"],
        ]
    )


def _figures(found: "Profile") -> dict[str, Any]:
    low, high = (None, None) if found.ends is None else _json_values(found.ends)
    return {
        "name": found.name,
        "type": None if found.type is None else str(found.type).replace("large_", "").replace("item: ", ""),
        "nulls": found.nulls,
        "null_items": found.inner_nulls,
        "nans": found.nans,
        "min": low,
        "max": high,
        "lengths": found.lengths[0] if found.lengths else None,
        "distinct": None if found.distinct is None else len(found.distinct),
        "problem": found.problem,
    }


def _json_values(numbers: "pa.Array") -> list[Any]:
    """Times, decimals and infinities are text, since JSON has none and Python's dates end in 9999."""
    import pyarrow as pa

    if pa.types.is_temporal(numbers.type) or pa.types.is_decimal(numbers.type):
        naive = numbers.cast(pa.timestamp(numbers.type.unit)) if pa.types.is_timestamp(numbers.type) else numbers
        return [text.removesuffix(".000000").removesuffix(".000") for text in naive.cast(pa.string()).to_pylist()]
    return [value if math.isfinite(value) else str(value) for value in numbers.to_pylist()]


def _cells(column: dict[str, Any]) -> tuple[str, ...]:
    if column["problem"]:
        return column["name"], "", "", "", "", "differs between files"
    type = column["type"] if len(column["type"]) <= _TYPE_WIDTH else column["type"][: _TYPE_WIDTH - 3] + "..."
    remarks = [
        f"{column[key]:,} {words}"
        for key, words in (("distinct", "distinct"), ("nans", "NaN"), ("null_items", "null items"))
        if column[key]
    ]
    if column["lengths"]:
        shortest, longest = column["lengths"]
        remarks.insert(0, f"length {longest:,}" if shortest == longest else f"lengths {shortest:,} to {longest:,}")
    low, high = (
        f"{end:.6g}" if isinstance(end, float) else "" if end is None else str(end)
        for end in (column["min"], column["max"])
    )
    return column["name"], type, f"{column['nulls']:,}", low, high, ", ".join(remarks)
