"""Counts in `cache_dir` from a release that misread the file are not trusted; the others are."""

import pickle

import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.text import columns, counting, csv, lines
from tests.sources.text.reading import save, values


def store(monkeypatch, source, cache_dir, delimiter, names, rows, start, blanks=False, quoting=True):
    """Writes the counts that release 5278005 made of a file of text columns, and gives the scan's identity."""
    column = {"counts": {"word": rows}, "examples": {}, "words": [], "extremes": [], "has_nulls": False}
    found = {
        "file": [None, "utf-8", 0],
        "dialect": {"delimiter": delimiter, "quoting": quoting, "padded": False},
        "names": names,
        "unnamed": [],
        "tallies": [column | {"text_bytes": 30}] * len(names),
        "stretches": [[rows, start, (cache_dir / "data.csv").stat().st_size]],
        "rows": rows,
        "may_have_blanks": blanks,
        "irregular": 0,
    }
    with monkeypatch.context() as patch:
        patch.setattr(csv, "count_file", lambda *_: found)
        return source.open(cache_dir).identity


@pytest.mark.parametrize(
    ("contents", "options", "stored", "message"),
    [
        ("genres\nAction|Drama\nComedy|Romance\n", {}, ("|", ["Action", "Drama"], 1, 20), "could be the header"),
        ("genres\nA|B\n", {}, ("|", ["A", "B"], 0, 11), "could be the header"),
        ('tags\nx\ty\n"a\tb\n', {}, ("\t", ["x", "y"], 1, 9, False, False), "could be the header"),
        ("x,x,y\na,b,c\n", {"names": ["x", "x2", "y"]}, (",", ["x", "x2", "y"], 2, 0), "seems to be a header"),
        ("1::10\n2::11\n", {}, (",", ["1::10"], 1, 6), "'::'"),
        ("1::A|B\n2::C|D\n", {}, ("|", ["1::A", "B"], 1, 7), "'::'"),
        ('n\tx\n1\t"a\\"b"\n', {}, ("\t", ["n", "x"], 1, 4, False, False), "escape="),
        ("version https://git-lfs\noid\n", {"encoding": "latin1"}, (",", ["version https://git-lfs"], 1, 24), "LFS"),
    ],
)
def test_a_file_that_was_misread_is_refused_despite_its_counts(
    tmp_path, monkeypatch, contents, options, stored, message
):
    path = save(tmp_path, contents)
    store(monkeypatch, gs.Csv(path, **options), tmp_path, *stored)
    with pytest.raises(ValueError, match=message):
        open_source(gs.Csv(path, **options), tmp_path)


def test_a_pointer_that_was_read_as_text_is_refused_despite_its_counts(tmp_path, monkeypatch):
    path = save(tmp_path, "version https://git-lfs\noid\n")
    with monkeypatch.context() as patch:
        patch.setattr(lines.TextFile, "examine", lambda file, encoding: lines.TextFile(file, None, encoding))
        assert open_source(gs.Text(path, encoding="latin1"), tmp_path).num_rows == 2
    with pytest.raises(ValueError, match="LFS"):
        open_source(gs.Text(path, encoding="latin1"), tmp_path)


def test_counts_with_a_name_twice_are_made_again(tmp_path, monkeypatch):
    path = save(tmp_path, "x,x\na,b\n")
    store(monkeypatch, gs.Csv(path), tmp_path, ",", ["x", "x"], 1, 4)
    assert values(path, cache_dir=tmp_path) == {"x": ["a"], "x.1": ["b"]}


def test_rows_that_were_cached_without_their_nulls_are_not_found(tmp_path, monkeypatch):
    path = save(tmp_path, "x\na\n\nb\n")
    before = store(monkeypatch, gs.Csv(path, nulls=[""]), tmp_path, ",", ["x"], 2, 2, blanks=True)
    assert values(gs.Csv(path, nulls=[""]), cache_dir=tmp_path) == {"x": ["a", None, "b"]}
    assert open_source(gs.Csv(path, nulls=[""]), tmp_path).identity != before


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        ("x\n1\n", {}),
        ("x\n\n1\n", {"nulls": [""]}),
        ("\n1\n", {"nulls": [""], "names": ["x"]}),
        ('x\ty\n"a\t1\n', {}),
        ('"x","y"\n1,2,\n', {}),
        ('1::"a\\""\n', {"names": ["x", "y"], "delimiter": "::", "escape": "\\"}),
        ('x,y\n31.01.2024,"1,300.25"\n', {}),
    ],
)
def test_right_counts_and_spellings_are_found_once(tmp_path, monkeypatch, contents, options):
    path = save(tmp_path, contents)
    first = values(gs.Csv(path, **options), cache_dir=tmp_path)
    monkeypatch.delattr(csv, "count_file")
    monkeypatch.delattr(columns, "fitting")
    assert values(gs.Csv(path, **options), cache_dir=tmp_path) == first


def test_the_counts_of_a_plain_file_are_trusted_without_reading_it(tmp_path, monkeypatch):
    path = save(tmp_path, ",x,y\r\n0,1,2\r\n")
    open_source(path, tmp_path)
    monkeypatch.delattr(counting, "find_header")
    assert open_source(path, tmp_path).num_rows == 1


def test_a_fragment_that_left_before_a_spelling_was_found_finds_it_too(tmp_path):
    (fragment,) = pickle.loads(pickle.dumps(open_source(save(tmp_path, 'x\n1.300\n"2,5"\n')).fragments))
    assert next(fragment.read({"x": pa.float64()}))["x"].to_pylist() == [1300.0, 2.5]
