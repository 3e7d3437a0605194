"""A shard's deal of an epoch, with no cluster."""

import numpy as np
import pytest

from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.common.threads import NEVER
from gpu_shuffle.engines.cluster.messages import EpochTerms, Excerpt
from gpu_shuffle.engines.cluster.parts import SourceRows
from gpu_shuffle.engines.cluster.worker import deals
from gpu_shuffle.engines.reducers import even_cuts, rows_of
from gpu_shuffle.orders.plan import IndexPlan, PermutedPlan
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.orders.schedule import Batching
from gpu_shuffle.rows import Block, Slot
from gpu_shuffle.rows.layout import layout_of

ROWS = 700


@pytest.mark.parametrize("seed", range(24))
def test_each_bucket_gets_exactly_its_rows_of_the_shard(monkeypatch, seed):
    rng, host = np.random.default_rng(seed), host_backend()
    monkeypatch.setattr(deals, "_MIN_RUN_ROWS", int(rng.choice([1, 40, 1000])))
    monkeypatch.setattr(deals, "_SLICE_ROWS", int(rng.choice([1, 9, 1000])))
    shard = SourceRows([range(*ends) for ends in np.sort(rng.choice(ROWS, 6, replace=False)).reshape(3, 2).tolist()])
    plan = sent = PermutedPlan(Permutation.keyed(ROWS, seed, 0))
    if seed % 2:  # Rows come never or often, in uneven batches.
        plan = IndexPlan(rng.integers(0, ROWS, 900), np.unique([0, 900, *rng.integers(1, 900, 90)]))
        sent = Excerpt(*(array.astype(np.uint32) for array in shard.positions_of(plan, host, 0, len(shard))))
    batching = Batching(int(rng.integers(2, 12)), int(rng.integers(1, 6)), bool(rng.integers(2)))
    schedule = plan.schedule(batching, int(rng.choice([0, 123])))
    buckets, source_rows = int(rng.integers(1, min(9, schedule.steps))), np.concatenate(shard.runs)
    block = Block(layout_of((Slot("int64"),), (None,)), source_rows.astype(np.uint64).reshape(-1, 1))
    dealt = deals.RowsInMemory(host, block).deal(deals.ShardEpoch(EpochTerms(sent, schedule, buckets), shard), NEVER)
    for rank in range(batching.world_size):
        for bucket, steps in enumerate(even_cuts(schedule.steps, buckets)):
            wanted = enumerate(rows_of(host, RankPlan(0, plan, schedule, rank), steps).tolist())
            words, places = dealt.take(rank, bucket, to_device=False) or (np.empty((0, 1)), np.empty(0))
            found = sorted(zip(places.tolist(), words[:, 0].tolist(), strict=True))
            assert found == [(place, row) for place, row in wanted if row in source_rows]
