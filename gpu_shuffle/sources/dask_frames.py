"""Dask and dask-cudf DataFrames as sources.

A frame is computed once, when it is opened, and its partitions are kept as Arrow tables: computing it
again could give other rows, or the same in another order. With a distributed client they stay on the
workers, and are read a piece at a time by whichever process decodes them.
"""

import pickle
import sys
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources import schemas
from gpu_shuffle.sources.frames import scan_frame
from gpu_shuffle.sources.scan import Scan, Segment, whole_parts

_DESCRIPTION = "the Dask DataFrame"

_opened: "weakref.WeakSet[Scan]" = weakref.WeakSet()


class _Survey(NamedTuple):
    """All that a client learns of a partition."""

    names: tuple[str, ...]
    schema: pa.Schema
    slices: list[tuple[int, dict[str, int | ValueError]]]
    """Each slice's rows and, for each column, its bytes or why it cannot be read."""
    contents: str


class _Partition:
    """A computed partition, in slices."""

    def __init__(self, frame: Any) -> None:
        scan = scan_frame(frame)
        schema, contents = scan.schemas[0][1], xxhash.xxh3_128()
        self.slices = [part.segment for part in scan.parts]
        for segment in self.slices:
            contents.update(pickle.dumps(segment))
        sizes = [(one.num_rows, {name: _size(one, name) for name in schema.names}) for one in self.slices]
        self.survey = _Survey(scan.names, schema, sizes, contents.hexdigest())

    def __sizeof__(self) -> int:
        return sum(size for _, sizes in self.survey.slices for size in sizes.values() if isinstance(size, int))


class _Slice(Segment):
    """A slice of a partition that is either in this process or, if there is a client, on a worker."""

    def __init__(self, partition: Any, client: Any, survey: _Survey, index: int, where: str) -> None:
        self.partition, self._client, self._index, self.where = partition, client, index, where
        self._key = client and partition.key
        self._schema, self._contents = survey.schema, survey.contents
        self.num_rows, self._sizes = survey.slices[index]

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

    def read(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        if self._client is None:
            yield from self.partition.slices[self._index].read(names, max_rows)
            return
        number = rows = 0
        while rows < self.num_rows:
            piece = self._fetch(list(names), max_rows, number)
            number, rows = number + 1, rows + len(piece[names[0]])
            yield piece

    def decoded_bytes(self, name: str) -> int:
        size = self._sizes[schemas.field_path(self._schema, name)[0]]
        if isinstance(size, ValueError):
            raise ValueError(*size.args)
        return size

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


def scan_dask_frame(frame: Any) -> Scan:
    import dask  # noqa: PLC0415 - An optional extra.

    if frame.ndim != 2:
        raise TypeError(f"source is a Dask {type(frame).__name__}. Pass a DataFrame, as to_frame() gives.")
    client, lazy = _default_client(), list(map(dask.delayed(_Partition, pure=True), frame.to_delayed()))
    if client is None:
        partitions = dask.compute(*lazy)
        surveys = [partition.survey for partition in partitions]
    else:
        partitions = client.compute(lazy)
        surveys = client.gather(client.map(getattr, partitions, ["survey"] * len(lazy)), direct=True)
    distinct: dict[pa.Schema, str] = {}
    names: dict[str, None] = {}
    slices: list[Segment] = []
    for number, (partition, survey) in enumerate(zip(partitions, surveys, strict=True)):
        if survey.slices:  # An empty partition's types mean nothing.
            where = f"partition {number} of {_DESCRIPTION}"
            distinct.setdefault(survey.schema, where)
            names |= dict.fromkeys(survey.names)
            slices += [_Slice(partition, client, survey, index, where) for index in range(len(survey.slices))]
    identity = digest("Dask", [survey.contents for survey in surveys])
    by_place = [(where, schema) for schema, where in distinct.items()]
    scan = Scan(_DESCRIPTION, tuple(names), by_place, whole_parts(slices), identity)
    if client is not None:
        _opened.add(scan)
    return scan


def release_partitions(scan: Scan) -> None:
    """Free the workers' copy of a frame that was opened for this scan alone, as a split's is not."""
    if scan in _opened:
        for part in scan.parts:
            if isinstance(part.segment, _Slice):
                part.segment.partition.release()


def _default_client() -> Any:
    # Looked up, not imported: without it in the process there can be no client.
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_client()
    return None


def _size(segment: Segment, name: str) -> int | ValueError:
    try:
        return segment.decoded_bytes(name)
    except ValueError as error:  # It matters only if the column is selected.
        return ValueError(*error.args)


def _piece(
    partition: _Partition, index: int, names: list[str], max_rows: int, number: int
) -> tuple[str, dict[str, pa.Array]]:
    piece = next(islice(partition.slices[index].read(names, max_rows), number, None))
    # Copied, since pickling a slice would send the whole buffers that it points into.
    return partition.survey.contents, {name: pa.concat_arrays([array]) for name, array in piece.items()}
