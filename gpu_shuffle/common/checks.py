"""Argument checks whose errors name the argument, the value and the remedy."""

import difflib
import inspect
import numbers
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeGuard, TypeVar

import numpy as np

T = TypeVar("T")

MAX_UINT64 = 2**64 - 1

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def integer(name: str, value: object, low: int = 0, high: int = 2**62) -> int:
    """`value` as an int, if it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    number = int(value)
    if number < low:
        raise ValueError(f"{name} must be at least {low}, got {number}.")
    if number > high:
        raise ValueError(f"{name} must be at most {high}, got {number}.")
    return number


def optional_integer(name: str, value: object, low: int = 0) -> int | None:
    return None if value is None else integer(name, value, low)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def column_name(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a column's name, got {value!r}.")
    return value


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether it is a list, a tuple, or the like from a configuration library."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def repeated(items: Sequence[T]) -> T | None:
    """One that comes more than once, if any does."""
    return Counter(items).most_common(1)[0][0] if len(set(items)) < len(items) else None


def choice(name: str, value: object, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}.")
    return value


def function(name: str, value: Any, *parameters: str) -> None:
    try:
        with suppress(ValueError):  # A built-in may have no signature to check.
            inspect.signature(value).bind(*parameters)
    except TypeError:
        raise TypeError(f"{name} must be a function of ({', '.join(parameters)}), got {value!r}.") from None


def assign(frozen: object, **checked: object) -> None:
    """Set a frozen dataclass's fields, while it is being made."""
    vars(frozen).update(checked)


def byte_count(name: str, value: object) -> int:
    """Bytes from a number or from text such as "4GB" (decimal) or "512MiB" (binary)."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str):
        return integer(name, value, 1)
    match = _SIZE.fullmatch(value)
    if match is None:
        raise ValueError(f'{name} must be bytes or a size such as "4GB" or "512MiB", got {value!r}.')
    amount, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return integer(name, int(float(amount) * (1024 if binary else 1000) ** power), 1)


def readable_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(wrong.lower(), by_lowercase, n=1)
    if nearest:
        return f"Did you mean {by_lowercase[nearest[0]]!r}?"
    shown = [repr(choice) for choice in by_lowercase.values()]
    return f"Choose from {', '.join(shown[:30])}{', ...' if len(shown) > 30 else ''}."
