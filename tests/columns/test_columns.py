"""Types, casts, fills, shapes and categories, on every device."""

import datetime
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpu_shuffle as gs
from tests.support import data

VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
BIG = 2**53 + 1


@pytest.fixture
def load(tmp_path, device):
    def load(column, spec="x"):
        source = data.write(tmp_path, {"x": column})
        with gs.Loader(source, 10**6, columns={"x": spec}, order=gs.Sequential(), device=device) as loader:
            return next(iter(loader))["x"]

    return load


def test_types_are_kept_or_converted_as_documented(tmp_path, device):
    cases = [
        (pa.array([16777217.0]), torch.float64, 16777217.0),
        (pa.array(np.float16([0.5])), torch.float16, 0.5),
        (pa.array([255], pa.uint8()), torch.uint8, 255),
        (pa.array([65535], pa.uint16()), torch.int32, 65535),
        (pa.array([2**32 - 1], pa.uint32()), torch.int64, 2**32 - 1),
        (pa.array([2**63 - 1], pa.uint64()), torch.int64, 2**63 - 1),
        (pa.array([Decimal("0.3")]), torch.float64, 0.3),
        (pa.array([-1], pa.timestamp("ns")), torch.int64, -1),
        (pa.array([2], pa.timestamp("s", "Asia/Tokyo")), torch.int64, 2_000_000),
        (pa.array([3], pa.duration("ms")), torch.int64, 3000),
        (pa.array([datetime.date(1969, 12, 30)], pa.date64()), torch.int64, -2),
        (pa.array([7], pa.int16()).dictionary_encode(), torch.int16, 7),
    ]
    source = data.write(tmp_path, {str(i): array for i, (array, _, _) in enumerate(cases)})
    (batch,) = gs.Loader(source, 1, device=device)
    assert [(tensor.dtype, tensor.item()) for tensor in batch.values()] == [case[1:] for case in cases]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_floats_round_as_torch_does(load, dtype):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal(2000) * 10.0 ** rng.integers(-45, 4, 2000)).astype(np.float32)
    assert data.exact(load(values, gs.Column("x", dtype=dtype))) == data.exact(torch.from_numpy(values).to(dtype))


@pytest.mark.parametrize(
    ("column", "spec", "want"),
    [
        ([BIG, None], gs.Column("x", fill=-1), [BIG, -1]),
        ([1.0, None, math.nan], gs.Column("x", dtype="int8", fill=9), [1, 9, 9]),
        ([1.5, math.nan], gs.Column("x", fill=0), [1.5, 0]),
        ([True, None], gs.Column("x", fill=False), [True, False]),
        (["a", None], "x", ["a", None]),
        (["a", None], gs.Column("x", fill=""), ["a", ""]),
        ([[1, 2], None], gs.Column("x", fill=0), [[1, 2], [0, 0]]),
        (
            [None, [[1], [2]], [None, [3]], [[4], [5]]],
            gs.Column("x", fill=0),
            [[[0], [0]], [[1], [2]], [[0], [3]], [[4], [5]]],
        ),
        ([{"a": 1}, None], gs.Column("x.a", fill=0), [1, 0]),
        ([Decimal(BIG), None], gs.Column("x", dtype="int64", fill=0), [BIG, 0]),
        ([[Decimal(BIG)], None], gs.Ragged("x", dtype="int64"), [[BIG], []]),
        ([Decimal(BIG), Decimal(BIG - 1)], gs.Category("x", vocabulary=[BIG]), [1, 0]),
        (pa.nulls(2), gs.Category("x", vocabulary=["a"]), [0, 0]),
        ([["b", None, "z"], None], gs.Category("x", vocabulary=np.array(["a", "b"])), [[2, 0, 0], []]),
        (pa.array([2**64 - 1, 5], pa.uint64()), gs.Category("x", vocabulary=[5, 2**64 - 1]), [2, 1]),
        ([3, 4], gs.Category("x", vocabulary=torch.tensor([4])), [0, 1]),
        (["a"], gs.Category("x", vocabulary=[]), [0]),
    ],
)
def test_casts_fills_and_codes(load, column, spec, want):
    assert data.rows_of(load(column, spec)) == want


