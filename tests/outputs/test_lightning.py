"""Lightning, with the loader passed directly."""

import pytest

import gpu_shuffle as gs
from tests.support import processes
from tests.support.ranks import key_table, steps_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(processes.PATIENCE),
    # Lightning advises on its own settings, and uses parts of torch that are deprecated.
    pytest.mark.filterwarnings(r"ignore:::lightning\..*"),
]

TABLE = key_table(20)


@pytest.fixture(scope="module")
def epochs():
    return [[batch for (batch,) in steps_of(TABLE, 6, 1, epoch=epoch)] for epoch in range(3)]


def fit(folder, **options):
    from tests.support.jobs import lightning_ddp

    validation = gs.Loader(TABLE, 8, order=gs.Sequential(), device="cpu")
    return lightning_ddp.fit(gs.Loader(TABLE, 6, device="cpu"), validation, folder, **options)


def test_each_epoch_has_its_own_order_and_is_validated_in_full(tmp_path, epochs):
    model = fit(tmp_path)
    assert model.trained == [batch for epoch in epochs for batch in epoch]
    assert model.validated == [*range(16), *range(20), *range(20), *range(20)]  # After a sanity check of 2 batches.


def test_limit_train_batches_takes_the_start_of_each_epoch(tmp_path, epochs):
    assert fit(tmp_path, limit_train_batches=2).trained == [batch for epoch in epochs for batch in epoch[:2]]


@pytest.mark.parametrize(
    ("hook", "options"),
    [
        pytest.param(hook, options, id=f"{hook} {options}")
        for hook in ("mid-epoch", "last-batch", "validation-end", "epoch-end")
        for options in ({}, {"limit_train_batches": 3}, {"max_steps": 12})
        if hook != "epoch-end" or "max_steps" not in options
    ],
)
def test_every_kind_of_checkpoint_resumes_the_same_stream(tmp_path, epochs, hook, options):
    whole, steps = fit(tmp_path, **options).trained, options.get("limit_train_batches", 4)
    assert whole == [batch for epoch in epochs for batch in epoch[:steps]]
    done = steps + (2 if hook == "mid-epoch" else steps)
    assert fit(tmp_path, resume=hook, **options).trained == whole[done:]


def test_an_epoch_end_checkpoint_with_max_steps_resumes_in_the_next_epoch(tmp_path, epochs):
    from torch.utils.data import DataLoader

    from tests.support.jobs import lightning_ddp

    def resumed(make):
        lightning_ddp.fit(make(), None, tmp_path, max_steps=12)
        return lightning_ddp.fit(make(), None, tmp_path, resume="epoch-end", max_steps=12).trained

    # Lightning itself cuts that epoch short, whatever the loader.
    steps = len(resumed(lambda: DataLoader([{"key": key} for key in range(20)], 6)))
    assert resumed(lambda: gs.Loader(TABLE, 6, device="cpu")) == epochs[2][:steps] != []


def test_two_processes_share_the_rows_and_resume(tmp_path):
    with (
        processes.rendezvous() as store,
        processes.python(processes.job("lightning_ddp"), tmp_path, **store) as process,
    ):
        processes.finish(process)
    for rank, report in enumerate(processes.reports(tmp_path, 2)):
        whole = [step[rank] for epoch in range(3) for step in steps_of(TABLE, 3, 2, epoch=epoch)]
        assert report == {"whole": whole, "resumed": whole[6:]}
