"""The workspaces in which one loader's dealt rows wait, and the ranks that it deals for."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from gpu_shuffle.common import ranks
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.buckets.mapper import Deal
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.sharing import rendezvous
from gpu_shuffle.sharing.workspace import Room, Terms, Workspace
from gpu_shuffle.storage.tables import Table

_SPLIT_SHARE = 16


class ByteCount:
    """Files report to this and not to `Spills`, which holds them."""

    total = 0

    def add(self, nbytes: int) -> None:
        self.total += nbytes


class Spills:
    def __init__(self, table_key: str | None, room: Room, epochs: int) -> None:
        self._table_key, self._room, self._epochs, self.spilled = table_key, room, epochs, ByteCount()
        self._live, self._passes = weakref.WeakSet[Workspace](), weakref.WeakSet[Workspace]()
        self._retired, self._spare_splits = deque[Workspace](), deque[Workspace]()
        self._lock = threading.RLock()
        self._names: dict[tuple[str, int], rendezvous.Name | None] = {}

    @property
    def held(self) -> int:
        with self._lock:
            return sum(workspace.held for workspace in self._live)

    def room_of(self, sharers: int) -> Room:
        """Ranks pool their memory, but only as many as it was divided among."""
        return self._room._replace(memory_bytes=self._room.memory_bytes * min(sharers, ranks.local_size()))

    def announce(self, rank_plan: RankPlan) -> None:
        """Ask the machine's other ranks to deal for this one too."""
        if (key := self._group_key(rank_plan)) and (key, rank_plan.rank) not in self._names:
            self._names = {(key, rank_plan.rank): rendezvous.announce(key, rank_plan.rank)}

    def for_pass(
        self, table: Table, rank_plan: RankPlan, deal_for: Callable[[list[int]], Deal], stop: Stop
    ) -> Workspace:
        """That of a map pass which serves this rank and is under way or done, or else a new one."""
        rank, world_size, group = rank_plan.rank, rank_plan.schedule.batching.world_size, self._group_key(rank_plan)
        others = set[int]()
        if group:
            asked = (numbers[0] for numbers in rendezvous.announced(group) if numbers[0] < world_size)
            others.update(asked, ranks.neighbours(rank, world_size))

        def serves_this_rank(terms: Any) -> bool:
            others.difference_update(served := Deal(*terms).ranks)
            return rank in served

        def terms() -> Terms:
            deal = deal_for(sorted({rank, *others}))
            return Terms(len(deal.tasks(table)), deal)

        if group is None and self._retired and self._retired[0].is_private:
            (spare := self._retired.popleft()).rewind(terms())
            return spare
        key = group and digest(group, table.layout.ranges, rank_plan.schedule.origin, rank_plan.plan.identity())
        workspace = Workspace.join(key, self.room_of(len({rank, *others})), terms, stop, serves_this_rank)
        self._passes.add(workspace)
        return self._watch(workspace)

    def for_split(self, owner: object) -> Workspace:
        """A private one, for as long as `owner` lasts."""
        try:
            (workspace := self._spare_splits.pop()).rewind(Terms())
        except IndexError:
            room = self._room._replace(memory_bytes=self._room.memory_bytes // _SPLIT_SHARE)
            workspace = self._watch(Workspace.private(room, Terms()))
        weakref.finalize(owner, self._spare_splits.append, workspace).atexit = False
        return workspace

    def retire_with(self, owner: object, workspace: Workspace) -> None:
        """Freeing gigabytes takes a while, and the thread that drops `owner` may be the trainer's."""
        weakref.finalize(owner, self._retired.append, workspace).atexit = False

    def close_retired(self) -> None:
        """All but any that the next pass can use again, within the space of the epochs in flight."""
        while self._retired and not (self._retired[0].is_private and len(self._passes) <= self._epochs):
            self._passes.discard(self._retired[0])
            self._retired.popleft().close()

    def close(self) -> None:
        """An exception's traceback can keep a workspace alive, and must not keep its space too."""
        for name in filter(None, self._names.values()):
            name.close()
        for workspace in list(self._live):
            workspace.close()

    def _group_key(self, rank_plan: RankPlan) -> str | None:
        batching = rank_plan.schedule.batching
        return digest("ranks", self._table_key, batching) if self._table_key and batching.world_size > 1 else None

    def _watch(self, workspace: Workspace) -> Workspace:
        with self._lock:
            self._live.add(workspace)
        workspace.count_spills(self.spilled.add)
        return workspace
