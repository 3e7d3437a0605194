import math

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpu_shuffle as gs
from gpu_shuffle.orders.indexes import MAX_INDEXED
from tests.orders.planning import Columns
from tests.support import data

TABLE = pa.table(
    {
        "key": range(6),
        "label": ["cat", "dog"] * 3,
        "tokens": [[1] * length for length in (3, 9, 1, 0, 10, 2)],
        "other": [[1] * length for length in (1, 1, 20, 1, 1, 1)],
    }
)
COLUMNS = {"key": "key", "tokens": gs.Padded("tokens", multiple_of=4)}


def loader(order, table=TABLE, batch_size=2, columns=COLUMNS, **settings):
    return gs.Loader(table, batch_size, columns=columns, order=order, device="cpu", **settings)


def first_pass(*arguments, **settings):
    with loader(*arguments, **settings) as made:
        return data.columns(made)["key"]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: gs.Stratified(["a"]), TypeError, "column's name"),
        (lambda: gs.Stratified("a", shares="equal"), ValueError, "\"balanced\" or a mapping.*'equal'"),
        (lambda: gs.Stratified("a", shares=[1, 2]), TypeError, "mapping of class to share"),
        (lambda: gs.Stratified("a", shares={1: "2"}), TypeError, "class 1 the share '2'"),
        (lambda: gs.Stratified("a", shares={1: -1}), ValueError, "class 1 the share -1"),
        (lambda: gs.Stratified("a", shares={1: math.nan}), ValueError, "class 1 the share nan"),
        (lambda: gs.Stratified("a", shares={1: 0}), ValueError, "positive share"),
        (lambda: gs.Stratified("a", num_samples=0), ValueError, "num_samples must be at least 1"),
        (lambda: gs.Weighted(np.ones(3)), TypeError, "column's name"),
        (lambda: gs.Weighted("a", num_samples=2**31), ValueError, "num_samples must be at most"),
        (lambda: gs.Weighted("a", replacement="no"), TypeError, "replacement must be True or False"),
        (lambda: gs.ByLength([]), TypeError, "keys must be"),
        (lambda: gs.ByLength(gs.Padded("a")), TypeError, "keys must be"),
        (lambda: gs.ByLength("a", pool=0), ValueError, "pool must be at least 1"),
        (lambda: gs.ByLength("a", max_tokens=1.5), TypeError, "max_tokens must be an integer"),
        (lambda: gs.Custom([2, 1]), TypeError, r"function of \(data, epoch, rng\)"),
        (lambda: gs.Custom(lambda data: [0]), TypeError, r"function of \(data, epoch, rng\)"),
        (lambda: gs.Custom(lambda *_: [0], columns=[1]), TypeError, "column's name"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("order", "settings", "message"),
    [
        (gs.Stratified("lable"), {}, "Did you mean 'label'"),
        (gs.Stratified("tokens"), {}, "one class for each row"),
        (gs.Stratified("label", num_samples=1), {"drop_last": True}, "leaves no steps"),
        (gs.Weighted("label"), {}, "needs a column of numbers.*use Stratified"),
        (gs.Weighted("key", num_samples=7, replacement=False), {}, "num_samples=7 .* from 6 rows"),
        (gs.ByLength("token"), {}, "Did you mean 'tokens'"),
        (gs.ByLength("key"), {}, "not the key of a Padded or Ragged"),
        (gs.ByLength("tokens"), {"batch_size": 7, "drop_last": True}, "leaves no steps"),
        (gs.Custom(lambda *_: [0], columns=["nope"]), {}, "no column 'nope'"),
        (gs.Lanes(), {"batch_size": 4, "rank": 0, "world_size": 2}, "2 x 4 lanes.*there are 6"),
    ],
)
def test_data_that_does_not_suit_is_refused_by_the_constructor(order, settings, message):
    with pytest.raises(ValueError, match=message):
        loader(order, **settings)


