"""What Spark, pandas, Polars, DuckDB and others wrote, against the CSV answer key and Polars' own decoder."""

import csv
import datetime
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gpu_shuffle as gs
from tests.conftest import SHARED
from tests.support import data, oracle

FLIGHTS = [
    "spark/plain",
    "spark/empty_parts",
    "spark/hive",
    "spark/hive_null_escaped",
    "writers/duckdb.parquet",
    "writers/polars.parquet",
    "writers/pandas_default.parquet",
    "writers/pandas_categories_per_file",
    "writers/pandas_named_rangeindex.parquet",
    "writers/pandas_unnamed_index_categorical.parquet",
]
DERIVED = [
    "spark/array_float",
    "spark/decimal",
    "spark/ml_vector",
    "spark/timestamps_micros",
    "writers/duckdb.parquet",
    "writers/polars.parquet",
]
OWN_TESTS = {"column_chunk_key_value_metadata.parquet", "int96_from_spark.parquet"}
PARQUET_TESTING = sorted({path.name for path in SHARED.glob("parquet-testing/*.parquet")} - OWN_TESTS)
TEXT = ("carrier", "tailnum", "origin", "dest")
MISSING = -9999


@pytest.fixture(scope="module")
def flights(shared):
    def parse(name, text):
        if text in ("", "NA"):
            return None if name in TEXT else MISSING
        if name == "time_hour":
            return int(datetime.datetime.fromisoformat(text).timestamp()) * 10**6
        return text if name in TEXT else int(text)

    with open(shared / "flights2k.csv") as stream:
        rows = list(csv.DictReader(stream))
    return {name: [parse(name, row[name]) for row in rows] for name in rows[0]}


def by_row_id(source, columns, **options):
    with gs.Loader(source, 512, columns={**columns, "row_id": "row_id"}, **options) as loader:
        got = data.columns(loader)
    order = sorted(range(len(got["row_id"])), key=got["row_id"].__getitem__)
    return {key: [rows[i] for i in order] for key, rows in got.items()}


def independent_read(path):
    polars = pytest.importorskip("polars")
    if path.name == "byte_stream_split_extended.gzip.parquet":  # Polars lacks the encoding; each column has a twin.
        plain = pq.read_table(path)
        return pa.table({name: plain[name.replace("byte_stream_split", "plain")] for name in plain.column_names})
    if path.name == "repeated_no_annotation.parquet":  # Polars believes the footer's total of 0 rows.
        return pq.ParquetFile(path).read_row_group(0)
    files = sorted(path.glob("part-*")) if path.is_dir() else path
    return polars.read_parquet(files).to_arrow(compat_level=polars.CompatLevel.oldest())


def test_no_real_file_is_left_untested(shared):
    tested = {*FLIGHTS, *DERIVED, "spark/all_empty", "spark/timestamps_int96"}
    assert {f"{path.parent.name}/{path.name}" for path in shared.glob("[sw]*/*")} == tested
    assert len(PARQUET_TESTING) + len(OWN_TESTS) == 52


@pytest.mark.parametrize("name", FLIGHTS)
def test_every_writer_gives_the_answer_key(shared, flights, name, device):
    columns = {name: name if name in TEXT else gs.Column(name, dtype="int64", fill=MISSING) for name in flights}
    assert by_row_id(shared / name, columns, device=device) == flights
    assert (sum(flights["distance"]), flights["dep_delay"].count(MISSING)) == (2_055_189, 54)


@pytest.mark.parametrize("name", DERIVED + [f"parquet-testing/{name}" for name in PARQUET_TESTING])
def test_every_column_is_right_or_refused(shared, name, device):
    oracle.check_loader(shared / name, independent_read(shared / name), 4096, device=device)


@pytest.mark.parametrize("name", DERIVED + [f"parquet-testing/{name}" for name in PARQUET_TESTING])
def test_frames_have_every_column_as_stored(shared, name):
    oracle.check_frames(shared / name, independent_read(shared / name), 4096, device="cpu")


@pytest.mark.parametrize("name", ["spark/all_empty", "parquet-testing/column_chunk_key_value_metadata.parquet"])
def test_no_rows_is_an_error(shared, name):
    with pytest.raises(ValueError, match=f"no rows in .*{name}"):
        gs.Loader(shared / name, 8)


def test_null_and_escaped_partition_keys(shared, flights, device, engine):
    columns = {"hours": gs.Column("delay_hours", fill=MISSING), "route": "route"}
    got = by_row_id(shared / "spark/hive_null_escaped", columns, device=device, engine=engine)
    assert [hours == MISSING for hours in got["hours"]] == [delay == MISSING for delay in flights["dep_delay"]]
    assert {type(hours) for hours in got["hours"]} == {int}
    assert [route.split("/")[0] for route in got["route"]] == flights["origin"]
    assert {route.split("/")[1] for route in got["route"]} == {"short", "long haul"}


