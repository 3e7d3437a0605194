"""Guards against misuse that would otherwise cost accuracy and show nothing."""

import contextlib
import itertools
import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import pyarrow as pa

from gpu_shuffle.common import callers, ranks
from gpu_shuffle.common.digests import digest, digest_bytes
from gpu_shuffle.core.router import Dealing
from gpu_shuffle.orders.route import Route
from gpu_shuffle.sources.frames import TableSlice
from gpu_shuffle.sources.scan import ROW, Part, Scan, Types

log = logging.getLogger(__name__)

_SAMPLED_PARTS, _SAMPLED_COLUMNS, _SAMPLED_ROWS = 64, 8, 16

# By call site: the loaders made there, and those of them that have begun a pass as a rank of the process group.
_made: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_begun: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)

_finished_shuffles: set[str] = set()
_repeated_shuffles: set[str] = set()


class Guards:
    def __init__(self, dealing: Dealing, scan: Scan, types: Types) -> None:
        self._dealing, self._scan, self._types = dealing, scan, types
        self._site = callers.call_site()
        self._number = next(_made[self._site])
        self._name: str | None = None
        self._passes: Counter[int] = Counter()
        self._shuffle: str | None = None

    def begin(self, route: Route, *, epoch_chosen: bool) -> None:
        self._check_other_ranks(route)
        self._shuffle = None
        if route.epoch == 0 and not epoch_chosen and self._dealing.order.reshuffles:
            self._check_earlier_loaders(route)

    def finish(self) -> None:
        if self._shuffle is not None:
            _finished_shuffles.add(self._shuffle)

    def _check_earlier_loaders(self, route: Route) -> None:
        self._shuffle = digest(self._settings, self._scan.description, route.key)
        if self._shuffle in _finished_shuffles and self._shuffle not in _repeated_shuffles:
            _repeated_shuffles.add(self._shuffle)
            callers.warn(
                f"This loader repeats the shuffle that an earlier one finished: epoch 0 of {self._scan.description} "
                f"with seed {self._dealing.seed}. Make the loader once, outside the epoch loop, or call "
                "set_epoch(epoch) on each new one."
            )

    def _check_other_ranks(self, route: Route) -> None:
        """Compare with the first rank to get here, through the process group's store, and wait for nobody.

        Ranks may make different loaders, so two are taken for the same only if the same lines made
        them, in the same turn, and they began in the same turn.
        """
        store = ranks.group_store(route.rank, route.schedule.geometry.world_size)
        if store is None:
            return
        # A restarted job can find its earlier keys in the store.
        job = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{route.schedule.geometry.world_size}"
        self._name = self._name or f"gpu_shuffle/{job}/{self._site}/{self._number}/{next(_begun[self._site])}"
        _agree(store, self._name, route.rank, self._settings)
        if route.plan.digest:
            self._passes[route.epoch] += 1
            key = f"{self._name}/{route.epoch}/{self._passes[route.epoch]}"
            _agree(store, key, route.rank, {f"the hash of epoch {route.epoch}'s order": route.plan.digest})

    @cached_property
    def _settings(self) -> dict[str, Any]:
        dealing, scan = self._dealing, self._scan
        types = dict(itertools.islice(((n, t) for n, t in self._types.items() if n != ROW), _SAMPLED_COLUMNS))
        sizes = [part.segment.num_rows for part in scan.parts]
        samples = [_sample(part, types) for part in scan.parts[:: 1 + len(sizes) // _SAMPLED_PARTS]]
        # No path goes in, and the same rows in another layout cannot be told from others, so they get another key.
        layout = digest(sorted(sizes), list(types))[:6]
        return {
            "seed": dealing.seed,
            "order": dealing.order.fingerprint(),
            "batch_size": dealing.batch_size,
            "drop_last": dealing.drop_last,
            "the data's row count": scan.num_rows,
            f"the data's hash (of files, in order, with layout {layout})": digest(sizes, samples)[:12],
        }


def _agree(store: Any, key: str, rank: int, ours: Mapping[str, Any]) -> None:
    try:
        first_rank, theirs = json.loads(store.compare_set(key, "", json.dumps([rank, ours])))
    except RuntimeError as error:  # The rank that serves the store has finished.
        log.debug("The ranks were not compared: %s", error)
        return
    differing = [
        f"{name} is {value} on rank {rank} and {theirs[name]} on rank {first_rank}"
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]
    if differing:
        raise ValueError(
            f"The ranks disagree, so their shares of the rows would overlap: {'; '.join(differing)}. Give every rank "
            "the same data, seed and order: the loader deals the rows out. For a loader that is one rank's own, "
            "pass world_size=1."
        )


def _sample(part: Part, types: Types) -> list[object]:
    """What tells a part from others of its size, without reading a file."""
    sample: list[object] = [None if part.selected is None else digest_bytes(part.selected)]
    for name, type in types.items():
        sample.append(part.segment.statistics(name))
        if isinstance(part.segment, TableSlice) and (pa.types.is_integer(type) or pa.types.is_floating(type)):
            with contextlib.suppress(ValueError):  # Loading reports a bad value, and says more.
                values = (value.as_py() for piece in part.read({name: type}, 1024) for value in piece[name])
                sample.append(list(itertools.islice(values, _SAMPLED_ROWS)))
    return sample