@pytest.mark.parametrize("order", [gs.Stratified("a"), gs.Weighted("a"), gs.ByLength("a"), gs.Custom(lambda *_: [0])])
def test_more_rows_than_an_index_holds_are_refused_unread(order):
    rows = Columns(a=[1])
    rows.num_rows = MAX_INDEXED + 1
    with pytest.raises(ValueError, match=r"up to 2,147,483,647 rows.*Use Shuffle"):
        order.check(rows)


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize(
    ("weight", "fault"), [(-0.5, r"negative \(-0.5\)"), (math.nan, "NaN"), (None, "null"), (math.inf, "infinite")]
)
def test_a_bad_weight_is_named_with_its_row(tmp_path, weight, fault, replacement):
    source = data.write(tmp_path, TABLE.append_column("w", [[1, 1, 1, 1, weight, 1]]), files=2)
    with pytest.raises(ValueError, match=f"weight of row 4 in column 'w' is {fault}"):
        first_pass(gs.Weighted("w", replacement=replacement), source)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (gs.Weighted("zero"), "column 'zero' are all zero"),
        (gs.Weighted("key", num_samples=6, replacement=False), "from 5 rows with a positive weight"),
        (gs.Stratified("label", shares={"cat": 1}), "lacks 'dog'.*0 leaves it out"),
        (gs.Stratified("label", shares={"cat": 1, "dgo": 1}), "class 'dgo'.*Did you mean 'dog'"),
        (gs.Stratified("zero", shares={"0": 1}), "class '0'.*Its classes are 0"),
        (gs.Stratified("label", shares=lambda epoch: {"cat": -1}), r"shares\(0\) gives class 'cat' the share -1"),
        (gs.ByLength("tokens", max_tokens=11), r"Row 4 of column 'tokens' has 10 tokens \(12 when.*max_tokens=11.*: 2"),
    ],
)
def test_values_that_do_not_suit_are_named_at_the_first_batch(order, message):
    with pytest.raises(ValueError, match=message):
        first_pass(order, TABLE.append_column("zero", [[0] * 6]))


def test_max_tokens_also_binds_a_padded_column_that_is_no_key_unless_it_is_truncated():
    order = gs.ByLength("tokens", max_tokens=12)
    with pytest.raises(ValueError, match="Row 2 of column 'other' has 20 tokens"):
        first_pass(order, columns={**COLUMNS, "other": gs.Padded("other")})
    assert sorted(first_pass(order, columns={**COLUMNS, "other": gs.Padded("other", max_length=12)})) == list(range(6))


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (None, TypeError, "is None"),
        ({1, 2}, TypeError, "is a set"),
        ([[0], [1, 2]], TypeError, "no array of numbers"),
        ([], ValueError, "is empty"),
        ([[0, 1]], ValueError, r"shape \(1, 2\)"),
        ([0.0, 1.0], TypeError, "holds float64"),
        ([True] * 6, TypeError, "np.flatnonzero"),
        ([0, 6], ValueError, "row 6 at position 1"),
        ([-1], ValueError, "row -1 at position 0"),
        (np.array([2**64 - 1], np.uint64), ValueError, "row 18446744073709551615"),
    ],
    ids=str,
)
def test_a_custom_result_is_validated(result, error, message):
    with pytest.raises(error, match=f"custom order of epoch 0 .*{message}"):
        first_pass(gs.Custom(lambda *_: result))


@pytest.mark.parametrize(
    "result", [[5, 3, 1], range(5, 0, -2), np.uint8([1, 3, 5])[::-1], torch.tensor([5, 3, 1])], ids=str
)
def test_a_custom_result_may_be_any_sequence_of_integers(result):
    assert first_pass(gs.Custom(lambda *_: result)) == [5, 3, 1]


def test_a_custom_order_can_neither_read_unlisted_columns_nor_change_listed_ones():
    with pytest.raises(KeyError, match=r"'key'.*columns="):
        first_pass(gs.Custom(lambda data, *_: data["key"]))
    with pytest.raises(ValueError, match="read-only"):
        first_pass(gs.Custom(lambda data, *_: data["key"].sort(), columns=["key"]))


def test_nulls_reach_a_custom_order_as_nan_unless_that_would_change_ids():
    order = gs.Custom(lambda data, *_: np.flatnonzero(np.isnan(data["id"])), columns=["id"])
    assert first_pass(order, TABLE.append_column("id", [[1, None, 3, 4, None, 6]])) == [1, 4]
    with pytest.raises(ValueError, match="'id' has nulls, and integers that would change"):
        first_pass(order, TABLE.append_column("id", [[2**53 + 1, None, 3, 4, 5, 6]]))
