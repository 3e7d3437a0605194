"""The worker plugin that holds shards, and answers ranks on the worker's own comms.

A shard lasts as long as the result of the task that loaded it, so the scheduler decides when nobody needs it. The event
loop only passes requests on. The shards' own threads do the work, with no task slot and no CUDA stream of a trainer's.
"""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

import distributed
from distributed.protocol import to_serialize
from distributed.protocol.pickle import dumps

from gpu_shuffle.common import ranks
from gpu_shuffle.common.threads import Pool, Stop
from gpu_shuffle.engines.cluster import messages
from gpu_shuffle.engines.cluster.messages import PLUGIN, Answer, MissingError, Request
from gpu_shuffle.engines.cluster.worker.shard import Shard
from gpu_shuffle.engines.cluster.worker.supplies import Supplies
from gpu_shuffle.storage.cache import cached_among

T = TypeVar("T")


async def install(dask_worker: Any) -> None:
    """Not `register_plugin`, which returns to all ranks but the first before the workers have it."""
    if PLUGIN not in dask_worker.plugins:
        await dask_worker.plugin_add(ShardPlugin(), PLUGIN, catch_errors=False)


class ShardPlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    def setup(self, worker: Any) -> None:
        self.worker, self.stop, self.supplies = worker, Stop(), Supplies()
        self.shards: dict[str, Shard] = {}
        self.loading = threading.Lock()
        """Shards load one at a time, so that each knows what room the others leave."""
        self._closer = Pool("drop")
        worker.handlers[PLUGIN] = self._handle

    def teardown(self, worker: Any) -> None:
        self.stop.set()
        del worker.handlers[PLUGIN]
        for key in list(self.shards):
            self.transition(key, "memory", "released")
        self._closer.submit(self._closer.close)

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        if finish in ("released", "forgotten", "error") and (shard := self.shards.pop(key, None)):
            with suppress(CancelledError):  # At exit.
                self._closer.submit(shard.close)  # Freeing device memory waits for all the GPU's work.

    async def answer(self, request: Request, *, local: bool = False) -> Answer:
        try:
            return await self._answer(request, local)
        except Exception as error:
            return error

    async def _handle(self, request: Request) -> dict[str, Any]:
        answer = await self.answer(request)
        if isinstance(answer, Exception):
            return {"error": dumps(answer)}
        return {"items": [to_serialize(item) if isinstance(item, tuple) and item else item for item in answer]}

    async def _answer(self, request: Request, local: bool) -> list[Any]:
        match request:
            case messages.Take(deal, rank, bucket, to_device):
                # Dask sends device memory only after waiting for the default stream. Where a rank trains, that stream
                # may be waiting for the rank that asks.
                to_device = to_device and (local or ranks.process_group() is None)
                return [await _take(shard, deal, rank, bucket, to_device) for shard in self._held(deal.shards)]
            case messages.Deal():
                return [not shard.announce(request) for shard in self._held(request.shards)]
            case messages.Renew(keys, lease):
                for shard in self._held(keys):
                    shard.renew(lease)
                return []
            case messages.Lengths(keys, number):
                return [(await _result(shard.lengths(number)),) for shard in self._held(keys)]
            case messages.FindTasks(folder, keys):
                cached = await asyncio.to_thread(cached_among, folder, keys) if folder else []
                return [[*self.supplies.keys, *self.shards], cached]
            case messages.FindUnsupplied(keys, offers):
                return [int(self.supplies.need(key, offers)) for key in keys]
            case messages.Supply(key, part):
                self.supplies.deliver(key, part)
                return []

    def _held(self, keys: Sequence[str]) -> list[Shard]:
        try:
            return [self.shards[key] for key in keys]
        except KeyError:
            raise MissingError(f"the worker {self.worker.address} no longer holds a shard") from None


async def _take(
    shard: Shard, request: messages.Deal, rank: int, bucket: int, to_device: bool
) -> tuple[Any, ...] | None:
    if (dealing := shard.deal_now(request)) is None:
        return None
    return await _result(shard.take(await _result(dealing), rank, bucket, to_device))


async def _result(future: Future[T]) -> T:
    """Not `wrap_future`, which would cancel work that other ranks share, and end the handler if that were cancelled."""
    if not future.done():
        done, loop = asyncio.Event(), asyncio.get_running_loop()
        future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
        await done.wait()
    return future.result()
