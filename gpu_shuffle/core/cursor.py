"""Where the next pass starts, and how `set_epoch`, `seek`, states and passes move that."""

import contextlib
import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpu_shuffle.common.ranks import UnknownRanksError
from gpu_shuffle.core import state
from gpu_shuffle.core.router import Router
from gpu_shuffle.core.state import Place
from gpu_shuffle.orders.route import Route
from gpu_shuffle.orders.schedule import NoScheduleError, Schedule


class _Standing(enum.Enum):
    AHEAD = enum.auto()
    """The next pass starts at the place, even after `set_epoch` of its epoch."""
    RESTORED_AT_END = enum.auto()
    """The next pass is the next epoch, unless `set_epoch` asks for this one, of which nothing is left."""
    USED = enum.auto()
    """A pass has delivered from this epoch, so the next pass is the next epoch."""


class _Sought(NamedTuple):
    """A step, whose position depends on ranks that may be still to come."""

    epoch: int
    step: int


class _Track(NamedTuple):
    """A route's places. It leaves out the plan, so that it keeps no index array alive."""

    end: Place
    schedule: Schedule

    def after(self, steps: int) -> Place:
        left = self.schedule.steps - steps
        if not left:
            return self.end
        return self.end._replace(step=self.end.step - left, position=self.schedule.position(steps), finished=False)


class Cursor:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._place: Place | _Sought = Place(0)
        self._standing = _Standing.AHEAD
        self._following: tuple[_Track, Callable[[], int]] | None = None
        self.chosen = False
        """Whether the caller has ever said where to start."""

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        return vars(self) | {"_following": None}

    @property
    def epoch(self) -> int:
        """That of the next pass."""
        self._catch_up()
        return self._place.epoch + (self._standing is not _Standing.AHEAD)

    @property
    def used_epoch(self) -> int | None:
        """The epoch that the latest pass delivered from, unless the cursor has been moved since."""
        self._catch_up()
        return self._place.epoch if self._standing is _Standing.USED else None

    def place(self) -> Place:
        """After the last batch handed out, or where the cursor was put."""
        self._catch_up()
        return self._find(self._place) if isinstance(self._place, _Sought) else self._place

    def next_place(self) -> Place:
        """Where the next pass starts."""
        return self.place() if self.epoch == self._place.epoch else Place(self.epoch)

    def set_epoch(self, epoch: int) -> None:
        if self.used_epoch is None and epoch == self._place.epoch:
            self._move(self._place)
        else:
            self._select(epoch)
            self._move(Place(epoch))

    def seek(self, epoch: int, step: int) -> None:
        self._select(epoch)
        if step:
            with contextlib.suppress(UnknownRanksError):  # The first batch checks again.
                self._find(_Sought(epoch, step))
        self._move(_Sought(epoch, step) if step else Place(epoch))

    def restore(self, place: Place) -> None:
        dealing = self._router.dealing
        if (size := self._router.known_size) is not None:
            state.check_position(place, size)
        with contextlib.suppress(UnknownRanksError):  # The first batch checks again.
            # What looks like a single process may be a rank whose process group is not up yet.
            if not dealing.ranks().assumed or place.world_size == 1:
                state.check_geometry(place, dealing.order.depends_on(dealing.geometry()))
        self._select(place.epoch)
        self._move(place, _Standing.RESTORED_AT_END if place.finished else _Standing.AHEAD)

    def begin(self, delivered: Callable[[], int]) -> tuple[Route, int] | None:
        """The next pass's route and its first step, or None if nothing is left of the epoch.

        From now on the cursor follows `delivered`, a count that goes up by one with each batch.
        """
        router, place = self._router, self.next_place()
        router.dealing.checked_epoch(place.epoch)
        if place.finished:
            self._standing = _Standing.USED
            return None
        router.keep_plans(place.epoch, later=True)
        if place.position:
            state.check_geometry(place, router.dealing.order.depends_on(router.dealing.geometry()))
            plan = router.plan(place.epoch)
            state.check_plan(place, plan.digest)
            state.check_position(place, plan.size)
        route, first_step = router.route(place.epoch, place.position), place.step
        with contextlib.suppress(NoScheduleError):  # Counted back from the end, so that steps agree with len().
            first_step = router.route(place.epoch).steps - route.steps
        self._place, self._standing = place, _Standing.AHEAD
        self._following = self._track(route, first_step), partial(_since, delivered, delivered())
        return route, first_step

    def _catch_up(self) -> None:
        # A pass only counts, so that a batch costs as little as it can.
        if self._following is not None:
            track, delivered = self._following
            if steps := delivered():
                self._place, self._standing = track.after(steps), _Standing.USED

    def _select(self, epoch: int) -> None:
        """Drop other epochs' plans, and any that was made too early for an order that forbids planning ahead."""
        if self._router.dealing.order.plans_ahead:
            self._router.keep_plans(epoch, later=True)
        else:
            selected = self.used_epoch is None and epoch == self._place.epoch
            self._router.keep_plans(epoch if selected else None)

    def _move(self, place: Place | _Sought, standing: _Standing = _Standing.AHEAD) -> None:
        self._place, self._standing, self._following, self.chosen = place, standing, None, True

    def _find(self, sought: _Sought) -> Place:
        route = self._router.route(sought.epoch)
        if sought.step > route.steps:
            raise ValueError(
                f"step must be at most {route.steps}, the steps of epoch {sought.epoch}, got {sought.step}."
            )
        return self._track(route, 0).after(sought.step)

    def _track(self, route: Route, first_step: int) -> _Track:
        geometry, plan = route.schedule.geometry, route.plan
        depends_on = self._router.dealing.order.depends_on(geometry)
        end = Place(
            route.epoch, first_step + route.steps, plan.size, True, geometry.world_size, depends_on, plan.digest
        )
        return _Track(end, route.schedule)


def _since(count: Callable[[], int], start: int) -> int:
    return count() - start
