"""How positions are dealt to ranks, for every small size and many random cuts."""

import itertools
import pickle

import numpy as np
import pytest

from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.engines.buckets.keys import Keys
from gpu_shuffle.orders.lanes import LanesPlan
from gpu_shuffle.orders.plan import IndexPlan, PermutedPlan, SequentialPlan
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.orders.schedule import Batching, NoScheduleError, batch_schedule, even_schedule
from tests.orders.planning import BACKEND, rows

GEOMETRIES = [Batching(*settings) for settings in itertools.product((1, 2, 3, 5), (1, 2, 3, 4, 7), (False, True))]


def batch_bounds(schedule):
    even = range(schedule.origin, schedule.position(schedule.even_steps), schedule.batching.batch_size)
    return [*even, *schedule.tail.tolist()]


def assert_resumes_as_its_own_rest(schedule, reschedule):
    bounds, world_size = batch_bounds(schedule), schedule.batching.world_size
    for step in range(schedule.steps):
        assert batch_bounds(reschedule(schedule.position(step))) == bounds[step * world_size :]


def random_bounds(rng):
    return np.cumsum([0, *rng.integers(1, rng.choice([2, 3, 12]), rng.integers(1, 14))])


@pytest.mark.parametrize("batching", GEOMETRIES, ids=str)
def test_even_steps_are_full_until_a_tail_shared_out_larger_first(batching):
    batch_size, world_size, drop_last = batching
    per_step = batch_size * world_size
    for size, origin in itertools.product(range(1, 3 * per_step + 2), (0, 3)):
        steps = size // per_step if drop_last else -(-size // per_step)
        if not steps or size < steps * world_size:
            with pytest.raises(NoScheduleError, match="drop_last"):
                even_schedule(origin + size, batching, origin)
            continue
        schedule = even_schedule(origin + size, batching, origin)
        bounds = batch_bounds(schedule)
        sizes = np.diff(bounds).tolist()
        assert (schedule.steps, len(sizes)) == (steps, steps * world_size)
        assert (bounds[0], bounds[-1]) == (origin, origin + (steps * per_step if drop_last else size))
        shared = 0 if drop_last else world_size * (2 if 0 < size % per_step < world_size else 1)
        full, tail = sizes[: len(sizes) - shared], sizes[len(sizes) - shared :]
        assert set(full) <= {batch_size}
        assert sizes == sorted(sizes, reverse=True)
        assert not tail or 0 < tail[-1] <= tail[0] <= min(batch_size, tail[-1] + 1)
        assert_resumes_as_its_own_rest(schedule, lambda at, end=origin + size: even_schedule(end, batching, at))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("world_size", [1, 2, 3, 5, 8, 13])
def test_ready_cut_batches_are_dealt_whole_but_for_the_fewest_splits(world_size, drop_last):
    rng, batching = np.random.default_rng(world_size), Batching(99, world_size, drop_last)
    for _ in range(150):
        bounds = random_bounds(rng)
        origin = int(rng.integers(bounds[-1])) * int(rng.random() < 0.5)
        given = [origin, *bounds[bounds > origin].tolist()]
        steps = (len(given) - 1) // world_size if drop_last else -(-(len(given) - 1) // world_size)
        if not steps or given[-1] - origin < steps * world_size:
            with pytest.raises(NoScheduleError, match="drop_last"):
                batch_schedule(bounds, batching, origin)
            continue
        schedule = batch_schedule(bounds, batching, origin)
        dealt = batch_bounds(schedule)
        assert (schedule.steps, len(dealt)) == (steps, steps * world_size + 1)
        assert dealt == sorted(set(dealt))
        if drop_last:
            assert dealt == given[: len(dealt)]
        else:
            assert set(dealt) >= set(given)
            assert (dealt[0], dealt[-1]) == (origin, given[-1])
        assert_resumes_as_its_own_rest(schedule, lambda at, bounds=bounds: batch_schedule(bounds, batching, at))


def test_the_largest_batches_are_the_ones_halved():
    assert batch_schedule(np.array([0, 2, 11, 14, 20]), Batching(9, 6, False)).tail.tolist() == [
        0,
        2,
        7,
        11,
        14,
        17,
        20,
    ]


def random_plan(rng, kind):
    """A plan, and the rows of its source."""
    bounds = random_bounds(rng)
    size = int(bounds[-1])
    return {
        "permuted": (PermutedPlan(Permutation.keyed(size, 1, 2)), size),
        "sequential": (SequentialPlan(size), size),
        "lanes": (LanesPlan(3, size), 3 * size + 2),
        "repeating": (IndexPlan(rng.integers(0, 20, size)), 20),
        "ready-cut": (IndexPlan(rng.permutation(size), bounds, ends_short=bool(size % 2)), size),
    }[kind]


@pytest.mark.parametrize("kind", ["permuted", "sequential", "lanes", "repeating", "ready-cut"])
def test_rank_plans_join_up_to_the_plan_and_places_are_the_inverse_of_rows(kind):
    rng, checked = np.random.default_rng(0), 0
    for batching in GEOMETRIES * 3:
        plan, num_rows = random_plan(rng, kind)
        origin = int(rng.integers(plan.size)) * int(rng.random() < 0.5)
        try:
            schedule = plan.schedule(batching, origin)
        except NoScheduleError:
            continue
        dealt, checked = [], checked + 1
        for rank in range(batching.world_size):
            rank_plan = RankPlan(0, pickle.loads(pickle.dumps(plan)), schedule, rank)
            steps, max_rows = range(rank_plan.steps), int(rng.integers(1, 20))
            runs = list(rank_plan.cut(steps, max_rows, 4))
            assert [step for run in runs for step in run] == list(steps)
            assert all(len(run) == 1 or (len(run) <= 4 and sum(rank_plan.sizes(run)) <= max_rows) for run in runs)
            received = np.concatenate([rank_plan.rows(BACKEND, run) for run in runs])
            places = [rank_plan.place(step) for step in range(rank_plan.steps + 1)]
            assert np.diff(places).tolist() == rank_plan.sizes(steps)
            dealt.append(np.split(received, places[1:-1]))

            pairs = []
            for first, stop in itertools.pairwise([0, *sorted(rng.integers(0, num_rows, 2).tolist()), num_rows]):
                offsets, found = plan.positions_of(BACKEND, first, stop)
                Keys(rank_plan, [rank]).replace_positions(found)
                pairs += [pair for pair in zip(found.tolist(), offsets + first, strict=True) if pair[0] >= 0]
            assert sorted(pairs) == list(enumerate(received.tolist()))
        joined = np.concatenate([batch for step in zip(*dealt, strict=True) for batch in step])
        assert joined.tolist() == rows(plan)[origin : schedule.position(schedule.steps)].tolist()
    assert checked > 50
