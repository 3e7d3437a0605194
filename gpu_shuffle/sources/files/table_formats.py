"""Refusing the folders of Delta Lake, Hudi and Iceberg tables, where only a log says which rows are current."""

from collections.abc import Sequence

from gpu_shuffle.sources.files.storage import Storage

_FORMATS = {
    "_delta_log": (
        "a Delta Lake",
        "Pass the list of its current files, deltalake.DeltaTable(path).file_uris(), which has no partition columns. "
        "If the table uses deletion vectors, those files hold deleted rows too: pass polars.read_delta(path) instead.",
    ),
    ".hoodie": (
        "a Hudi",
        "Read it with Spark, write its rows to another folder with df.write.parquet(folder), and pass that.",
    ),
    "metadata": (
        "an Iceberg",
        "Pass the list of its current files, from pyiceberg: [task.file.file_path for task in "
        "table.scan().plan_files()]. If any task has delete_files, those files hold deleted rows too: pass "
        "table.scan().to_arrow() instead.",
    ),
}
_ICEBERG_SUFFIXES = (".metadata.json", ".metadata.json.gz")


def refuse_table_formats(storage: Storage, folders: Sequence[str]) -> None:
    """Raise if any of `folders` is a table's root."""
    places = [(folder, log) for folder in folders for log in _FORMATS]
    for (folder, log), found in zip(places, storage.map(lambda place: _has_log(storage, *place), places), strict=True):
        if found:
            kind, remedy = _FORMATS[log]
            raise ValueError(
                f"{storage.name(folder)} is {kind} table, whose folder also holds deleted and replaced rows. {remedy}"
            )


def _has_log(storage: Storage, folder: str, log: str) -> bool:
    try:
        if not storage.has_folder(folder, log):
            return False
        inside = storage.children(f"{folder}/{log}") if log == "metadata" else None
        return inside is None or any(entry.name.endswith(_ICEBERG_SUFFIXES) for entry in inside)
    except PermissionError:  # Credentials often reach no higher than the data.
        return False
