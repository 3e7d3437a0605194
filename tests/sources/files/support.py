"""Small files whose rows are known, and reading those back."""

import io
import os

import pyarrow as pa
import pyarrow.parquet as pq

import gpu_shuffle as gs
from tests.support import data

SOURCES = {"parquet": gs.Parquet, "csv": gs.Csv, "txt": gs.Text}


def encode(suffix, keys, row_group_size=None):
    """A file of this format. Its size depends only on how many keys there are, and on their digits."""
    if suffix == "parquet":
        options = {"compression": "none", "use_dictionary": False, "row_group_size": row_group_size}
        pq.write_table(pa.table({"key": list(keys)}), buffer := io.BytesIO(), **options)
        return buffer.getvalue()
    return "".join(f"{line}\n" for line in (["key", *keys] if suffix == "csv" else keys)).encode()


def write(path, keys, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode(path.suffix[1:].lower(), keys, **options))
    return path


def replace_keeping_time(path, contents):
    """As `rsync -t` does: another file takes the name and the modification time."""
    status, draft = path.stat(), path.with_name(".draft")
    draft.write_bytes(contents)
    os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
    draft.replace(path)
    assert path.stat().st_size == status.st_size


def loader(source, **options):
    return gs.Loader(source, 50_000, order=gs.Sequential(), device="cpu", **options)


def keys(source, **options):
    with source if isinstance(source, gs.Loader) else loader(source, **options) as opened:
        columns = data.columns(opened)
    return list(map(int, columns.get("key") or columns["text"]))


def entries(cache):
    return sorted(path.name for path in cache.glob("rows-*") if path.is_dir())
