"""From an order and this process's rank to routes."""

import contextlib
import threading
from dataclasses import dataclass, field

from gpu_shuffle.common import checks, ranks
from gpu_shuffle.orders.base import Order, Planner, Rows, Shuffle
from gpu_shuffle.orders.plan import Plan
from gpu_shuffle.orders.route import Route
from gpu_shuffle.orders.schedule import Geometry, NoScheduleError, even_schedule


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


class Router:
    def __init__(self, dealing: Dealing, rows: Rows) -> None:
        self.dealing, self._rows = dealing, rows
        self._planner: Planner | None = None
        self._plans: dict[tuple[int, str], Plan] = {}
        self._whole: Route | None = None
        self._lock = threading.RLock()
        dealing.order.check(rows)
        geometry = Geometry(dealing.batch_size, 1, dealing.drop_last)
        with contextlib.suppress(ValueError):  # The rank may still be to come.
            geometry = dealing.geometry()
        if size := dealing.order.known_size(rows):
            even_schedule(size, geometry)

    @property
    def index_bytes(self) -> int:
        return sum(plan.nbytes for plan in list(self._plans.values()))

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
        if not dealing.order.plans_ahead or epoch >= (dealing.num_epochs or epoch + 1):
            return None
        plan = self.plan(epoch)
        return Route(epoch, plan, plan.schedule(dealing.geometry()), dealing.ranks().rank)

    def plan(self, epoch: int) -> Plan:
        geometry = self.dealing.geometry()
        key = epoch, self.dealing.order.depends_on(geometry)
        if plan := self._plans.get(key):
            return plan
        with self._lock:
            if key not in self._plans:
                self._planner = self._planner or self.dealing.order.planner(self._rows, self.dealing.seed)
                self._plans[key] = self._planner(epoch, geometry)
            return self._plans[key]

    def keep_plans(self, epochs: range) -> None:
        """Let go of all other epochs' plans, which may hold index arrays."""
        for key in list(self._plans):
            if key[0] not in epochs:
                self._plans.pop(key, None)
        if self._whole and self._whole.epoch not in epochs:
            self._whole = None

    def close(self) -> None:
        self.keep_plans(range(0))
        self._planner = None
