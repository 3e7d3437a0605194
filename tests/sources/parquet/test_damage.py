"""Files that are missing, cut short, changed, or whose footers are not true."""

import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.parquet import short_bounds
from tests.sources.parquet.files import patch_footer, put, read, varint


def test_a_missing_file_gets_the_nearest(tmp_path):
    put(tmp_path / "train.parquet", {"a": [1]})
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'train\.parquet'"):
        gs.Loader(tmp_path / "trian.parquet", 1)
    with pytest.raises(FileNotFoundError, match="matches no data files"):
        gs.Loader(tmp_path / "*.pq", 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda good: good[:-1], "truncated"),
        (lambda good: b"", "truncated"),
        (lambda good: b"a,b\n1,2\n" * 5, "not a Parquet file"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "is a Git LFS pointer"),
        (lambda good: good[:-4] + b"PARE", "encrypted"),
        (lambda good: good[:-8] + b"\xff\xff\xff\x7fPAR1", "footer claims 2,147,483,655 bytes"),
        (lambda good: b"PAR1\x15\x02\x19\xfc" + varint(999_999) + b"\x07\0\0\0PAR1", "footer cannot be read"),
    ],
)
def test_unsound_files_fail_in_the_constructor(tmp_path, damage, message):
    path = put(tmp_path / "a.parquet", {"a": [1]})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"a.parquet .*{message}"):
        gs.Loader(path, 1)


@pytest.mark.parametrize("change", [lambda path: path.unlink(), lambda path: put(path, {"a": [1, 2]})])
def test_a_file_that_changes_is_named(tmp_path, change):
    loader = gs.Loader(put(tmp_path / "a.parquet", {"a": [1]}), 1, device="cpu")
    change(tmp_path / "a.parquet")
    with pytest.raises(OSError, match=r"a.parquet was (removed|changed) after"):
        list(loader)


@pytest.mark.parametrize("claim", [2**62, 2**31 - 1, 1235, 1233])
def test_a_wrong_row_count_is_refused(tmp_path, claim):
    path = put(tmp_path / "a.parquet", {"a": np.zeros(1234, np.int8)})
    patch_footer(path, b"\x16" + varint(2 * 1234) + b"\x26", b"\x16" + varint(2 * claim) + b"\x26")
    with pytest.raises((ValueError, OSError), match=r"a.parquet .*(claims|gave)"):
        read(path)


@pytest.mark.parametrize("depth", [33, 100_000])
def test_nesting_past_the_limit_is_refused(tmp_path, depth):
    root, group, leaf = b"\x48\x01r\x15\x02\0", b"\x35\x02\x18\x01g\x15\x02\0", b"\x15\x02\x25\x02\x18\x01x\0"
    footer = b"\x15\x02\x19\xfc" + varint(depth + 2) + root + group * depth + leaf + b"\x16\0\x19\x0c\0"
    (tmp_path / "a").write_bytes(b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(ValueError, match="nested"):
        gs.Loader(tmp_path, 1)


def test_page_checksums_are_verified(tmp_path):
    path = put(tmp_path / "a", {"a": ["before"]}, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"before", b"behind", 1))
    with pytest.raises(ValueError, match="checksum"):
        read(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"\x25\x02\x18\x01a", b"\x25\x00\x18\x01a"), (b"\x1c\x15\x04\x19", b"\x1c\x15\x0a\x19")],
    ids=["repetition", "physical type"],
)
def test_footers_on_which_pyarrow_would_abort(tmp_path, old, new):
    path = put(tmp_path / "a.parquet", {"a": [1, None]}, store_schema=False)
    patch_footer(path, old, new)
    with pytest.raises(ValueError, match=r"a\.parquet is not a sound"):
        gs.Loader(path, 1)