@pytest.mark.parametrize(
    ("column", "spec", "message"),
    [
        ([BIG, None], "x", "has nulls in .*part-0.parquet.*fill="),
        ([[1], None], "x", "has nulls"),
        ([1.5], gs.Column("x", dtype="int64"), "the value 1.5 in .*part-0.parquet"),
        (np.float32([1e-45]), gs.Column("x", dtype="int64"), "the value 1.4"),
        ([2.0**63], gs.Column("x", dtype="int64"), "which int64 cannot hold"),
        ([math.nan], gs.Column("x", dtype="int32"), "fill= to replace NaN"),
        ([128], gs.Column("x", dtype="int8"), "the value 128"),
        ([2], gs.Column("x", dtype="bool"), "the value 2"),
        (pa.array([2**63], pa.uint64()), "x", "the value 9223372036854775808"),
        (pa.array([2**62], pa.duration("s")), "x", "int64 microseconds"),
        ([Decimal("1.5")], gs.Column("x", dtype="int64"), "a decimal that int64 cannot hold"),
        ([1], gs.Column("x", fill=0.5), "fill .* int64 cannot hold"),
        ([[1]], gs.Padded("x", dtype="uint8", value=-1), "padding value"),
        (["a"], gs.Column("x", dtype="int64"), "Category"),
        ([1], gs.Ragged("x"), "takes a column of lists"),
        ([[{"a": 1}]], "x", "cannot become a tensor"),
        ([{"a": 1}], "x", "such as 'x.a'"),
        ([0.5], gs.Category("x", buckets=3), "categories are made of"),
        ([1], gs.Category("x", vocabulary=["1"]), "values of its type"),
        (["a"], gs.Category("x", vocabulary=["a", "a"]), "'a' more than once"),
        (["a"], gs.Category("x", vocabulary=["a", None]), "holds a null"),
        (pa.array([(0, 2, [2], [1.0])], VECTOR), "x", "index outside its size"),
        (pa.array([(0, 2, [], []), (0, 2**24, [], [])], VECTOR), "x", "different sizes"),
        (pa.array([(0, 2**31 - 1, [], [])], VECTOR), "x", "the limit is"),
    ],
)
def test_what_would_change_a_value_is_an_error(load, column, spec, message):
    with pytest.raises(ValueError, match=message) as error:
        load(column, spec)
    assert "'x'" in str(error.value)


def test_losses_in_floats_are_warned_of(load):
    with pytest.warns(UserWarning, match="Nulls became NaN in column 'x'"):
        assert load([1, None], gs.Column("x", dtype="bfloat16")).isnan().tolist() == [False, True]
    with pytest.warns(UserWarning, match="became infinite in column 'x'"):
        assert load([1e5], gs.Column("x", dtype="float16")).isinf().all()


def test_a_late_list_of_another_length_names_its_file(tmp_path, device, engine):
    source = data.write(tmp_path, {"x": [[1, 2], [3, 4], [5], [6]]}, files=2)
    with pytest.raises(ValueError, match=r"different lengths \(2 and 1\) in .*part-1.parquet"):
        list(gs.Loader(source, 4, device=device, engine=engine))


def test_a_stack_of_mixed_types_needs_a_dtype():
    with pytest.raises(ValueError, match="'a' is int64, 'b' is float64"):
        gs.Loader(pa.table({"a": [1], "b": [1.0]}), 1, columns={"x": gs.Stack(["a", "b"])})


@pytest.mark.parametrize("permutation", [None, (2, 0, 1)])
def test_fixed_shape_tensors(load, permutation):
    stored = np.arange(120, dtype=np.float32).reshape(5, 2, 3, 4)
    type = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=permutation)
    column = pa.ExtensionArray.from_storage(type, pa.FixedSizeListArray.from_arrays(stored.reshape(-1), 24))
    assert load(column).tolist() == [row.transpose(permutation or (0, 1, 2)).tolist() for row in stored]


def test_hash_codes_are_golden(load):
    def codes(column):
        return load(column, gs.Category("x", buckets=1_000_003)).tolist()

    assert codes(["", "a", "gpu_shuffle", "é" * 40, None]) == [789610, 385868, 963828, 758756, 0]
    assert codes([0, -1, 2**40, None]) == [147491, 594703, 383439, 0]
    assert codes(pa.array([0, -1], pa.int8())) == codes([0, -1])


