"""Misuse that would otherwise be silent."""

import copy
import multiprocessing
import pickle
import re
import warnings
from itertools import islice

import pytest
from torch.utils.data import DataLoader

import gpu_shuffle as gs
from tests.support import data, processes
from tests.support.ranks import key_table, steps_of

TABLE = key_table(20)

# Forking a process that has threads is the mistake under test.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork", "ignore:This DataLoader will create")


def warnings_of(loop, source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for epoch in range(3):
            loop(source, epoch)
    return caught


@pytest.mark.parametrize("steps", [None, 22 // 4, 2], ids=["all", "whole batches", "a few"])
def test_a_loader_rebuilt_in_the_epoch_loop_is_warned_once(tmp_path, steps):
    (warning,) = warnings_of(lambda source, _: list(islice(gs.Loader(source, 4), steps)), data.keys(tmp_path, 22))
    assert "repeats the shuffle" in str(warning.message)
    assert "set_epoch" in str(warning.message)
    assert warning.filename == __file__


def test_a_look_at_a_few_batches_before_training_is_not_warned(tmp_path):
    source = data.keys(tmp_path, 40)
    with warnings.catch_warnings(action="error"):
        few = data.batches(islice(gs.Loader(source, 4), 3))
        assert data.batches(gs.Loader(source, 4))[:3] == few


def with_set_epoch(source, _):
    with gs.Loader(source, 4) as loader:
        loader.set_epoch(0)
        list(loader)


@pytest.mark.parametrize(
    "loop",
    [
        with_set_epoch,
        lambda source, epoch: list(gs.Loader(source, 4, seed=epoch)),
        lambda source, epoch: list(gs.Loader(source, 4, rank=epoch, world_size=3)),
        lambda source, epoch: list(gs.Loader(gs.split(source, [0.5, 0.5], seed=epoch)[0], 4)),
        lambda source, _: list(gs.Loader(source, 4, order=gs.Sequential())),
        lambda source, _: next(iter(gs.Loader(source, 4))),
        lambda _, epoch: list(gs.Loader(key_table(90).slice(30 * epoch, 29), 4)),
    ],
    ids=["set_epoch", "seed", "rank", "split", "no shuffle", "a peek", "frame"],
)
def test_a_loader_rebuilt_for_a_reason_is_not_warned(tmp_path, loop):
    assert warnings_of(loop, data.keys(tmp_path, 20)) == []


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 1, "collate_fn": lambda items: items[0]}])
def test_a_data_loader_can_pass_batches_through(options):
    with gs.Loader(TABLE, 6) as loader:
        wrapper = DataLoader(loader, **options)
        assert len(wrapper) == 4
        for epoch in range(2):
            assert [[batch] for batch in data.batches(wrapper)] == steps_of(TABLE, 6, 1, epoch=epoch)


@pytest.mark.parametrize("options", [{}, {"batch_size": 6}, {"batch_size": 2, "collate_fn": list}])
def test_a_data_loader_that_would_batch_again_is_refused(options):
    with pytest.raises(ValueError, match="pass batch_size=None"):
        list(DataLoader(gs.Loader(TABLE, 6), **options))


