"""Which epoch a pass delivers, and what the loader reports of its passes."""

import logging
import threading
import time
from itertools import islice

import pyarrow as pa
import pytest
import torch

import gpu_shuffle as gs
from tests.support import data
from tests.support.ranks import Uneven, key_table, steps_of

TABLE = key_table(20)


@pytest.fixture(scope="module")
def epochs():
    return [[batch for (batch,) in steps_of(TABLE, 6, 1, epoch=epoch)] for epoch in range(4)]


@pytest.fixture
def loader():
    with gs.Loader(TABLE, 6) as loader:
        yield loader


def test_each_pass_is_the_next_epoch(loader, epochs):
    assert [(loader.epoch, data.batches(loader)) for _ in range(4)] == list(enumerate(epochs))
    assert len(set(map(str, epochs))) == 4


def test_iter_has_no_effect(loader, epochs):
    threads, state = set(threading.enumerate()), loader.state_dict()
    passes = [iter(loader) for _ in range(3)]
    assert (loader.epoch, loader.state_dict(), loader.stats()["bytes_held"]) == (0, state, 0)
    assert set(threading.enumerate()) <= threads
    loader.set_epoch(2)
    assert data.batches(passes[0]) == epochs[2]


@pytest.mark.parametrize("taken", [1, 3, 4])
def test_a_pass_that_delivered_is_followed_by_the_next_epoch(loader, epochs, taken):
    assert data.batches(islice(loader, taken)) == epochs[0][:taken]
    assert loader.epoch == 1
    assert data.batches(loader) == epochs[1]


def test_set_epoch_is_absolute_and_starts_from_the_start(loader, epochs):
    for epoch in (3, 3, 1):
        loader.set_epoch(epoch)
        loader.sampler.set_epoch(epoch)
        assert data.batches(islice(loader, 2)) == epochs[epoch][:2]


def test_set_epoch_keeps_a_place_in_that_epoch_until_the_next_batch(loader, epochs):
    loader.seek(1, 2)
    loader.set_epoch(1)
    loader.set_epoch(1)
    assert data.batches(islice(loader, 1)) == epochs[1][2:3]
    loader.set_epoch(1)
    assert data.batches(loader) == epochs[1]


def test_another_epoch_clears_a_place(loader, epochs):
    loader.seek(1, 2)
    loader.set_epoch(2)
    loader.set_epoch(1)
    assert data.batches(loader) == epochs[1]


def test_a_running_pass_outlives_set_epoch(loader, epochs):
    running = iter(loader)
    next(running)
    loader.set_epoch(3)
    assert data.batches(running) == epochs[0][1:]
    assert (loader.epoch, loader.state_dict()["step"]) == (3, 0)
    assert data.batches(loader) == epochs[3]


def test_a_newer_pass_ends_an_older_one_loudly(loader, epochs):
    older = iter(loader)
    next(older)
    assert data.batches(loader) == epochs[1]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="a newer pass"):
            next(older)


def test_a_finished_pass_stays_finished(loader):
    finished = iter(loader)
    list(islice(finished, len(loader)))
    next(iter(loader))
    assert list(finished) == list(finished) == []
    assert loader.epoch == 2


def test_len_is_that_of_the_running_epoch_and_then_of_the_next():
    with gs.Loader(TABLE, 6, order=Uneven()) as loader:
        assert [len(loader) for _ in loader] == [11] * 11
        assert len(loader) == 12
        loader.seek(2, 5)
        assert len(loader) == 13