def test_hash_codes_are_xxh64(load):
    xxh64 = pytest.importorskip("xxhash").xxh64_intdigest
    rng, spec = np.random.default_rng(0), gs.Category("x", buckets=2**62 - 57)
    strings, ids = [rng.bytes(size) for size in range(130)], rng.integers(-(2**63), 2**63 - 1, 100)
    assert load(strings, spec).tolist() == [xxh64(item) % spec.buckets + 1 for item in strings]
    assert load(ids, spec).tolist() == [xxh64(item.tobytes()) % spec.buckets + 1 for item in ids]


@pytest.mark.parametrize("size", [50_000, pytest.param(20_000_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("type", [pa.int64(), pa.large_string()], ids=str)
def test_large_vocabularies(load, device, size, type):
    if size > 10**6 and (device != "cpu" or type != pa.int64()):
        size //= 10
    places = np.random.default_rng(0).integers(0, 2 * size, 5000)
    spec = gs.Category("x", vocabulary=pa.array(np.arange(size) * 7919).cast(type))
    assert load(pa.array(places * 7919).cast(type), spec).tolist() == np.where(places < size, places + 1, 0).tolist()


def test_a_vocabulary_is_by_count_then_value(tmp_path):
    words = ["c", "b", None, "a", "b", "c", "d", "c"]
    source = data.write(tmp_path, {"word": words, "lists": [[w, w] for w in words]}, files=4)
    assert gs.vocabulary(source, "word") == gs.vocabulary(source, "lists") == ["c", "b", "a", "d"]
    assert gs.vocabulary(source, "word", min_count=2) == gs.vocabulary(source, "word", max_size=2) == ["c", "b"]


def test_ragged_feeds_an_embedding_bag(tmp_path, device, engine):
    lists = [list(range(i % 5)) if i % 7 else None for i in range(40)]
    weight = torch.arange(10.0).reshape(5, 2)
    columns = {"ids": gs.Ragged("ids"), "row": "_row"}
    for batch in gs.Loader(data.write(tmp_path, {"ids": lists}), 16, columns=columns, device=device, engine=engine):
        bag = torch.nn.EmbeddingBag.from_pretrained(weight, mode="sum", include_last_offset=True)
        pooled = bag.to(batch["row"].device)(*batch["ids"])
        assert pooled.tolist() == [weight[lists[row] or []].sum(0).tolist() for row in batch["row"].tolist()]


@pytest.mark.parametrize(("multiple_of", "max_length", "width"), [(4, 4, 4), (8, None, 8), (1, 1, 1), (1, None, 0)])
def test_a_batch_of_empty_rows_has_the_width_that_was_asked_for(device, multiple_of, max_length, width):
    columns = {"h": gs.Padded("h", max_length=max_length, multiple_of=multiple_of, value=-1)}
    with gs.Loader(
        pa.table({"h": [[], None, [1]]}), 2, columns=columns, order=gs.Sequential(), device=device
    ) as loader:
        values, lengths = next(iter(loader))["h"]
    assert (values.tolist(), lengths.tolist()) == ([[-1] * width] * 2, [0, 0])


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    ("dtype", "low", "span", "kept"),
    [("int64", -5, 2**8, 1), ("int64", 2**62, 2**16, 2), ("int64", 0, 2**32, 4), ("int64", 0, 2**32 + 1, 8),
     ("int32", -(2**31), 2**16, 2), ("int16", 7, 200, 1), ("uint64", 2**63 + 1, 9, 1)],
)  # fmt: skip
def test_thousands_of_integers_keep_the_bytes_of_their_range(tmp_path, device, dtype, low, span, kept, statistics):
    values = np.random.default_rng(0).integers(low, low + span, (6, 4099), dtype)
    values[0, 0], values[-1, -1] = low, low + span - 1
    source = data.write(tmp_path, {"x": list(values)}, files=3, write_statistics=statistics)
    for engine in (gs.Buckets(), gs.Resident()):
        columns = {"x": gs.Column("x", dtype=dtype), "row": "_row"}
        with gs.Loader(source, 6, columns=columns, device=device, engine=engine) as loader:
            (batch,) = loader
            assert batch["x"].tolist() == values[batch["row"].tolist()].tolist()
            held = loader.stats()["bytes_held"]
    assert held // values.size == kept
