"""Finding the rank and world size, late."""

import pytest

import gpu_shuffle as gs
from gpu_shuffle.common import ranks
from tests.support import data
from tests.support.ranks import key_table, steps_of

TABLE = key_table(48)

# Innermost first: the names of the rank, world size, local rank and local size.
LAUNCHERS = {
    "torchrun": "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE",
    "Horovod": "HOROVOD_RANK HOROVOD_SIZE HOROVOD_LOCAL_RANK HOROVOD_LOCAL_SIZE",
    "Open MPI": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI": "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "Slurm": "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_STEP_TASKS_PER_NODE",
}


@pytest.fixture
def export(monkeypatch):
    def export(launcher=None, *values, **variables):
        for name, value in [*zip(LAUNCHERS.get(launcher, "").split(), values, strict=False), *variables.items()]:
            monkeypatch.setenv(name, str(value))

    return export


def share(rank, world_size, **options):
    return [step[rank] for step in steps_of(TABLE, 2, world_size, **options)]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launcher_wins_over_those_that_may_have_started_it(export, launcher):
    with gs.Loader(TABLE, 2) as loader:
        for outer in list(LAUNCHERS)[list(LAUNCHERS).index(launcher) + 1 :]:
            export(outer, 0, 2, 0, 1)
        export(launcher, 3, 4, 1, 2)
        assert data.batches(loader) == share(3, 4)
        assert f"3 of 4, from {launcher}'s variables" in loader.explain()
    assert (ranks.local_rank(), ranks.local_size()) == (1, 2)


def test_arguments_win_over_variables(export):
    export("torchrun", 3, 4)
    assert data.batches(gs.Loader(TABLE, 2, rank=0, world_size=2)) == share(0, 2)
    assert data.batches(gs.Loader(TABLE, 2, world_size=1)) == share(0, 1)
    assert data.batches(gs.Loader(TABLE, 2, rank=1)) == share(1, 4)
    assert data.batches(gs.Loader(TABLE, 2, world_size=4)) == share(3, 4)


def test_a_slurm_batch_script_is_one_process(export):
    export(SLURM_PROCID=0, SLURM_NTASKS=8, SLURM_LOCALID=0)
    assert data.batches(gs.Loader(TABLE, 2)) == share(0, 1)
    assert ranks.local_size() == 1


def test_slurm_supplies_the_local_ranks_that_a_script_did_not_set(export):
    export("Slurm", 5, 11, 1, "4(x2),3", RANK=5, WORLD_SIZE=11)
    assert (ranks.local_rank(), ranks.local_size()) == (1, 4)


def test_ranks_share_one_node_unless_a_launcher_says_otherwise(export):
    assert (ranks.local_rank(), ranks.local_size()) == (None, 1)
    export(WORLD_SIZE=4, LOCAL_RANK=2)
    assert (ranks.local_rank(), ranks.local_size()) == (2, 4)


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ({"WORLD_SIZE": 2, "LOCAL_RANK": 1}, {}, "there is no rank"),
        ({"WORLD_SIZE": 2, "SLURM_PROCID": 0}, {}, "there is no rank"),
        ({}, {"world_size": 2}, "Pass rank= as well"),
        ({"RANK": 0, "WORLD_SIZE": 4}, {"world_size": 2}, "Pass rank= as well"),
        ({}, {"rank": 1}, "Pass world_size= as well"),
    ],
)
def test_half_known_ranks_are_an_error_at_first_use(export, variables, arguments, message):
    export(**variables)
    with gs.Loader(TABLE, 2, **arguments) as loader:
        for use in (len, lambda loader: next(iter(loader))):
            with pytest.raises(ValueError, match=message):
                use(loader)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (("one", 2), "RANK must be an integer, got 'one'"),
        ((2, 2), "rank must be from 0 to 1"),
        ((0, 0), "WORLD_SIZE must be at least 1"),
    ],
)
def test_bad_variables_fail_in_the_constructor(export, values, message):
    export("torchrun", *values)
    with pytest.raises(ValueError, match=message):
        gs.Loader(TABLE, 2)


@pytest.mark.parametrize("known_early", [{}, {"WORLD_SIZE": 3}], ids=["nothing", "the world size"])
@pytest.mark.parametrize("order", [gs.Shuffle, gs.Lanes])
@pytest.mark.parametrize("move", ["seek", "load_state_dict"])
def test_a_loader_can_be_started_and_moved_before_its_rank_is_known(export, engine, known_early, order, move):
    with gs.Loader(TABLE, 2, order=order(), rank=0, world_size=3) as saved:
        saved.seek(1, 5)
        arguments = (1, 5) if move == "seek" else (saved.state_dict(),)
    want = share(2, 3, order=order(), epoch=1)[5:]
    export(**known_early)
    with gs.Loader(TABLE, 2, order=order(), engine=engine) as loader:
        loader.start()
        getattr(loader, move)(*arguments)
        loader.set_epoch(1)
        loader.start()
        assert (loader.epoch, "Ranks:" in loader.explain()) == (1, True)
        export("torchrun", 2, 3)
        assert data.batches(loader) == want


def test_a_change_that_an_order_depends_on_is_refused_as_early_as_is_certain():
    states = {}
    for world_size in (1, 2):
        with gs.Loader(TABLE, 2, order=gs.Lanes(), rank=0, world_size=world_size) as saved:
            saved.seek(0, 1)
            states[world_size] = saved.state_dict()
    with gs.Loader(TABLE, 3, order=gs.Lanes()) as loader:
        with pytest.raises(ValueError, match=r"order depends on.*seek\(1, 0\)"):
            loader.load_state_dict(states[1])
        loader.load_state_dict(states[2])
        with pytest.raises(ValueError, match=r"order depends on.*seek\(1, 0\)"):
            next(iter(loader))


def test_a_step_past_the_end_is_refused_once_the_ranks_are_known(export):
    with gs.Loader(TABLE, 2) as loader:
        loader.seek(0, 20)
        export("torchrun", 0, 2)
        with pytest.raises(ValueError, match="step must be at most 12"):
            next(iter(loader))
