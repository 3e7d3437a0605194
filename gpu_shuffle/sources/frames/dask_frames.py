"""Dask and dask-cudf DataFrames as sources.

A frame is computed once, when it is opened: computing it again could give other rows, or the same in another order.
Its partitions are kept as they are. With a distributed client they stay on the workers, and a process that lacks one
reads it a piece at a time.
"""

import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import xxhash

from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources import fields
from gpu_shuffle.sources.fragments import DecodeRequest, Fragment, Types, numbered
from gpu_shuffle.sources.frames.in_memory import Frame, TableSlice, from_pandas, library_of
from gpu_shuffle.sources.frames.on_gpu import CudfFrame, GpuSlice, any_on_gpu, cudf_columns
from gpu_shuffle.sources.frames.partitions import PartitionRows
from gpu_shuffle.sources.scan import Scan, Source

_DESCRIPTION = "the Dask DataFrame"
_SURVIVING = "to survive such losses, write the frame with to_parquet and load that"


class _Summary(NamedTuple):
    """All that a client learns of a partition."""

    names: tuple[str, ...]
    schema: pa.Schema
    slices: list[tuple[int, dict[str, int | ValueError]]]
    """Each slice's rows and, for each column, its bytes or why it cannot be read."""
    contents: str
    on_gpu: frozenset[str]
    """The columns that are read where they lie."""


_Partition: TypeAlias = tuple[Any, _Summary]
"""A plain tuple that starts with the frame: only in that does Dask count and spill it."""


