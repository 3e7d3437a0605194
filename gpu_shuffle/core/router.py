"""From an order and this process's rank to routes."""

import contextlib
import threading
from dataclasses import dataclass, field
from typing import Any

from gpu_shuffle.common import checks, ranks
from gpu_shuffle.orders.base import Order, Planner, Rows, Shuffle
from gpu_shuffle.orders.plan import Plan
from gpu_shuffle.orders.route import Route
from gpu_shuffle.orders.schedule import Geometry, NoScheduleError

_MAX_EPOCH = 2**63 - 1
_LATER_PLANS_KEPT = 7


@dataclass
class Dealing:
    """The arguments that decide which rows a rank gets, checked."""

    batch_size: int
    order: Order = field(default_factory=Shuffle)
    seed: int = 0
    drop_last: bool = False
    rank: int | None = None
    world_size: int | None = None
    num_epochs: int | None = None

    def __post_init__(self) -> None:
        self.batch_size = checks.integer("batch_size", self.batch_size, 1, 2**40)
        self.seed = checks.integer("seed", self.seed, 0, checks.MAX_UINT64)
        self.drop_last = checks.boolean("drop_last", self.drop_last)
        self.rank, self.world_size = ranks.check_arguments(self.rank, self.world_size)
        if not isinstance(self.order, Order):
            raise TypeError(f"order must be an order such as Shuffle() or Sequential(), got {self.order!r}.")

    def ranks(self) -> ranks.Ranks:
        """Found anew each time, since a process group may have been set up in between."""
        return ranks.find(self.rank, self.world_size)

    def geometry(self) -> Geometry:
        return Geometry(self.batch_size, self.ranks().world_size, self.drop_last)

    def has_epoch(self, epoch: int) -> bool:
        return epoch < (self.num_epochs or _MAX_EPOCH + 1)

    def checked_epoch(self, epoch: object) -> int:
        number = checks.integer("epoch", epoch, 0, _MAX_EPOCH)
        if not self.has_epoch(number):
            raise ValueError(
                f"epoch must be below num_epochs={self.num_epochs}, got {number}. Pass a larger num_epochs, or "
                "choose an earlier epoch with set_epoch."
            )
        return number


class Router:
    def __init__(self, dealing: Dealing, rows: Rows) -> None:
        self.dealing, self._rows = dealing, rows
        self._planner: Planner | None = None
        self._plans: dict[tuple[int, str], Plan] = {}
        self._whole: Route | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Router, (self.dealing, self._rows)

    def check(self) -> None:
        """Refuse, without reading rows, what can already be seen not to work."""
        dealing = self.dealing
        dealing.order.check(self._rows)
        geometry = Geometry(dealing.batch_size, 1, dealing.drop_last)
        with contextlib.suppress(ranks.UnknownRanksError):  # What fails for one rank fails for any number.
            geometry = dealing.geometry()
        dealing.order.check_steps(self._rows, geometry)

    @property
    def known_size(self) -> int | None:
        return self.dealing.order.known_size(self._rows)

    @property
    def index_bytes(self) -> int:
        """What the plans take now or, before there are any, an estimate."""
        return sum(plan.nbytes for plan in list(self._plans.values())) or self.dealing.order.index_bytes(self._rows)

    def route(self, epoch: int, origin: int = 0) -> Route:
        """This rank's route through `epoch`, from position `origin` on."""
        geometry, rank, whole = self.dealing.geometry(), self.dealing.ranks().rank, self._whole
        if whole and whole.key[:4] == (epoch, origin, geometry, rank):
            return whole
        plan = self.plan(epoch)
        try:
            route = Route(epoch, plan, plan.schedule(geometry, origin), rank)
        except NoScheduleError as error:
            if not origin:
                raise
            raise ValueError(
                f"The rest of epoch {epoch} cannot be resumed as the loader is now set up. {error} Or skip "
                f"those rows with seek(epoch + 1, 0), here seek({epoch + 1}, 0)."
            ) from None
        if not origin:
            self._whole = route
        return route

    def upcoming(self, epoch: int) -> Route | None:
        """The whole route of a later epoch, if it may be prepared now."""
        dealing = self.dealing
        if dealing.order.plans_ahead and dealing.has_epoch(epoch):
            # Such a fault belongs to that epoch, which may never come.
            with contextlib.suppress(ranks.UnknownRanksError, NoScheduleError):
                plan = self.plan(epoch)
                return Route(epoch, plan, plan.schedule(dealing.geometry()), dealing.ranks().rank)
        return None

    def plan(self, epoch: int) -> Plan:
        geometry = self.dealing.geometry()
        key = epoch, self.dealing.order.depends_on(geometry)
        if plan := self._plans.get(key):
            return plan
        with self._lock:
            if plan := self._plans.get(key):
                return plan
            planner = self._planner = self._planner or self.dealing.order.planner(self._rows, self.dealing.seed)
            plan = self._plans[key] = planner(epoch, geometry)
            return plan

    def keep_plans(self, epoch: int | None, *, later: bool = False) -> None:
        """Let go of all other epochs' plans, which may hold index arrays. `later` also keeps the next few."""
        kept = range(0) if epoch is None else range(epoch, epoch + 1 + later * _LATER_PLANS_KEPT)
        for key in list(self._plans):
            if key[0] not in kept:
                self._plans.pop(key, None)
        if (whole := self._whole) and whole.epoch not in kept:
            self._whole = None

    def close(self) -> None:
        self.keep_plans(None)
        self._planner = None
