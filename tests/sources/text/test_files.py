"""What Csv and Text share: compression, bare paths, remote files, changes, and the kept counts."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import subprocess
import sys
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.text import base, counting, csv
from tests.sources.text.reading import save, values

CONTENTS = ("x\n" + "".join(f"{i}\n" for i in range(5000))).encode()
RIGHT = {"csv": {"x": list(range(5000))}, "txt": {"text": CONTENTS.decode().split()}}


def zipped(contents, names=("data", "__MACOSX/._data")):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, contents)
    return packed.getvalue()


COMPRESS = {
    "gz": lambda contents: gzip.compress(contents[:99]) + gzip.compress(contents[99:]),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda contents: pa.compress(contents, "zstd", asbytes=True),
    "lz4": lambda contents: pa.compress(contents, "lz4", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("kind", RIGHT)
@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_files_are_read_and_cut_ones_refused(tmp_path, kind, suffix):
    packed = COMPRESS[suffix](CONTENTS)
    assert values(save(tmp_path, packed, f"a.{kind}.{suffix}")) == RIGHT[kind]
    with pytest.raises(OSError, match=r"cut\..* is damaged or cut short"):
        values(save(tmp_path, packed[:-30], f"cut.{kind}.{suffix}"))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (zipped(b"x", ["[Content_Types].xml", "xl/workbook.xml"]), "Excel"),
        (zipped(b"x", ["a.csv", "b.csv"]), "archive of 2 files"),
        (b"PAR1\x15\x04", "Parquet file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
@pytest.mark.parametrize("encoding", [None, "latin1", "utf-16-le"])
@pytest.mark.parametrize("kind", [gs.Csv, gs.Text])
def test_files_that_are_not_text_are_named_in_any_encoding(tmp_path, contents, message, encoding, kind):
    with pytest.raises(ValueError, match=message):
        values(kind(save(tmp_path, contents), encoding=encoding))


@pytest.mark.parametrize(
    ("record", "offset", "message"),
    [(b"PK\1\2", 8, "encrypted.*Unpack it"), (b"PK\1\2", 10, "method.*Unpack it"), (b"PK\5\6", 18, "is damaged")],
)
def test_a_zip_that_python_cannot_open_is_named(tmp_path, record, offset, message):
    packed = bytearray(zipped(CONTENTS, ["data"]))
    packed[packed.rindex(record) + offset] |= 1
    with pytest.raises((ValueError, OSError), match=f"data.csv .*{message}"):
        values(save(tmp_path, bytes(packed)))


def test_utf_16_with_no_mark_is_not_read_as_a_narrow_encoding(tmp_path):
    with pytest.raises(ValueError, match='encoding="utf-16-le"'):
        values(gs.Text(save(tmp_path, "abc\n".encode("utf-16-le")), encoding="latin1"))


def test_bare_paths_choose_their_source(tmp_path):
    folder = tmp_path / "in [1]"
    paths = [save(folder, "x\n1\n", "a.CSV"), save(folder, gzip.compress(b"x\n2\n"), "b.tsv.gz")]
    save(folder, "", "_SUCCESS")
    for source in (folder, paths, tmp_path / "*" / "*"):
        assert values(source) == {"x": [1, 2]}
    pq.write_table(pa.table({"x": [3]}), folder / "c.parquet")
    with pytest.raises(ValueError, match=r"a.CSV and .*c.parquet are files of different kinds.*glob"):
        values(folder)


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.csv.zst", "a.txt.zip"])
def test_remote_files_are_read(tmp_path, name):
    kind, *suffix = name.split(".")[1:]
    url = f"memory://{tmp_path.name}/{name}"
    fsspec.filesystem("memory").pipe(url, COMPRESS[suffix[0]](CONTENTS) if suffix else CONTENTS)
    try:
        assert values(url) == values(url.rpartition("/")[0]) == RIGHT[kind]
    finally:
        fsspec.filesystem("memory").rm(url)


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.csv.gz"])
def test_a_file_that_changes_after_opening_is_an_error(tmp_path, name):
    pack = gzip.compress if name.endswith("gz") else bytes
    scan = open_source(save(tmp_path, pack(CONTENTS), name))
    save(tmp_path, pack(CONTENTS + b"1\n"), name)
    with pytest.raises(OSError, match="was changed after the loader was made"):
        list(scan.read(scan.names[0]))


def test_a_large_csv_is_cut_into_fragments_that_travel(tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "COUNT_BYTES", 1000)
    monkeypatch.setattr(counting, "_FRAGMENT_BYTES", 5000)
    parts = pickle.loads(pickle.dumps(open_source(save(tmp_path, CONTENTS)).fragments))
    assert len(parts) == 5
    found = [value for part in parts for piece in part.read({"x": pa.int64()}) for value in piece["x"].to_pylist()]
    assert found == RIGHT["csv"]["x"]


@pytest.fixture
def passes(monkeypatch):
    made = []
    monkeypatch.setattr(csv, "count_file", lambda *given: made.append(given) or counting.count_file(*given))
    return made


def test_counts_are_kept_until_the_file_or_an_option_changes(tmp_path, passes):
    path, cache = save(tmp_path, "x\n1\n"), tmp_path
    assert values(path, cache_dir=cache) == values(path, cache_dir=cache) == {"x": [1]}
    assert len(passes) == 1
    assert values(gs.Csv(path, nulls=["1"]), cache_dir=cache) == {"x": [None]}
    assert values(gs.Csv(path, types={"x": str}), cache_dir=cache) == {"x": ["1"]}
    assert values(save(tmp_path, "x\n1\n0.5\n"), cache_dir=cache) == {"x": [1, 0.5]}


def test_a_source_that_is_opened_twice_makes_one_pass(tmp_path, passes):
    source = gs.Csv(save(tmp_path, "x\n1\n"))
    assert values(source) == values(source)
    assert len(passes) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "[]",
        lambda text: text.replace("5000", "4999"),
        lambda text: text.replace('"version": 1', '"version": 2'),
    ],
)
def test_damaged_counts_are_made_again(tmp_path, passes, damage):
    path = save(tmp_path, CONTENTS)
    open_source(path, tmp_path)
    (kept,) = tmp_path.glob("*.json")
    kept.write_text(damage(kept.read_text()))
    assert values(path, cache_dir=tmp_path) == values(path, cache_dir=tmp_path) == RIGHT["csv"]
    assert len(passes) == 2


def test_kept_counts_have_the_layout_of_their_version(tmp_path):
    path = save(tmp_path, "x\n1\nNA\n")
    open_source(path, tmp_path)
    stored = json.loads(next(tmp_path.glob("*.json")).read_text())
    column = {"counts": {"integer": 1}, "examples": {"integer": f"line 2 of {path} has '1'"}, "words": []}
    assert (stored["version"], base.VERSION) == (1, 1)
    assert stored["found"] == [
        {
            "file": [None, "utf-8", 0],
            "dialect": {"delimiter": ",", "quoting": True, "padded": False},
            "names": ["x"],
            "unnamed": [],
            "tallies": [column | {"extremes": [1, 1], "has_nulls": True, "text_bytes": 19}],
            "stretches": [[2, 2, 7]],
            "rows": 2,
            "may_have_blanks": False,
            "irregular": 0,
        }
    ]


STOPS_EARLY = """
import os, signal, sys, threading
import gpu_shuffle as gs
from gpu_shuffle.sources.text import counting

