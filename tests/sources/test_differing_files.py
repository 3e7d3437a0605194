"""Files whose columns or types differ."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.sources.parquet.files import put, read
from tests.support import data

LARGE = 2**53 + 1


def shards(folder, *tables):
    return [put(folder / f"{number}.parquet", table) for number, table in enumerate(tables)]


def in_order(source, columns, **options):
    with gs.Loader(source, 10, columns=columns, order=gs.Sequential(), **options) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("gap", [None, math.nan])
def test_integers_beside_floats_become_float64(tmp_path, gap, device, engine):
    source = shards(tmp_path, {"age": pa.array([31, 7], pa.int32())}, {"age": pa.array([2.5, gap], pa.float32())})
    age = in_order(source, {"age": gs.Column("age", fill=-1)}, device=device, engine=engine)["age"]
    assert (str(age.dtype), age.tolist()) == ("torch.float64", [31, 7, 2.5, -1])


@pytest.mark.parametrize("gap", [None, math.nan])
def test_they_stay_integers_where_those_are_asked_for(tmp_path, gap, device, engine):
    source = shards(tmp_path, {"id": [LARGE], "ids": [[LARGE]]}, {"id": [5.0, gap], "ids": [[5.0], []]})
    assert gs.vocabulary(source, "id") == [5, LARGE]
    for spec, right in [
        (gs.Column("id", dtype="int64", fill=-1), [LARGE, 5, -1]),
        (gs.Stack(["id"], dtype="int64", fill=-1), [[LARGE], [5], [-1]]),
        (gs.Category("id", vocabulary=[5, LARGE]), [2, 1, 0]),
        (gs.Ragged("ids", dtype="int64"), [[LARGE], [5], []]),
        (gs.Padded("ids", dtype="int64"), [[LARGE], [5], []]),
    ]:
        assert data.rows_of(in_order(source, {"x": spec}, device=device, engine=engine)["x"]) == right


@pytest.mark.parametrize(
    ("whole", "dtype", "message"),
    [(LARGE, None, r'0.parquet is int64.*dtype="int64"'), (1, "int64", r'1.parquet is double.*dtype="float64"')],
)
def test_a_value_that_would_change_is_an_error(tmp_path, whole, dtype, message):
    with pytest.raises(ValueError, match=message):
        read(shards(tmp_path, {"x": [whole]}, {"x": [0.5]}), {"x": gs.Column("x", dtype=dtype)})


def test_a_column_that_a_file_lacks_is_null_there(tmp_path, device, engine):
    later = {"key": [1], "n": [7], "word": ["w"], "list": [[1, 2]], "s": [{"a": 1, "b": 2}]}
    source = shards(tmp_path, {"key": [0], "s": [{"a": 0}]}, later)
    columns = {
        "n": gs.Column("n", fill=-1),
        "word": "word",
        "code": gs.Category("word", vocabulary=["w"]),
        "list": gs.Ragged("list"),
        "matrix": gs.Column("list", fill=9),
        "field": gs.Column("s.b", fill=-1),
    }
    batch = in_order(source, columns, device=device, engine=engine)
    found = [data.rows_of(value) for value in batch.values()]
    assert found == [[-1, 7], [None, "w"], [0, 1], [[], [1, 2]], [[9, 9], [1, 2]], [-1, 2]]
    with pytest.raises(ValueError, match=r"'n' has nulls in .*0\.parquet.*fill="):
        read(source, ["n"])
    assert read(gs.Parquet(source, filters=[("n", "in", [None])]), ["key"]) == {"key": [0]}


@pytest.mark.parametrize("column", ["d", "key"])
@pytest.mark.parametrize("excluded", [{}, {"x": ["text"]}, {"x": [0.5]}, {"X": [1]}, {"x": [1], "old": [1]}], ids=str)
def test_files_that_a_filter_leaves_out_are_not_checked(tmp_path, excluded, column):
    put(tmp_path / "d=1" / "a.parquet", {"key": [1], **excluded})
    put(tmp_path / "d=2" / "a.parquet", {"key": [2], "x": [LARGE]})
    assert read(gs.Parquet(tmp_path, filters=[(column, ">=", 2)])) == {"key": [2], "x": [LARGE], "d": [2]}


def test_nor_are_the_filters_own_columns_in_folders_that_it_leaves_out(tmp_path):
    put(tmp_path / "d=1" / "a.parquet", {"x": ["text"]})
    put(tmp_path / "d=2" / "a.parquet", {"x": [1, 5]})
    assert read(gs.Parquet(tmp_path, filters=[("d", "=", 2), ("x", ">", 2)]), ["x", "_row"]) == {"x": [5], "_row": [2]}


def test_a_filter_does_not_narrow_a_type(tmp_path):
    source = shards(tmp_path, {"x": pa.array([1], pa.int64())}, {"x": pa.array([2], pa.int8())})
    assert str(in_order(gs.Parquet(source, filters=[("x", "=", 2)]), ["x"])["x"].dtype) == "torch.int64"


def ray_tensors(shape, name="ray.data.arrow_tensor_v2"):
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": shape}
    schema = pa.schema([pa.field("t", pa.large_list(pa.int32()), metadata=metadata)])
    return pa.table({"t": np.arange(12).reshape(2, 6).tolist()}, schema=schema)


@pytest.mark.parametrize("name", ["ray.data.arrow_tensor", "ray.data.arrow_tensor_v2"])
def test_rays_tensors_have_their_shape(tmp_path, name, device):
    table = ray_tensors("[2, 3]", name)
    for source in (table, shards(tmp_path, table)):
        assert in_order(source, None, device=device)["t"].tolist() == np.arange(12).reshape(2, 2, 3).tolist()


def test_they_have_it_too_where_ray_has_registered_its_type():
    class Tensor(pa.ExtensionType):
        shape = (3, 2)

        def __arrow_ext_serialize__(self):
            return json.dumps(self.shape).encode()

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, _):
            return cls(storage, "ray.data.arrow_tensor_v2")

    lists = ray_tensors("")["t"].chunk(0)
    table = pa.table({"t": Tensor(lists.type, "ray.data.arrow_tensor_v2").wrap_array(lists)})
    assert in_order(table, None)["t"].shape == (2, 3, 2)


def test_shapes_that_differ_are_refused_and_a_pickled_one_is_not_run(tmp_path):
    with pytest.raises(ValueError, match=r"shapes \(2, 3\) in .* and \(3, 2\) in"):
        read(shards(tmp_path, ray_tensors("[2, 3]"), ray_tensors("[3, 2]")))
    with pytest.warns(UserWarning, match="is not JSON, so its rows come flat"):
        assert in_order(ray_tensors(b"\x80\x05K\x02K\x03\x86."), None)["t"].shape == (2, 6)
