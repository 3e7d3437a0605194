"""The Parquet source."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.sources import hive
from gpu_shuffle.sources.files import LocalFile, Paths, check_paths, list_files
from gpu_shuffle.sources.filters import Filters
from gpu_shuffle.sources.remote import public
from gpu_shuffle.sources.row_groups import ParquetFile
from gpu_shuffle.sources.scan import ROW, Scan, Source, whole_parts

_FOOTER_REQUESTS = 16


class Parquet(Source):
    """Parquet files, local or remote.

    Parameters
    ----------
    paths
        A file, folder, glob or fsspec URL, or a list of them. `key=value` folders below a given
        folder become columns.
    filters
        Rows to keep, in pyarrow's list form: `[("month", ">", 6), ...]` joins conditions with and,
        and a list of such lists joins those with or.
    storage_options
        Passed to the fsspec file system.
    """

    def __init__(self, paths: Paths, *, filters: Any = None, storage_options: Mapping[str, Any] | None = None) -> None:
        self._paths = check_paths(paths)
        self._filters = None if filters is None else Filters(filters)
        self._storage_options = dict(storage_options or {})

    def __repr__(self) -> str:
        return f"Parquet({self._description()!r})"

    def open(self, cache_dir: Path | None = None) -> Scan:
        listed = list_files(self._paths, self._storage_options)
        partitions = hive.partition_values([folders for _, folders in listed])
        threads = 0 if all(isinstance(file, LocalFile) for file, _ in listed) else _FOOTER_REQUESTS
        opened = ordered_map(
            lambda i: ParquetFile(listed[i].file, partitions[i]),
            range(len(listed)),
            threads=threads,
            ahead=4 * threads,
            name="footers",
        )
        # A file with no rows may have any schema, or none.
        files = [file for file in opened if any(file.group_rows)]
        schemas: dict[pa.Schema, str] = {}
        names: dict[str, None] = {}
        for file in files:
            schemas.setdefault(file.schema, file.file.name)
            names |= dict.fromkeys(name for name in file.schema.names if name not in file.unnamed_index)
        scan = Scan(
            description=self._description(),
            names=tuple(name for name in names if name != ROW),
            schemas=[(where, schema) for schema, where in schemas.items()],
            parts=whole_parts([group for file in files for group in file.row_groups()]),
            identity=digest("Parquet", [(file.name, file.version, folders) for file, folders in listed]),
        )
        return self._filters.apply(scan) if self._filters and scan.parts else scan

    def _description(self) -> str:
        more = f" and {len(self._paths) - 1} more" if len(self._paths) > 1 else ""
        return public(self._paths[0]) + more
