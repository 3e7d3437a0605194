"""Orders are planned on the loader's device, give the host's rows, and bring no row to the host."""

import decimal
import math
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpu_shuffle as gs
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.orders import indexes
from gpu_shuffle.rows import offsets_of
from tests import simulation
from tests.orders import planning, test_golden
from tests.support import data
from tests.support.devices import cudf_frame

needs_rapids = pytest.mark.skipif(not simulation.HAS_RAPIDS, reason="needs RAPIDS; `make test-rapids` runs it")


def table_of(count):
    rng = np.random.default_rng(0)
    source, target = (offsets_of(rng.integers(0, 9, count)) for _ in range(2))
    return pa.table(
        {
            "key": np.arange(count),
            "label": pa.array(rng.integers(0, 9, count), mask=rng.random(count) < 0.1),
            "word": pa.array(rng.integers(0, 50, count)).cast(pa.string()),
            "weight": rng.random(count, np.float32).round(2),
            "source": pa.LargeListArray.from_arrays(source, np.ones(source[-1], np.int8)),
            "target": pa.LargeListArray.from_arrays(target, np.ones(target[-1], np.int8)),
        }
    )


SMALL, LARGE = table_of(300), table_of(100_000)
COLUMNS = {"key": "key", "source": gs.Padded("source", multiple_of=2), "target": gs.Ragged("target")}
ORDERS = {
    "integers": gs.Stratified("label"),
    "strings": gs.Stratified("word", shares="balanced"),
    "replacement": gs.Weighted("weight"),
    "no replacement": gs.Weighted("weight", replacement=False),
    "one key": gs.ByLength("source", pool=10),
    "two keys": gs.ByLength(["source", "target"], pool=10),
    "one key, max_tokens": gs.ByLength("source", max_tokens=2048),
    "two keys, max_tokens": gs.ByLength(["source", "target"], max_tokens=2048),
    "aligned": gs.ByLength("source", pool=10, align_ranks=True),
    "aligned, max_tokens": gs.ByLength(["source", "target"], max_tokens=2048, align_ranks=True),
}
each_kind = pytest.mark.parametrize("name", ["integers", "replacement", "one key"])


def loader(source, order, device="cuda", batch_size=16, **options):
    columns = COLUMNS if isinstance(order, gs.ByLength) else ["key"]
    return gs.Loader(source, batch_size, columns=columns, order=order, device=device, **options)


def keys(batches):
    return [batch["key"].tolist() for batch in batches]


