"""Bringing rows that belong together to one place, through a file, with little in memory."""

import os
import tempfile
import weakref
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu_shuffle.common import descriptors
from gpu_shuffle.common.folders import writing_to
from gpu_shuffle.rows import offsets_of


class PartitionedRows:
    """Each run of rows is written with its partitions one after another. The file has no name, and goes with this."""

    def __init__(self, runs: Iterable[tuple[pa.Table, NDArray[np.int64]]], count: int, folder: Path | None) -> None:
        """Each run comes with its rows' partitions, which are below `count`."""
        self._folder = folder or Path(tempfile.gettempdir())
        setting = self._folder, "cache_dir" if folder else "cache_dir or TMPDIR"
        with writing_to(*setting), tempfile.TemporaryFile(dir=folder) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # Threads may still read it at exit.
        sizes = []
        for table, partitions in runs:
            # NumPy's stable sort of 16 bits or fewer is a radix sort.
            order = np.argsort(partitions.astype(np.min_scalar_type(count)), kind="stable")
            (run,) = table.take(order).to_batches()
            bounds = offsets_of(np.bincount(partitions, minlength=count)).tolist()
            with writing_to(*setting), open(self._descriptor, "ab", closefd=False) as stream:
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
        descriptors.read_into(self._descriptor, memoryview(segment), start, self._folder)
        return pa.ipc.read_record_batch(segment, self._schema)
