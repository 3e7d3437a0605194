"""What `Loader` and the two dataset classes have in common: epochs, state and lifetime."""

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

from gpu_shuffle.backends.blocks import Note
from gpu_shuffle.common import callers, checks
from gpu_shuffle.common.ranks import UnknownRanksError
from gpu_shuffle.core import state
from gpu_shuffle.core.chunks import Assembler, chunks_of_batches
from gpu_shuffle.core.cursor import Cursor
from gpu_shuffle.core.guards import Guards
from gpu_shuffle.core.passes import Binding, Counters, Pass
from gpu_shuffle.core.router import Dealing, Router
from gpu_shuffle.core.runtime import Runtime
from gpu_shuffle.orders.route import Route
from gpu_shuffle.orders.schedule import NoScheduleError


class _Sampler(NamedTuple):
    set_epoch: Callable[[int], None]


class BatchStream:
    batch_sampler = None
    """Lightning reads this wherever it finds a `sampler`."""

    def __init__(self, runtime: Runtime, dealing: Dealing, assembler: Assembler) -> None:
        self._runtime, self._dealing, self._assembler = runtime, dealing, assembler
        self._router = Router(dealing, runtime)
        self._router.check()
        self._cursor = Cursor(self._router)
        self._guards = Guards(dealing, runtime.scan, runtime.recipe.types)
        self._warned: set[Note] = set()
        self._come_alive()

    def __getstate__(self) -> dict[str, Any]:
        """A copy stands at the same place, and loads its own rows."""
        return {key: value for key, value in vars(self).items() if key not in ("_counters", "_latest_pass", "_release")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._come_alive()

    def __copy__(self) -> Self:
        raise TypeError("A shallow copy of a loader would share its place and its threads. Use copy.deepcopy.")

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._bind, self._counters)

    def __len__(self) -> int:
        """This rank's batches in the whole of the running pass's epoch, or else of the next pass's."""
        running = self._latest_pass()
        epoch = self._cursor.used_epoch if running and not running.exhausted else None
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
        return self._cursor.epoch

    @property
    def sampler(self) -> _Sampler:
        """Lightning passes the epoch only to `loader.sampler.set_epoch`."""
        return _Sampler(self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the start of `epoch`, or at a place in it that a state or `seek` set."""
        self._cursor.set_epoch(self._dealing.checked_epoch(epoch))
        self._prepare()

    def seek(self, epoch: int, step: int) -> None:
        """Start the next pass in `epoch`, after its first `step` batches."""
        self._cursor.seek(self._dealing.checked_epoch(epoch), checks.integer("step", step))
        self._prepare()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as plain values that are the same on every rank."""
        return state.save(self._cursor.place(), self._identity())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict`, under any world size, batch size, device or engine."""
        place = state.load(state_dict, self._identity())
        self._dealing.checked_epoch(place.epoch)
        self._cursor.restore(place)
        self._prepare()

    def start(self) -> None:
        """Begin loading in the background. Otherwise the first batch does."""
        self._runtime.session()
        self._prepare()

    def close(self) -> None:
        """Stop all threads and release all memory and files. Batches already handed out stay valid."""
        if running := self._latest_pass():
            running.end("the loader was closed")
        self._release()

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
        dealing = self._dealing
        order = f"Order: {dealing.order.fingerprint()} with seed {dealing.seed}."
        if index_bytes := self._router.index_bytes:
            order += f" Its index arrays take about {checks.readable_bytes(index_bytes)}, outside any memory_limit."
        try:
            ranks = dealing.ranks()
            dealt = f"{ranks.rank} of {ranks.world_size}, from {ranks.found_in}"
        except UnknownRanksError:
            dealt = "not known until the process group is up"
        return "\n".join([*self._runtime.explain(), order, f"Ranks: {dealt}; batches of {dealing.batch_size:,}."])

    def _transform(self, route: Route, first_step: int) -> Callable[[Any, int], Any] | None:
        """What to apply to each batch, given its step in a route that starts at the epoch's `first_step`."""
        return None

    def _come_alive(self) -> None:
        self._counters = Counters()
        self._latest_pass: Callable[[], Pass | None] = lambda: None
        self._release = weakref.finalize(self, _release, self._runtime, self._router)

    def _bind(self, new_pass: Pass) -> Binding | None:
        self._runtime.check_usable()
        if running := self._latest_pass():
            running.end("a newer pass over the loader has begun")
        begun = self._cursor.begin(partial(getattr, self._counters, "batches"))
        if begun is None:
            return None
        route, first_step = begun
        self._guards.begin(route, epoch_chosen=self._cursor.chosen)
        self._runtime.device.check_unchanged(self._runtime.session().job.backend)
        self._latest_pass = weakref.ref(new_pass)
        return Binding(route, self._chunks(route), self._transform(route, first_step), self._guards.finish)

    def _chunks(self, route: Route) -> Generator[list[Any], None, None]:
        with self._runtime.working() as session:
            yield from chunks_of_batches(session, route, self._router.upcoming, self._assembler, self._warn_once)

    def _prepare(self) -> None:
        """Let an engine that has started get ready for the next pass."""
        dealing, running = self._dealing, self._latest_pass()
        idle = self._runtime.running and not (running and running.delivering)
        if idle and dealing.order.plans_ahead and dealing.has_epoch(self.epoch):
            with contextlib.suppress(UnknownRanksError, NoScheduleError):  # It is only a hint.
                dealing.ranks()
                place = self._cursor.next_place()
                if not place.finished:
                    route = partial(self._router.route, place.epoch, place.position)
                    self._runtime.session().prepare(route, self._router.upcoming)

    def _identity(self) -> state.Identity:
        return state.Identity(self._dealing.seed, self.num_rows, self._dealing.order.fingerprint())

    def _warn_once(self, notes: frozenset[Note]) -> None:
        new = notes - self._warned
        self._warned |= new
        for kind in sorted({note.kind for note in new}):
            columns = sorted(repr(note.column) for note in new if note.kind == kind)
            callers.warn(kind.format(f"column{'s' * (len(columns) > 1)} {', '.join(columns)}"))


def _release(runtime: Runtime, router: Router) -> None:
    runtime.close()
    router.close()
