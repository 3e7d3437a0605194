"""What identifies packed rows in a cache, and what binding columns may read."""

import os
import subprocess
import sys

import fsspec
import pytest

import gpu_shuffle as gs
from gpu_shuffle.columns.batches import BatchColumns
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.parquet.row_groups import RowGroup
from tests.sources.parquet.files import put

COLUMNS = {"a": [1, 2, 3, 4], "b": [5, 6, 7, 8], "word": list("wxyz"), "lists": [[1, 2]] * 4}
PRINT_FINGERPRINT = """
import sys, gpu_shuffle as gs
from gpu_shuffle.columns.batches import BatchColumns
from gpu_shuffle.sources.opening import open_source
scan = open_source(gs.Parquet(sys.argv[1], filters=[("word", "in", {"w", "x", "y"})]))
specs = [gs.Stack(["a", "k", gs.Category("word", vocabulary=["x"])]), gs.Padded("lists"), gs.Column("word")]
print(scan.identity, BatchColumns(dict(enumerate(specs)), scan).rows.fingerprint())
"""


def test_specs_that_pack_other_values_have_other_fingerprints(tmp_path):
    scan, many = open_source(put(tmp_path / "a", COLUMNS)), list(range(5000))
    specs = [
        *(gs.Column("a", dtype=dtype, fill=fill) for dtype in (None, "float16", "bfloat16") for fill in (None, 0, 1)),
        *(gs.Column("b"), gs.Stack(["a", "b"]), gs.Stack(["b", "a"]), gs.Column("lists"), gs.Ragged("lists")),
        *(gs.Padded("lists", max_length=1), gs.Category("a", buckets=3), gs.Category("a", buckets=4)),
        *(gs.Category("word", vocabulary=items) for items in (["w", "x"], ["x", "w"], ["wx"])),
        *(gs.Category("a", vocabulary=items) for items in (many, [*many[:2500], -1, *many[2501:]])),
    ]
    assert len({BatchColumns({"x": spec}, scan).rows.fingerprint() for spec in specs}) == len(specs)


def test_other_rows_have_another_identity(tmp_path):
    path = put(tmp_path / "k=1/a", COLUMNS, compression="none")
    filtered = [gs.Parquet(path, filters=[("a", ">", bound)]) for bound in (1, 2)]
    sources = [
        path,
        tmp_path,
        [path, path],
        *filtered,
        *gs.split(path, [0.5, 0.5]),
        *gs.split(path, [0.5, 0.5], seed=1),
    ]
    identities, before = [open_source(source).identity for source in sources], path.stat()
    put(path, COLUMNS | {"a": [0, 2, 3, 4]}, compression="none")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert len({*identities, open_source(path).identity}) == len(sources) + 1


def test_fingerprints_are_equal_across_processes(tmp_path):
    put(tmp_path / "k=1/a", COLUMNS)
    command = [sys.executable, "-c", PRINT_FINGERPRINT, tmp_path]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second
    assert b"None" not in first


@pytest.mark.parametrize(("folder", "column", "width"), [("array_float", "fixed", 4), ("ml_vector", "features", 7)])
def test_remote_footers_give_a_matrix_its_width(shared, monkeypatch, folder, column, width):
    memory, url = fsspec.filesystem("memory"), f"memory://widths/{folder}"
    memory.put(str(shared / "spark" / folder), url, recursive=True)
    monkeypatch.setattr(RowGroup, "read_stored", None)
    try:
        encoder = BatchColumns({"x": gs.Column(column)}, open_source(gs.split(url, [0.5, 0.5])[0])).rows
    finally:
        memory.rm(url, recursive=True)
    assert encoder.guess.slots[0].shape == (width,)