def test_many_chunks_are_counted_batch_by_batch():
    with gs.Loader(key_table(10_001), 2) as loader:
        for step, _ in enumerate(loader, 1):
            state, rows = loader.state_dict(), min(2 * step, 10_001)
            assert (state["step"], state["position"], state["finished"]) == (step, rows, step == 5001)
            assert loader.stats()["rows"] == rows
    assert step == 5001


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda loader: loader.set_epoch(-1), ValueError, "epoch must be at least 0, got -1"),
        (lambda loader: loader.set_epoch(1.0), TypeError, "epoch must be an integer, got 1.0"),
        (lambda loader: loader.set_epoch(2**63), ValueError, "epoch must be at most"),
        (lambda loader: loader.seek(0, 5), ValueError, "step must be at most 4.* got 5"),
        (lambda loader: loader.seek(0, -1), ValueError, "step must be at least 0"),
        (lambda loader: loader.seek(None, 0), TypeError, "epoch must be an integer"),
        (lambda loader: setattr(loader, "epoch", 1), AttributeError, "epoch"),
    ],
)
def test_a_bad_move_is_refused_and_changes_nothing(loader, epochs, call, error, message):
    loader.seek(1, 1)
    with pytest.raises(error, match=message):
        call(loader)
    assert data.batches(loader) == epochs[1][1:]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1, got 0"),
        ({"batch_size": 2.5}, TypeError, "batch_size must be an integer, got 2.5"),
        ({"batch_size": True}, TypeError, "batch_size must be an integer, got True"),
        ({"batch_size": None}, TypeError, "batch_size must be an integer, got None"),
        ({"seed": None}, TypeError, "seed must be an integer, got None"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"seed": 2**64}, ValueError, "seed must be at most"),
        ({"drop_last": "no"}, TypeError, "drop_last must be True or False"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be from 0 to 1"),
        ({"rank": -1}, ValueError, "rank must be at least 0"),
        ({"world_size": 0}, ValueError, "world_size must be at least 1"),
        ({"order": gs.Shuffle}, TypeError, r"such as Shuffle\(\)"),
        ({"order": "shuffle"}, TypeError, r"such as Shuffle\(\)"),
        ({"engine": "resident"}, TypeError, r"Resident\(\)"),
        ({"transform": 3}, TypeError, "transform must be a function"),
        ({"transform": lambda batch: batch}, TypeError, r"transform must be a function of \(batch, info\)"),
        ({"device": "tpu"}, ValueError, "device must be"),
        ({"cache_dir": 3}, TypeError, "cache_dir must be the path of a local folder"),
    ],
)
def test_a_bad_argument_fails_in_the_constructor(arguments, error, message):
    with pytest.raises(error, match=message):
        gs.Loader(TABLE, **{"batch_size": 4} | arguments)


def test_a_transform_learns_its_step_and_draws_the_same_after_a_resume():
    def transform(batch, info):
        noise = torch.rand(2, generator=info.generator, device=batch["key"].device).tolist()
        return (info.epoch, info.step, info.steps, info.rank), noise

    with gs.Loader(TABLE, 3, transform=transform, rank=1, world_size=2) as loader:
        loader.set_epoch(2)
        whole = list(loader)
        loader.seek(2, 1)
        assert list(loader) == whole[1:]
    assert [place for place, _ in whole] == [(2, step, 4, 1) for step in range(4)]
    assert len({tuple(noise) for _, noise in whole}) == 4


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_a_failed_transform_ends_the_pass_before_its_batch(raised, seen):
    def transform(batch, info):
        if info.step == 2:
            raise raised
        return batch

    with gs.Loader(TABLE, 6, transform=transform) as loader:
        running = iter(loader)
        with pytest.raises(seen):
            list(running)
        with pytest.raises(RuntimeError, match="its transform failed"):
            next(running)
        assert loader.state_dict()["step"] == loader.stats()["batches"] == 2


def test_stats_count_what_was_handed_out(loader):
    assert set(loader.stats().values()) == {0}
    list(loader)
    list(islice(loader, 1))
    stats = loader.stats()
    assert (stats["rows"], stats["batches"], stats["bytes_spilled"]) == (26, 5, 0)
    assert stats["bytes_held"] > 0 < stats["first_batch_seconds"]
    loader.close()
    assert (loader.stats()["rows"], loader.stats()["bytes_held"]) == (26, 0)


def test_stats_tell_waiting_for_data_from_training(monkeypatch):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    with gs.Loader(TABLE, 6, order=gs.Custom(lambda rows, *_: spend(5) or range(len(rows)))) as loader:
        for _ in range(2):
            for _ in loader:
                spend(2.5)
        stats = loader.stats()
    # The time after an epoch's last batch is not the loader's to see.
    assert (stats["first_batch_seconds"], stats["wait_seconds"], stats["wait_fraction"]) == (5, 5, 5 / 20)


def test_the_log_names_the_engine_and_nothing_is_printed(loader, caplog, capsys):
    with caplog.at_level(logging.INFO, "gpu_shuffle"):
        list(loader)
    assert any(message.startswith("Engine: Resident, because") for message in caplog.messages)
    assert any(isinstance(handler, logging.NullHandler) for handler in logging.getLogger("gpu_shuffle").handlers)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("wrap", [iter, lambda loader: torch.utils.data.DataLoader(loader, batch_size=None)])
def test_a_warning_points_at_the_training_loop(wrap):
    with gs.Loader(pa.table({"x": [1.0, None]}), 1) as loader:
        loader.set_epoch(0)
        with pytest.warns(UserWarning, match="column 'x'") as caught:
            list(wrap(loader))
        assert [warning.filename for warning in caught] == [__file__]
        assert len(list(loader)) == 2


def test_explain_starts_nothing(loader):
    threads = set(threading.enumerate())
    text = loader.explain()
    assert all(words in text for words in ("20 rows", "Engine: Resident", "Shuffle with seed 0", "0 of 1"))
    assert set(threading.enumerate()) <= threads
    assert loader.stats()["bytes_held"] == 0
