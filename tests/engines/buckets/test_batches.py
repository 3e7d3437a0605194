"""The bucket engine and the cache give the resident engine's batches, bit for bit."""

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.engines.buckets.reader import BucketReader
from tests.support import data

ORDERS = {
    "shuffle": gs.Shuffle,
    "sequential": gs.Sequential,
    "stratified": lambda: gs.Stratified("small", shares="balanced"),
    "weighted": lambda: gs.Weighted("key", num_samples=700),
    "by_length": lambda: gs.ByLength(["padded"], pool=3, max_tokens=60),
    "lanes": gs.Lanes,
    "custom": lambda: gs.Custom(lambda rows, epoch, rng: rng.integers(0, len(rows) // 9, 333 + epoch)),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    # With no statistics, each block is packed by ranges of its own.
    folder = tmp_path_factory.mktemp("mixed")
    return data.write(folder, data.mixed_table(401), files=2, row_group_size=150, write_statistics=False)


def two_epochs(source, step=0, **options):
    with gs.Loader(source, columns=data.mixed_columns(), **options) as loader:
        loader.seek(1, step)
        return data.exact([list(loader), list(loader)])


@pytest.mark.parametrize(("seed", "order"), list(enumerate(ORDERS)))
def test_any_limit_reducers_ranks_and_resume_point(source, tmp_path, device, seed, order):
    rng = np.random.default_rng(seed)
    for world_size, limit in ((1, None), (int(rng.integers(2, 5)), 300_000)):
        options = {
            "order": ORDERS[order](),
            "batch_size": int(rng.integers(11, 25)),
            "world_size": world_size,
            "rank": int(rng.integers(world_size)),
            "drop_last": bool(rng.integers(2)),
            "step": int(rng.integers(3)),
        }
        engine = gs.Buckets(
            memory_limit=limit,
            spill_dir=tmp_path if rng.integers(2) else None,
            num_reducers=int(rng.integers(1, 7)),
            max_concurrent_epochs=int(rng.integers(1, 4)),
        )
        expected = two_epochs(source, device="cpu", engine=gs.Resident(), **options)
        assert two_epochs(source, device=device, engine=engine, **options) == expected


def test_a_cache_gives_the_same_batches_when_built_and_when_read(source, tmp_path, device, engine):
    expected = two_epochs(source, batch_size=150, device="cpu")
    for _ in range(2):
        assert two_epochs(source, batch_size=150, device=device, engine=engine, cache_dir=tmp_path) == expected


def test_an_order_that_piles_up_long_lists_still_keeps_buckets_within_the_limit(tmp_path, device, monkeypatch):
    lists = pa.array([np.full(2000 if i < 2 else 1, i) for i in range(400)])
    source, limit, sizes, reduce = data.write(tmp_path, {"lists": lists}), 600_000, [], BucketReader._reduce

    def watched(self, segments, steps):
        sizes.append(segments.nbytes)
        return reduce(self, segments, steps)

    monkeypatch.setattr(BucketReader, "_reduce", watched)
    index = np.concatenate([np.arange(400), np.arange(40) % 2])
    options = {"columns": {"lists": gs.Ragged("lists")}, "order": gs.Custom(lambda *_: index)}
    with gs.Loader(source, 4, device=device, engine=gs.Buckets(memory_limit=limit), **options) as loader:
        assert data.columns(loader)["lists"] == lists.take(index).to_pylist()
    assert 0 < max(sizes) <= limit / 6
