"""The workspaces in which one loader's dealt rows wait, and the ranks that it deals for."""

import weakref
from collections import deque

from gpu_shuffle.common import ranks
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.buckets.mapper import Deal
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.storage.sharing import rendezvous
from gpu_shuffle.storage.sharing.workspace import Room, Terms, Workspace

_SPLIT_SHARE = 16


class Spills:
    def __init__(self, table_key: str | None, room: Room, epochs: int) -> None:
        self._table_key, self.room, self._epochs, self.spilled = table_key, room, epochs, 0
        self._live, self._passes = weakref.WeakSet[Workspace](), weakref.WeakSet[Workspace]()
        self._retired, self._spare_splits = deque[Workspace](), deque[Workspace]()
        self._names: dict[tuple[str, int], rendezvous.Name | None] = {}

    @property
    def held(self) -> int:
        return sum(workspace.held for workspace in list(self._live))

    def count(self, nbytes: int) -> None:
        self.spilled += nbytes

    def announce(self, rank_plan: RankPlan) -> None:
        """Ask the machine's other ranks to deal for this one too."""
        if (key := self._group_key(rank_plan)) and (key, rank_plan.rank) not in self._names:
            self._names = {(key, rank_plan.rank): rendezvous.announce(key, rank_plan.rank)}

    def ranks(self, rank_plan: RankPlan) -> list[int]:
        """This one, those that have asked, and those that a launcher has started on this machine."""
        rank, world_size = rank_plan.rank, rank_plan.schedule.batching.world_size
        if (key := self._group_key(rank_plan)) is None:
            return [rank]
        asked = {numbers[0] for numbers in rendezvous.announced(key) if numbers[0] < world_size}
        return sorted({rank, *asked, *ranks.neighbours(rank, world_size)})

    def for_pass(self, rank_plan: RankPlan, deal: Deal, tasks: int, stop: Stop) -> Workspace:
        """That of a map pass which serves this rank and is under way or done, or else a new one."""
        group = self._group_key(rank_plan)
        if group is None and self._retired and self._retired[0].is_private:
            (spare := self._retired.popleft()).rewind(Terms(tasks, deal))
            return spare
        key = group and digest(group, rank_plan.schedule.origin, rank_plan.plan.identity())
        room = self.room._replace(memory_bytes=self.room.memory_bytes * len(deal.ranks))
        workspace = Workspace.join(key, room, Terms(tasks, deal), stop, lambda terms: rank_plan.rank in terms[0])
        self._passes.add(workspace)
        return self._watch(workspace)

    def for_split(self, owner: object) -> Workspace:
        """A private one, for as long as `owner` lasts."""
        try:
            (workspace := self._spare_splits.pop()).rewind(Terms())
        except IndexError:
            room = self.room._replace(memory_bytes=self.room.memory_bytes // _SPLIT_SHARE)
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
        self._live.add(workspace)
        workspace.count_spills(self.count)
        return workspace