@pytest.mark.parametrize("names", [["day"], ["origin"], ["month", "day"], ["month", "origin"]])
def test_exactly_the_partition_columns_asked_for(shared, flights, names):
    got = data.columns(gs.Loader(shared / "spark/hive", 999, columns=names, device="cpu"))
    assert list(got) == names
    assert sorted(zip(*got.values(), strict=True)) == sorted(zip(*(flights[name] for name in names), strict=True))


def test_dense_and_sparse_spark_vectors(shared, device, engine):
    columns = {"got": "features", "want": "features_expected", "label": "label", "ragged": gs.Ragged("features")}
    columns["stack"] = gs.Stack(["features", "label"])
    got = by_row_id(shared / "spark/ml_vector", columns, device=device, engine=engine)
    assert got["got"] == got["ragged"] == got["want"]
    assert {len(row) for row in got["got"]} == {7}
    assert got["stack"] == [[*row, label] for row, label in zip(got["want"], got["label"], strict=True)]


def test_null_lists_and_items_of_a_matrix(shared, flights, device, engine):
    source, names = shared / "spark/array_float", ("dep_delay", "arr_delay", "air_time")
    columns = {"filled": gs.Column("null_elements", fill=MISSING), "padded": gs.Padded("null_rows")}
    got = by_row_id(source, columns, device=device, engine=engine)
    want = [list(row) for row in zip(*(flights[name] for name in names), strict=True)]
    assert got["filled"] == want
    assert got["padded"] == [[item for item in row if item != MISSING] for row in want]
    with pytest.warns(UserWarning, match="Nulls became NaN in column 'null_elements'"):
        got = by_row_id(source, {"rows": "null_elements"}, device=device, engine=engine)
    assert [[MISSING if math.isnan(item) else item for item in row] for row in got["rows"]] == want
    with pytest.raises(ValueError, match=r"'ragged' has lists of different lengths.*Ragged\('ragged'\)"):
        gs.Loader(source, 8, columns=["ragged"])


def test_int96_times_are_not_wrapped(shared, device):
    columns = {name: name for name in ("time_hour", "date", "time_ntz", "time_or_9999")}
    got = by_row_id(shared / "spark/timestamps_int96", columns, device=device)
    assert got == by_row_id(shared / "spark/timestamps_micros", columns, device=device)
    assert max(got["time_or_9999"]) // (86_400 * 10**6) == (datetime.date.max - datetime.date(1970, 1, 1)).days


def test_int96_times_at_the_end_of_sparks_range(shared, device):
    source = shared / "parquet-testing/int96_from_spark.parquet"
    loader = gs.Loader(source, 8, columns={"a": gs.Column("a", fill=0)}, order=gs.Sequential(), device=device)
    # The last is in the year 290,000, where Spark's own arithmetic wraps.
    want = [1704141296123456, 1704070800000000, 253402225200000000, 1735599600000000, 0, 9089380393200000000]
    assert data.batches(loader, "a") == [want]


def test_one_code_across_the_dictionaries_of_several_files(shared, flights, device):
    source = shared / "writers/pandas_categories_per_file"
    airports = gs.vocabulary(source, "dest")
    got = by_row_id(source, {"dest": gs.Category("dest", vocabulary=airports)}, device=device)
    assert [airports[code - 1] for code in got["dest"]] == flights["dest"]
    frames = list(gs.ShufflingDataset(source, 1, 1, 700, 0, device="cpu"))
    for frame in frames:
        assert list(frame["dest"].cat.categories) == list(frames[0]["dest"].cat.categories)
        assert list(frame["dest"]) == [flights["dest"][row] for row in frame["row_id"]]


def test_an_unnamed_pandas_index_is_no_column(shared, flights):
    source = shared / "writers/pandas_unnamed_index_categorical.parquet"
    assert list(next(iter(gs.ShufflingDataset(source, 1, 1, 8, 0, device="cpu"))).columns) == list(flights)
    assert next(iter(gs.Loader(source, 8, columns=["__index_level_0__"])))["__index_level_0__"].dtype == torch.int64


@pytest.mark.parametrize(
    ("name", "condition", "want"),
    [
        ("fixed_length_decimal", ("value", "<", 2), [1.0]),
        ("fixed_length_decimal_legacy", ("value", "<", 2), [1.0]),
        ("nan_in_stats", ("x", ">", 0.5), [1.0]),
    ],
)
def test_filters_keep_rows_that_wrong_statistics_deny(shared, name, condition, want):
    source = gs.Parquet(shared / f"parquet-testing/{name}.parquet", filters=[condition])
    assert data.batches(gs.Loader(source, 8, device="cpu"), condition[0]) == [want]
