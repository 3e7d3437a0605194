"""Where the next pass starts, and how `set_epoch`, `seek`, states and passes move that."""

import contextlib
import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpu_shuffle.common.ranks import UnknownRanksError
from gpu_shuffle.iteration import state
from gpu_shuffle.iteration.planner import Planner
from gpu_shuffle.iteration.state import Progress
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.orders.schedule import NoScheduleError, Schedule


class _Status(enum.Enum):
    AHEAD = enum.auto()
    """The next pass starts where the cursor is, even after `set_epoch` of its epoch."""
    RESTORED_AT_END = enum.auto()
    """The next pass is the next epoch, unless `set_epoch` asks for this one, of which nothing is left."""
    USED = enum.auto()
    """A pass has delivered from this epoch, so the next pass is the next epoch."""


class _StepInEpoch(NamedTuple):
    """A step, whose position depends on ranks that may be still to come."""

    epoch: int
    step: int


class _Checkpoints(NamedTuple):
    """The progress after each step of a rank plan. It leaves out the plan, so that it keeps no index array alive."""

    end: Progress
    schedule: Schedule

    def after(self, steps: int) -> Progress:
        left = self.schedule.steps - steps
        if not left:
            return self.end
        return self.end._replace(step=self.end.step - left, position=self.schedule.position(steps), finished=False)


class Cursor:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._progress: Progress | _StepInEpoch = Progress(0)
        self._status = _Status.AHEAD
        self._following: tuple[_Checkpoints, Callable[[], int]] | None = None
        self.chosen = False
        """Whether the caller has ever said where to start."""

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        return vars(self) | {"_following": None}

    @property
    def epoch(self) -> int:
        """That of the next pass."""
        self._catch_up()
        return self._progress.epoch + (self._status is not _Status.AHEAD)

    @property
    def used_epoch(self) -> int | None:
        """The epoch that the latest pass delivered from, unless the cursor has been moved since."""
        self._catch_up()
        return self._progress.epoch if self._status is _Status.USED else None

    def progress(self) -> Progress:
        """After the last batch handed out, or where the cursor was put."""
        self._catch_up()
        return self._find(self._progress) if isinstance(self._progress, _StepInEpoch) else self._progress

    def next_progress(self) -> Progress:
        """Where the next pass starts."""
        return self.progress() if self.epoch == self._progress.epoch else Progress(self.epoch)

    def set_epoch(self, epoch: int) -> None:
        if self.used_epoch is None and epoch == self._progress.epoch:
            self._move(self._progress)
        else:
            self._select(epoch)
            self._move(Progress(epoch))

    def seek(self, epoch: int, step: int) -> None:
        self._select(epoch)
        if step:
            with contextlib.suppress(UnknownRanksError):  # The first batch checks again.
                self._find(_StepInEpoch(epoch, step))
        self._move(_StepInEpoch(epoch, step) if step else Progress(epoch))

    def restore(self, progress: Progress) -> None:
        sampling = self._planner.sampling
        if (size := self._planner.known_size) is not None:
            state.check_position(progress, size)
        with contextlib.suppress(UnknownRanksError):  # The first batch checks again.
            # What looks like a single process may be a rank whose process group is not up yet.
            if not sampling.ranks().assumed or progress.world_size == 1:
                state.check_batching(progress, sampling.order.depends_on(sampling.batching()))
        self._select(progress.epoch)
        self._move(progress, _Status.RESTORED_AT_END if progress.finished else _Status.AHEAD)

    def begin(self, delivered: Callable[[], int]) -> tuple[RankPlan, int] | None:
        """The next pass's rank plan and its first step, or None if nothing is left of the epoch.

        From now on the cursor follows `delivered`, a count that goes up by one with each batch.
        """
        planner, progress = self._planner, self.next_progress()
        planner.sampling.checked_epoch(progress.epoch)
        if progress.finished:
            self._status = _Status.USED
            return None
        planner.keep_plans(progress.epoch, later=True)
        if progress.position:
            state.check_batching(progress, planner.sampling.order.depends_on(planner.sampling.batching()))
            plan = planner.plan(progress.epoch)
            state.check_plan(progress, plan.digest)
            state.check_position(progress, plan.size)
        rank_plan, first_step = planner.rank_plan(progress.epoch, progress.position), progress.step
        with contextlib.suppress(NoScheduleError):  # Counted back from the end, so that steps agree with len().
            first_step = planner.rank_plan(progress.epoch).steps - rank_plan.steps
        self._progress, self._status = progress, _Status.AHEAD
        self._following = self._track(rank_plan, first_step), partial(_since, delivered, delivered())
        return rank_plan, first_step

    def _catch_up(self) -> None:
        # A pass only counts, so that a batch costs as little as it can.
        if self._following is not None:
            track, delivered = self._following
            if steps := delivered():
                self._progress, self._status = track.after(steps), _Status.USED

    def _select(self, epoch: int) -> None:
        """Drop other epochs' plans, and any that was made too early for an order that forbids planning ahead."""
        if self._planner.sampling.order.plans_ahead:
            self._planner.keep_plans(epoch, later=True)
        else:
            selected = self.used_epoch is None and epoch == self._progress.epoch
            self._planner.keep_plans(epoch if selected else None)

    def _move(self, progress: Progress | _StepInEpoch, status: _Status = _Status.AHEAD) -> None:
        self._progress, self._status, self._following, self.chosen = progress, status, None, True

    def _find(self, sought: _StepInEpoch) -> Progress:
        rank_plan = self._planner.rank_plan(sought.epoch)
        if sought.step > rank_plan.steps:
            raise ValueError(
                f"step must be at most {rank_plan.steps}, the steps of epoch {sought.epoch}, got {sought.step}."
            )
        return self._track(rank_plan, 0).after(sought.step)

    def _track(self, rank_plan: RankPlan, first_step: int) -> _Checkpoints:
        batching, plan = rank_plan.schedule.batching, rank_plan.plan
        depends_on = self._planner.sampling.order.depends_on(batching)
        end = Progress(
            rank_plan.epoch, first_step + rank_plan.steps, plan.size, True, batching.world_size, depends_on, plan.digest
        )
        return _Checkpoints(end, rank_plan.schedule)


def _since(count: Callable[[], int], start: int) -> int:
    return count() - start
