"""What a release stored, and the programs that stored it. They use public names only, so any release can run them.

To record a release, run this module in a checkout of it, with this folder copied in:

    python -m tests.compatibility.cases ARCHIVE.zip
"""

import datetime as dt
import gzip
import hashlib
import json
import os
import sys
import tempfile
import warnings
import zipfile
from contextlib import chdir, contextmanager
from decimal import Decimal
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fsspec
import numpy as np
import pyarrow as pa

import gpu_shuffle as gs
from tests.support import data

ROWS = 120
DATA = "/proc/self/cwd/data"  # A file's path is part of its cache key, and this one is the same in any folder.
REMOTE = "memory://released/part-0.parquet"
WRITTEN = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)


class Bytes:
    """A tokenizer whose fingerprint, unlike a function's, does not depend on Python's byte code."""

    fingerprint = "bytes"

    def __call__(self, text):
        return list(text.encode())


def _mixed(**options):
    return lambda: (f"{DATA}/mixed", options)


def _csv(name="sales.csv", columns=None, **options):
    return lambda: (gs.Csv(f"{DATA}/{name}", **options), {"columns": columns})


_TYPED = {
    "floats": "decimal",
    "integers": gs.Column("decimal", dtype="int64"),
    "unsigned": gs.Column("decimal", dtype="uint64"),
    "coded": gs.Category("decimal", vocabulary=np.arange(9)),
    "spark": "spark",
    "sparse": gs.Ragged("spark"),
    "text": gs.Column("text", fill="it's"),
    "bytes": gs.Column("bytes", fill=b"\xff"),
    "nothing": gs.Category("nothing", buckets=3),
    "cast twice": gs.Stack([gs.Column("point.x", dtype="int8"), gs.Column("flag", fill=True)], dtype="float16"),
    "tokens": gs.Padded("text", tokenizer=Bytes(), max_length=3),
    **{name: name for name in ("tensor", "grid", "zoned", "day", "clock", "span", "half", "words", "year")},
}
_TYPES = {"zip": "int32", "day": "%d.%m.%Y", "price": pa.decimal128(5, 1), "note": "string"}

CACHES = {
    "every spec": _mixed(columns=data.mixed_columns()),
    "a warning": _mixed(columns=["gappy"]),
    "every type": lambda: (f"{DATA}/typed", {"columns": _TYPED}),
    "remote": lambda: (REMOTE, {"columns": ["key"]}),
    "filtered": lambda: (gs.Parquet(f"{DATA}/mixed", filters=[("small", ">", 0)]), {"columns": ["key", "_row"]}),
    "split": lambda: (gs.split(f"{DATA}/mixed", [0.7, 0.3], seed=5)[1], {"columns": ["key"]}),
    "csv": _csv(columns=["zip", "price", "note"]),
    "csv with options": _csv(
        delimiter=";", encoding="utf-8", types=_TYPES, nulls=["-"], decimal=",", quoting=True, names=list(_TYPES)
    ),
    "compressed csv": _csv("sales.csv.gz", ["price", "note"]),
    "utf-16 csv": _csv("wide.csv"),
    "text": lambda: (gs.Text({"a": f"{DATA}/poem.txt", "b": f"{DATA}/poem.latin.txt"}, encoding="latin1"), {}),
    "marked text": lambda: (f"{DATA}/poem.txt", {}),
    "windows": lambda: (gs.Windows(f"{DATA}/poem.txt", "text", 8, tokenizer=Bytes(), separator=10), {}),
    "windows of ids": lambda: (gs.Windows(f"{DATA}/mixed", "tokens", 5), {}),
}
"""Each gives a source and a loader's other arguments."""

ORDERS = {
    "shuffle": gs.Shuffle(),
    "sequential": gs.Sequential(),
    "lanes": gs.Lanes(),
    "stratified": gs.Stratified("word"),
    "balanced": gs.Stratified("flag", shares="balanced", num_samples=90),
    "few shares": gs.Stratified("flag", shares={True: 1, False: 2.5}),
    "many shares": gs.Stratified("small", shares={label: label + 4 for label in range(-3, 4)}),
    "changing shares": gs.Stratified("flag", shares=lambda epoch: {True: 1, False: 1 + epoch}),
    "weighted": gs.Weighted("key"),
    "no replacement": gs.Weighted("key", num_samples=80, replacement=False),
    "by length": gs.ByLength("padded", pool=3),
    "by tokens": gs.ByLength(["padded", "ragged"], max_tokens=30),
    "custom": gs.Custom(lambda rows, epoch, rng: np.argsort(rows["wide"] + epoch), columns=["wide"]),
}


