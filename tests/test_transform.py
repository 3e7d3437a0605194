"""`transform(batch, info)`."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpu_shuffle as gs

TABLE = pa.table({"key": np.arange(50)})


def noise(batch, info):
    return torch.rand(3, generator=info.generator, device=batch["key"].device).tolist()


def test_a_transform_is_told_where_it_is_and_may_return_anything(device, engine):
    def where(batch, info):
        assert info.generator.device.type == batch["key"].device.type
        return (info.epoch, info.step, info.steps, info.rank, len(batch["key"])) if info.step else None

    with gs.Loader(TABLE, 10, transform=where, rank=1, world_size=2, device=device, engine=engine) as loader:
        loader.set_epoch(4)
        assert list(loader) == [None, (4, 1, 3, 1, 10), (4, 2, 3, 1, 5)]
        loader.seek(7, 2)
        assert list(loader) == [(7, 2, 3, 1, 5)]


def test_the_generator_is_fresh_for_each_seed_epoch_step_and_rank():
    draws = []
    for seed, rank in ((0, 0), (0, 1), (1, 0)):
        with gs.Loader(TABLE, 5, transform=noise, seed=seed, rank=rank, world_size=2, device="cpu") as loader:
            draws += [tuple(values) for _ in range(3) for values in loader]
    assert len(set(draws)) == len(draws) == 45


def test_draws_within_a_batch_differ_and_leave_the_global_generator_alone():
    before = torch.get_rng_state()
    with gs.Loader(TABLE, 25, transform=lambda *given: noise(*given) != noise(*given), device="cpu") as loader:
        assert list(loader) == [True, True]
    assert torch.equal(torch.get_rng_state(), before)


def test_augmentation_repeats_exactly_after_a_resume(device, engine):
    settings = {"transform": noise, "device": device, "engine": engine}
    with gs.Loader(TABLE, 8, **settings) as unbroken, gs.Loader(TABLE, 8, **settings) as resumed:
        batches = iter(unbroken)
        list(islice(batches, 3))
        resumed.load_state_dict(unbroken.state_dict())
        assert [*resumed, *resumed] == [*batches, *unbroken]


def test_changing_a_batch_in_place_leaves_later_epochs_alone(device, engine):
    with gs.Loader(TABLE, 8, transform=lambda batch, _: batch["key"].add_(100), device=device, engine=engine) as loader:
        for _ in range(2):
            assert sorted(torch.cat(list(loader)).tolist()) == list(range(100, 150))


@pytest.mark.parametrize(("raised", "seen"), [(ZeroDivisionError, ZeroDivisionError), (StopIteration, RuntimeError)])
def test_a_failing_transform_reaches_the_loop_and_its_batch_is_not_counted(raised, seen, engine):
    def fail(batch, info):
        if info.step == 2:
            raise raised
        return batch

    with gs.Loader(TABLE, 8, transform=fail, device="cpu", engine=engine) as loader:
        with pytest.raises(seen):
            list(loader)
        assert loader.state_dict()["step"] == 2
