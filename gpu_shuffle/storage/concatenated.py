"""The packed rows of a concat, whose sources are cached apart so that no change to the others rebuilds one."""

import resource
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import concatenate
from gpu_shuffle.backends.cpu.spans import Indices
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.rows import Block, offsets_of
from gpu_shuffle.rows.layout import common_layout
from gpu_shuffle.sharing.raw_files import Folder
from gpu_shuffle.sharing.workspace import Room
from gpu_shuffle.storage.cache import Cache
from gpu_shuffle.storage.loading import NO_LIMIT, Limit, Load
from gpu_shuffle.storage.page_sums import DamagedError
from gpu_shuffle.storage.stores import Store, T, UnnamedStore
from gpu_shuffle.storage.tables import Located, LocatedRows, StoredTable, Table

_SPARE_DESCRIPTORS = 128


def cache_of(load: Load) -> "Cache | ConcatCache | None":
    """None if there is no `cache_dir`, or nothing to tell any of the rows from others by."""
    if load.cache_dir is None:
        return None
    loads = [replace(load, scan=scan) for scan in load.scan.by_member(load.encoder.types)]
    if len(loads) == 1 or not any(one.key for one in loads):
        return Cache.of(loads[0])
    _check_descriptors(len(loads), len(load.encoder.list_kinds))
    room = Room(0, Folder(load.cache_dir, "cache_dir"))
    return ConcatCache([Cache.of(one) or UnnamedStore(one, room) for one in loads])


def _check_descriptors(sources: int, lists: int) -> None:
    """Each of a source's files is open and may be mapped, and so is that of their pages' sums."""
    needed, (limit, _) = _SPARE_DESCRIPTORS + sources * (3 + 4 * lists), resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > limit != resource.RLIM_INFINITY:
        raise OSError(
            f"The caches of {sources:,} sources need about {needed:,} open files, and this process may have {limit:,}. "
            "Raise that with ulimit -n, or make one source of many files with Parquet([...])."
        )


class ConcatCache(Store["ConcatTable"]):
    is_cache = True

    def __init__(self, stores: Sequence[Cache | UnnamedStore]) -> None:
        self._stores, self._caches = stores, [store for store in stores if isinstance(store, Cache)]

    def explain(self) -> list[str]:
        found = sum(cache.exists for cache in self._caches)
        return [f"Each source is cached by itself, and the cache has {found} of the {len(self._stores)}."]

    def open(self, stop: Stop, limit: Limit = NO_LIMIT) -> None:
        for store in self._stores:
            store.open(stop, limit)
        self._table = ConcatTable([store.table for store in self._stores])

    def close(self) -> None:
        super().close()
        for store in self._stores:
            store.close()

    def _read_table(self, action: Callable[["ConcatTable"], T]) -> T:
        try:
            return action(table := self.table)
        except DamagedError:
            for store, own in zip(self._stores, table.tables, strict=True):
                if isinstance(store, Cache) and not own.verified:
                    store.mend(own)
        self._table = ConcatTable([store.table for store in self._stores])
        return action(self.table)


class ConcatTable(Table):
    """Rows come out of it in the layout that holds those of all its tables."""

    def __init__(self, tables: Sequence[StoredTable]) -> None:
        self.tables, self._firsts = tables, offsets_of([table.num_rows for table in tables])
        self.layout, self.num_rows = common_layout(table.layout for table in tables), int(self._firsts[-1])
        self.warnings = frozenset().union(*(table.warnings for table in tables))
        self.list_kinds = tables[0].list_kinds

    @property
    def nbytes(self) -> int:
        return self.num_rows * self.layout.row_bytes + sum(table.nbytes - table.words.size for table in self.tables)

    @property
    def verified(self) -> bool:
        return all(table.verified for table in self.tables)

    def verify(self, stop: Stop) -> None:
        for table in self.tables:
            table.verify(stop)

    def uploaded(self, backend: Backend, stop: Stop) -> Block:
        blocks = [table.uploaded(backend, stop) for table in self.tables]
        with backend.background():
            return concatenate(backend, blocks)

    def lengths(self, index: int) -> NDArray[np.int64]:
        return np.concatenate([table.lengths(index) for table in self.tables])

    def blocks(self, host: Backend, rows: range, max_rows: int, max_list_bytes: int) -> Iterator[Block]:
        for table, first in zip(self.tables, self._firsts.tolist(), strict=False):
            own = range(table.num_rows)[max(0, rows.start - first) : max(0, rows.stop - first)]
            for block in table.blocks(host, own, max_rows, max_list_bytes):
                yield block if block.layout == self.layout else self.joined(host, [block])
                del block

    def locate(self, rows: Indices) -> Located:
        return _LocatedInConcat(self, [table.locate(own) for table, own in self._by_table(rows)[0]])

    def take(self, host: Backend, rows: Indices) -> tuple[Block, Indices]:
        parts, places = self._by_table(rows)
        return self.joined(host, [table.take(host, own)[0] for table, own in parts]), places

    def joined(self, backend: Backend, blocks: list[Block]) -> Block:
        return replace(concatenate(backend, blocks, layout=self.layout, briefly=True), warnings=self.warnings)

    def _by_table(self, rows: Indices) -> tuple[list[tuple[StoredTable, Indices]], Indices]:
        """Each table's own numbers for those that it has, and the place among `rows` of each of those in turn."""
        numbers = np.searchsorted(self._firsts[1:], rows, side="right").astype(np.min_scalar_type(len(self.tables)))
        places = np.argsort(numbers, kind="stable")  # A radix sort, for so narrow a type.
        parts = zip(self.tables, self._firsts, np.split(rows[places], np.bincount(numbers).cumsum()), strict=False)
        return [(table, own - first) for table, first, own in parts if len(own)], places


@dataclass(frozen=True)
class _LocatedInConcat:
    table: ConcatTable
    parts: Sequence[LocatedRows]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def read_ahead(self) -> None:
        for part in self.parts:
            part.read_ahead()

    def read(self, backend: Backend) -> Block:
        return self.table.joined(backend, [part.read(backend) for part in self.parts])
