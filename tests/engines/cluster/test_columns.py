"""Orders and vocabularies read their column on the workers."""

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.frames.dask_frames import DaskSlice
from gpu_shuffle.sources.parquet.row_groups import RowGroup
from tests.engines.cluster import cases, support
from tests.support import data

pytestmark = pytest.mark.slow


def by_word(rows, epoch, rng):
    return np.argsort([str(word) for word in rows["word"]], kind="stable")[: 100 + rows["_row"][epoch]]


def not_here(*_):
    raise AssertionError("The rows were read in the caller's process.")


@pytest.fixture
def source(tmp_path):
    table = data.mixed_table(900)
    return data.write(tmp_path, table.append_column("weight", [np.arange(900) % 7 + 0.5]), files=3, row_group_size=100)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(
    "order", [gs.Stratified("word"), gs.Weighted("weight"), gs.Custom(by_word, columns=["word", "_row"])]
)
def test_an_order_reads_no_file_in_the_rank(client, source, monkeypatch, order, started):
    source, options = gs.split(source, [0.7, 0.3])[0], {"order": order, "columns": ["key"]}
    expected = cases.epochs(source, gs.Resident(), **options)
    monkeypatch.setattr(RowGroup, "read_stored", not_here)
    with gs.Loader(source, 32, engine=gs.Cluster(client), device="cpu", **options) as loader:
        if started:
            loader.start()
        assert len(loader) == len(expected[0])
        assert [data.exact(list(loader)) for _ in range(3)] == expected


def test_a_bad_weight_is_still_named_by_its_row(client, tmp_path):
    source = data.write(tmp_path, {"weight": [*range(99), -1]}, files=4)
    with pytest.raises(ValueError, match="row 99 in column 'weight' is negative"):
        cases.epochs(source, gs.Cluster(client), order=gs.Weighted("weight"))


@pytest.mark.parametrize("options", [{}, {"min_count": 4}, {"max_size": 5}])
@pytest.mark.parametrize("column", ["word", "tokens"])
def test_a_vocabulary_of_files_is_counted_on_the_workers(client, source, monkeypatch, column, options):
    expected = gs.vocabulary(source, column, **options)
    monkeypatch.setattr(RowGroup, "read_stored", not_here)
    with client.as_current():
        assert gs.vocabulary(source, column, **options) == expected != []


def test_many_columns_and_statistics_are_fitted_on_the_workers(client, source, monkeypatch):
    joined = gs.join(source, {"word": ["w1é", "w2é"], "rank": [1, 2]}, on="word")

    def fit():
        counts = gs.vocabulary(joined, ["word", "rank", "tokens"], counts=True)
        return [list(one.items()) for one in counts.values()], gs.statistics(joined, ["key", "rank"])

    counts, figures = fit()
    monkeypatch.setattr(RowGroup, "read_stored", not_here)
    with client.as_current():
        assert fit() == (counts, {name: pytest.approx(one) for name, one in figures.items()})


def test_only_counts_of_a_frame_reach_the_caller(client, monkeypatch):
    frame = dd.from_map(lambda n: pd.DataFrame({"x": np.arange(1_000_000) % (n + 2)}), range(4), meta={"x": int})
    monkeypatch.setattr(DaskSlice, "read_stored", not_here)
    with client.as_current(), support.counting_traffic(client) as received:
        assert gs.vocabulary(frame, "x") == [0, 1, 2, 3, 4]
    assert 0 < received["client"] < 1e6  # Of 32 MB.


def _no_such_file(*_):
    raise FileNotFoundError("The workers are on other machines.")


def test_workers_that_cannot_read_the_files_leave_a_vocabulary_to_the_caller(client, source, caplog):
    expected = gs.vocabulary(source, "word")
    with client.as_current(), support.patched(client, f"{RowGroup.__module__}.RowGroup.read_stored", _no_such_file):
        assert gs.vocabulary(source, "word") == expected
    assert "Dask's workers could not" in caplog.text


def test_a_busy_cluster_leaves_a_vocabulary_to_the_caller(client, source, caplog):
    expected, free = gs.vocabulary(source, "word"), distributed.Event("free", client)
    busy = [
        client.submit(distributed.Event("free", client).wait, workers=[one], pure=False) for one in client.nthreads()
    ]
    with client.as_current(), dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
        assert gs.vocabulary(source, "word") == expected
    free.set()
    client.gather(busy)
    assert "no free thread" in caplog.text


def vocabulary_with_a_client(source):
    distributed.get_client()
    return gs.vocabulary(source, "word")


def test_a_vocabulary_in_a_task_or_a_rank_does_not_wait_for_its_own_thread(client, source):
    expected = [gs.vocabulary(source, "word")] * 2
    tasks = [client.submit(vocabulary_with_a_client, source, workers=[one], pure=False) for one in client.nthreads()]
    assert client.gather(tasks) == expected
    del tasks
    assert gs.launch(client, gs.vocabulary, source, "word") == expected
