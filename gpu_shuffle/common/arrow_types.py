"""Arrow's many types, reduced to the few that the rest of the package tells apart."""

from collections.abc import Callable, Iterator

import pyarrow as pa

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
"""In each of Arrow's units of time."""

_types = pa.types


def plain(type: pa.DataType) -> pa.DataType:
    """`type` with one form of string, binary and list, and no dictionaries."""
    if isinstance(type, pa.FixedShapeTensorType):
        return type
    if isinstance(type, pa.BaseExtensionType):
        return plain(type.storage_type)
    if _types.is_dictionary(type):
        return plain(type.value_type)
    if _types.is_string(type) or _types.is_string_view(type):
        return pa.large_string()
    if _types.is_binary(type) or _types.is_binary_view(type) or _types.is_fixed_size_binary(type):
        return pa.large_binary()
    if _types.is_decimal(type) and type.byte_width < 16:
        return pa.decimal128(type.precision, type.scale)
    if _types.is_date64(type):
        return pa.date32()
    if _types.is_map(type):
        return pa.large_list(pa.struct({"key": plain(type.key_type), "value": plain(type.item_type)}))
    if _types.is_list_view(type) or _types.is_large_list_view(type):
        return pa.large_list(plain(type.value_type))
    return map_children(type, plain)


def map_children(type: pa.DataType, function: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """A list or struct type with `function` applied to what it holds; any other type as it is."""
    if _types.is_fixed_size_list(type):
        return pa.list_(function(type.value_type), type.list_size)
    if _types.is_list(type) or _types.is_large_list(type):
        return pa.large_list(function(type.value_type))
    if _types.is_struct(type):
        return pa.struct([(field.name, function(field.type)) for field in type])
    return type


def with_leaf(type: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    """Lists nested as `type`'s are, but of `leaf`."""
    return map_children(type, lambda child: with_leaf(child, leaf)) if is_list(type) else leaf


def item_type(type: pa.DataType) -> pa.DataType:
    """What a plain type's lists hold, or the type itself if it is no list."""
    return type.value_type if is_list(type) else type


def innermost(type: pa.DataType) -> pa.DataType:
    return innermost(type.value_type) if is_list(type) else type


def leaves(type: pa.DataType) -> Iterator[pa.DataType]:
    """The numbers and strings at the bottom of a plain type."""
    if is_list(type):
        yield from leaves(type.value_type)
    elif _types.is_struct(type):
        for field in type:
            yield from leaves(field.type)
    else:
        yield type


def is_text(type: pa.DataType) -> bool:
    """Whether a plain type is string or binary."""
    return bool(_types.is_large_string(type) or _types.is_large_binary(type))


def is_list(type: pa.DataType) -> bool:
    """Whether a plain type is a list or a tensor; either has a `value_type`."""
    return isinstance(type, pa.LargeListType | pa.FixedSizeListType | pa.FixedShapeTensorType)


def is_number(type: pa.DataType) -> bool:
    """Whether a plain type becomes one element of a tensor."""
    kinds = (_types.is_integer, _types.is_floating, _types.is_boolean, _types.is_decimal, _types.is_temporal)
    return any(is_kind(type) for is_kind in kinds) and not _types.is_interval(type)


def is_spark_vector(type: pa.DataType) -> bool:
    names = [field.name for field in type] if _types.is_struct(type) else []
    return names == ["type", "size", "indices", "values"] and is_list(type.field("values").type)


def stored_dtype(type: pa.DataType) -> tuple[str, tuple[int, ...]]:
    """The NumPy type and shape of one number as Arrow stores it."""
    if _types.is_boolean(type):
        return "bool", ()
    if _types.is_decimal(type):
        return "uint64", (type.byte_width // 8,)
    if _types.is_floating(type):
        return f"float{type.bit_width}", ()
    return f"{'u' if _types.is_unsigned_integer(type) else ''}int{type.bit_width}", ()