def epochs(*arguments, count=2, **options):
    with loader(*arguments, **options) as made:
        return [keys(made) for _ in range(count)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return data.write(tmp_path_factory.mktemp("large"), LARGE, files=2, row_group_size=25_000)


@needs_rapids
@pytest.mark.parametrize("kind", ["parquet", "cudf"])
@pytest.mark.parametrize("name", ORDERS)
def test_no_row_comes_to_the_host(machine, files, name, kind, monkeypatch):
    # The rank is alone on its machine. Several would pass their shares of the rows on through the host.
    for variable, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(variable, value)
    order, source = ORDERS[name], files if kind == "parquet" else cudf_frame(LARGE)
    options = {"batch_size": 512, "count": 1, "engine": gs.Resident(), "rank": 1, "world_size": 2}
    machine.counts.clear()
    found = epochs(source, order, **options)
    assert machine.counts["bytes_to_host"] / len(LARGE) < 0.1
    # A plan that was made on the host would go up at 8 bytes a row.
    assert machine.counts["bytes_to_device"] / len(LARGE) < (4.2 if isinstance(order, gs.Stratified) else 0.5)
    assert found == epochs(LARGE, order, "cpu", **options)


@pytest.mark.parametrize("name", [name for name in test_golden.ORDERS if name not in ("lanes", "custom")])
def test_the_released_orders_and_digests(gpu, monkeypatch, name):
    backend, plans = Device.choose(gpu).open(1), planning.plans

    def brought_to_host(*arguments, **options):
        for plan in plans(*arguments, **options, backend=backend):
            assert isinstance(plan.index, backend.xp.ndarray)
            yield pickle.loads(pickle.dumps(plan))

    monkeypatch.setattr(test_golden, "plans", brought_to_host)
    monkeypatch.setattr(indexes, "_DEVICE_SLICE", 500)
    assert test_golden.record(test_golden.ORDERS[name]) == test_golden.GOLDEN[name]


@pytest.mark.parametrize(
    "values",
    [
        pa.array([True, False, True, True, False]),
        pa.array([2**64 - 1, 2**53 + 1, 0, 2**63, 2**63 + 1025], pa.uint64()),
        pa.array([0.0, -0.0, 1e-45, 1e-40, 3e-45], pa.float32()),
        pa.array([5e-324, 0, 1e-323, 2e-323, -0.0]),
        pa.array([1.7e308, 1e308, 5e-324, 1, 1e307]),
        pa.array([decimal.Decimal(text) for text in ("0.1", "0.7", "0", "1.23", "0.1")]),
    ],
    ids=lambda values: str(values.type),
)
def test_each_type_of_number_gives_the_hosts_classes_and_weights(tmp_path, gpu, values):
    source = data.write(tmp_path, {"key": range(20), "c": pa.concat_arrays([values] * 4)}, files=2)
    for order in (gs.Stratified("c"), gs.Weighted("c"), gs.Weighted("c", replacement=False)):
        with loader(source, order, gpu, 2) as ours, loader(source, order, "cpu", 2) as theirs:
            ours.seek(0, 1)
            theirs.seek(0, 1)
            assert (ours.state_dict(), keys(ours)) == (theirs.state_dict(), keys(theirs))


@pytest.mark.parametrize(
    ("order", "values"),
    [
        *((gs.Weighted("c"), [1, 1, 1, fault, -1, 1]) for fault in (-1e-20, math.nan, None, math.inf)),
        (gs.Weighted("c"), [0.0, -0.0] * 3),
        (gs.Weighted("c", num_samples=4, replacement=False), [0, 1] * 3),
        (gs.Stratified("c", shares={1: 1}), [math.nan, 2.0, -0.0, None, 1.0, 0.0]),
        (gs.ByLength("source", max_tokens=5), [0] * 6),
    ],
)
def test_values_that_do_not_suit_get_the_hosts_message(tmp_path, gpu, order, values):
    source, messages = data.write(tmp_path, SMALL[:6].append_column("c", [values]), files=2), []
    for device in (gpu, "cpu"):
        with pytest.raises(ValueError, match=r"'c'|'source'") as raised:
            epochs(source, order, device)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


@each_kind
def test_buckets_deal_rows_by_a_plan_on_the_device(gpu, name):
    options = {"engine": gs.Buckets(num_reducers=3), "rank": 0, "world_size": 2}
    assert epochs(SMALL, ORDERS[name], gpu, **options) == epochs(SMALL, ORDERS[name], "cpu", **options)


@pytest.mark.parametrize("name", ["integers", "replacement"])
def test_a_plan_may_be_dropped_while_the_trainers_stream_still_reads_it(machine, name):
    expected = epochs(SMALL, ORDERS[name], "cpu", count=4)
    with loader(SMALL, ORDERS[name], engine=gs.Resident()) as made, torch.cuda.stream(torch.cuda.Stream()):
        for epoch in range(4):
            made.set_epoch(epoch)
            batches = iter(made)
            assert keys(batches if epoch % 2 else [next(batches)]) == expected[epoch][: None if epoch % 2 else 1]


@pytest.mark.parametrize("name", ["integers", "replacement"])
def test_planning_makes_no_context_until_the_gpu_is_settled_and_then_moves_there(name):
    expected = epochs(SMALL, ORDERS[name], "cpu")
    with simulation.installed(gpus=2) as machine, loader(SMALL, ORDERS[name]) as made:
        assert (len(made), machine.contexts) == (len(expected[0]), set())
        torch.cuda.set_device(1)
        assert (keys(made), machine.counts["sum_stripes"]) == (expected[0], 0)
        assert (keys(made), machine.counts["sum_stripes"], machine.contexts) == (expected[1], 1, {1})


@pytest.mark.parametrize("engine", [gs.Resident(), gs.Buckets()], ids=["resident", "buckets"])
def test_a_plan_follows_a_program_that_selects_another_gpu_before_loading(engine):
    expected = epochs(SMALL, ORDERS["replacement"], "cpu")
    with simulation.installed(gpus=2) as machine, loader(SMALL, ORDERS["replacement"], engine=engine) as made:
        torch.cuda.set_device(0)
        assert (len(made), machine.counts["random_bits"]) == (len(expected[0]), 1)
        torch.cuda.set_device(1)
        assert [keys(made), keys(made)] == expected


@each_kind
def test_the_host_makes_a_plan_that_would_crowd_the_gpu(name):
    with simulation.installed(memory=20_000_000) as machine:
        found = epochs(LARGE, ORDERS[name], batch_size=1000, count=1, engine=gs.Resident())
    assert machine.counts["sum_stripes"] == 0
    assert found == epochs(LARGE, ORDERS[name], "cpu", batch_size=1000, count=1)


@pytest.mark.parametrize("kind", [gs.Stratified, gs.Weighted])
def test_many_samples_of_few_rows_count_as_a_large_plan(kind):
    for samples, on_device in (1000, 1), (100_000, 0):
        with simulation.installed(memory=20_000_000) as machine:
            epochs(SMALL, kind("weight", num_samples=samples), batch_size=1000, count=1)
        assert machine.counts["sum_stripes"] == on_device


@each_kind
def test_a_plan_stays_out_of_a_gpus_memory_limit(machine, name):
    assert epochs(SMALL, ORDERS[name], engine=gs.Buckets(memory_limit="1MB")) == epochs(SMALL, ORDERS[name], "cpu")
    assert machine.counts["sum_stripes"] == 0


@each_kind
def test_closing_frees_the_plans(machine, name):
    with loader(SMALL, ORDERS[name]) as made:
        assert len(made)
        assert machine.used_bytes(0) > 8 * len(SMALL)
    assert machine.used_bytes(0) == 0
