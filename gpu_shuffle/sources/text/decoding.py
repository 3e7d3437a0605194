"""A text file's contents as UTF-8, however it is compressed and encoded."""

import bz2
import codecs
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_shuffle.sources.files import File, Span

POOL = pa.system_memory_pool()
"""For copies of a whole block. Arrow's default pool holds on to tens of megabytes for each thread that makes them."""

SURVEY_BYTES = 256 << 10
_HEAD_BYTES = 64 << 10
_SMALLEST_CHUNK, _LARGEST_CHUNK = 32 << 10, 32 << 20

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
}
_NOT_TEXT = {
    rb"PAR1[\x00-\x08\x15]": "a Parquet file. Read it with Parquet(...)",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    rb"(?s).{257}ustar(\x0000|  \x00)": "a tar archive. Unpack it, and pass the folder",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
    rb"([^\x00]\x00){3}": 'UTF-16 with no byte-order mark, it seems. Pass encoding="utf-16-le"',
    rb"(\x00[^\x00]){3}": 'UTF-16 with no byte-order mark, it seems. Pass encoding="utf-16-be"',
}
# UTF-32's marks come first, since one of them starts with one of UTF-16's.
_MARKS = {mark: "\ufeff".encode(mark) for mark in ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")}


class Stretch(NamedTuple):
    """Consecutive rows of a file."""

    rows: int
    start: int
    stop: int
    """Offsets into the file's UTF-8."""


@dataclass(frozen=True)
class TextFile:
    file: File
    compression: str | None
    encoding: str
    mark_bytes: int

    @classmethod
    def examine(cls, file: File, encoding: str | None) -> "TextFile":
        """Compression is known by the first bytes. A byte-order mark wins over `encoding`."""
        head = file.read((0, min(file.size, 512))) if file.size else b""
        compression = next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, head)), None)
        if compression:
            with cls(file, compression, "utf-8", 0)._open() as stream:
                head = stream.read(512)
        for name, mark in _MARKS.items():
            if head.startswith(mark):
                return cls(file, compression, name, len(mark))
        for magic, what in _NOT_TEXT.items() if encoding in (None, "utf-8") else ():
            if re.match(magic, head):
                raise ValueError(f"{file.name} is {what}.")
        return cls(file, compression, encoding or "utf-8", 0)

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def seekable(self) -> bool:
        """Whether a stretch can be read without all that comes before it."""
        return self.compression is None and self.encoding == "utf-8"

    def settings(self) -> list[Any]:
        """The constructor's arguments after the file, as JSON values."""
        return [self.compression, self.encoding, self.mark_bytes]

    def head(self, size: int = _HEAD_BYTES) -> bytes:
        """The first `size` bytes of UTF-8, or all there are."""
        return b"".join(self.chunks(size, 0, size))

    def chunks(self, size: int, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        """The UTF-8 from `start` to `stop`, in pieces of about `size` that may end anywhere.

        Only a read to the end, with no `stop`, is sure to check the encoding.
        """
        if self.seekable and stop is not None:
            yield from self._span(size, (self.mark_bytes + start, min(self.file.size, self.mark_bytes + stop)))
            return
        at = 0
        for chunk in self._decoded(size):
            if piece := chunk[max(0, start - at) : None if stop is None else stop - at]:
                yield piece
            at += len(chunk)
            if stop is not None and at >= stop:
                return

    def read(self, stretch: Stretch, size: int) -> Generator[bytes, None, None]:
        """A file that is not seekable has one stretch, and is read to its end so that a change is noticed."""
        return self.chunks(size, stretch.start, stretch.stop if self.seekable else None)

    def _span(self, size: int, span: Span) -> Iterator[bytes]:
        with self.file.local_path([span]) as path, open(path, "rb") as stream:
            stream.seek(span[0])
            for at in range(*span, size):
                yield stream.read(min(size, span[1] - at))

    def _decoded(self, size: int) -> Iterator[bytes]:
        decoder, line = codecs.getincrementaldecoder(self.encoding)(), 1
        with self._open() as stream:
            stream.read(self.mark_bytes)
            while True:
                raw = stream.read(size)
                try:
                    if self.encoding == "utf-8" and raw.isascii() and not decoder.getstate()[0]:
                        chunk = raw
                    else:
                        chunk = decoder.decode(raw, final=not raw).encode()
                except UnicodeError as error:
                    raise self._undecodable(error, line) from None
                if chunk:
                    yield chunk
                if not raw:
                    return
                line += chunk.count(b"\n")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with ExitStack() as stack:
            if self.compression == "zip":
                source: Any = stack.enter_context(self.file.local_path())
            else:
                source = stack.enter_context(self.file.stream())
            try:
                yield stack.enter_context(self._decompressed(source)) if self.compression else source
            except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowInvalid) as error:
                # Decompressors raise bare OSErrors; a failing disk or network gives a number or a subclass.
                from_storage = isinstance(error, OSError) and not (
                    type(error) in (OSError, gzip.BadGzipFile) and error.errno is None and self.name not in str(error)
                )
                if from_storage or not self.compression:
                    raise
                raise OSError(
                    f"{self.name} is damaged or cut short ({self.compression}: {error}). Copy or write it again."
                ) from error

    def _decompressed(self, source: Any) -> Any:
        if self.compression in ("zstd", "lz4"):
            # Only the calling thread reads this stream, so Arrow cannot be left waiting for Python at exit.
            return pa.CompressedInputStream(source, self.compression)
        if self.compression != "zip":
            openers: dict[str | None, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
            return openers[self.compression](source)
        with zipfile.ZipFile(source) as archive:
            names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]
            if "[Content_Types].xml" in names:
                raise ValueError(f"{self.name} is an Excel or Word file. Save it as CSV or text.")
            if len(names) != 1:
                raise ValueError(
                    f"{self.name} is an archive of {len(names)} files. Unpack it, and pass those you want."
                )
            return archive.open(names[0])  # It outlives the archive's closing.

    def _undecodable(self, error: UnicodeError, line: int) -> ValueError:
        where = f"{self.name} is not {self.encoding} ({error})"
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(self.encoding, "ignore").count("\n")
            near = error.object[max(0, error.start - 12) : error.end + 12]
            where = f"Line {line:,} of {self.name} is not {self.encoding}: {near!r}"
        return ValueError(
            f'{where}. Pass the file\'s encoding to Csv or Text, such as encoding="cp1252" for one from Excel on '
            "Windows, or save it as UTF-8."
        )


def check_encoding(encoding: object) -> str | None:
    """Python's own name for `encoding`."""
    if encoding is None:
        return None
    if not isinstance(encoding, str):
        raise TypeError(f'encoding must be a name such as "utf-8" or "cp1252", got {encoding!r}.')
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f'encoding={encoding!r} is no text encoding. Give one such as "utf-8" or "cp1252".') from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def chunk_bytes(wanted: float) -> int:
    """How much of a file to parse at once for a piece of `wanted` bytes. Parsing copies it several times."""
    return int(min(max(wanted / 4, _SMALLEST_CHUNK), _LARGEST_CHUNK))
