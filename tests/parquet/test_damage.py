"""Files that are missing, cut short, changed, or whose footers are not true."""

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.parquet.files import patch_footer, put, read, varint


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
