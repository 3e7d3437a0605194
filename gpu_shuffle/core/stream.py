"""What `Loader` and the two dataset classes have in common: epochs, state and lifetime."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from gpu_shuffle.backends.blocks import Note
from gpu_shuffle.common import checks
from gpu_shuffle.core import state
from gpu_shuffle.core.chunks import Assembler, chunks_of_batches
from gpu_shuffle.core.passes import Binding, Counters, Pass
from gpu_shuffle.core.router import Dealing, Router
from gpu_shuffle.core.runtime import Runtime
from gpu_shuffle.core.state import Cursor, Standing
from gpu_shuffle.orders.route import Route
from gpu_shuffle.orders.schedule import NoScheduleError

_MAX_EPOCH = 2**63 - 1
_PLANS_KEPT = 8


class _Sampler:
    """Lightning passes the epoch only to `loader.sampler.set_epoch`."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


class BatchStream:
    batch_sampler = None
    """Lightning reads this wherever it finds a `sampler`."""

    def __init__(self, runtime: Runtime, dealing: Dealing, assembler: Assembler) -> None:
        self._runtime, self._dealing, self._assembler = runtime, dealing, assembler
        self._router = Router(dealing, runtime)
        self._cursor = Cursor()
        self._counters = Counters()
        self._warned: set[Note] = set()
        self._latest_pass: Callable[[], Pass | None] = lambda: None
        self._finalizer = weakref.finalize(self, runtime.close)

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._bind)

    def __len__(self) -> int:
        """This rank's batches in the whole of the running pass's epoch, or else of the next pass's."""
        running = self._latest_pass()
        epoch = running.epoch if running and self._cursor.standing is Standing.USED else None
        return self._router.route(self.epoch if epoch is None else epoch).steps

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def num_rows(self) -> int:
        """The rows in the source, after filters."""
        return self._runtime.num_rows

    @property
    def epoch(self) -> int:
        """The epoch that the next pass delivers."""
        return self._cursor.next_pass().epoch

    @property
    def sampler(self) -> _Sampler:
        return _Sampler(self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the start of `epoch`, or at a place in it that a state or `seek` set."""
        epoch, cursor = self._checked_epoch(epoch), self._cursor
        if epoch != cursor.epoch or cursor.standing is Standing.USED:
            self._move_to(Cursor(epoch))
        elif cursor.standing is Standing.RESTORED_AT_END:
            self._cursor = replace(cursor, standing=Standing.PLACED)

    def seek(self, epoch: int, step: int) -> None:
        """Start the next pass in `epoch`, after its first `step` batches."""
        epoch, step = self._checked_epoch(epoch), checks.integer("step", step)
        self._select_plan(epoch)
        cursor = Cursor(epoch, Standing.PLACED, step, None if step else 0)
        self._settled(cursor)
        self._move_to(cursor, replan=False)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as plain values that are the same on every rank."""
        return state.save(self._settled(self._cursor), self._identity())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict`, under any world size, batch size, device or engine."""
        cursor = state.load(state_dict, self._identity())
        size = self._dealing.order.known_size(self._runtime)
        if size is not None:
            self._check_position(cursor, size)
        with contextlib.suppress(_RanksUnknownError):  # The first batch checks again.
            self._check_geometry(cursor)
        self._move_to(cursor)

    def start(self) -> None:
        """Begin loading in the background. Otherwise the first batch does."""
        self._runtime.session()
        self._prepare()

    def close(self) -> None:
        """Stop all threads and release all memory and files. Batches already handed out stay valid."""
        if running := self._latest_pass():
            running.end("the loader was closed")
        self._finalizer()
        self._router.close()

    def stats(self) -> dict[str, float]:
        """Counters since the loader was made. A `wait_fraction` near 0 means that data is not the limit."""
        counters, usage = self._counters, self._runtime.usage()
        return {
            "rows": counters.rows,
            "batches": counters.batches,
            "first_batch_seconds": counters.first_wait_seconds,
            "wait_seconds": counters.wait_seconds,
            "wait_fraction": counters.wait_seconds / (counters.pass_seconds or 1.0),
            "bytes_held": usage.held,
            "bytes_spilled": usage.spilled,
        }

    def explain(self) -> str:
        """The chosen plan, in words. It starts nothing."""
        dealing, ranks = self._dealing, self._dealing.ranks()
        order = f"Order: {dealing.order.fingerprint()} with seed {dealing.seed}."
        if index_bytes := self._router.index_bytes or dealing.order.index_bytes(self._runtime):
            order += f" Its index arrays take about {checks.readable_bytes(index_bytes)}, outside any memory_limit."
        dealt = f"Ranks: {ranks.rank} of {ranks.world_size}, from {ranks.found_in}; batches of {dealing.batch_size:,}."
        return "\n".join([*self._runtime.explain(), order, dealt])

    def _transform(self, route: Route, steps: int) -> Callable[[Any, int], Any] | None:
        """What to apply to each batch of a pass over an epoch of `steps` steps."""
        return None

    def _bind(self, new_pass: Pass) -> Binding | None:
        self._runtime.check_usable()
        if running := self._latest_pass():
            running.end("a newer pass over the loader has begun")
        cursor = self._settled(self._cursor.next_pass())
        self._checked_epoch(cursor.epoch)
        if cursor.finished:
            self._cursor = replace(cursor, standing=Standing.USED)
            return None
        session = self._runtime.session()
        self._runtime.device.check_unchanged(session.job.backend)
        self._router.keep_plans(range(cursor.epoch, cursor.epoch + _PLANS_KEPT))
        route = self._route_from(cursor)
        first_step = cursor.step
        with contextlib.suppress(NoScheduleError):  # Counted back from the end, so that steps agree with len().
            first_step = self._router.route(cursor.epoch).steps - route.steps
        depends_on = self._dealing.order.depends_on(route.schedule.geometry)
        self._cursor = cursor = replace(cursor, depends_on=depends_on, plan=route.plan.digest)
        self._latest_pass = weakref.ref(new_pass)
        warn = partial(_warn_once, self._warned)
        chunks = chunks_of_batches(session, route, self._router.upcoming, self._assembler, warn)
        transform = self._transform(route, first_step + route.steps)
        return Binding(cursor, route, first_step, chunks, self._counters, transform)

    def _route_from(self, cursor: Cursor) -> Route:
        if cursor.position:
            self._check_geometry(cursor)
            plan = self._router.plan(cursor.epoch)
            if plan.digest != cursor.plan:
                raise ValueError(
                    f"The order of epoch {cursor.epoch} is not the one that the state was saved in (hash "
                    f"{plan.digest}, was {cursor.plan}). Restore what it is computed from, or go on with "
                    f"seek({cursor.epoch + 1}, 0)."
                )
            self._check_position(cursor, plan.size)
        return self._router.route(cursor.epoch, cursor.position or 0)

    def _check_position(self, cursor: Cursor, size: int) -> None:
        if (cursor.position or 0) > size or cursor.finished != (cursor.position == size):
            raise ValueError(
                f"The state is malformed: position {cursor.position} with finished={cursor.finished} is no "
                f"place in an epoch of {size} rows. Pass what state_dict() returned, unchanged."
            )

    def _check_geometry(self, cursor: Cursor) -> None:
        if not cursor.position or cursor.finished or not cursor.depends_on:
            return
        try:
            now = self._dealing.order.depends_on(self._dealing.geometry())
        except ValueError as error:
            raise _RanksUnknownError(*error.args) from None
        if now != cursor.depends_on:
            raise ValueError(
                f"The state is from the middle of an epoch whose order depends on {cursor.depends_on}, and this "
                f"loader has {now}. Use the saved setting, or start the next epoch with seek({cursor.epoch + 1}, 0)."
            )

    def _settled(self, cursor: Cursor) -> Cursor:
        """`cursor` with the position that its step stands for."""
        if cursor.position is not None:
            return cursor
        route = self._router.route(cursor.epoch)
        checks.integer("step", cursor.step, 0, route.steps)
        finished = cursor.step == route.steps
        return replace(
            cursor,
            position=route.plan.size if finished else route.schedule.position(cursor.step),
            finished=finished,
            depends_on=self._dealing.order.depends_on(route.schedule.geometry),
            plan=route.plan.digest,
        )

    def _move_to(self, cursor: Cursor, *, replan: bool = True) -> None:
        if replan:
            self._select_plan(cursor.epoch)
        self._cursor = cursor
        if self._runtime.started and self._finalizer.alive:
            self._prepare()

    def _select_plan(self, epoch: int) -> None:
        """Drop other epochs' plans, and any that was made before an order that forbids it was selected."""
        selected = epoch == self._cursor.epoch and self._cursor.standing is not Standing.USED
        reusable = self._dealing.order.plans_ahead or selected
        self._router.keep_plans(range(epoch, epoch + _PLANS_KEPT * reusable))

    def _prepare(self) -> None:
        cursor, running = self._cursor.next_pass(), self._latest_pass()
        in_range = cursor.epoch < (self._dealing.num_epochs or _MAX_EPOCH)
        if self._dealing.order.plans_ahead and in_range and not (running and running.delivering):
            cursor = self._settled(cursor)
            if not cursor.finished:
                route = partial(self._router.route, cursor.epoch, cursor.position or 0)
                self._runtime.session().prepare(route, self._router.upcoming)

    def _checked_epoch(self, epoch: object) -> int:
        number, num_epochs = checks.integer("epoch", epoch, 0, _MAX_EPOCH), self._dealing.num_epochs
        if num_epochs is not None and number >= num_epochs:
            raise ValueError(
                f"epoch must be below num_epochs={num_epochs}, got {number}. Pass a larger num_epochs, or "
                "choose an earlier epoch with set_epoch."
            )
        return number

    def _identity(self) -> dict[str, Any]:
        return {"seed": self._dealing.seed, "num_rows": self.num_rows, "order": self._dealing.order.fingerprint()}


class _RanksUnknownError(ValueError):
    pass


def _warn_once(warned: set[Note], notes: frozenset[Note]) -> None:
    new = notes - warned
    warned |= new
    for kind in sorted({note.kind for note in new}):
        columns = sorted(repr(note.column) for note in new if note.kind == kind)
        warnings.warn(kind.format(f"column{'s' * (len(columns) > 1)} {', '.join(columns)}"), stacklevel=2)
