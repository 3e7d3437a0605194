"""Specs and orders are immutable values."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.support import data


def backwards(data, epoch, rng):
    return range(len(data))[::-1]


def values():
    return [
        gs.Column("a"),
        gs.Column("a", dtype="float32", fill=0),
        gs.Stack(["a", gs.Category("b", buckets=3)]),
        gs.Category("a", buckets=3),
        gs.Category("a", vocabulary=np.arange(3)),
        gs.Category("a", vocabulary=[2, 1, 0]),
        gs.Ragged("a"),
        gs.Padded("a", max_length=3),
        gs.Padded(gs.Category("a", buckets=3), length=3, keep="last", side="left"),
        gs.Category("a", buckets=3, tokenizer=str.split),
        gs.Jagged(["a", "b"]),
        gs.Jagged({"b": "b", "a": gs.Category("a", vocabulary=[1])}),
        gs.Shuffle(),
        gs.Sequential(),
        gs.Lanes(),
        gs.Mix(),
        gs.Mix([1, 2], num_samples=10**12),
        gs.Mix({"a": 1, "b": 2}),
        gs.Stratified("a"),
        gs.Stratified("a", shares={0: 1, 1: 2}),
        gs.Weighted("a", num_samples=5),
        gs.ByLength(["a", "b"], pool=3),
        gs.Custom(backwards, columns=["a"]),
    ]


def test_every_spec_and_order_is_covered():
    exported = [getattr(gs, name) for name in gs.__all__]
    kinds = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, gs.Spec | gs.Order)}
    assert kinds - {gs.Spec, gs.Order} == set(map(type, values()))


def test_they_are_equal_exactly_when_their_arguments_are():
    for i, one in enumerate(values()):
        assert [one == other for other in values()] == [i == j for j in range(len(values()))]
    assert set(values()) == set(pickle.loads(pickle.dumps(values())))


@pytest.mark.parametrize("value", values(), ids=lambda value: type(value).__name__)
def test_they_cannot_be_changed(value):
    for name in [*vars(value), "other"]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, name, None)


@pytest.mark.parametrize("form", [list, tuple, np.array, pa.array, pd.Series, pd.Index])
def test_a_vocabulary_is_equal_to_the_same_items_in_any_form(form):
    assert gs.Category("a", vocabulary=form([3, 1])) == gs.Category("a", vocabulary=np.array([3, 1]))
    assert gs.Category("a", vocabulary=form([3, 1])) != gs.Category("a", vocabulary=np.array([3, 1, 2]))


@pytest.mark.parametrize("form", [list, np.array])
def test_later_changes_to_their_arguments_do_not_reach_them(form):
    items, shares = form([5, 6]), {5: 1, 6: 0}
    spec, order = gs.Category("a", vocabulary=items), gs.Stratified("a", shares=shares)
    items[:], shares[6] = [6, 5], 1
    with gs.Loader(pa.table({"a": [5, 6]}), 2, columns={"a": spec}, order=order, device="cpu") as loader:
        assert data.columns(loader) == {"a": [1, 1]}
