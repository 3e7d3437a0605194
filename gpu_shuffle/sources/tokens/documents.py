"""A source's rows as documents: some of their columns, tokenized and joined."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.backends.cpu.spans import Indices
from gpu_shuffle.common import arrow_types, checks
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.common.tokenizing import Tokenizer
from gpu_shuffle.rows import offsets_of
from gpu_shuffle.sources.fragments import Types
from gpu_shuffle.sources.scan import Scan


@dataclass(frozen=True)
class Recipe:
    """How a row becomes a document."""

    columns: tuple[str, ...]
    tokenizer: Tokenizer | None
    separator: int | None

    @classmethod
    def of(cls, columns: tuple[str, ...], tokenizer: Any, separator: Any) -> "Recipe":
        """From the user's arguments."""
        if isinstance(separator, str):
            raise TypeError(f"separator must be a token's id, got {separator!r}. Look the id up in the tokenizer.")
        wrapped = None if tokenizer is None else Tokenizer(tokenizer, whole=True)
        return cls(columns, wrapped, checks.optional_integer("separator", separator))

    @property
    def ids(self) -> str | None:
        """What identifies the ids, if anything does."""
        return self.tokenizer.fingerprint() if self.tokenizer else "stored"


@dataclass(frozen=True)
class Documents:
    scan: Scan
    recipe: Recipe

    @classmethod
    def checked(cls, scan: Scan, recipe: Recipe, kind: str) -> "Documents":
        """`kind` is the source that the user wrote."""
        documents, tokenizer = cls(scan.narrowed(recipe.columns), recipe), recipe.tokenizer
        for name, type in documents.types.items():
            holds_ids = pa.types.is_integer(id_type(type))
            if tokenizer.takes(type) if tokenizer else holds_ids:
                continue
            if holds_ids or pa.types.is_large_string(type):
                remedy = "Leave tokenizer= out" if holds_ids else "Pass tokenizer="
            else:
                remedy = "Name another column, or pass as tokenizer= a function from such a value to ids"
            raise ValueError(
                f"{kind} takes strings with a tokenizer, or token ids without one, but column {name!r} of "
                f"{scan.description} holds {type}. {remedy}."
            )
        return documents

    @cached_property
    def key(self) -> str | None:
        identity, ids = self.scan.identity, self.recipe.ids
        return identity and ids and digest("documents", identity, self.recipe.columns, ids, self.recipe.separator)

    @cached_property
    def types(self) -> Types:
        """A column of nothing but nulls is read as if it had documents."""
        scan, assumed = self.scan, pa.large_string() if self.recipe.tokenizer else pa.large_list(pa.int64())
        only_nulls = {
            name: all(pa.types.is_null(type) for _, type in scan.stored_types(name)) for name in self.recipe.columns
        }
        return {name: assumed if is_null else scan.type_of(name) for name, is_null in only_nulls.items()}

    def tokenize(self, piece: Mapping[str, pa.Array], where: str, stop: Stop) -> tuple[Indices, Indices]:
        """The rows' tokens end to end, and for each row how many each column gave. The separator is the last one's."""
        names, tokenizer, separator = self.recipe.columns, self.recipe.tokenizer, self.recipe.separator
        columns = [piece[name] for name in names]
        columns = tokenizer.encode_joined(columns, stop) if tokenizer else columns
        ids, counts = zip(*(_ids(one, name, where) for one, name in zip(columns, names, strict=True)), strict=True)
        tokens, lengths = ids[0], np.stack(counts, axis=1)
        if len(ids) > 1:
            tokens = np.empty(lengths.sum(), np.int64)
            owners = np.repeat(np.tile(np.arange(len(ids), dtype=np.uint16), len(lengths)), lengths.ravel())
            for column, own in enumerate(ids):
                tokens[owners == column] = own
        if separator is not None:
            tokens = np.insert(tokens, offsets_of(lengths.sum(axis=1))[1:], separator)
            lengths[:, -1] += 1
        return np.ascontiguousarray(tokens), lengths.ravel()

    def name_row(self, number: int) -> str:
        """In words, where the document of that number is."""
        for fragment in self.scan.fragments:
            if number < fragment.num_rows:
                break
            number -= fragment.num_rows
        return f"row {fragment.row_at(number):,} of the source, which is in {fragment.where}"


def id_type(type: pa.DataType) -> pa.DataType:
    return type.value_type if isinstance(type, pa.LargeListType | pa.FixedSizeListType) else type


def _ids(rows: pa.Array, name: str, where: str) -> tuple[Indices, Indices]:
    listed = arrow_types.is_list(rows.type)
    items = rows.flatten() if listed else rows
    if items.null_count or (items.type == pa.uint64() and (pc.max(items).as_py() or 0) >= 2**63):
        raise ValueError(
            f"Column {name!r} of {where} has a token that is null or too large for int64. Replace it with an id."
        )
    lengths = rows.value_lengths().fill_null(0).to_numpy() if listed else np.ones(len(rows), np.int64)
    return items.to_numpy().astype(np.int64, copy=False), lengths.astype(np.int64)
