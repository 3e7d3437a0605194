"""Random tables, written as common libraries do by default, come back as they were or not at all.

Warnings are errors here, so a reading that comes with one counts as refused.
"""

import bz2
import csv
import datetime as dt
import gzip
import lzma
import random

import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.sources.text.reading import save, values


def with_pandas(table, path):
    table.to_pandas(integer_object_nulls=True).to_csv(path)


def with_polars(table, path):
    pytest.importorskip("polars").from_arrow(table).write_csv(path)


def with_duckdb(table, path):
    pytest.importorskip("duckdb").from_arrow(table).write_csv(str(path))


def with_python(table, path):
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([table.column_names, *zip(*table.to_pydict().values(), strict=True)])


@pytest.fixture(params=[with_pandas, with_polars, with_duckdb, with_python], ids=lambda write: write.__name__)
def write(request):
    return request.param


WORDS = ["Action", "drama", "new york", "Zoë", "x", "Total", "# note", "sep="]
MARKS = ["|", ";", "\t", ",", ", ", "; ", "::", " ", '"', '""', "\\", '\\"', "\n", "\n\n", "\r\n", "'"]
NAMES = ["id", "genres", "full name", "a,b", "x;y", "p|q", "#n", 'say "hi"', "two\nlines", "2024 sales", "Größe"]


def joined(rng):
    """Every cell has the same marks, so that they could pass for delimiters."""
    mark, count = rng.choice(MARKS), rng.randint(2, 3)
    return lambda: mark.join(rng.choices(WORDS, k=count))


def ragged(rng):
    return lambda: "".join(rng.choices(WORDS + MARKS, k=rng.randint(0, 3))) + rng.choice(["", "a"])


def typed(rng):
    return rng.choice(
        [
            lambda: rng.randint(-(10 ** rng.randint(0, 18)), 10 ** rng.randint(0, 18)),
            lambda: rng.choice([1.234, 0.5, -1e-9, 1e300, float("inf"), rng.random()]),
            lambda: rng.random() < 0.5,
            lambda: dt.date(2024, 1, 1) + dt.timedelta(rng.randint(-30_000, 30_000)),
            lambda: dt.datetime(2024, 1, 1, 1) + dt.timedelta(microseconds=rng.randint(0, 10 ** rng.randint(0, 9))),
            lambda: f"0{rng.randint(0, 999)}",
        ]
    )


def random_table(rng, kinds, names=NAMES, gaps=0.0):
    width, rows = rng.choice([1, 1, 2, 3, 5]), rng.choice([1, 2, 3, 8, 30])
    makers = {name: rng.choice(kinds)(rng) for name in rng.sample(names, width)}
    return pa.table({k: [None if rng.random() < gaps else make() for _ in range(rows)] for k, make in makers.items()})


def comparable(cells):
    """A CSV has one spelling for a null and for empty text, and only other text shows that spaces are text."""
    blank = {None, ""} if any(cell is not None and str(cell).strip() for cell in cells) else set(cells)
    return [None if cell in blank else (type(cell), cell) for cell in cells]


def check(cases, fewest_read):
    """Each case is a source and its columns. Refusing them all would be no better than misreading one."""
    outcomes = []
    for source, right in cases:
        try:
            found = values(source)
        except (ValueError, UserWarning):
            outcomes.append(False)
        else:
            assert list(found) == list(right)
            assert list(map(comparable, found.values())) == list(map(comparable, right.values()))
            outcomes.append(True)
    assert sum(outcomes) >= fewest_read * len(outcomes)


def written(tmp_path, write, make, count=40):
    for seed in range(count):
        table = make(random.Random(f"{write.__name__} {seed}"))
        write(table, tmp_path / f"{seed}.csv")
        yield tmp_path / f"{seed}.csv", table.to_pydict()


def test_delimiters_in_cells(tmp_path, write):
    check(written(tmp_path, write, lambda rng: random_table(rng, [joined], list("abcde"))), 0.7)


def test_headers_with_awkward_names(tmp_path, write):
    check(written(tmp_path, write, lambda rng: random_table(rng, [ragged, typed])), 0.7)


def test_rows_that_look_like_titles_or_gaps(tmp_path, write):
    check(written(tmp_path, write, lambda rng: random_table(rng, [joined, ragged], list("abcde"), gaps=0.2)), 0.4)


def test_types(tmp_path, write):
    check(written(tmp_path, write, lambda rng: random_table(rng, [typed], list("abcde"), gaps=0.05)), 0.7)


def test_a_header_is_never_taken_for_a_row_nor_a_row_for_a_header(tmp_path, write):
    def cases():
        for path, right in written(tmp_path, write, lambda rng: random_table(rng, [typed], list("abcde")), 20):
            names = [name.upper() for name in right]
            yield gs.Csv(path, names=names), dict(zip(names, right.values(), strict=True))
            if write is not with_pandas:  # Its index would be a column.
                bare = save(tmp_path, path.read_bytes().partition(b"\n")[2], "bare.csv")
                yield gs.Csv(bare, names=list(right)), right

    check(cases(), 0 if write is with_pandas else 0.4)


def test_spellings(tmp_path, write):
    formats = ["%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%d-%B-%Y", "%m/%d/%y", "%y/%m/%d"]

    def cases():
        for seed in range(30):
            rng = random.Random(seed)
            rows, form = rng.choice([1, 2, 20]), rng.choice(formats)
            if seed % 2:
                right = [dt.date(1950, 1, 1) + dt.timedelta(rng.randint(0, 30_000)) for _ in range(rows)]
                cells = [day.strftime(form) for day in right]
            else:
                right = [rng.randint(1000, 10 ** rng.randint(4, 8)) + 0.25 for _ in range(rows)]
                marks = str.maketrans(",.", rng.choice([",.", ".,", " ,", "'."]))
                cells = [f"{number:,}".translate(marks) for number in right]
            write(pa.table({"x": cells}), tmp_path / f"{seed}.csv")
            yield tmp_path / f"{seed}.csv", {"x": right}

    check(cases(), 0.7)


def test_encodings_and_compressions(tmp_path, write):
    rng = random.Random(0)

    def cases():
        for path, right in written(tmp_path, write, lambda rng: random_table(rng, [joined], list("abcdé")), 30):
            encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "cp1252"])
            pack = rng.choice([bytes, gzip.compress, bz2.compress, lzma.compress])
            yield save(tmp_path, pack(path.read_bytes().decode().encode(encoding))), right

    check(cases(), 0.3)
