"""Rows of a partition of a Dask collection, which may be a user's frame or be made of files."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from gpu_shuffle.sources.fragments import ROW, DecodeRequest, Fragment, Piece


class PartitionRows(Fragment):
    """In the process that has the partition they are read like any pandas or cuDF frame's, where they lie."""

    @abstractmethod
    def in_process(self, names: Sequence[str], request: DecodeRequest) -> Fragment | None:
        """Those columns of its stored rows, or None if this process does not hold them."""

    def decode(self, request: DecodeRequest) -> Iterator[Piece]:
        names = [name for name in request.types if name != ROW]
        if names and (rows := self.in_process(names, request)):
            rows = rows.replace(first_row=self.first_row, selection=self.selection, num_rows=self.num_rows)
            yield from rows.decode(request)
        else:
            yield from self.decode_otherwise(request)

    def decode_otherwise(self, request: DecodeRequest) -> Iterator[Piece]:
        return super().decode(request)
