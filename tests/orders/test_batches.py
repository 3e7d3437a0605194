"""Every order, through the loader, on every device and in every engine."""

import gc
import json
import weakref
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.support import data

ROWS = 123
_rng = np.random.default_rng(0)
TABLE = pa.table(
    {
        "key": np.arange(ROWS),
        "label": _rng.choice(["common", "rare", "rarest"], ROWS, p=[0.8, 0.15, 0.05]),
        "weight": _rng.random(ROWS),
        "source": [[key] * length for key, length in enumerate(_rng.integers(0, 20, ROWS))],
        "target": [[key] * length for key, length in enumerate(_rng.integers(1, 15, ROWS))],
    }
)
COLUMNS = {"key": "key", "source": gs.Padded("source", multiple_of=4), "target": gs.Padded("target")}
ORDERS = {
    "natural": gs.Stratified("label"),
    "balanced": gs.Stratified("label", shares="balanced", num_samples=150),
    "replacement": gs.Weighted("weight"),
    "no replacement": gs.Weighted("weight", num_samples=70, replacement=False),
    "by length": gs.ByLength("source", pool=4),
    "by tokens": gs.ByLength(["source", "target"], max_tokens=100),
    "custom": gs.Custom(lambda data, epoch, rng: rng.integers(0, len(data), 80 + 20 * epoch)),
    "lanes": gs.Lanes(),
}
every_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)


@pytest.fixture
def make():
    """Makes loaders, and closes them after the test."""

    def make(order, batch_size=8, source=TABLE, **settings):
        return stack.enter_context(
            gs.Loader(
                source,
                batch_size,
                order=order,
                **{"columns": ["key"] if not isinstance(order, gs.ByLength) else COLUMNS, "device": "cpu", **settings},
            )
        )

    with ExitStack() as stack:
        yield make


def ranks(make, order, world_size, **settings):
    return [make(order, rank=rank, world_size=world_size, **settings) for rank in range(world_size)]


def joined(loaders):
    """One pass of every rank, as the batches of each step in turn."""
    return [batch for step in zip(*map(data.batches, loaders), strict=True) for batch in step]


def flat(batches):
    return [row for batch in batches for row in batch]


@every_order
def test_an_order_is_the_same_on_any_device_engine_and_layout(tmp_path, make, order, device, engine):
    files, settings = data.write(tmp_path, TABLE, files=3, row_group_size=17), {"rank": 1, "world_size": 2}
    loader = make(order, source=files, columns=COLUMNS, device=device, engine=engine, **settings)
    reference, passes = make(order, columns=COLUMNS, engine=gs.Resident(), **settings), []
    for _ in range(2):
        steps = len(loader)
        passes.append(data.exact(list(loader)))
        assert passes[-1] == data.exact(list(reference))
        assert len(passes[-1]) == steps
    assert (passes[0] != passes[1]) == order.reshuffles


@every_order
def test_the_seed_decides_the_order(make, order):
    assert (data.batches(make(order, seed=1)) != data.batches(make(order, seed=2))) == order.reshuffles


@every_order
def test_ranks_take_equal_steps_and_join_up_to_the_one_rank_sequence(make, order):
    whole = data.batches(make(order, 24 if isinstance(order, gs.Lanes) else 8))
    dealt = joined(ranks(make, order, 3))
    assert all(dealt)
    assert flat(dealt) == flat(whole)


@every_order
def test_a_state_resumes_to_the_same_batches_on_any_device_and_engine(make, order, device, engine):
    unbroken = make(order)
    unbroken.set_epoch(1)
    batches = iter(unbroken)
    list(islice(batches, 3))
    resumed = make(order, device=device, engine=engine)
    resumed.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    assert data.batches(resumed) == data.batches(batches)
    assert data.batches(resumed) == data.batches(unbroken)


@pytest.mark.parametrize("name", ["by length", "by tokens"])
@pytest.mark.parametrize("world_size", [3, 7])
def test_by_length_resumes_at_every_step_under_any_world_size(make, name, world_size):
    same, other = ranks(make, ORDERS[name], world_size), ranks(make, ORDERS[name], 2)
    states = [same[0].state_dict() for _ in same[0]]
    same[0].set_epoch(0)
    whole = joined(same)
    for step, state in enumerate(states[:-1], 1):
        for loader in (*same, *other):
            loader.load_state_dict(state)
        assert joined(same) == whole[step * world_size :]
        assert flat(joined(other)) == flat(whole[step * world_size :])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("by length", {"batch_size": 9}, "depends on batch_size = 8"),
        ("lanes", {"rank": 0, "world_size": 2}, "depends on world_size x batch_size = 8"),
        ("by length", {"order": gs.ByLength("source", pool=5)}, "pool=4.*pool=5"),
        ("balanced", {"order": gs.Stratified("label", num_samples=150)}, "shares='balanced'.*shares=None"),
        ("replacement", {"order": gs.Weighted("weight", replacement=False)}, "replacement=True.*replacement=False"),
        ("custom", {"order": gs.Custom(lambda data, *_: range(80))}, "not the one that the state was saved in"),
        ("by length", {"columns": {"source": gs.Padded("source", max_length=3)}}, "not the one that the state was"),
        ("natural", {"source": TABLE.take(np.arange(ROWS)[::-1])}, "not the one that the state was"),
        ("replacement", {"source": TABLE.take(np.arange(ROWS)[::-1])}, "not the one that the state was"),
    ],
)
@pytest.mark.filterwarnings("ignore:The state was saved over other data")
def test_a_mid_epoch_state_refuses_a_change_in_what_the_order_depends_on(make, name, change, message):
    def resume():
        changed = make(**{"order": ORDERS[name], **change})
        changed.load_state_dict(saved.state_dict())
        next(iter(changed))

    saved = make(ORDERS[name])
    next(iter(saved))
    with pytest.raises(ValueError, match=message):
        resume()


