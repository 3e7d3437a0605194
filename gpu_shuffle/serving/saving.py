"""An encoder's columns in a folder: `encoder.json`, and a file for each vocabulary and tokenizer.

Each of those files is named by its checksum. So a save never changes a file that the one before needs, and
`encoder.json`, which is renamed into place last, always describes a whole encoder.
"""

import dataclasses
import json
import math
import os
import re
import uuid
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from gpu_shuffle.columns.category import Category
from gpu_shuffle.columns.column import Column
from gpu_shuffle.columns.jagged import Jagged
from gpu_shuffle.columns.padded import Padded
from gpu_shuffle.columns.ragged import Ragged
from gpu_shuffle.columns.stack import Stack
from gpu_shuffle.common import caching, tokenizing
from gpu_shuffle.common.folders import make_folder, writing_to

VERSION = 1
_MANIFEST = "encoder.json"
_KINDS = {kind.__name__: kind for kind in (Category, Column, Jagged, Padded, Ragged, Stack)}
_FILE_NAME = re.compile(r"(?:vocabulary-(\w{32})\.arrow|tokenizer-(\w{32})\.json)")


def save(columns: Mapping[Hashable, Any], path: object) -> None:
    files: dict[str, Any] = {}
    described = _to_json(tuple(columns.items()), files)
    manifest = json.dumps({"version": VERSION, "columns": described}, indent=1, allow_nan=False).encode()
    folder = make_folder("path", path)
    earlier = set[str]()
    with suppress(OSError, ValueError):
        earlier = {match[0] for match in _FILE_NAME.finditer((folder / _MANIFEST).read_text("utf-8"))}
    with writing_to(folder, "path"):
        for name, contents in (*files.items(), (_MANIFEST, manifest)):
            _write_whole(folder / name, contents)
        for name in earlier - files.keys():
            (folder / name).unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> dict[Hashable, Any]:
    folder = Path(path).expanduser()
    if not (folder / _MANIFEST).is_file():
        raise FileNotFoundError(f"There is no {_MANIFEST} in {folder}. Pass the folder that Encoder.save wrote.")
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["version"] <= VERSION:
            return dict(_from_json(manifest["columns"], folder))
    except PermissionError:
        raise
    except (*caching.DAMAGE, pa.ArrowException) as error:
        raise ValueError(f"The encoder in {folder} is damaged: {error!r}. Copy the whole folder again.") from None
    raise ValueError(
        f"The encoder in {folder} has version {manifest['version']}, and this release reads up to {VERSION}. "
        "Upgrade gpu-shuffle."
    )


def _write_whole(path: Path, contents: Any) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as stream:
            stream.write(contents)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _to_json(value: Any, files: dict[str, Any]) -> Any:
    if type(value) in _KINDS.values():
        return {"spec": type(value).__name__, **_arguments(value, files)}
    if isinstance(value, tuple):
        return [_to_json(item, files) for item in value]
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"An encoder is saved as JSON, which cannot hold {value!r}. Use this package's own specs, with keys and "
        "values that are strings, integers or floats."
    )


def _arguments(spec: Any, files: dict[str, Any]) -> dict[str, Any]:
    """Those that are not the defaults, so that a release which lacks a later one still reads the others."""
    found = {}
    for field in dataclasses.fields(spec):
        if (value := getattr(spec, field.name)) is None or (isinstance(value, str | int) and value == field.default):
            continue
        if field.name == "vocabulary":
            found[field.name] = {"vocabulary": _add("vocabulary-{}.arrow", _arrow_file(spec), files)}
        elif field.name == "tokenizer":
            found[field.name] = _saved_tokenizer(spec, files)
        else:
            found[field.name] = _to_json(value, files)
    return found


def _arrow_file(category: Category) -> pa.Buffer:
    coding, sink = category.own_coding(), pa.BufferOutputStream()
    table = pa.table({"values": coding.items if coding else pa.nulls(0)})
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _saved_tokenizer(spec: Any, files: dict[str, Any]) -> dict[str, Any]:
    if spec.tokenizer is str.split:
        return {"function": "str.split"}
    if saved := tokenizing.to_json(spec.tokenizer):
        return {"tokenizer": _add("tokenizer-{}.json", saved[0].encode(), files), "encode_special_tokens": saved[1]}
    raise TypeError(
        f"The tokenizer of column {spec.name!r} is code, which a saved encoder never holds. Pass str.split or a "
        "tokenizers.Tokenizer, such as a transformers tokenizer's backend_tokenizer; or save the spec without its "
        "tokenizer, and put that back after loading with dataclasses.replace."
    )


def _add(pattern: str, contents: Any, files: dict[str, Any]) -> str:
    name = pattern.format(xxhash.xxh3_128_hexdigest(contents))
    files[name] = contents
    return name


def _from_json(value: Any, folder: Path) -> Any:
    match value:
        case list():
            return tuple(_from_json(item, folder) for item in value)
        case {"spec": kind, **arguments}:
            return _KINDS[kind](**{str(name): _from_json(argument, folder) for name, argument in arguments.items()})
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"float": text}:
            return float(text)
        case {"function": "str.split"}:
            return str.split
        case {"tokenizer": name, "encode_special_tokens": flag}:
            return tokenizing.from_json(_read(folder, name).decode(), flag)
        case {"vocabulary": name}:
            values = pa.ipc.open_file(pa.py_buffer(_read(folder, name))).read_all()["values"]
            values.validate(full=True)  # Kernels trust a string's offsets.
            return values.combine_chunks() if values.num_chunks != 1 else values.chunk(0)
    return value


def _read(folder: Path, name: str) -> bytes:
    if not (match := _FILE_NAME.fullmatch(name)):
        raise ValueError(f"{name!r} is not a name that Encoder.save gives")
    contents = (folder / name).read_bytes()
    caching.expect(f"the checksum of {name}", xxhash.xxh3_128_hexdigest(contents), match[1] or match[2])
    return contents