@pytest.mark.parametrize(
    ("method", "started"), [("fork", False), ("fork", True), pytest.param("spawn", True, marks=pytest.mark.slow)]
)
def test_data_loader_workers_are_refused(engine, method, started):
    with gs.Loader(TABLE, 6, device="cpu", engine=engine) as loader:
        if started:
            list(loader)
        workers = iter(DataLoader(loader, batch_size=None, num_workers=1, multiprocessing_context=method))
        try:
            with pytest.raises(RuntimeError, match="num_workers=0"):
                next(workers)
        finally:
            workers._shutdown_workers()
        assert len(list(loader)) == 4


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def child():
        try:
            results.put(function())
        except Exception as error:
            results.put(repr(error))

    process = context.Process(target=child, daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0
    return results.get()


def test_a_forked_copy_of_a_running_loader_is_refused(engine):
    with gs.Loader(TABLE, 2, device="cpu", engine=engine) as loader:
        running = iter(loader)
        first = data.batches(islice(running, 1))
        assert "began in another process" in in_a_fork(lambda: next(running))
        assert "Make the loader in the process that uses it" in in_a_fork(lambda: list(loader))
        assert in_a_fork(lambda: loader.set_epoch(1) or loader.close()) is None
        assert [[batch] for batch in first + data.batches(running)] == steps_of(TABLE, 2, 1)


def test_a_loader_that_has_not_started_can_be_forked():
    with gs.Loader(TABLE, 6, device="cpu") as loader:
        assert in_a_fork(lambda: data.batches(loader)) == data.batches(loader)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_is_a_loader_of_its_own_at_the_same_place(tmp_path, engine, duplicate):
    source = data.write(tmp_path, data.mixed_table(20), files=2)
    with gs.Loader(source, 6, columns=data.mixed_columns(), engine=engine) as loader:
        running = iter(loader)
        next(running)
        with duplicate(loader) as twin:
            assert twin.state_dict() == loader.state_dict()
            next_epoch = data.exact(list(twin))
        assert len(list(running)) == 3
        assert data.exact(list(loader)) == next_epoch
        with pytest.raises(TypeError, match="deepcopy"):
            copy.copy(loader)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each case of the job, what came of it on rank 0 and then on rank 1."""
    first, second = processes.run_ranks("agreement", tmp_path_factory.mktemp("agreement"))
    return {case: (first[case], second[case]) for case in first}


@pytest.mark.slow
@pytest.mark.timeout(processes.PATIENCE)
class TestRanksInAProcessGroup:
    @pytest.mark.parametrize(
        ("case", "difference"),
        [
            ("seeds", "seed is 1 on rank 1 and 0 on rank 0"),
            ("seeds_with_ranks_given", "seed is 1 on rank 1 and 0 on rank 0"),
            ("seeds_after_an_extra_loader", "seed is 1 on rank 1 and 0 on rank 0"),
            ("seeds_of_a_dataset", "seed is 1 on rank 1 and 0 on rank 0"),
            ("batch_sizes", "batch_size is 5 on rank 1 and 4 on rank 0"),
            ("orders", "order is Sequential on rank 1 and Shuffle on rank 0"),
            ("row_counts", "row count is 25 on rank 1 and 24 on rank 0"),
            ("files_in_another_order", "the data's hash"),
            ("splits", "the data's hash"),
            ("frames", "the data's hash"),
            ("custom_orders_in_a_later_epoch", "the hash of epoch 1's order"),
        ],
    )
    def test_the_later_rank_is_told_what_differs(self, outcomes, case, difference):
        earlier, later = outcomes[case]
        assert isinstance(earlier, list)
        assert later.startswith("The ranks disagree")
        assert difference in later

    @pytest.mark.parametrize(
        "case", ["alike", "copied_files", "another_layout", "extra_loaders", "a_peek", "loaders_in_another_order"]
    )
    def test_ranks_that_agree_share_the_rows_out(self, outcomes, case):
        steps = steps_of(key_table(24), 4, 2)
        assert outcomes[case] == tuple([step[rank] for step in steps] for rank in (0, 1))

    def test_one_rank_can_iterate_alone(self, outcomes):
        assert [len(batches) for batches in outcomes["only_rank_0"]] == [3, 0]

    def test_a_rank_that_takes_the_whole_data_is_not_compared(self, outcomes):
        assert [len(batches) for batches in outcomes["whole_data_on_each"]] == [6, 6]


@pytest.mark.slow
@pytest.mark.timeout(processes.PATIENCE)
def test_the_peers_of_a_mesh_are_compared(tmp_path):
    reports = processes.run_ranks("mesh", tmp_path, world_size=4)
    steps = steps_of(key_table(24), 4, 2)
    assert [report["one seed"] for report in reports] == [[[step[rank] for step in steps], []] for rank in (0, 0, 1, 1)]
    for rank, report in enumerate(reports):
        wanted = [f"seed is {rank} on rank {rank} and 0 on rank 0"] if rank else []
        assert [re.search(r"disagree: (.*?)\.", message)[1] for message in report["own seed"][1]] == wanted
