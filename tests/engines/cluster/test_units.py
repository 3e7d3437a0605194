"""What needs no cluster."""

import subprocess
import sys

import numpy as np
import pytest

import gpu_shuffle as gs
from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.engines.cluster.launch.caller import assign_ranks
from gpu_shuffle.engines.cluster.launch.rank import WorkerInfo
from gpu_shuffle.engines.cluster.parts import SourceRows, assign, cut_fragments, cut_parts
from gpu_shuffle.orders.plan import PermutedPlan
from tests.support import data


@pytest.mark.parametrize("seed", range(20))
def test_shards_cover_the_parts_and_are_within_a_part_of_even(seed):
    rng = np.random.default_rng(seed)
    sizes, workers = rng.lognormal(10, 1, rng.integers(1, 200)).tolist(), int(rng.integers(1, 9))
    runs = cut_fragments(sizes, workers, 1000)
    assert [part for run in runs for part in run] == list(range(len(sizes)))
    assert all(runs)
    assert len(runs) <= workers
    assert max(sum(sizes[run.start : run.stop]) for run in runs) <= sum(sizes) / workers + max(sizes)


@pytest.mark.parametrize(("packed_bytes", "each"), [(1, 1), (8 << 32, 1), (16 << 32, 2), (10**15, 4)])
def test_a_worker_has_few_shards_however_large_the_data(packed_bytes, each):
    assert len(cut_fragments([1.0] * 10_000, 8, packed_bytes)) == 8 * each


def test_parts_that_a_rank_makes_itself_are_small_however_many_there_are():
    parts = cut_parts([1] * 1000, [8e6] * 1000, [None] * 1000, 3, 100, made_here=True)
    assert [index for part in parts for index in part.fragments] == list(range(1000))
    assert max(len(part.fragments) for part in parts) <= 9


def test_a_frames_partitions_make_a_part_on_each_worker_that_holds_some():
    parts = cut_parts([5, 1, 2, 4], [1.0] * 4, ["a", "b", "b", "a"], 9, 100)
    assert [(part.home, part.fragments, part.rows.runs) for part in parts] == [
        ("a", [0, 3], [range(5), range(8, 12)]),
        ("b", [1, 2], [range(5, 8)]),
    ]


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_is_run_backwards_over_any_runs_of_rows(seed):
    rng, host, plan = np.random.default_rng(seed), host_backend(), PermutedPlan(Permutation.keyed(200, seed, 0))
    runs = [range(*ends) for ends in np.sort(rng.choice(201, 8, replace=False)).reshape(4, 2).tolist()]
    source_rows = np.concatenate(runs)
    first, stop = np.sort(rng.choice(len(source_rows) + 1, 2, replace=False)).tolist()
    rows, positions = SourceRows(runs).positions_of(plan, host, first, stop)
    assert rows.tolist() == list(range(stop - first))
    assert plan.rows_at(host, positions).tolist() == source_rows[first:stop].tolist()


@pytest.mark.parametrize(
    ("required", "cached_by", "expected"),
    [
        ("....", "....", "abab"),
        ("..a.", ".b..", "abab"),  # A rank that comes while another is placing them.
        ("....", "bbaa", "bbaa"),
        ("....", "b...", "baab"),
        ("....", "aaaa", "aabb"),  # One worker's cache does not put all the rows there.
        ("bb..", "....", "bbaa"),
        ("bbbb", "aaaa", "bbbb"),
    ],
)
def test_parts_go_where_they_are_and_else_where_there_is_room(required, cached_by, expected):
    chosen = assign(["a", "b"], [one.strip(".") or None for one in required], [one.strip(".") for one in cached_by])
    assert "".join(chosen) == expected


def enlisted(*workers):
    return [WorkerInfo((host, pid), gpu and (host, gpu), ("a", 5)) for host, pid, gpu in workers]


def test_seats_count_ranks_by_host():
    workers = ["tcp://a:1", "tcp://a:2", "tcp://b:1"]
    seats = assign_ranks(workers, enlisted(("a", 1, "0"), ("a", 2, "1"), ("b", 1, "0")))
    assert [seat[:5] for seat in seats] == [(0, 3, 0, 2, True), (1, 3, 1, 2, True), (2, 3, 0, 1, True)]


@pytest.mark.parametrize("gpus", [("0", "0"), ("0", None), (None, None)])
def test_nccl_needs_a_gpu_for_each_worker(gpus):
    seats = assign_ranks(["tcp://a:1", "tcp://a:2"], enlisted(("a", 1, gpus[0]), ("a", 2, gpus[1])))
    assert [seat.own_gpu for seat in seats] == [False, False]


def test_workers_that_share_a_process_are_refused():
    with pytest.raises(ValueError, match="processes=True"):
        assign_ranks(["tcp://a:1", "tcp://a:2"], enlisted(("a", 1, None), ("a", 1, None)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gs.Cluster(8786), TypeError, "distributed.Client or a scheduler's address"),
        (lambda: gs.Cluster(num_reducers=0), ValueError, "num_reducers must be at least 1"),
        (lambda: gs.Cluster(max_concurrent_epochs=0), ValueError, "max_concurrent_epochs must be at least 1"),
        (lambda: gs.launch(8786, print), TypeError, "distributed.Client or a scheduler's address"),
        (lambda: gs.launch(None, "train"), TypeError, "fn must be a function"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_explain_needs_no_client_but_batches_do(tmp_path):
    with gs.Loader(data.keys(tmp_path, 10), 2, engine=gs.Cluster()) as loader:
        assert "the Dask cluster's workers" in loader.explain()
        for _ in range(2):
            with pytest.raises(ValueError, match="no Dask client in this process"):
                next(iter(loader))


def test_an_orders_length_needs_no_client(tmp_path):
    source = data.write(tmp_path, {"weight": [0, 1, 1, 0, 1]})
    with gs.Loader(source, 2, order=gs.Weighted("weight", replacement=False), engine=gs.Cluster()) as loader:
        assert len(loader) == 2


def test_without_dask_the_error_names_the_extra():
    program = """
import sys
sys.modules["distributed"] = sys.modules["dask"] = None
import gpu_shuffle as gs
for call in (gs.Cluster, lambda: gs.launch(None, print)):
    try:
        call()
    except ModuleNotFoundError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.count("gpu-shuffle[dask]") == 2
