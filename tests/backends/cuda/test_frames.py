"""`ShufflingDataset` on a GPU: real cuDF DataFrames."""

import decimal
import importlib

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.support import data

cudf = pytest.importorskip("cudf", reason="needs RAPIDS; `make test-rapids` runs it")

NUMBERS = [1, None, 0, 100, 7, None, 3]
WORDS = ["a", None, "", "déjà", "x" * 70, None, "a"]
CENTS = [None if n is None else decimal.Decimal(-n) / 100 for n in NUMBERS]
KEPT = {
    **{name: pa.array(NUMBERS, name) for name in ("i1", "u2", "i4", "u8", "f4", "f8")},
    "id": pa.array([2**63 - 1, None, *range(5)]),
    "bool": pa.array(NUMBERS).cast(pa.bool_()),
    "zoned": pa.array(NUMBERS, pa.timestamp("us", "Europe/Paris")),
    "duration": pa.array(NUMBERS, pa.duration("ms")),
    "decimal": pa.array(CENTS, pa.decimal128(20, 2)),
    "string": pa.array(WORDS),
    "no_text": pa.array([None] * 7, pa.string()),
    "list": pa.array([[1, None], None, [], [2, 3, 4], [], None, [5]]),
    "pairs": pa.array([[i, 1] for i in range(7)], pa.list_(pa.float32(), 2)),
    "struct": pa.array([None, *({"word": w, "cents": CENTS[:i]} for i, w in enumerate(WORDS[1:]))]),
    "category": pa.array(WORDS).dictionary_encode(),
}
# What cuDF has no type for, and the type that it becomes.
CHANGED = {
    "half": (pa.array(np.arange(7, dtype=np.float16)), pa.float32()),
    "date": (pa.array(NUMBERS, pa.date32()), pa.timestamp("s")),
    "binary": (pa.array(WORDS, pa.binary()), pa.string()),
}


def frames(source, gpu, batch_size=3, **options):
    with gs.ShufflingDataset(source, 1, 1, batch_size, 0, device=gpu, **options) as dataset:
        dataset.set_epoch(0)
        return list(dataset)


def test_frames_hold_the_stored_values_and_types(tmp_path, gpu, engine):
    table = pa.table({"key": np.arange(7), **KEPT, **{name: array for name, (array, _) in CHANGED.items()}})
    table = table.append_column("time", pa.array(NUMBERS, pa.time32("ms")))
    found = frames(data.write(tmp_path, table, row_group_size=4), gpu, engine=engine)
    assert [(type(frame), len(frame)) for frame in found] == [(cudf.DataFrame, n) for n in (3, 3, 1)]
    rows = [row for frame in found for row in frame.to_arrow().to_pylist()]
    expected = table.take([row["key"] for row in rows])
    for name in KEPT:
        assert [row[name] for row in rows] == expected[name].to_pylist(), name
    for name, (_, held_as) in CHANGED.items():
        assert [row[name] for row in rows] == expected[name].cast(held_as).to_pylist(), name
    assert [row["time"] for row in rows] == pa.array(NUMBERS, pa.duration("ms")).take(expected["key"]).to_pylist()
    dtypes = {name: str(found[0][name].dtype) for name in ("i1", "u8", "bool", "zoned", "category")}
    assert list(dtypes.values()) == ["int8", "uint64", "bool", "datetime64[us, Europe/Paris]", "category"]
    assert found[0]["decimal"].dtype == cudf.Decimal128Dtype(20, 2)


def test_frames_without_nulls_never_make_the_host_wait(tmp_path, machine):
    source = data.write(tmp_path, {"key": np.arange(100), "x": np.ones(100)})
    with gs.ShufflingDataset(source, 2, 1, 10, 0, device="cuda", engine=gs.Resident()) as dataset:
        list(dataset)
        machine.counts.clear()
        dataset.set_epoch(1)
        assert len(list(dataset)) == 10
        assert (machine.counts["host_waits"], machine.counts["launches"]) == (0, 1)


def test_past_32_bit_offsets_strings_widen_and_lists_are_refused(tmp_path, machine, monkeypatch):
    monkeypatch.setattr("gpu_shuffle.backends.cuda.frames.MAX_OFFSET", 5)
    (frame,) = frames(pa.table({"word": ["abcd"] * 3}), "cuda")
    assert frame["word"].to_pylibcudf()[0].child(0).type().id().name == "INT64"
    assert frame.to_arrow()["word"].to_pylist() == ["abcd"] * 3
    with pytest.raises(ValueError, match="Column 'list' has 6 list items in one batch, which cuDF cannot hold"):
        frames(pa.table({"list": [[1, 2]] * 3}), "cuda")


def test_a_type_that_cudf_lacks_is_refused(gpu):
    with pytest.raises(ValueError, match=r"Column 'x' has the type decimal256\(50, 2\).*device=\"cpu\""):
        frames(pa.table({"x": pa.array(CENTS, pa.decimal256(50, 2))}), gpu)


def test_the_private_names_of_cudf_are_still_there():
    from gpu_shuffle.backends.cuda import cudf_internals

    assert cudf_internals.AVAILABLE


def test_without_them_frames_go_through_the_host(machine, monkeypatch):
    from gpu_shuffle.backends.cuda import cudf_internals

    try:
        with monkeypatch.context() as patch:
            patch.delattr("cudf.utils.dtypes.dtype_to_pylibcudf_type")
            importlib.reload(cudf_internals)
        # cuDF's own conversion runs its kernels, which only a GPU can.
        monkeypatch.setattr(cudf, "from_pandas", lambda frame, nan_as_null: (frame, nan_as_null))
        table = pa.table({name: KEPT[name] for name in ("id", "string", "category")})
        ((frame, nan_as_null),), (on_cpu,) = frames(table, "cuda", 7), frames(table, "cpu", 7)
        assert (frame.equals(on_cpu), nan_as_null) == (True, False)
    finally:
        importlib.reload(cudf_internals)
