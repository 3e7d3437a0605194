"""Writing, damaging and reading back small Parquet files."""

import pyarrow as pa
import pyarrow.parquet as pq

import gpu_shuffle as gs
from tests.support import data


def put(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def read(source, columns=None, **options):
    with gs.Loader(source, 1000, columns=columns, order=gs.Sequential(), device="cpu", **options) as loader:
        return data.columns(loader)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def patch_footer(path, old, new):
    contents = path.read_bytes()
    start = len(contents) - 8 - int.from_bytes(contents[-8:-4], "little")
    assert old in contents[start:]
    footer = contents[start:-8].replace(old, new)
    path.write_bytes(contents[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")


def erase(path, group, column):
    """Overwrite a column chunk, so that reading it is an error."""
    chunk = pq.read_metadata(path).row_group(group).column(column)
    with open(path, "r+b") as stream:
        stream.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
        stream.write(b"\xff" * chunk.total_compressed_size)