@every_order
def test_a_dropped_loader_is_freed_without_the_collector(order):
    gc.disable()
    try:
        loader = gs.Loader(TABLE, 8, columns=COLUMNS, order=order, device="cpu")
        next(iter(loader))
        alive = weakref.ref(loader)
        del loader
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("batch_size", "world_size"), [(5, 1), (16, 3), (7, 4)])
def test_every_rank_s_batch_holds_each_class_in_its_share(make, batch_size, world_size):
    shares, labels = {"common": 0.5, "rare": 0.3, "rarest": 0.2}, TABLE["label"].to_numpy()
    for batch in joined(ranks(make, gs.Stratified("label", shares=shares), world_size, batch_size=batch_size)):
        assert all(abs(sum(labels[batch] == label) - share * len(batch)) < 2 for label, share in shares.items())


def test_shares_can_change_with_the_epoch(make, engine):
    order = gs.Stratified(
        "label", shares=lambda epoch: {"common": 4 - epoch, "rare": epoch, "rarest": 0}, num_samples=40
    )
    loader = make(order, columns=["label"], engine=engine)
    assert [data.columns(loader)["label"].count("rare") for _ in range(3)] == [0, 10, 20]


def test_orders_work_on_the_rows_that_a_filter_leaves(tmp_path, make, engine):
    source = gs.Parquet(data.write(tmp_path, TABLE, files=2), filters=[("key", ">=", 100)])
    for name in ("natural", "by length"):
        assert sorted(flat(data.batches(make(ORDERS[name], source=source, engine=engine)))) == list(range(100, ROWS))
    assert data.batches(make(gs.Custom(lambda data, *_: [0, len(data) - 1]), source=source, engine=engine)) == [
        [100, 122]
    ]


@pytest.mark.parametrize("keys", ["source", ["source", "target"]], ids=str)
def test_no_padded_column_exceeds_max_tokens_and_the_longest_row_is_first(make, keys, device, engine):
    batches = list(make(gs.ByLength(keys, max_tokens=60), 6, device=device, engine=engine))
    assert sorted(flat(batch["key"].tolist() for batch in batches)) == list(range(ROWS))
    assert max(len(batch["key"]) for batch in batches) <= 6
    for batch in batches:
        assert max(batch["source"].values.numel(), batch["target"].values.numel()) <= 60
        assert batch["source"].lengths.tolist() == sorted(batch["source"].lengths.tolist(), reverse=True)
        assert [row[0] for row in data.rows_of(batch["target"])] == batch["key"].tolist()


def test_by_length_takes_a_ragged_column_under_any_key(make):
    for batch in make(gs.ByLength("ids"), columns={"ids": gs.Ragged("source")}):
        assert (batch["ids"].offsets.diff().diff() <= 0).all()


def test_by_length_with_drop_last_gives_only_full_batches(make):
    assert [len(batch) for batch in joined(ranks(make, ORDERS["by length"], 4, drop_last=True))] == [8] * 12


def test_each_lane_continues_in_the_next_batch_and_the_rest_is_dropped(make, device, engine):
    steps = np.reshape(joined(ranks(make, gs.Lanes(), 2, batch_size=5, device=device, engine=engine)), (-1, 10))
    assert steps.T.ravel().tolist() == list(range(120))


def test_a_custom_order_is_called_once_its_epoch_is_selected_and_never_ahead(make, device, engine):
    calls, losses = [], np.zeros(ROWS)

    def hardest(data, epoch, rng):
        calls.append(epoch)
        return np.argsort(-losses - data["weight"] / 10)[:20]

    loader = make(gs.Custom(hardest, columns=["weight"]), device=device, engine=engine)
    loader.start()
    assert calls == []
    for epoch in range(3):
        losses[:] = np.arange(ROWS) // 20 == epoch
        loader.set_epoch(epoch)
        assert sorted(flat(data.batches(loader))) == list(range(20 * epoch, 20 * epoch + 20))
        loader.state_dict()
        assert calls == list(range(epoch + 1))


def test_a_custom_order_may_reuse_the_array_that_it_returned(make):
    index = np.arange(ROWS)
    loader = make(gs.Custom(lambda *_: index))
    assert len(loader) == 16
    index[:] = 0
    assert flat(data.batches(loader)) == list(range(ROWS))