def cached_batches(case, cache_dir, **settings):
    """A hash of one epoch's batches, and the warnings that came with them."""
    source, options = CACHES[case]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with gs.Loader(source, 32, cache_dir=cache_dir, **options, **settings) as loader:
            loader.set_epoch(0)
            batches = repr(data.exact(list(loader)))
    return [hashlib.sha256(batches.encode()).hexdigest(), *(str(warning.message) for warning in caught)]


def ordered_loader(order, **settings):
    columns = {"key": "key", "padded": gs.Padded("tokens"), "ragged": gs.Ragged("tokens")}
    options = {"order": ORDERS[order], "seed": 2**63 + 7, "rank": 1, "world_size": 2}
    return gs.Loader(f"{DATA}/mixed", 8, columns=columns, **options, **settings)


def states_and_rows(order, **settings):
    """The states in the middle and at the end of an epoch, and the batches after each."""
    with ordered_loader(order, **settings) as loader:
        loader.set_epoch(3)
        running = iter(loader)
        list(islice(running, 2))
        middle, rest = loader.state_dict(), data.batches(running)
        return [[middle, rest], [loader.state_dict(), data.batches(loader)]]


@contextmanager
def as_recorded(folder):
    """Within it the files under `folder`/data have the paths, times and inodes that they were recorded with."""
    stat, memory = os.stat, fsspec.filesystem("memory")

    def recorded_stat(path, **options):
        found = stat(path, **options)
        if not str(path).startswith(DATA):
            return found
        fields = {name: getattr(found, name) for name in dir(found) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_mtime_ns": int(WRITTEN.timestamp()) * 10**9, "st_ino": 42})

    memory.pipe(REMOTE, Path(folder, "data/mixed/part-0.parquet").read_bytes())
    stored = memory.store[REMOTE.removeprefix("memory:/")]
    stored.created = stored.modified = WRITTEN
    try:
        with chdir(folder), mock.patch("os.stat", recorded_stat):
            yield
    finally:
        memory.rm(REMOTE)


def _write_data(folder):
    keys = np.arange(ROWS)
    data.write(folder / "mixed", data.mixed_table(ROWS), files=2, row_group_size=40)
    vector = pa.struct(
        {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    )
    typed = {
        "decimal": pa.array(map(Decimal, range(ROWS)), pa.decimal128(9, 2)),
        "spark": pa.array([{"type": 0, "size": 3, "indices": [i % 3], "values": [i]} for i in range(ROWS)], vector),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4 * ROWS, dtype=np.int16).reshape(-1, 2, 2)),
        "grid": [[[i, 1], [2, 3]] for i in range(ROWS)],
        "text": pa.array([f"t{i}" for i in keys], mask=keys % 7 == 0),
        "bytes": pa.array([bytes([i]) for i in keys], mask=keys % 5 == 0),
        "words": [["a"] * (i % 3) for i in keys],
        "nothing": pa.nulls(ROWS),
        "point": [{"x": i} for i in range(ROWS)],
        "flag": pa.array(keys % 2 == 0, mask=keys % 3 == 0),
        "zoned": pa.array(keys, pa.timestamp("ns", "Europe/Paris")),
        "day": pa.array(range(ROWS), pa.date32()),
        "clock": pa.array(range(ROWS), pa.time32("ms")),
        "span": pa.array(keys, pa.duration("s")),
        "half": keys.astype(np.float16),
    }
    data.write(folder / "typed" / "year=2024", typed)
    sales = "zip;day;price;note\n" + "".join(f'0{i};{1 + i % 28:02}.01.2024;{i},5;"a;\né"\n\n' for i in keys)
    (folder / "sales.csv").write_bytes(sales.encode("utf-8-sig"))
    (folder / "sales.csv.gz").write_bytes(gzip.compress(f"Sales\n\n{sales}".encode()))
    (folder / "wide.csv").write_bytes(("x, y\r\n" + "".join(f"{i}, é\r\n" for i in keys)).encode("utf-16"))
    poem = "".join(f"line {i} é\n" for i in keys)
    (folder / "poem.txt").write_bytes(poem.encode("utf-8-sig"))
    (folder / "poem.latin.txt").write_bytes(poem.replace("\n", "\r").encode("latin1"))


def _record(archive):
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
        folder = Path(name)
        _write_data(folder / "data")
        with as_recorded(folder):
            caches = {case: cached_batches(case, folder / "caches" / case, device="cpu") for case in CACHES}
            orders = {order: states_and_rows(order, device="cpu") for order in ORDERS}
        (folder / "results.json").write_text(json.dumps({"caches": caches, "orders": orders}))
        for path in sorted(folder.rglob("*")):
            if path.is_file() and path.suffix not in (".lock", ".alias"):
                packed.write(path, path.relative_to(folder))


if __name__ == "__main__":
    _record(sys.argv[1])
