"""The arguments of `Csv` that decide what is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gpu_shuffle.common import checks
from gpu_shuffle.common.digests import Key
from gpu_shuffle.sources.text.cell_counts import CellCounts
from gpu_shuffle.sources.text.inference import Converter, converter_for

_RESERVED = set('"\r\n\0')


@dataclass(frozen=True, kw_only=True)
class Options:
    names: tuple[str, ...] | None
    delimiter: str | None
    encoding: str | None
    quoting: bool | None
    escape: str | None
    decimal: str | None
    nulls: tuple[str, ...]
    converters: Mapping[str, Converter]
    """For the columns whose types were given."""
    cell_counts: CellCounts | None = None
    """What else the pass that counts rows is to count. It changes nothing that is read."""

    def __post_init__(self) -> None:
        names, delimiter, escape = self.names, self.delimiter, self.escape
        if names is not None and (not names or not all(names) or len(set(names)) < len(names)):
            raise ValueError(f"names must give each column a name of its own, got {list(names)!r}.")
        if delimiter is not None and (not isinstance(delimiter, str) or not delimiter or _RESERVED & set(delimiter)):
            raise ValueError(f'delimiter must be such as ";" or "::", with no quote or line end, got {delimiter!r}.')
        is_byte = isinstance(escape, str) and len(escape.encode()) == 1
        if escape is not None and (not is_byte or escape in _RESERVED | set(delimiter or ",;\t|")):
            raise ValueError(
                f'escape must be one ASCII character such as "\\\\", and no delimiter or quote, got {escape!r}. '
                "Doubled quotes are read without it."
            )
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", got {self.decimal!r}.')

    def key(self) -> Key:
        types = {
            name: Key.of("Reader", type=one.type, nulls=one.nulls, decimal=one.decimal, date_format=one.date_format)
            for name, one in self.converters.items()
        }
        layout = {"names": self.names, "delimiter": self.delimiter, "encoding": self.encoding, "quoting": self.quoting}
        escape = {"escape": self.escape} if self.escape else {}  # Stored keys without it must still be found.
        return Key.of("Options", **layout, decimal=self.decimal, nulls=self.nulls, readers=types, **escape)


def check_strings(name: str, values: object) -> tuple[str, ...]:
    items = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (None,)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} must be a list of strings, got {values!r}.")
    return tuple(map(str, items))


def check_types(types: Mapping[str, Any], nulls: tuple[str, ...], decimal: str | None) -> dict[str, Converter]:
    if not isinstance(types, Mapping):
        raise TypeError(f'types must map names to types, as in {{"price": "float32"}}, got {types!r}.')
    return {
        checks.column_name("A key of types", name): converter_for(name, type, nulls, decimal)
        for name, type in types.items()
    }
