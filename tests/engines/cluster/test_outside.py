"""Trainers that are outside the cluster."""

import gc
import threading
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.engines.cluster import cases, support
from tests.support import data

pytestmark = pytest.mark.slow


def loader_of(source, client, batch_size=32, buckets=5, **options):
    return gs.Loader(source, batch_size, engine=gs.Cluster(client, num_reducers=buckets), device="cpu", **options)


def test_every_case_equals_resident(client, tmp_path):
    assert cases.differing(cases.write_sources(tmp_path), client, rank=1, world_size=3) == []


def test_by_address_the_loader_closes_its_own_client(client, tmp_path):
    source, connected = data.keys(tmp_path, 500, files=4), set(client.local.scheduler.clients)
    assert cases.epochs(source, gs.Cluster(client.scheduler.address)) == cases.epochs(source, gs.Resident())
    support.wait_until(lambda: set(client.local.scheduler.clients) <= connected)


def test_the_default_client_is_found(client, tmp_path):
    source = data.keys(tmp_path, 500, files=4)
    with client.as_current():
        assert cases.epochs(source, gs.Cluster()) == cases.epochs(source, gs.Resident())


def test_the_ray_classes(client, tmp_path):
    table = data.mixed_table(600).select(["key", "gappy", "word", "tokens"])
    # Only the last shard has a null here, and yet every batch must have a type that holds one.
    table = table.append_column("late", pa.array([*range(599), None]))
    source = data.write(tmp_path, table, files=4)

    def both(engine):
        options = {"num_reducers": 4, "engine": engine, "device": "cpu"}
        with (
            gs.ShufflingDataset(source, 2, 2, 10, 1, **options) as frames,
            gs.TorchShufflingDataset(
                source, 2, 2, 10, 1, feature_columns="key", label_column="key", **options
            ) as pairs,
        ):
            return [*frames, *frames], data.exact([*pairs, *pairs])

    (frames, pairs), (expected_frames, expected_pairs) = both(gs.Cluster(client)), both(gs.Resident())
    assert pairs == expected_pairs
    for frame, expected in zip(frames, expected_frames, strict=True):
        pd.testing.assert_frame_equal(frame, expected)


def test_a_null_in_any_shard_is_warned_of_at_the_first_batch(client, tmp_path):
    source = data.write(tmp_path, {"x": [*map(float, range(399)), None]}, files=4)
    with loader_of(source, client, order=gs.Sequential()) as loader, pytest.warns(UserWarning, match="'x'"):
        next(iter(loader))


def test_ranks_share_one_decoding_and_workers_share_the_rows(client, tmp_path):
    source = data.write(tmp_path, support.wide_table(20_000), files=3, row_group_size=1000)
    with support.counting_decodes(client) as decodes, ExitStack() as stack:
        # Each has a client of its own, as ranks in other processes would.
        ranks = [
            stack.enter_context(loader_of(source, client.scheduler.address, 500, rank=r, world_size=3))
            for r in range(3)
        ]
        for _ in range(2):
            assert sorted(key for rank in ranks for key in data.columns(rank)["key"]) == list(range(20_000))
        assert list(decodes().values()) == [1] * 21
        total = ranks[0].stats()["bytes_held"]
        assert all(0.45 * total < share < 0.55 * total for share in support.shard_bytes(client))
        assert "2 workers" in ranks[0].explain()


def test_unlike_frames_and_tokenizers_are_never_shared(client, tmp_path):
    text = data.write(tmp_path, {"text": ["a"] * 8}, files=2)
    with ExitStack() as stack:
        for number in (1, 2):
            frame = stack.enter_context(loader_of(pa.table({"x": [number] * 8}), client))
            columns = {"x": gs.Ragged("text", tokenizer=lambda _, number=number: [number])}
            tokens = stack.enter_context(loader_of(text, client, columns=columns))
            assert (data.columns(frame)["x"], data.columns(tokens)["x"]) == ([number] * 8, [[number]] * 8)


@pytest.mark.parametrize("kind", ["parquet", "table", "windows"])
def test_no_rows_pass_through_the_scheduler(client, tmp_path, kind):
    source = pa.table(support.wide_table(100_000))
    if kind == "parquet":
        source = data.write(tmp_path, source, files=4)
    elif kind == "windows":
        tokens = np.random.default_rng(0).integers(0, 2**62, 3_000_000)
        source = gs.Windows(data.write(tmp_path, {"token": tokens}), "token", 100)
    with support.counting_traffic(client) as received, loader_of(source, client, 5000) as loader:
        assert sum(1 for _ in loader) == len(loader)
    assert received["client"] > 24e6
    assert 0 < received["scheduler"] < 6e6  # Heartbeats count too, for as long as the test takes.


def test_a_large_vocabulary_goes_to_the_scheduler_once(client, tmp_path):
    words = pa.array(np.arange(1_500_000) * 7)
    source, columns = data.keys(tmp_path, 2000, files=4), {"code": gs.Category("key", vocabulary=words)}
    with support.counting_traffic(client) as received:
        found = cases.epochs(source, gs.Cluster(client, num_reducers=4), columns=columns)
    assert found == cases.epochs(source, gs.Resident(), columns=columns)
    assert words.nbytes < received["scheduler"] < 1.5 * words.nbytes


def test_train_and_validation_live_side_by_side(client, tmp_path):
    sources = gs.split(data.keys(tmp_path, 2000, files=4), [0.8, 0.2])
    expected = [cases.epochs(source, gs.Resident(), count=2) for source in sources]
    with loader_of(sources[0], client) as train:
        with loader_of(sources[1], client) as validation:
            batches = iter(train)
            begun = list(islice(batches, 7))
            assert [data.exact(list(validation)) for _ in range(2)] == expected[1]
        assert [data.exact([*begun, *batches]), data.exact(list(train))] == expected[0]


def test_seeking_and_leaving_early(client, tmp_path):
    source = data.keys(tmp_path, 2000, files=4)
    expected = cases.epochs(source, gs.Resident(), count=6)
    with loader_of(source, client) as loader:
        loader.start()
        for epoch, step in [(4, 10), (1, 0), (2, 61), (3, 0), (3, 0), (5, 30)]:
            loader.seek(epoch, step)
            assert data.exact(list(islice(loader, 20))) == expected[epoch][step : step + 20]


@pytest.mark.parametrize("when", ["loading", "delivering"])
@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_loader_leaves_no_thread_and_no_data(client, tmp_path, when, how):
    before = set(threading.enumerate())
    loader = loader_of(data.keys(tmp_path, 2000, files=4), client)
    loader.start() if when == "loading" else next(iter(loader))
    if how == "closed":
        loader.close()
    else:
        del loader
        gc.collect()
    support.wait_until_empty(client)
    assert [thread.name for thread in set(threading.enumerate()) - before if "gpu_shuffle" in thread.name] == []


def test_errors_in_the_data_reach_the_training_loop(client, tmp_path):
    source = data.write(tmp_path / "nulls", {"x": [*range(99), None]}, files=4)
    with loader_of(source, client) as loader, pytest.raises(ValueError, match=r"'x'.*part-3"):
        next(iter(loader))
    source = data.keys(tmp_path / "keys", 100, files=4)
    with loader_of(source, client) as loader:
        (source / "part-2.parquet").unlink()
        with pytest.raises(FileNotFoundError, match=r"part-2\.parquet"):
            next(iter(loader))
