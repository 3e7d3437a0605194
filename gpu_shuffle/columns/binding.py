"""From a spec and a source's schema to a feature, refusing what cannot work."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from gpu_shuffle.columns.categories import Coding, merged_dictionaries
from gpu_shuffle.columns.features import DenseFeature, Feature, Item, ListFeature, Padding
from gpu_shuffle.columns.host_steps import (
    DecimalsToFloats,
    DecimalsToIntegers,
    HostStep,
    Input,
    SparkVectorsToLists,
    TensorsToLists,
    Tokenize,
)
from gpu_shuffle.columns.numbers import Conversion, check_fits, default_dtype
from gpu_shuffle.columns.shapes import list_lengths
from gpu_shuffle.columns.specs import AsStored, Category, Column, Padded, Ragged, Reshaped, Spec, Stack
from gpu_shuffle.columns.stored import StoredFeature
from gpu_shuffle.common import arrow_types, dtypes
from gpu_shuffle.common.tokenizing import Tokenizer
from gpu_shuffle.sources.scan import Scan


def specs_of(columns: Any, scan: Scan) -> dict[Hashable, Spec]:
    """The `columns` argument as a spec for each key of a batch."""
    columns = scan.names if columns is None else columns
    if not isinstance(columns, Mapping):
        names = list(columns) if hasattr(columns, "__iter__") and not isinstance(columns, str | set) else [None]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"columns must be None, a list of names, or a dict of key to name or spec, got {columns!r}."
            )
        if len(set(names)) < len(names):
            repeated = Counter(names).most_common(1)[0][0]
            raise ValueError(f"The column {repeated!r} is named twice. To load it twice, use a dict with two keys.")
        columns = {name: name for name in names}
    if not columns:
        raise ValueError("columns is empty. Name at least one, or pass None for all.")
    for key, spec in columns.items():
        if not isinstance(spec, str | Spec):
            raise TypeError(
                f"columns[{key!r}] must be a name, Column, Stack, Category, Ragged or Padded, got {spec!r}."
            )
    return {key: Column(spec) if isinstance(spec, str) else spec for key, spec in columns.items()}


def bind(spec: Spec, scan: Scan) -> Feature:
    if isinstance(spec, Stack):
        return _stack(spec, scan)
    type = scan.type_of(spec.name)
    if isinstance(spec, AsStored):
        return _as_stored(spec.name, type, scan)
    if isinstance(spec, Ragged | Padded):
        return _lists(spec, type)
    if isinstance(spec, Reshaped):
        return _reshaped(spec, scan)
    if isinstance(spec, Category):
        item = _coded(spec, scan)
        return ListFeature(item) if arrow_types.is_list(type) else DenseFeature((item,), ())
    if arrow_types.is_text(arrow_types.item_type(type)):
        return _text(spec, type)
    item, shape = _dense(spec, scan)
    return DenseFeature((item,), shape)


def _number_input(name: str, type: pa.DataType, dtype: str | None) -> tuple[Input, pa.DataType]:
    """The host step, if any, after which a column holds plain numbers or lists of them."""
    step: HostStep | None = None
    if isinstance(type, pa.FixedShapeTensorType):
        step = TensorsToLists()
    elif arrow_types.is_spark_vector(type):
        step = SparkVectorsToLists()
    elif pa.types.is_decimal(_innermost(type)):
        step = DecimalsToIntegers(dtype == "uint64") if dtype in dtypes.INTEGERS else DecimalsToFloats()
    return Input(name, step), step.result_type(type) if step else type


def _innermost(type: pa.DataType) -> pa.DataType:
    return _innermost(type.value_type) if arrow_types.is_list(type) else type


def _dense(spec: Column, scan: Scan) -> tuple[Item, tuple[int, ...]]:
    """An item, and the shape of one row of it."""
    stored = scan.type_of(spec.name)
    input, type = _number_input(spec.name, stored, spec.dtype)
    leaf = _innermost(type)
    if not arrow_types.is_number(leaf):
        raise _unsupported(spec.name, stored)
    lengths = list_lengths(input, type, scan)
    if isinstance(input.step, SparkVectorsToLists):
        input = Input(spec.name, SparkVectorsToLists(lengths[0]))
    conversion = Conversion(spec.name, leaf, (spec.dtype or default_dtype(leaf),), spec.fill)
    shape = input.step.shape(stored) if isinstance(input.step, TensorsToLists) else lengths
    return Item(input, None, conversion, lengths), shape


def _coded(spec: Category, scan: Scan) -> Item:
    input, type = _number_input(spec.name, scan.type_of(spec.name), "int64")
    if not isinstance(input.step, DecimalsToIntegers | TensorsToLists):
        input, type = Input(spec.name), scan.type_of(spec.name)
    stored_items = (arrow_types.item_type(arrow_types.plain(stored)) for _, stored in scan.stored_types(spec.name))
    if all(map(pa.types.is_null, stored_items)):  # Such a column has no type for a vocabulary to match.
        coding = Coding(spec.name, pa.int64(), None, 1)
    else:
        coding = Coding(spec.name, arrow_types.item_type(type), spec.vocabulary, spec.buckets)
    return Item(input, coding, Conversion(spec.name, pa.int64(), ("int64",)), ())


def _stack(spec: Stack, scan: Scan) -> Feature:
    items = [_stack_item(Column(item) if isinstance(item, str) else item, spec, scan) for item in spec.items]
    by_type = {item.conversion.dtype: item.input.column for item in items}
    if len(by_type) > 1:
        shown = ", ".join(f"{column!r} is {dtype}" for dtype, column in by_type.items())
        raise ValueError(f'A Stack has one type, but {shown}. Pass one, as in Stack(..., dtype="float32").')
    return DenseFeature(tuple(items), (sum(math.prod(item.shape) for item in items),))


def _stack_item(spec: Column | Category, stack: Stack, scan: Scan) -> Item:
    if isinstance(spec, Category):
        if arrow_types.is_list(scan.type_of(spec.name)):
            raise ValueError(f"Category({spec.name!r}) is ragged, so it cannot be in a Stack. Give it its own key.")
        item = _coded(spec, scan)
        conversion = replace(item.conversion, casts=(stack.dtype or "int64",), warn_if_rounded=True)
        return replace(item, conversion=conversion)
    fill = stack.fill if spec.fill is None else spec.fill
    item, _ = _dense(Column(spec.name, dtype=spec.dtype or stack.dtype, fill=fill), scan)
    if spec.dtype and stack.dtype:
        return replace(item, conversion=replace(item.conversion, casts=(spec.dtype, stack.dtype)))
    return item


def _reshaped(spec: Reshaped, scan: Scan) -> Feature:
    item, shape = _dense(Column(spec.name, dtype=spec.dtype), scan)
    if math.prod(spec.shape or (1,)) != math.prod(shape):
        raise ValueError(
            f"Column {spec.name!r} has {math.prod(shape)} values a row, which do not fill the shape "
            f"{spec.shape or (1,)}. Give it {shape or (1,)} in feature_shapes or label_shape."
        )
    item = replace(item, conversion=replace(item.conversion, warn_if_rounded=True))
    return DenseFeature((item,), (1,) if spec.shape is None else spec.shape)


def _lists(spec: Ragged | Padded, stored: pa.DataType) -> Feature:
    kind, pad_id = type(spec).__name__, None
    if spec.tokenizer is None:
        input, listed = _number_input(spec.name, stored, spec.dtype)
    elif pa.types.is_large_string(stored):
        step = Tokenize(Tokenizer(spec.tokenizer))
        input, listed, pad_id = Input(spec.name, step), step.result_type(stored), step.tokenizer.pad_id
    else:
        raise ValueError(f"{kind}({spec.name!r}) has a tokenizer, but the column holds {stored}. Leave it out.")
    if not arrow_types.is_list(listed):
        remedy = "Pass tokenizer=" if arrow_types.is_text(stored) else "Load it with Column"
        raise ValueError(f"{kind} takes a column of lists, but {spec.name!r} holds {stored}. {remedy}.")
    if not arrow_types.is_number(listed.value_type):
        raise _unsupported(spec.name, stored)
    dtype = spec.dtype or default_dtype(listed.value_type)
    item = Item(input, None, Conversion(spec.name, listed.value_type, (dtype,), spec.fill), ())
    if isinstance(spec, Ragged):
        return ListFeature(item)
    value = (pad_id or 0) if spec.value is None else spec.value
    check_fits(value, dtype, f"The padding value of column {spec.name!r}")
    return ListFeature(item, spec.max_length, Padding(value, spec.multiple_of))


def _text(spec: Column, type: pa.DataType) -> Feature:
    if spec.dtype is not None:
        raise _unsupported(spec.name, type)
    wanted = str if pa.types.is_large_string(type) else bytes
    if spec.fill is not None and (arrow_types.is_list(type) or not isinstance(spec.fill, wanted)):
        raise ValueError(f"Column {spec.name!r} holds {type}, which the fill {spec.fill!r} cannot stand in for.")
    return StoredFeature(spec.name, type, spec.fill)


def _as_stored(name: str, type: pa.DataType, scan: Scan) -> Feature:
    if not all(arrow_types.is_number(leaf) or arrow_types.is_text(leaf) for leaf in arrow_types.leaves(type)):
        raise ValueError(f"Column {name!r} holds {type}, which is not supported. Write the data without it.")
    stored = [stored for _, stored in scan.stored_types(name)]
    if not all(map(pa.types.is_dictionary, stored)) or not (arrow_types.is_text(type) or pa.types.is_integer(type)):
        return StoredFeature(name, type)
    values, in_order = merged_dictionaries(scan, name)
    ordered = in_order and all(dictionary.ordered for dictionary in stored)
    return StoredFeature(name, type, None, Coding(name, type, values, None), ordered)


def _unsupported(name: str, type: pa.DataType) -> ValueError:
    if pa.types.is_struct(type) and type.num_fields:
        remedy = f"Name its fields, such as {f'{name}.{type.field(0).name}'!r}"
    elif arrow_types.is_text(arrow_types.item_type(type)):
        remedy = "Encode it with Category"
    else:
        remedy = "Write it as numbers, strings or plain lists of them, read it with ShufflingDataset"
    return ValueError(
        f"Column {name!r} holds {type}, which cannot become a tensor. {remedy}, or leave it out with columns=."
    )
