"""Bringing rows that belong together to one place, through a file, with little in memory."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu_shuffle.common.folders import writing_to
from gpu_shuffle.rows import offsets_of
from gpu_shuffle.sharing.raw_files import Folder, RawFile


class PartitionedRows:
    """Each run of rows is written with its partitions one after another. The file has no name, and goes with this."""

    def __init__(self, runs: Iterable[tuple[pa.Table, NDArray[np.int64]]], count: int, folder: Path | None) -> None:
        """Each run comes with its rows' partitions, which are below `count`."""
        room = Folder.for_temporary_files(folder)
        self._file = RawFile.unnamed(room)
        sizes = []
        for table, partitions in runs:
            # NumPy's stable sort of 16 bits or fewer is a radix sort.
            order = np.argsort(partitions.astype(np.min_scalar_type(count)), kind="stable")
            (run,) = table.take(order).to_batches()
            bounds = offsets_of(np.bincount(partitions, minlength=count)).tolist()
            with writing_to(*room), open(self._file.descriptor, "ab", closefd=False) as stream:
                segments = (run[first:stop] for first, stop in pairwise(bounds))
                sizes.append(np.array([stream.write(one.serialize()) if len(one) else 0 for one in segments]))
            self._schema = run.schema
            del table, run
        self._sizes = np.array(sizes)
        self._starts = offsets_of(self._sizes.ravel())[:-1].reshape(self._sizes.shape)

    def read(self, partition: int) -> pa.Table:
        """Its rows, in the order that they came in."""
        spans = zip(self._starts[:, partition].tolist(), self._sizes[:, partition].tolist(), strict=True)
        return pa.Table.from_batches(self._segment(start, size) for start, size in spans if size)

    def _segment(self, start: int, size: int) -> pa.RecordBatch:
        segment = pa.allocate_buffer(size)
        self._file.read_into(np.frombuffer(segment, np.uint8), start)
        return pa.ipc.read_record_batch(segment, self._schema)
