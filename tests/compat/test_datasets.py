"""The two classes of ray_shuffling_data_loader."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gpu_shuffle as gs
from tests.support import data


@pytest.fixture
def source(tmp_path):
    key = np.arange(20)
    table = {"key": key, "id": key + 2**24, "grid": [[float(k)] * 6 for k in key], "label": key / 2}
    return data.write(tmp_path, table, files=2)


def pairs(source, **options):
    return gs.TorchShufflingDataset(source, 2, 1, 8, 0, **{"label_column": "label", **options})


def test_trainers_share_each_epoch(source, device, engine):
    def keys(rank, epoch):
        with gs.ShufflingDataset(source, 2, 2, 4, rank, device=device, engine=engine) as dataset:
            dataset.set_epoch(epoch)
            return [key for frame in dataset for key in pa.table(frame)["key"].to_pylist()]

    assert sorted(keys(0, 1) + keys(1, 1)) == list(range(20))
    assert keys(0, 0) != keys(0, 1)


def test_frames_keep_types_and_nulls_and_are_writable(tmp_path, engine):
    table = {
        "id": [2**53 + 1] * 9 + [None],
        "small": pa.array(range(10), pa.uint16()),
        "half": np.ones(10, np.float16),
        "flag": [None] + [True] * 9,
        "when": pa.array(range(10), pa.timestamp("ns", "Asia/Tokyo")),
        "word": [None] * 9 + ["a"],
    }
    frames = list(gs.ShufflingDataset(data.write(tmp_path, table, files=3), 1, 1, 2, 0, device="cpu", engine=engine))
    want = ["Int64", "uint16", "float16", "boolean", "datetime64[ns, Asia/Tokyo]", "str"]
    assert [list(map(str, frame.dtypes)) for frame in frames] == [want] * 5
    assert {value for frame in frames for value in frame["id"].dropna()} == {2**53 + 1}
    for frame in frames:
        for column in range(6):
            frame.iloc[0, column] = frame.iloc[1, column]
        assert frame["small"].nunique() == frame["when"].nunique() == 1


@pytest.mark.parametrize(("second", "ordered"), [(["low", "mid", "high"], True), (["high", "mid", "low"], False)])
def test_categories_stay_ordered_only_if_the_files_agree(tmp_path, second, ordered):
    for index, values in enumerate([["low", "high"], second]):
        column = pa.DictionaryArray.from_arrays([0, 1], values, ordered=True)
        pq.write_table(pa.table({"x": column}), tmp_path / f"{index}.parquet")
    (frame,) = gs.ShufflingDataset(tmp_path, 1, 1, 4, 0, device="cpu")
    assert (list(frame["x"].cat.categories), frame["x"].cat.ordered) == (second, ordered)


def test_frames_need_no_torch(source):
    code = "import sys, gpu_shuffle as gs; print(len(list(gs.ShufflingDataset(sys.argv[1], 1, 1, 8, 0, device='cpu'))), 'torch' in sys.modules)"  # noqa: E501
    assert subprocess.check_output([sys.executable, "-c", code, source], text=True).split() == ["3", "False"]


def test_shapes_and_types_of_pairs(source, device, engine):
    options = {"feature_shapes": [None, (2, 3), 6], "feature_types": [torch.int64, None, np.float16]}
    dataset = pairs(source, feature_columns=["key", "grid", "grid"], device=device, engine=engine, **options)
    assert isinstance(dataset, torch.utils.data.IterableDataset)
    features, label = next(iter(dataset))
    assert isinstance(features, list)
    assert [(tensor.shape, tensor.dtype) for tensor in (*features, label)] == [
        ((8, 1), torch.int64),
        ((8, 2, 3), torch.float32),
        ((8, 6), torch.float16),
        ((8, 1), torch.float32),
    ]
    assert features[0][:, 0].tolist() == features[1][:, 1, 2].tolist() == (2 * label[:, 0]).tolist()


def test_a_lone_name_shape_or_type_is_a_list_of_one(source):
    options = {"feature_columns": "grid", "feature_shapes": (3, 2), "feature_types": torch.float64}
    (feature,), label = next(iter(pairs(source, label_column="grid", label_shape=6, **options)))
    assert (feature.shape, feature.dtype, label.shape) == ((8, 3, 2), torch.float64, (8, 6))


def test_rounded_ids_are_warned_of(source, device):
    with pytest.warns(UserWarning, match="rounded .* in column 'id'. "):
        list(pairs(source, feature_columns=["key", "id"], device=device))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_column": None}, "label_column is missing"),
        ({"feature_columns": ["kye"]}, "Did you mean 'key'"),
        ({"feature_columns": ["grid"]}, r"Give it \(6,\) in feature_shapes"),
        ({"feature_columns": ["key", "id"], "feature_types": [torch.int64]}, "1 items for 2 feature_columns"),
        ({"feature_columns": "key", "num_reducers": 2, "engine": gs.Buckets(num_reducers=3)}, "set both"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises(ValueError, match=message):
        pairs(source, **options)


def test_an_epoch_past_the_last_is_an_error(source):
    with pytest.raises(ValueError, match="num_epochs=2"):
        pairs(source, feature_columns="key").set_epoch(2)


def test_advice_in_the_loaders_words_is_translated():
    table = pa.table({"word": ["a", "b"], "gaps": [1, None], "label": [0, 1]})
    with pytest.raises(ValueError, match=r"(?s)leave it out with columns=.*feature_columns chooses"):
        pairs(table)
    with pairs(table, feature_columns="gaps", feature_types=torch.int64) as dataset:
        for _ in range(2):
            with pytest.raises(ValueError, match=r"(?s)float dtype=.*feature_types") as raised:
                next(iter(dataset))
            assert len(raised.value.__notes__) == 1
    with pairs(table, feature_columns="gaps", feature_types=torch.float32) as dataset, pytest.warns(match="NaN"):
        assert next(iter(dataset))[0][0].isnan().sum() == 1


def test_other_errors_get_no_translation():
    with pytest.raises(ValueError, match="feature_shapes") as raised:
        pairs(pa.table({"x": [1], "label": [0]}), feature_shapes=[(2,)])
    assert not hasattr(raised.value, "__notes__")


def test_frames_point_to_the_loader_for_choosing_columns(tmp_path):
    for name, values in ("a", [1]), ("b", ["one"]):
        pq.write_table(pa.table({"x": values, "y": [1]}), tmp_path / f"{name}.parquet")
    with pytest.raises((TypeError, ValueError), match=r"(?s)columns=.*use Loader"):
        gs.ShufflingDataset(tmp_path, 1, 1, 2, 0, device="cpu")
    with gs.Loader(tmp_path, 2, columns=["y"]) as loader:
        assert next(iter(loader))["y"].tolist() == [1, 1]
