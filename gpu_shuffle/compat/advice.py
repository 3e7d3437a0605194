"""Errors advise in `Loader`'s words. This adds what those mean for a dataset class, which lacks its options."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from gpu_shuffle.iteration.iterator import ActivePass, BatchIterator
from gpu_shuffle.iteration.stream import BatchStream

_LOADERS_OPTIONS = re.compile(r"\b(columns|fill|dtype|tokenizer)=|\b(Ragged|Padded|Category)\b")


class AdvisedStream(BatchStream):
    _advice: ClassVar[str]

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            if _LOADERS_OPTIONS.search(str(error)) and self._advice not in getattr(error, "__notes__", ()):
                error.add_note(self._advice)
            raise

    def _begin_pass(self, new_pass: BatchIterator) -> ActivePass | None:
        with self._advising():
            active = super()._begin_pass(new_pass)
        return active and active._replace(chunks=self._advised(active.chunks))

    def _advised(self, chunks: Generator[list[Any], None, None]) -> Generator[list[Any], None, None]:
        with self._advising():
            yield from chunks
