"""The Parquet source."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.sources import hive
from gpu_shuffle.sources.files import Paths, check_paths, list_files
from gpu_shuffle.sources.filters import Filters
from gpu_shuffle.sources.frames import visible_names
from gpu_shuffle.sources.leaves import StoredSchemas
from gpu_shuffle.sources.remote import public
from gpu_shuffle.sources.row_groups import ParquetFile
from gpu_shuffle.sources.scan import Scan, Source, whole_parts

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
        threads = 0 if all(file.is_local for file, _ in listed) else _FOOTER_REQUESTS
        known_schemas = StoredSchemas()
        opened = ordered_map(
            lambda i: ParquetFile(listed[i].file, partitions[i], known_schemas),
            range(len(listed)),
            threads=threads,
            ahead=4 * threads,
            name="footers",
        )
        every = list(opened)
        files = [file for file in every if any(file.group_rows)]  # One with no rows may have any schema, or none.
        schemas = _distinct_schemas(files)
        versions = [(file.file.name, file.file.version, file.footer_digest) for file in every]
        scan = Scan(
            description=self._description(),
            names=tuple(dict.fromkeys(name for _, schema in schemas for name in visible_names(schema))),
            schemas=schemas,
            parts=whole_parts([group for file in files for group in file.row_groups()]),
            identity=digest("Parquet", versions, [folders for _, folders in listed]),
        )
        return self._filters.apply(scan) if self._filters and scan.parts else scan

    def _description(self) -> str:
        more = f" and {len(self._paths) - 1} more" if len(self._paths) > 1 else ""
        return public(self._paths[0]) + more


def _distinct_schemas(files: Sequence[ParquetFile]) -> list[tuple[str, pa.Schema]]:
    firsts: dict[object, ParquetFile] = {}
    for file in files:
        firsts.setdefault((file.stored, *file.added_types), file)
    return [(file.file.name, pa.schema([*file.stored_schema, *file.added_types.items()])) for file in firsts.values()]
