"""Which rows each rank gets, and when."""

import os

import numpy as np
import pytest
import torch

import gpu_shuffle as gs
from tests.support import data
from tests.support.ranks import Uneven, joined, key_table, steps_of


def reference(count, **options):
    return joined(steps_of(key_table(count), count, 1, device="cpu", engine=gs.Resident(), **options))


@pytest.mark.parametrize("count", [1, 2, 3, 15, 16, 17, 255, 256, 257, 4095, 4096, 4097])
def test_every_row_comes_once_in_an_order_that_no_setting_changes(tmp_path, device, engine, count):
    want, rng = reference(count, seed=count, epoch=3), np.random.default_rng(count)
    assert sorted(want) == list(range(count))
    for world_size in {1, min(count, 3)}:
        layout = {"files": int(rng.integers(1, 5)), "row_group_size": int(rng.integers(1 + count // 8, count + 1))}
        source = data.keys(tmp_path / str(world_size), count, **layout)
        batch_size = int(rng.integers(2 + count // 40, count + 3))
        steps = steps_of(source, batch_size, world_size, seed=count, epoch=3, device=device, engine=engine)
        assert joined(steps) == want


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="The system cannot pin a process to a core.")
def test_the_order_is_the_same_on_one_core(tmp_path, engine):
    source, cores = data.keys(tmp_path, 5000, files=3, row_group_size=400), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        steps = steps_of(source, 1, 1, device="cpu", engine=engine)
    finally:
        os.sched_setaffinity(0, cores)
    assert joined(steps) == reference(5000)


@pytest.mark.parametrize(
    ("count", "batch_size", "world_size", "drop_last", "sizes"),
    [
        (10, 4, 1, False, [[4], [4], [2]]),
        (10, 4, 1, True, [[4], [4]]),
        (12, 2, 3, False, [[2, 2, 2], [2, 2, 2]]),
        (17, 4, 3, False, [[4, 4, 4], [2, 2, 1]]),
        (26, 4, 3, False, [[4, 4, 4], [3, 3, 2], [2, 2, 2]]),
        (26, 4, 3, True, [[4, 4, 4], [4, 4, 4]]),
        (11, 2, 2, False, [[2, 2], [2, 2], [2, 1]]),
        (5, 100, 2, False, [[3, 2]]),
    ],
)
def test_the_tail(device, engine, count, batch_size, world_size, drop_last, sizes):
    steps = steps_of(key_table(count), batch_size, world_size, drop_last=drop_last, device=device, engine=engine)
    assert [[len(batch) for batch in step] for step in steps] == sizes
    assert joined(steps) == reference(count)[: sum(joined(sizes))]


def test_every_small_geometry_is_dealt_fairly_or_refused():
    for count in range(1, 15):
        want = reference(count)
        for batch_size, world_size in [(1, 2), (1, 3), (2, 3), (2, 4), (3, 2)]:
            if count < world_size or (batch_size == 1 and count % world_size):
                with pytest.raises(ValueError, match="drop_last=True"):
                    gs.Loader(key_table(count), batch_size, rank=0, world_size=world_size)
                continue
            steps = steps_of(key_table(count), batch_size, world_size, device="cpu")
            sizes = [len(batch) for step in steps for batch in step]
            assert joined(steps) == want
            assert sizes == sorted(sizes, reverse=True)
            assert 1 <= min(sizes) <= max(sizes) <= batch_size
            uneven = sizes[-world_size * (2 if 0 < count % (batch_size * world_size) < world_size else 1) :]
            assert max(uneven) - min(uneven) <= 1


def test_an_epoch_with_no_steps_is_refused():
    with pytest.raises(ValueError, match="drop_last=True leaves no steps"):
        gs.Loader(key_table(7), 4, drop_last=True, rank=1, world_size=2)


def test_rows_move_between_ranks_from_epoch_to_epoch():
    first, second = ({*joined([step[0] for step in steps_of(key_table(200), 10, 2, epoch=e)])} for e in (0, 1))
    assert 30 < len(first & second) < 70


def test_a_seed_does_not_share_its_orders_with_the_next_one():
    orders = {tuple(reference(50, seed=seed, epoch=epoch)) for seed in (0, 1, 2**64 - 1) for epoch in (0, 1, 2**63 - 1)}
    assert len(orders) == 9


def test_sequential_keeps_the_order_of_the_source(device, engine):
    steps = steps_of(key_table(23), 4, 2, order=gs.Sequential(), epoch=5, device=device, engine=engine)
    assert joined(steps) == list(range(23))


def test_an_engine_needs_only_the_plan_of_an_order(tmp_path, device, engine):
    source = data.write(tmp_path, {"key": np.arange(30), "list": [[k] * (k % 4) for k in range(30)]}, files=3)
    columns = {"key": "key", "list": gs.Ragged("list")}
    with gs.Loader(source, 4, columns=columns, order=Uneven(), device=device, engine=engine) as loader:
        for epoch in range(3):
            want = Uneven().batches(30, epoch)
            assert len(set(joined(want))) < min(30, len(joined(want)))
            assert len(loader) == len(want)
            got = list(loader)
            assert data.batches(got) == want
            assert data.batches(got, "list") == [[[k] * (k % 4) for k in batch] for batch in want]
    for world_size in (2, 3):
        steps = steps_of(source, 4, world_size, columns=["key"], order=Uneven(), device=device, engine=engine)
        assert joined(steps) == joined(Uneven().batches(30, 0))
        assert all(batch for step in steps for batch in step)


def test_a_kept_batch_is_never_overwritten(device, engine):
    count = 60_000  # Enough for memory to be reused.
    with gs.Loader(key_table(count), 20_000, device=device, engine=engine) as loader:
        kept = [batch["key"][:5] for batch in loader]
        before = [view.tolist() for view in kept]
        for _ in range(6):
            for batch in loader:
                batch["key"].fill_(-1)
        loader.set_epoch(0)
        assert [batch["key"][:5].tolist() for batch in loader] == before
    assert [view.tolist() for view in kept] == before


def test_changing_a_tensor_in_place_changes_no_other(tmp_path, device, engine):
    source = data.write(tmp_path, data.mixed_table(40))
    with gs.Loader(source, 16, columns=data.mixed_columns(), device=device, engine=engine) as loader:
        tensors = [
            tensor
            for batch in loader
            for value in batch.values()
            for tensor in (value if isinstance(value, tuple) else [value])
            if isinstance(tensor, torch.Tensor)
        ]
    before = data.exact(tensors)
    for index, tensor in enumerate(tensors):
        assert tensor.is_contiguous()
        assert data.exact(tensor) == before[index]
        versions = [other._version for other in tensors]
        tensor.fill_(1)
        versions[index] += 1
        assert [other._version for other in tensors] == versions


def test_backward_survives_a_change_to_another_column_or_batch(device, engine):
    table = key_table(8).append_column("a", [np.ones(8, np.float32)]).append_column("b", [np.ones(8, np.float32)])
    with gs.Loader(table, 4, device=device, engine=engine) as loader, torch.inference_mode():
        first, second = loader
    weight = torch.ones(4, device=first["a"].device, requires_grad=True)
    loss = (weight * first["a"]).sum()
    first["b"].clamp_(0, 0.5)
    second["a"].clamp_(0, 0.5)
    loss.backward()
    assert weight.grad.tolist() == [1] * 4


def test_batches_cut_in_the_trainers_thread_are_ordinary_tensors_too():
    with gs.Loader(key_table(2000), 1, device="cpu") as loader, torch.inference_mode():
        assert not any(batch["key"].is_inference() for batch in loader)


def test_a_kept_batch_holds_a_bounded_slab():
    with gs.Loader(key_table(3_000_000), 4096, device="cpu") as loader:
        assert max(batch["key"].untyped_storage().nbytes() for batch in loader) <= 16 << 20
