"""The column specs that users write. They check their arguments and hold no data."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import numpy as np

from gpu_shuffle.common import checks, dtypes


@dataclass
class Column:
    """A column as `(B,)`, as `(B, L)` for equal-length lists and vectors, or as a list of strings.

    `dtype` is a string, NumPy dtype or torch dtype; `fill` replaces nulls and NaN.
    """

    name: str
    _: KW_ONLY
    dtype: Any = None
    fill: Any = None

    def __post_init__(self) -> None:
        checks.column_name("Column's name", self.name)
        self.dtype, self.fill = _dtype(self.dtype), _scalar("fill", self.fill, text=True)


@dataclass
class Category:
    """int64 codes for strings or sparse ids; for lists of them, `values` and `offsets`.

    Give `vocabulary` or `buckets`. Code 0 is null or unseen; item i, or hash bucket i, is i + 1.
    """

    name: str
    _: KW_ONLY
    vocabulary: Any = field(default=None, repr=False)
    buckets: int | None = None

    def __post_init__(self) -> None:
        checks.column_name("Category's name", self.name)
        if (self.vocabulary is None) == (self.buckets is None):
            raise ValueError(
                f"Category({self.name!r}) needs exactly one of vocabulary= and buckets=. Fit a vocabulary "
                f"with vocabulary(source, {self.name!r}), or hash into a number of buckets."
            )
        self.buckets = checks.optional_integer("buckets", self.buckets, 1)
        ordered = isinstance(self.vocabulary, Sequence) or hasattr(self.vocabulary, "__array__")
        if self.vocabulary is not None and (not ordered or isinstance(self.vocabulary, str | bytes)):
            raise TypeError(
                f"The vocabulary of {self.name!r} must be a list or array, whose order gives the codes; got "
                f"a {type(self.vocabulary).__name__}."
            )


@dataclass
class Stack:
    """Names, `Column`s or `Category`s side by side, as one `(B, k)` matrix.

    Items of different types need `dtype`. An item's own `fill` wins over the stack's.
    """

    items: Sequence[str | Column | Category]
    _: KW_ONLY
    dtype: Any = None
    fill: Any = None

    def __post_init__(self) -> None:
        given: object = self.items
        if isinstance(given, str | set | frozenset) or not isinstance(given, Iterable):
            raise TypeError(f"Stack takes a list of columns, got {given!r}.")
        self.items = tuple(given)
        if not self.items:
            raise ValueError("Stack needs at least one column.")
        for item in self.items:
            if not isinstance(item, str | Column | Category):
                raise TypeError(f"Stack's items must be names, Columns or Categories, got {item!r}.")
        self.dtype, self.fill = _dtype(self.dtype), _scalar("fill", self.fill)


@dataclass
class Ragged:
    """A list column as a named tuple of flat `values` and B + 1 int64 `offsets` from 0.

    A null list is an empty row. With `tokenizer`, a string column becomes lists of ids.
    """

    name: str
    _: KW_ONLY
    dtype: Any = None
    fill: Any = None
    tokenizer: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        checks.column_name("Ragged's name", self.name)
        self.dtype, self.fill = _dtype(self.dtype), _scalar("fill", self.fill)


@dataclass
class Padded:
    """A list column as a named tuple of `values` (B, longest rounded up to `multiple_of`) and `lengths`.

    `max_length` truncates rows. `value` pads; it defaults to the tokenizer's pad id, else 0.
    """

    name: str
    _: KW_ONLY
    value: Any = None
    max_length: int | None = None
    multiple_of: int = 1
    dtype: Any = None
    fill: Any = None
    tokenizer: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        checks.column_name("Padded's name", self.name)
        self.max_length = checks.optional_integer("max_length", self.max_length, 1)
        self.multiple_of = checks.integer("multiple_of", self.multiple_of, 1)
        self.dtype, self.fill = _dtype(self.dtype), _scalar("fill", self.fill)
        self.value = _scalar("value", self.value)


@dataclass
class Reshaped:
    """A column as `TorchShufflingDataset` gives it: in a set shape, with a warning if ids are rounded."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None


@dataclass
class AsStored:
    """A column as `ShufflingDataset` gives it: in its stored type, nulls included."""

    name: str


Spec: TypeAlias = Column | Category | Stack | Ragged | Padded | Reshaped | AsStored


def _dtype(dtype: Any) -> str | None:
    return None if dtype is None else dtypes.parse(dtype)


def _scalar(name: str, value: Any, *, text: bool = False) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, numbers.Real) or (text and isinstance(value, str | bytes)):
        return value
    raise TypeError(f"{name} must be a number{' or a string' if text else ''}, got {value!r}.")
