"""Writing small sources, and reading batches back as plain Python values."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import gpu_shuffle as gs


def write(folder, table, files=1, row_group_size=None, **options):
    """`table` (or a dict of columns) as Parquet files in `folder`."""
    table = pa.table(table)
    folder.mkdir(parents=True, exist_ok=True)
    for i, (first, stop) in enumerate(pairwise(np.linspace(0, len(table), files + 1).astype(int))):
        pq.write_table(table[first:stop], folder / f"part-{i}.parquet", row_group_size, **options)
    return folder


def keys(folder, count, **layout):
    """A source with one column, `key`, that counts from 0."""
    return write(folder, {"key": np.arange(count)}, **layout)


def rows_of(value):
    """One batch's value as a list with an item for each row."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if hasattr(value, "offsets"):
        values, offsets = value.values.tolist(), value.offsets.tolist()
        assert (offsets[0], offsets[-1]) == (0, len(values))
        return [values[first:stop] for first, stop in pairwise(offsets)]
    if hasattr(value, "lengths"):
        return [row[:length] for row, length in zip(value.values.tolist(), value.lengths.tolist(), strict=True)]
    return value


def batches(loader, key="key"):
    """One pass, as a list of rows for each batch."""
    return [rows_of(batch[key]) for batch in loader]


def columns(loader):
    """One pass, as a list of rows for each key."""
    joined = {}
    for batch in loader:
        for key, value in batch.items():
            joined.setdefault(key, []).extend(rows_of(value))
    return joined


def exact(value):
    """A batch, or a list of them, in a form that compares equal only if types, shapes and bits do."""
    if isinstance(value, torch.Tensor):
        bits = torch.empty(value.shape, dtype=value.dtype).copy_(value).reshape(-1).view(torch.uint8)
        return value.dtype, tuple(value.shape), bits.numpy().tobytes()
    if isinstance(value, dict):
        return [(key, exact(item)) for key, item in value.items()]
    return [exact(item) for item in value] if isinstance(value, list | tuple) else value


def mixed_table(rows, seed=0):
    """A column of every common kind, with nulls. `mixed_columns` loads it."""
    rng = np.random.default_rng(seed)
    lengths, gaps = rng.integers(0, 7, rows), rng.random(rows) < 0.2
    return pa.table(
        {
            "key": np.arange(rows),
            "small": rng.integers(-3, 4, rows).astype(np.int8),
            "wide": rng.integers(-(2**63), 2**63 - 1, rows),
            "float": rng.integers(0, 2**32, rows).astype(np.uint32).view(np.float32),
            "gappy": pa.array(rng.random(rows), mask=gaps),
            "flag": rng.random(rows) < 0.5,
            "word": pa.array([f"w{i}é" for i in rng.integers(0, 9, rows)], mask=gaps),
            "vector": [rng.random(3).astype(np.float32) for _ in range(rows)],
            "tokens": pa.array([rng.integers(0, 999, n) for n in lengths], pa.list_(pa.int32()), mask=gaps),
            "when": pa.array(rng.integers(-(2**40), 2**40, rows), pa.timestamp("ms")),
        }
    )


def mixed_columns():
    return {
        **{name: name for name in ("key", "small", "wide", "float", "flag", "word", "vector", "when", "_row")},
        "filled": gs.Column("gappy", dtype="bfloat16", fill=-1),
        "dense": gs.Stack(["small", "gappy", "vector"], dtype="float32", fill=0),
        "ids": gs.Stack(["key", gs.Category("word", buckets=5), gs.Category("wide", buckets=1000)]),
        "code": gs.Category("word", vocabulary=["w3é", "w1é", "w7é"]),
        "codes": gs.Category("tokens", vocabulary=list(range(0, 999, 2))),
        "ragged": gs.Ragged("tokens"),
        "padded": gs.Padded("tokens", value=-1, max_length=5, multiple_of=2, dtype="int64"),
    }
