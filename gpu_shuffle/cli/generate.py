"""Write one of the benchmark workloads as Parquet."""

import argparse
from pathlib import Path
from typing import Any

from gpu_shuffle.cli import options

# ruff: noqa: PLC0415 - Libraries load only when the command runs.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from gpu_shuffle.cli.workloads import FILES, WORKLOADS

    parser.add_argument("workload", choices=WORKLOADS, metavar="WORKLOAD", help="one of those below")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--rows", type=options.count, metavar="N", help="default: as below")
    parser.add_argument("--files", type=options.count, default=FILES, metavar="N", help="default: %(default)s")
    listed = [(f"  {name}", f"{workload.rows:,} rows", workload.about) for name, workload in WORKLOADS.items()]
    parser.epilog = f"workloads, each with a column `key` that counts from 0:\n{options.table(listed, right=(1,))}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


def run(args: argparse.Namespace) -> dict[str, Any]:
    import pyarrow.parquet as pq

    from gpu_shuffle.cli.workloads import generate

    # Files already there would be overwritten, or else be read as part of the workload.
    if args.folder.exists() and (not args.folder.is_dir() or any(args.folder.iterdir())):
        raise FileExistsError(f"{args.folder} exists and is not an empty folder. Name a new one, or empty it.")
    paths = generate(args.workload, args.folder, args.rows, args.files)
    return {
        "workload": args.workload,
        "folder": str(args.folder),
        "rows": sum(pq.read_metadata(path).num_rows for path in paths),
        "files": [str(path) for path in paths],
        "bytes": sum(path.stat().st_size for path in paths),
    }


def render(result: dict[str, Any]) -> str:
    from gpu_shuffle.common.checks import readable_bytes

    return (
        f"Wrote {options.counted(result['rows'], 'row')} of {result['workload']} to {result['folder']}: "
        f"{options.counted(len(result['files']), 'file')}, {readable_bytes(result['bytes'])}."
    )
