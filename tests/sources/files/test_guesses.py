"""Formats and patterns are guessed. On random folders the result is the right rows or an error, never other rows."""

import csv
import glob
import itertools
import random
import re
from pathlib import Path

import pandas as pd
import pytest

from gpu_shuffle.sources.files.listing import list_files
from tests.sources.files.support import keys

NAMES = ["a", "b", "ab", "a1", "a2", "a10", "a[1]", "[ab]", "a*", "a?", "a b", "é", "a.b", "a@b", "a%20b", "[", "a]"]
STRAYS = ["README.md", "readme.txt", "LICENSE", "schema.pbtxt", "_SUCCESS", ".a.crc", "dataset_info.json", "_t/a.csv"]


def seeds(quick, total):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total))]


def with_pandas(path, kind, rows):
    frame = pd.DataFrame({"key": rows, "word": "w"})
    with path.open("wb") as stream:
        frame.to_parquet(stream) if kind == "parquet" else frame.to_csv(stream, index=False)


def with_polars(path, kind, rows):
    frame = pytest.importorskip("polars").DataFrame({"key": rows, "word": "w"})
    with path.open("wb") as stream:
        getattr(frame, f"write_{kind}")(stream)


def with_duckdb(path, kind, rows):
    with pytest.importorskip("duckdb").connect(config={"threads": 1}) as database:
        database.sql(f"COPY (SELECT unnest({rows})::BIGINT AS key, 'w' AS word) TO '{path}' (FORMAT {kind})")


def with_csv(path, kind, rows):
    if kind == "parquet":
        return with_pandas(path, kind, rows)
    with path.open("w", newline="") as stream:
        return csv.writer(stream).writerows([("key", "word"), *((row, "w") for row in rows)])


def natural(path):
    return [(re.sub(r"\d+", lambda run: f"\0{int(run[0]):09}", step), step) for step in Path(path).parts]


def random_paths(rng, count):
    """None is the folder of another."""
    return {Path(*rng.choices(NAMES, k=rng.randint(0, 2)), rng.choice(NAMES) + ".x") for _ in range(count)}


def add_strays(rng, root, folders):
    for name in rng.sample(STRAYS, 3):
        (path := root / rng.choice(folders) / name).parent.mkdir(exist_ok=True)
        path.write_text("key\n-1\n")


@pytest.mark.parametrize("seed", seeds(8, 60))
def test_a_format_is_guessed_rightly_or_refused(tmp_path, seed):
    rng, numbers, written = random.Random(seed), itertools.count(), {}
    usual, kinds = rng.choice(["parquet", "csv"]), set()
    for stem in sorted(random_paths(rng, 4)):
        kind = named = usual
        if rng.random() < 0.12:
            kind, named = rng.choice([("csv", "csv"), ("parquet", "parquet"), ("csv", "parquet"), ("parquet", "csv")])
        kinds |= {kind, named}
        suffix = rng.choice([".csv"] if named == "csv" else [".parquet", ".pq", ".snappy.parquet", ".parq"])
        path = tmp_path / stem.with_suffix(rng.choice([str.lower, str.upper, str.title])(suffix))
        path.parent.mkdir(parents=True, exist_ok=True)
        written[path] = [next(numbers) for _ in range(rng.randint(2, 4))]
        rng.choice([with_pandas, with_polars, with_duckdb, with_csv])(path, kind, written[path])
    add_strays(rng, tmp_path, [path.parent for path in written])
    ordered = sorted(written, key=natural)
    for given in (tmp_path, tmp_path / "*", tmp_path / "**", ordered):
        try:
            assert keys(given) == [key for path in ordered for key in written[path]]
        except ValueError as error:
            if len(kinds) == 1 or not re.search("different kinds|is (not )?a Parquet file", str(error)):
                raise


def random_pattern(rng, path):
    """One that matches `path`."""
    steps = []
    for step in path.parts:
        at = rng.randrange(len(step))
        head, tail = glob.escape(step[:at]), glob.escape(step[at + 1 :])
        steps.append(rng.choice(["*", glob.escape(step), f"{head}*", f"{head}?{tail}", f"{head}[!z]{tail}"]))
    return "/".join(["**", steps[-1]] if rng.random() < 0.2 else steps)


@pytest.mark.parametrize("seed", seeds(6, 40))
@pytest.mark.parametrize("storage", ["relative", "absolute", "fsspec"])
def test_a_pattern_matches_what_pythons_glob_does(tmp_path, monkeypatch, seed, storage):
    rng = random.Random(seed)
    root, paths = tmp_path / ("w[1]" if storage == "relative" else "w"), sorted(random_paths(rng, 12))
    for folder, path in itertools.product([root, tmp_path / "w1"], paths):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("1\n")
    add_strays(rng, root, [path.parent for path in paths])
    monkeypatch.chdir(root)
    prefix, listed = {"relative": "", "absolute": f"{root}/", "fsspec": f"local://{root}/"}[storage], 0
    for path in paths:
        for pattern in (str(path), random_pattern(rng, path)):
            # A path that exists is no pattern.
            matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)
            expected = [one for one in paths if any(one.is_relative_to(match) for match in matches)]
            try:
                found = [file.name.removeprefix("file://") for file, _ in list_files([prefix + pattern])]
            except ValueError as error:
                if "both a folder's name and a pattern" not in str(error):
                    raise
                continue
            assert found == [str(root / one) for one in sorted(expected, key=natural)], pattern
            listed += 1
    assert listed > len(paths)