if sys.argv[2] == "interrupt":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have started the tests with it ignored.
    count_kinds = counting.count_kinds
    once = threading.Lock()
    def interrupting(*given):
        if once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        return count_kinds(*given)
    counting.count_kinds = interrupting
try:
    dataset = gs.ShufflingDataset(sys.argv[1], 1, 1, 10, 0, device="cpu")
except KeyboardInterrupt:
    sys.exit("interrupted")
dataset.set_epoch(0)
if sys.argv[2] == "break":
    for batch in dataset:
        break
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["exit", "break", "interrupt"])
def test_a_process_that_stops_early_ends_cleanly(tmp_path, how):
    path = save(tmp_path, pa.compress(b"x,y\n" + b"1,some text\n" * 2_000_000, "zstd", asbytes=True), "a.csv.zst")
    done = subprocess.run(
        [sys.executable, "-c", STOPS_EARLY, path, how], capture_output=True, text=True, timeout=120, check=False
    )
    assert (done.returncode, done.stderr) == ((1, "interrupted\n") if how == "interrupt" else (0, ""))


@pytest.mark.parametrize("bare", [False, True])
def test_a_split_is_counted_once_for_all_runs_that_share_a_cache(tmp_path, passes, bare):
    folder, parts = save(tmp_path / "rows", CONTENTS).parent, []
    for _ in range(2):
        halves = gs.split(folder if bare else gs.Csv(folder), [0.5, 0.5])
        parts.append([values(part, cache_dir=tmp_path)["x"] for part in (*halves, *gs.split(halves[0], [0.5, 0.5]))])
    assert (len(passes), parts[0]) == (1, parts[1])
    assert parts[0][:2] == [values(part)["x"] for part in gs.split(pa.table(RIGHT["csv"]), [0.5, 0.5])]


def test_parts_of_a_file_that_grew_in_between_would_overlap_and_are_refused(tmp_path):
    train, test = gs.split(save(tmp_path, CONTENTS), [0.5, 0.5])
    values(train)
    save(tmp_path, CONTENTS + b"1\n")
    with pytest.raises(OSError, match="was changed after a part of its split was opened"):
        values(test)