@pytest.mark.parametrize("claim", [1002, 5000, -5])
def test_wrong_statistics_change_no_value(tmp_path, claim, engine):
    values = list(range(1000, 1010))
    path = put(tmp_path / "a", {"a": pa.array(values)}, row_group_size=5)
    patch_footer(path, np.int64(1000).tobytes(), np.int64(claim).tobytes())
    patch_footer(path, np.int64(1009).tobytes(), np.int64(1005).tobytes())
    assert read(path, engine=engine) == {"a": values}


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        (pa.array([1000, 1009]), np.int64(1000).tobytes(), np.int64(1009).tobytes()),
        (pa.array([1000, 1009], pa.int32()), np.int32(1000).tobytes(), np.int32(1009).tobytes()),
        (pa.array([1.5, 2.5]), np.float64(1.5).tobytes(), np.float64(2.5).tobytes()),
        (pa.array([[1000], [1009]]), np.int64(1000).tobytes(), np.int64(1009).tobytes()),
        (pa.array([b"abcde", b"vwxyz"], pa.binary(5)), b"abcde", b"vwxyz"),
        (pa.array([Decimal(1000), Decimal(1009)], pa.decimal128(6, 0)), b"\0\x03\xe8", b"\0\x03\xf1"),
    ],
    ids=["int64", "int32", "double", "list", "fixed binary", "decimal"],
)
@pytest.mark.parametrize("name", ["a", "long" * 40])
def test_a_bound_with_too_few_bytes_is_ignored(tmp_path, values, low, high, name):
    path = tmp_path / "a.parquet"
    for bound, kept in ((low, 2), (high, len(high) - 1), (low, 0)):
        expected = read(put(path, {"before": [5, 6], name: values, "after": [7, 8]}))
        patch_footer(path, varint(len(bound)) + bound, varint(kept) + bound[:kept])
        assert read(path) == expected
        scan = open_source(path)
        assert [scan.statistics(column).low for column in ("before", name, "after")] == [5, None, 7]


def test_a_filter_does_without_a_bound_that_has_too_few_bytes(tmp_path):
    path = put(tmp_path / "a.parquet", {"a": range(1000, 1010)}, row_group_size=5)
    patch_footer(path, b"\x08" + np.int64(1009).tobytes(), b"\x01\xf1")
    assert read(gs.Parquet(path, filters=[("a", ">", 1007)])) == {"a": [1008, 1009]}


def test_real_files_keep_their_statistics(shared):
    paths = list(shared.rglob("*.parquet"))
    assert len(paths) > 50
    for path in paths:
        contents = path.read_bytes()
        footer = contents[-8 - int.from_bytes(contents[-8:-4], "little") : -8]
        assert short_bounds.without_short_bounds(footer, pq.read_metadata(path)) is None, path


def test_ordinary_chunks_are_not_walked_field_by_field(tmp_path, monkeypatch):
    monkeypatch.setattr(short_bounds._Walk, "_statistics", None)
    columns = {"a": [1, 2], "b": ["x", "yz"], "c": [[1.5], []], "d": [True, False]}
    assert open_source(put(tmp_path / "a", columns)).num_rows == 2


MUTATE_FOOTERS = """
import random, sys
from pathlib import Path
from gpu_shuffle.sources.opening import open_source
path, rng, opened = Path(sys.argv[1]), random.Random(int(sys.argv[2])), 0
good = path.read_bytes()
start = len(good) - 8 - int.from_bytes(good[-8:-4], "little")
for _ in range(int(sys.argv[3])):
    footer = bytearray(good[start:-8])
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(footer))
        if rng.random() < 0.5 and 0 < footer[at] <= 8:  # Taken for a length.
            cut = rng.randint(1, footer[at])
            footer[at : at + 1 + cut] = [footer[at] - cut]
        else:
            footer[at] ^= 1 << rng.randrange(8)
    path.write_bytes(good[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    try:
        scan = open_source(path)
        for name in scan.names:
            scan.statistics(name), scan.row_bytes(name)
        opened += 1
    except (ValueError, OSError, TypeError):
        pass
print(opened)
"""


@pytest.mark.slow
def test_no_mutated_footer_aborts_the_process(tmp_path):
    columns = {
        "a": [1, 2],
        "b": ["x", "yz"],
        "c": [[1.5], []],
        "d": [True, False],
        "e": pa.array([b"ab"] * 2, pa.binary(2)),
    }
    path = put(tmp_path / "a.parquet", columns, store_schema=False)
    command = [sys.executable, "-c", MUTATE_FOOTERS, path, "0", "10000"]
    assert 1000 < int(subprocess.check_output(command, cwd=Path(__file__).parents[3])) < 9000
