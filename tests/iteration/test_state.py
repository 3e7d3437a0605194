"""The saved state: its format, and what it refuses."""

import io
from itertools import islice

import pytest
import torch

import gpu_shuffle as gs
from tests.support import data
from tests.support.ranks import key_table, steps_of

TABLE = key_table(20)

# Checkpoints like this one exist, and must load in every later release.
RELEASED = {
    "version": 1,
    "epoch": 3,
    "step": 2,
    "position": 12,
    "finished": False,
    "world_size": 2,
    "depends_on": "",
    "plan": "",
    "seed": 7,
    "num_rows": 20,
    "order": "Shuffle",
}
GOLDEN = RELEASED | {"plan": "/f71be624/b4bf03b5/d12b89a4/8c1b287d/"}
GOLDEN_REST = [[[4, 15, 5], [13, 1, 12]], [[14], [16]]]


def golden_loader(**options):
    return gs.Loader(TABLE, 3, **{"seed": 7, "rank": 0, "world_size": 2} | options)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_format_is_pinned_and_the_same_on_every_rank(rank):
    with golden_loader(rank=rank) as loader:
        loader.set_epoch(3)
        list(islice(loader, 2))
        assert loader.state_dict() == GOLDEN
    for state in (RELEASED, GOLDEN):
        assert steps_of(TABLE, 3, 2, state=state, seed=7) == GOLDEN_REST


def test_a_state_survives_a_weights_only_load():
    file, loader = io.BytesIO(), golden_loader(seed=2**64 - 1)
    torch.save(loader.state_dict(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == loader.state_dict()


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_state_from_the_end_stays_in_its_epoch_and_resumes_with_the_next(drop_last):
    with golden_loader(drop_last=drop_last) as loader:
        in_last_step = [loader.state_dict() for _ in loader][-1]
        assert loader.state_dict() == in_last_step
        assert (in_last_step["epoch"], in_last_step["position"], in_last_step["finished"]) == (0, 20, True)
        following = data.batches(loader)

        loader.load_state_dict(in_last_step)
        assert (loader.epoch, data.batches(loader)) == (1, following)

        loader.load_state_dict(in_last_step)
        loader.set_epoch(1)
        assert data.batches(loader) == following

        loader.load_state_dict(in_last_step)
        loader.set_epoch(0)
        assert (loader.epoch, data.batches(loader), loader.state_dict()) == (0, [], in_last_step)
        assert data.batches(loader) == following


def test_a_state_is_a_copy():
    with golden_loader() as loader:
        given = dict(GOLDEN)
        loader.load_state_dict(given)
        given["position"] = loader.state_dict()["position"] = 1
        assert loader.state_dict() == GOLDEN


@pytest.mark.parametrize(
    ("state", "message"),
    [
        *(({k: v for k, v in GOLDEN.items() if k != key}, f"it has no '{key}'") for key in GOLDEN),
        *((GOLDEN | {key: None}, f"its '{key}' is None") for key in GOLDEN),
        ({"loader": GOLDEN}, "malformed"),
        (GOLDEN | {"version": 0}, "its 'version' is 0"),
        (GOLDEN | {"epoch": -1}, "its 'epoch' is -1"),
        (GOLDEN | {"epoch": 2**63}, "epoch must be at most"),
        (GOLDEN | {"step": True}, "its 'step' is True"),
        (GOLDEN | {"position": 12.0}, "its 'position' is 12.0"),
        (GOLDEN | {"position": 21}, "no place in an epoch of 20 rows"),
        (GOLDEN | {"position": 20}, "no place in an epoch of 20 rows"),
        (GOLDEN | {"finished": True}, "no place in an epoch of 20 rows"),
        (GOLDEN | {"position": 0}, "past an epoch's start, yet at position 0"),
        (GOLDEN | {"plan": "a/b"}, "its 'plan' is 'a/b'"),
        ({"version": 2}, "format version 2.*Upgrade gpu_shuffle"),
        (GOLDEN | {"seed": 8, "num_rows": 21}, "seed is 8 in the state and 7 here; num_rows is 21 in the state and 20"),
        (GOLDEN | {"order": "Sequential"}, "order is Sequential in the state and Shuffle here"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(state, message):
    loader = golden_loader()
    loader.seek(1, 1)
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert loader.state_dict() == before


@pytest.mark.parametrize("state", [None, "checkpoint.pt", [GOLDEN]])
def test_a_state_must_be_a_dict(state):
    with pytest.raises(TypeError, match="A state must be a dict"):
        golden_loader().load_state_dict(state)


@pytest.mark.parametrize("options", [{"world_size": 9}, {"world_size": 3, "drop_last": True}])
def test_rows_that_cannot_be_dealt_again_name_the_way_on(engine, options):
    with golden_loader(engine=engine, **options) as loader:
        loader.start()
        loader.load_state_dict(GOLDEN)
        with pytest.raises(ValueError, match=r"seek\(epoch \+ 1, 0\), here seek\(4, 0\)"):
            next(iter(loader))
        assert loader.state_dict() == GOLDEN
        loader.seek(4, 0)
        assert len(list(loader)) == len(loader)


def test_a_custom_order_that_has_changed_is_refused_in_mid_epoch():
    with golden_loader(order=gs.Custom(lambda *_: range(20))) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with golden_loader(order=gs.Custom(lambda *_: range(19, -1, -1))) as loader:
        loader.load_state_dict(state)
        with pytest.raises(ValueError, match=r"not the one that the state was saved in.*seek\(1, 0\)"):
            next(iter(loader))
