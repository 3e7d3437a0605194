"""A state or a seek gives the rest of the unbroken stream."""

import json
from itertools import islice

import pytest

import gpu_shuffle as gs
from tests.support import data
from tests.support.ranks import Uneven, joined, key_table, steps_of

TABLE = key_table(26)
EPOCHS = 2


def run(loader):
    """The README's loop. It gives each batch, with the state that a checkpoint after it would hold."""
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            yield batch["key"].tolist(), json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize(
    "options",
    [{}, {"rank": 2, "world_size": 3}, {"drop_last": True}, {"order": Uneven(), "rank": 0, "world_size": 3}],
    ids=["one rank", "a tail of two steps", "drop_last", "uneven batches"],
)
def test_a_state_from_every_step_resumes_the_same_stream(device, engine, options):
    options = options | {"device": device, "engine": engine}
    with gs.Loader(TABLE, 4, **options) as loader:
        states = [loader.state_dict()]
        whole = list(run(loader))
        assert loader.state_dict() == whole[-1][1]
        for done, state in enumerate(states + [state for _, state in whole]):
            loader.load_state_dict(state)
            assert loader.state_dict() == state
            assert list(run(loader)) == whole[done:]

    state = states[0]
    for expected in whole:
        with gs.Loader(TABLE, 4, **options) as loader:
            loader.load_state_dict(state)
            batch, state = next(run(loader))
        assert (batch, state) == expected


@pytest.mark.parametrize(("batch_size", "world_size"), [(4, 2), (4, 3), (7, 1), (2, 5)])
def test_a_state_resumes_under_other_ranks_batches_devices_and_engines(
    tmp_path, device, engine, batch_size, world_size
):
    whole = joined(steps_of(key_table(61), 61, 1, epoch=1))
    with gs.Loader(data.keys(tmp_path / "a", 61), 4, rank=1, world_size=2, device="cpu") as loader:
        loader.set_epoch(1)
        list(islice(loader, 3))
        state = loader.state_dict()
    moved = data.keys(tmp_path / "b", 61, files=4)
    steps = steps_of(moved, batch_size, world_size, state=state, device=device, engine=engine)
    assert joined(steps) == whole[24:]
    assert all(0 < len(batch) <= batch_size for step in steps for batch in step)


def test_a_state_from_within_uneven_batches_resumes_under_other_ranks(device, engine):
    with gs.Loader(TABLE, 4, order=Uneven(), rank=0, world_size=2) as loader:
        loader.seek(0, 2)
        state = loader.state_dict()
    steps = steps_of(TABLE, 4, 3, state=state, order=Uneven(), device=device, engine=engine)
    assert joined(steps) == joined(Uneven().batches(26, 0)[4:])


def test_seek_gives_the_rest_of_the_epoch_and_then_the_next(device, engine):
    epochs = [[step[1] for step in steps_of(TABLE, 4, 3, epoch=epoch)] for epoch in (4, 5)]
    with gs.Loader(TABLE, 4, rank=1, world_size=3, device=device, engine=engine) as loader:
        for step in range(len(loader) + 1):
            loader.seek(4, step)
            assert (loader.epoch, len(loader), loader.state_dict()["step"]) == (4, 3, step)
            assert data.batches(loader) == epochs[0][step:]
            assert data.batches(loader) == epochs[1]
