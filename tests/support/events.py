"""Random event logs and item tables, and DuckDB as the judge of what is made of them."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.support import data

KEYS = {
    "int8": (pa.int8(), lambda n: n - 20),
    "int64": (pa.int64(), lambda n: (n - 20) * 2**56),
    "uint64": (pa.uint64(), lambda n: 2**64 - 1 - n),
    "string": (pa.string(), lambda n: "é" * (n % 7) + str(n) if n else ""),
    "date": (pa.date32(), lambda n: datetime.date(1969, 12, 1) + datetime.timedelta(n)),
    "decimal": (pa.decimal128(20, 0), lambda n: Decimal(2**60 + n)),
    "float": (pa.float64(), float),
}


def keys(numbers, kind, nulls=None):
    type, make = KEYS[kind]
    return pa.array([make(int(n)) for n in numbers], type, mask=nulls)


def gappy(rng, values, type=None):
    return pa.array(values, type, mask=rng.random(len(values)) < 0.2)


def log(rng, rows, kind="int64", gaps=0.0):
    """Its `item` is one of 40."""
    return pa.table(
        {
            "n": np.arange(rows),
            "item": keys(rng.integers(0, 40, rows), kind, rng.random(rows) < gaps),
            "time": gappy(rng, rng.integers(0, 9, rows)),
            "word": gappy(rng, [f"w{n}" for n in rng.integers(0, 5, rows)]),
            "score": rng.random(rows, np.float32),
        }
    )


def items(rng, count=30, kind="int64", gaps=0.0):
    return pa.table(
        {
            "item": keys(rng.permutation(40)[:count], kind, rng.random(count) < gaps),
            "price": gappy(rng, rng.integers(1, 99, count)),
            "brand": gappy(rng, [f"b{n}" for n in rng.integers(0, 4, count)]),
            "tags": gappy(
                rng, [rng.integers(1, 9, n).tolist() for n in rng.integers(0, 4, count)], pa.list_(pa.int64())
            ),
            "vector": pa.FixedSizeListArray.from_arrays(rng.random(3 * count, np.float32), 3),
        }
    )


def sql(query, **tables):
    with pytest.importorskip("duckdb").connect() as connection:
        for name, table in tables.items():
            connection.register(name, table)
        return pa.table(connection.sql(query))


def epoch(source, columns=None, batch_size=16, **options):
    """Its batches, as `data.exact` has them."""
    with gs.Loader(source, batch_size, columns=columns, **{"device": "cpu"} | options) as loader:
        return data.exact(list(loader))


def in_order(source, columns=None, **options):
    """Its columns, as lists."""
    with gs.Loader(source, 64, columns=columns, order=gs.Sequential(), **{"device": "cpu"} | options) as loader:
        return data.columns(loader)
