"""`transform(batch, info)`."""

import gc
import threading
import time
import weakref
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpu_shuffle as gs
from gpu_shuffle.outputs.tensors import TensorAssembler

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
@pytest.mark.parametrize("threads", [0, 3])
def test_a_failing_transform_reaches_the_loop_and_its_batch_is_not_counted(raised, seen, engine, threads):
    def fail(batch, info):
        if info.step == 2:
            raise raised
        return batch

    with gs.Loader(TABLE, 8, transform=fail, transform_threads=threads, device="cpu", engine=engine) as loader:
        with pytest.raises(seen):
            list(loader)
        assert loader.state_dict()["step"] == 2


def transform_threads():
    return [thread for thread in threading.enumerate() if thread.name == "gpu_shuffle-transform"]


def test_threads_change_no_result_and_no_state(device, engine):
    def uneven(batch, info):
        time.sleep(0.002 * (-info.step % 3))
        return batch["key"].tolist(), noise(batch, info), info.step, info.steps

    def run(threads):
        with gs.Loader(TABLE, 3, transform=uneven, transform_threads=threads, device=device, engine=engine) as loader:
            loader.seek(1, 4)
            return [(batch, loader.state_dict(), loader.stats()["rows"]) for _ in range(2) for batch in loader]

    assert run(3) == run(0)
    assert not transform_threads()


def test_transforms_run_side_by_side_and_only_a_few_batches_ahead():
    together, begun = threading.Barrier(2, timeout=60), []

    def meet(batch, info):
        begun.append(info.step)
        return together.wait() if info.step < 2 else None

    with gs.Loader(TABLE, 1, transform=meet, transform_threads=2, device="cpu") as loader:
        for step, _ in enumerate(loader):
            assert max(begun) <= step + 4
    assert sorted(begun) == list(range(50))


@pytest.mark.parametrize("threads", [0, 2])
def test_the_batches_before_a_failure_to_gather_are_handed_out(monkeypatch, threads):
    assemble = TensorAssembler.__call__

    def fail_at_20(self, chunk):
        if chunk.slots[0][0] == 20:
            raise OSError("The disk is gone.")
        return assemble(self, chunk)

    monkeypatch.setattr(TensorAssembler, "max_batches", 2)
    monkeypatch.setattr(TensorAssembler, "__call__", fail_at_20)
    options = {"transform": lambda _, info: info.step, "transform_threads": threads, "order": gs.Sequential()}
    with gs.Loader(TABLE, 5, device="cpu", **options) as loader:
        given = []
        with pytest.raises(OSError, match="disk is gone"):
            given.extend(loader)
        assert (given, loader.state_dict()["step"]) == ([0, 1, 2, 3], 4)


@pytest.mark.parametrize(
    "mode",
    [
        torch.enable_grad,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_threads_have_the_callers_settings(mode):
    def settings(*_):
        product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
        return product.requires_grad, product.is_inference(), product.dtype, product.device, np.geterr()["divide"]

    loader = gs.Loader(TABLE, 50, transform=settings, transform_threads=1, device="cpu")
    with loader, mode(), np.errstate(divide="raise"):
        assert list(loader) == [settings()]


def test_threads_work_on_the_callers_stream(gpu):
    loader = gs.Loader(TABLE, 25, transform=lambda *_: torch.cuda.current_stream(), transform_threads=2, device=gpu)
    stream = torch.cuda.Stream()
    with loader, torch.cuda.stream(stream):
        assert [one.cuda_stream for one in loader] == [stream.cuda_stream] * 2


@pytest.mark.parametrize("threads", [0, 1])
def test_time_lost_to_transforms_is_counted(threads):
    with gs.Loader(TABLE, 10, transform=lambda *_: time.sleep(0.05), transform_threads=threads, device="cpu") as loader:
        assert loader.stats()["transform_seconds"] == 0
        list(loader)
        assert loader.stats()["transform_seconds"] > 0.1


def test_transforms_that_were_done_ahead_cost_the_trainer_nothing():
    done = [threading.Event() for _ in range(3)]

    def slow(batch, info):
        time.sleep(0.5 * bool(info.step))
        done[info.step].set()

    with gs.Loader(TABLE, 17, transform=slow, transform_threads=2, device="cpu") as loader:
        for _ in loader:
            assert all(event.wait(60) for event in done)
        assert loader.stats()["transform_seconds"] < 0.5


def test_a_transform_that_refers_to_its_loader_keeps_nothing_alive():
    class Trainer:
        def __init__(self):
            self.batches = iter(gs.Loader(TABLE, 1, transform=self.augment, transform_threads=2, device="cpu"))
            next(self.batches)

        def augment(self, batch, info):
            return batch

    trainer, deadline = weakref.ref(Trainer()), time.monotonic() + 60
    while trainer() or transform_threads():
        assert time.monotonic() < deadline
        gc.collect()


@pytest.mark.parametrize("threads", [-1, True, 1.5])
def test_a_bad_number_of_threads_is_refused(threads):
    with pytest.raises((TypeError, ValueError), match="transform_threads must be"):
        gs.Loader(TABLE, 1, transform=noise, transform_threads=threads)
