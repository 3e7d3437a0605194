"""Arguments and layout that several commands share."""

import argparse
from collections.abc import Container, Sequence


def count(text: str) -> int:
    """An argument of at least 1, which may be written as 25,000 or 25_000."""
    digits = text.replace(",", "").replace("_", "")
    if not (digits.isdecimal() and int(digits) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(digits)


def add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a Parquet or CSV file, a folder, a glob or a URL")


def add_batch_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch-size", type=count, default=1024, metavar="N", help="default: %(default)s")


def add_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--columns", nargs="+", metavar="NAME", help="only these columns (default: all)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if one works)")


def table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Aligned text. The columns numbered in `right` hold figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([f"{cell:{'>' if i in right else '<'}{widths[i]}}" for i, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
