"""Finding a column, or a field inside one, by its name.

"a.b" is field b of struct a. Through a list it gives a list, and a map is a list of `key` and `value`.
"""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.common import callers
from gpu_shuffle.rows import offsets_of

_RAY_TENSORS = b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2"
MAP_FIELDS = "key", "value"
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType


def field_path(schema: pa.Schema, name: str) -> list[str]:
    """A column that is literally called "a.b" wins over field b of struct a."""
    return [name] if _field_indices(schema, name) else name.split(".")


def resolve(schema: pa.Schema, name: str, where: str) -> pa.DataType | None:
    field = find_field(schema, name, where)
    return None if field is None else field.type


def find_field(schema: pa.Schema, name: str, where: str) -> pa.Field | None:
    parent, levels = schema, 0
    for step in field_path(schema, name):
        parent, lists = within_lists(parent)
        indices = _field_indices(parent, step) if isinstance(parent, pa.Schema | pa.StructType) else []
        if len(indices) > 1:
            raise ValueError(f"{where} has {len(indices)} columns named {name!r}. Rename all but one.")
        if not indices:
            return None
        field = parent.field(indices[0])
        parent, levels = field.type, levels + lists
    for _ in range(levels):
        field = pa.field(name, pa.large_list(field.type))
    return field


def within_lists(type: Any) -> tuple[Any, int]:
    """What lies inside a stored type's lists and maps, and how many levels of those there are."""
    if isinstance(type, pa.MapType):
        return pa.struct(zip(MAP_FIELDS, (type.key_type, type.item_type), strict=True)), 1
    if isinstance(type, _LISTS):
        inner, levels = within_lists(type.value_type)
        return inner, levels + 1
    return type, 0


def list_around(schema: pa.Schema, name: str, where: str) -> str | None:
    """For a field that the schema lacks, the list of structs that it would be in."""
    while name := name.rpartition(".")[0]:
        if (type := resolve(schema, name, where)) is not None:
            inner, levels = within_lists(type)
            return name if levels and (pa.types.is_struct(inner) or pa.types.is_null(inner)) else None
    return None


def null_items(array: pa.Array) -> pa.Array:
    """Lists of the same lengths, with nothing but nulls in them."""
    return with_items(array, null_items) if within_lists(array.type)[1] else pa.nulls(len(array))


def field_names(column: pa.Field) -> list[str]:
    """Of the fields one step inside it."""
    inner = within_lists(column.type)[0]
    return [f"{column.name}.{field.name}" for field in inner] if pa.types.is_struct(inner) else []


def pick(batch: pa.RecordBatch, paths: Mapping[str, Sequence[str]]) -> dict[str, pa.Array]:
    """The columns and fields at some `field_path`s. A null struct makes its fields null."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return {name: _field_at(columns[path[0]], path[1:]) for name, path in paths.items()}


def with_items(lists: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Lists or maps of any form as large lists, with their items converted."""
    if pa.types.is_map(lists.type):
        lists = lists.view(pa.list_(pa.field("entries", within_lists(lists.type)[0], nullable=False)))
    offsets = offsets_of(lists.value_lengths().fill_null(0).to_numpy())
    nulls = lists.is_null() if lists.null_count else None
    return pa.LargeListArray.from_arrays(offsets, convert(lists.flatten()), mask=nulls)


def ray_tensor_shape(field: pa.Field, where: str) -> tuple[int, ...] | None:
    """Ray Data stores a tensor as a flat list, with its shape in an extension type that Arrow knows only with Ray."""
    if getattr(field.type, "extension_name", "").encode() in _RAY_TENSORS:
        return tuple(field.type.shape)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") not in _RAY_TENSORS:
        return None
    try:
        return tuple(map(operator.index, json.loads(metadata[b"ARROW:extension:metadata"])))
    except (KeyError, ValueError, TypeError):  # Some releases of Ray pickle it, and a file's code is never run.
        callers.warn(f"The shape of Ray's tensor column {field.name!r} in {where} is not JSON, so its rows come flat.")
        return None


def _field_indices(parent: pa.Schema | pa.StructType, name: str) -> list[int]:
    try:
        return list(parent.get_all_field_indices(name))
    except UnicodeEncodeError:  # Arrow's names are UTF-8, so no column has this one.
        return []


def _field_at(array: pa.Array, path: Sequence[str]) -> pa.Array:
    if not path:
        return array
    if not pa.types.is_struct(array.type):
        return with_items(array, lambda items: _field_at(items, path))
    # Half of a map is read as structs of one field, which has whatever name its writer chose.
    return _field_at(pc.struct_field(array, [path[0] if array.type.num_fields > 1 else 0]), path[1:])
