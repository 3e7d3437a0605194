"""Dask and dask-cudf DataFrames as sources.

A frame is computed once, when it is opened, and its partitions are kept as Arrow tables: computing it
again could give other rows, or the same in another order. With a distributed client they stay on the
workers, and are read a piece at a time by whichever process decodes them.
"""

import pickle
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources import schemas
from gpu_shuffle.sources.fragments import Fragment, Types, numbered
from gpu_shuffle.sources.frames.in_memory import Frame
from gpu_shuffle.sources.scan import Scan, Source

_DESCRIPTION = "the Dask DataFrame"


class _Summary(NamedTuple):
    """All that a client learns of a partition."""

    names: tuple[str, ...]
    schema: pa.Schema
    slices: list[tuple[int, dict[str, int | ValueError]]]
    """Each slice's rows and, for each column, its bytes or why it cannot be read."""
    contents: str


class _Partition:
    """A computed partition, in slices."""

    def __init__(self, frame: Any) -> None:
        scan = Frame(frame).open()
        schema, contents = scan.schemas[0][1], xxhash.xxh3_128()
        self.slices = scan.fragments
        for fragment in self.slices:
            contents.update(pickle.dumps(fragment))
        sizes = [(one.num_rows, {name: _size(one, name) for name in schema.names}) for one in self.slices]
        self.summary = _Summary(scan.names, schema, sizes, contents.hexdigest())

    def __sizeof__(self) -> int:
        return sum(size for _, sizes in self.summary.slices for size in sizes.values() if isinstance(size, int))


class _Slice(Fragment):
    """A slice of a partition that is either in this process or, if there is a client, on a worker."""

    def __init__(self, partition: Any, client: Any, summary: _Summary, index: int, where: str) -> None:
        self.partition, self._client, self._index, self.where = partition, client, index, where
        self._key = client and partition.key
        self._schema, self._contents = summary.schema, summary.contents
        self.stored_rows, self._sizes = summary.slices[index]

    def __getstate__(self) -> dict[str, Any]:
        if self._client is None:
            raise ValueError(
                "This process had no Dask client when the loader was made, so the DataFrame was computed here, "
                "not on the cluster. Make a distributed.Client(address) first, and pass engine=Cluster(client)."
            )
        return {**vars(self), "partition": None, "_client": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from distributed import get_client  # noqa: PLC0415 - An optional extra.

        vars(self).update(state, _client=get_client())

    def read_stored(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        if self._client is None:
            yield from self.partition.slices[self._index].read_stored(names, max_rows)
            return
        number = rows = 0
        while rows < self.stored_rows:
            piece = self._fetch(list(names), max_rows, number)
            number, rows = number + 1, rows + len(piece[names[0]])
            yield piece

    def decoded_bytes(self, name: str) -> int:
        size = self._sizes[schemas.field_path(self._schema, name)[0]]
        if isinstance(size, ValueError):
            raise ValueError(*size.args)
        return size

    def lacks(self, name: str) -> bool:
        return schemas.resolve(self._schema, name, self.where) is None

    def fingerprint(self, types: Types) -> object:
        return self._contents

    def release(self) -> None:
        if self._client is not None and self.partition is not None:
            self.partition.release()

    def _fetch(self, names: list[str], max_rows: int, number: int) -> dict[str, pa.Array]:
        from dask.task_spec import TaskRef  # noqa: PLC0415 - An optional extra.

        arguments = TaskRef(self._key), self._index, names, max_rows, number
        remote = self._client.submit(_piece, *arguments, key=f"gpu_shuffle_piece-{uuid.uuid4().hex}")
        try:
            contents, piece = self._client.gather(remote, direct=True)
        finally:
            remote.release()
        if contents != self._contents:
            raise RuntimeError(
                f"A worker was lost, and {self.where} came out differently when Dask computed it again. Make a "
                "new loader; to survive such losses, write the frame with to_parquet and load that."
            )
        return dict(piece)


@dataclass(frozen=True)
class DaskFrame(Source):
    frame: Any

    @classmethod
    def wrap(cls, value: Any) -> Source | None:
        return cls(value) if hasattr(value, "__dask_graph__") and hasattr(value, "columns") else None

    def open(self, cache_dir: Path | None = None) -> Scan:
        import dask  # noqa: PLC0415 - An optional extra.

        if self.frame.ndim != 2:
            raise TypeError(f"source is a Dask {type(self.frame).__name__}. Pass a DataFrame, as to_frame() gives.")
        client, lazy = _default_client(), list(map(dask.delayed(_Partition, pure=True), self.frame.to_delayed()))
        if client is None:
            partitions = dask.compute(*lazy)
            summaries = [partition.summary for partition in partitions]
        else:
            partitions = client.compute(lazy)
            summaries = client.gather(client.map(getattr, partitions, ["summary"] * len(lazy)), direct=True)
        distinct: dict[pa.Schema, str] = {}
        names: dict[str, None] = {}
        slices: list[Fragment] = []
        for number, (partition, summary) in enumerate(zip(partitions, summaries, strict=True)):
            if summary.slices:  # An empty partition's types mean nothing.
                where = f"partition {number} of {_DESCRIPTION}"
                distinct.setdefault(summary.schema, where)
                names |= dict.fromkeys(summary.names)
                slices += [_Slice(partition, client, summary, index, where) for index in range(len(summary.slices))]
        identity = digest("Dask", [summary.contents for summary in summaries])
        by_place = [(where, schema) for schema, where in distinct.items()]
        return Scan(_DESCRIPTION, tuple(names), by_place, numbered(slices), identity)


def _default_client() -> Any:
    # Looked up, not imported: without it in the process there can be no client.
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_client()
    return None


def _size(fragment: Fragment, name: str) -> int | ValueError:
    try:
        return fragment.decoded_bytes(name)
    except ValueError as error:  # It matters only if the column is selected.
        return ValueError(*error.args)


def _piece(
    partition: _Partition, index: int, names: list[str], max_rows: int, number: int
) -> tuple[str, dict[str, pa.Array]]:
    piece = next(islice(partition.slices[index].read_stored(names, max_rows), number, None))
    # Copied, since pickling a slice would send the whole buffers that it points into.
    return partition.summary.contents, {name: pa.concat_arrays([array]) for name, array in piece.items()}