class DaskSlice(PartitionRows):
    """A slice of a partition that is either in this process or, if there is a client, on a worker."""

    def __init__(self, partition: Any, client: Any, summary: _Summary, index: int, start: int, where: str) -> None:
        self._partition, self._client, self._worker, self.where = partition, client, _own_worker(), where
        self.key = client and partition.key
        """The partition's, if it is on a cluster."""
        self._schema, self._contents, self._on_gpu = summary.schema, summary.contents, summary.on_gpu
        self.stored_rows, self._sizes = summary.slices[index]
        self._rows = range(start, start + self.stored_rows)

    def __getstate__(self) -> dict[str, Any]:
        if self._client is None:
            raise ValueError(
                "This process had no Dask client when the loader was made, so the DataFrame was computed here, "
                "not on the cluster. Make a distributed.Client(address) first, and pass engine=Cluster(client)."
            )
        return {**vars(self), "_partition": None, "_client": None, "_worker": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from distributed import get_client  # noqa: PLC0415 - An optional extra.

        vars(self).update(state, _client=get_client(), _worker=_own_worker())

    def in_process(self, names: Sequence[str], request: DecodeRequest | None) -> Fragment | None:
        partition = self._partition if self._client is None else self._worker and self._worker.data.get(self.key)
        if not partition or any(self.lacks(name) and self.list_around(name) for name in names):
            return None
        self._check(partition[1].contents)
        self.row_bytes(names)  # It refuses a column that has no Arrow type, though this slice of it may have one.
        return _rows_of(partition, self._rows, names, self.where)

    def read_stored(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        if local := self.in_process(names, None):
            yield from local.read_stored(names, max_rows)
            return
        number = rows = 0
        while rows < self.stored_rows:
            piece = self._fetch(list(names), max_rows, number)
            number, rows = number + 1, rows + len(piece[names[0]])
            yield piece

    def decoded_bytes(self, name: str) -> int:
        size = self._sizes[fields.field_path(self._schema, name)[0]]
        if isinstance(size, ValueError):
            raise ValueError(*size.args)
        return size

    def device_columns(self, request: DecodeRequest) -> tuple[str, ...]:
        return tuple(
            name for name in request.wanted_on_device if name in self._on_gpu and request.backend.device != "cpu"
        )

    def lacks(self, name: str) -> bool:
        return fields.resolve(self._schema, name, self.where) is None

    def list_around(self, name: str) -> str | None:
        return fields.list_around(self._schema, name, self.where)

    def fingerprint(self, types: Types) -> object:
        return self._contents

    def release(self) -> None:
        if self._client is not None and self._partition is not None:
            self._partition.release()

    def _fetch(self, names: list[str], max_rows: int, number: int) -> dict[str, pa.Array]:
        from dask.task_spec import TaskRef  # noqa: PLC0415 - An optional extra.

        arguments = TaskRef(self.key), self._rows, names, max_rows, number
        remote = self._client.submit(_piece, *arguments, key=f"gpu_shuffle_piece-{uuid.uuid4().hex}")
        try:
            contents, piece = self._client.gather(remote, direct=True)
        except CancelledError:
            raise RuntimeError(
                f"Dask lost {self.where}, and could not compute it again. Make a new loader; {_SURVIVING}."
            ) from None
        finally:
            remote.release()
        self._check(contents)
        return dict(piece)

    def _check(self, contents: str) -> None:
        if contents != self._contents:
            raise RuntimeError(
                f"A worker was lost, and {self.where} came out differently when Dask computed it again. Make a "
                f"new loader; {_SURVIVING}."
            )


@dataclass(frozen=True)
class DaskFrame(Source):
    frame: Any

    is_costly_to_count = True

    @classmethod
    def wrap(cls, value: Any) -> Source | None:
        return cls(value) if hasattr(value, "__dask_graph__") and hasattr(value, "columns") else None

    def open(self, cache_dir: Path | None = None) -> Scan:
        import dask  # noqa: PLC0415 - An optional extra.

        if self.frame.ndim != 2:
            raise TypeError(f"source is a Dask {type(self.frame).__name__}. Pass a DataFrame, as to_frame() gives.")
        client, lazy = default_client(), list(map(dask.delayed(_summarized, pure=True), self.frame.to_delayed()))
        if client is None:
            partitions = dask.compute(*lazy)
            summaries = list(map(_summary_of, partitions))
        else:
            partitions = client.compute(lazy)
            summaries = client.gather(client.map(_summary_of, partitions), direct=True)
        distinct: dict[pa.Schema, str] = {}
        names: dict[str, None] = {}
        slices: list[Fragment] = []
        for number, (partition, summary) in enumerate(zip(partitions, summaries, strict=True)):
            if summary.slices:  # An empty partition's types mean nothing.
                where = f"partition {number} of {_DESCRIPTION}"
                distinct.setdefault(summary.schema, where)
                names |= dict.fromkeys(summary.names)
                starts = accumulate((rows for rows, _ in summary.slices[:-1]), initial=0)
                slices += [DaskSlice(partition, client, summary, *place, where) for place in enumerate(starts)]
        identity = digest("Dask", [summary.contents for summary in summaries])
        on_gpu = any(summary.on_gpu for summary in summaries)
        by_place = [(where, schema) for schema, where in distinct.items()]
        return Scan(_DESCRIPTION, tuple(names), by_place, numbered(slices), identity, on_gpu=on_gpu)


def default_client() -> Any:
    # Looked up, not imported: without it in the process there can be no client.
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_client()
    return None


def _own_worker() -> Any:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_worker()
    return None


def _summarized(frame: Any) -> _Partition:
    scan, contents = (CudfFrame.wrap(frame) or Frame(frame)).open(), xxhash.xxh3_128()
    schema = scan.schemas[0][1]
    for fragment in scan.fragments:
        assert isinstance(fragment, TableSlice | GpuSlice)
        contents.update(fragment.contents())
    sizes = [(one.num_rows, {name: _size(one, name) for name in schema.names}) for one in scan.fragments]
    on_gpu = frozenset(name for one in scan.fragments if isinstance(one, GpuSlice) for name in one.columns)
    return frame, _Summary(scan.names, schema, sizes, contents.hexdigest(), on_gpu)


def _summary_of(partition: _Partition) -> _Summary:
    return partition[1]


def _rows_of(partition: _Partition, rows: range, names: Sequence[str], where: str) -> Fragment:
    """Only those columns are converted, and of a cuDF frame only those that cannot be read where they lie."""
    frame, schema = partition[0], partition[1].schema
    lacking = [name for name in names if fields.resolve(schema, name, where) is None]
    roots = {fields.field_path(schema, name)[0] for name in names if name not in lacking}
    if library_of(frame) != "cudf":
        table, refused = from_pandas(
            frame.iloc[rows.start : rows.stop], {name: schema.field(name).type for name in roots}
        )
        columns = dict(zip(table.column_names, table.columns, strict=True))
        return TableSlice(pa.table(columns | dict.fromkeys(lacking, pa.nulls(len(rows)))), where, refused)
    whole = {**cudf_columns(frame, roots), **dict.fromkeys(lacking, pa.nulls(len(frame)))}
    if not any_on_gpu(whole):
        return TableSlice(pa.table(whole).slice(rows.start, len(rows)), where)
    on_gpu = GpuSlice.of(whole, len(frame), where)
    # Its columns were waited for when it was summarized, and cuDF waits for those that it brings back from the host.
    if not roots <= set(map(str, frame.columns)):  # An index may only now have become a column.
        on_gpu.wait_for_writers()
    return on_gpu.cut(rows.start, len(rows))


def _size(fragment: Fragment, name: str) -> int | ValueError:
    try:
        return fragment.decoded_bytes(name)
    except ValueError as error:  # It matters only if the column is selected.
        return ValueError(*error.args)


def _piece(
    partition: _Partition, rows: range, names: list[str], max_rows: int, number: int
) -> tuple[str, dict[str, pa.Array]]:
    if rows.stop > len(partition[0]):  # It came out differently, which the reader will say.
        return partition[1].contents, {}
    piece = next(islice(_rows_of(partition, rows, names, _DESCRIPTION).read_stored(names, max_rows), number, None))
    # Copied, since pickling a slice would send the whole buffers that it points into.
    return partition[1].contents, {name: pa.concat_arrays([array]) for name, array in piece.items()}
