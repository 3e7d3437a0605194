"""`Encoder`: a loader's columns, applied to the rows of a request."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from gpu_shuffle.backends.chunks import Chunk
from gpu_shuffle.columns.base import Context, Gathered, Spec, warn_once
from gpu_shuffle.columns.category import Category
from gpu_shuffle.columns.encoder import encode_all, members_of, specs_of
from gpu_shuffle.columns.jagged import Jagged
from gpu_shuffle.columns.padded import Padded
from gpu_shuffle.columns.stack import Stack
from gpu_shuffle.common import arrow_types
from gpu_shuffle.outputs.one_batch import open_output
from gpu_shuffle.rows import DeferredWarning
from gpu_shuffle.serving import saving
from gpu_shuffle.serving.bindings import Bindings
from gpu_shuffle.serving.requests import WHERE, read_columns
from gpu_shuffle.sources.fragments import DecodeRequest
from gpu_shuffle.sources.schemas import conform, without_null_type

_UNTYPED = "null", "large_list<item: null>"


class Encoder:
    """Turns some rows into the batch that a `Loader` with the same `columns` would give. Threads may share it.

    Parameters
    ----------
    columns
        A list of names, or a dict of key to name or spec.
    device
        As for `Loader`.
    output
        The library whose arrays a batch holds: "torch", "numpy" or "cupy".
    """

    def __init__(
        self, columns: Sequence[str] | Mapping[Any, str | Spec], *, device: Any = None, output: str = "torch"
    ) -> None:
        if columns is None:
            raise TypeError("An Encoder needs its columns: a list of names, or a dict of key to name or spec.")
        specs = specs_of(columns)
        self._columns: dict[Any, Any] = (
            dict(columns) if isinstance(columns, Mapping) else {name: name for name in specs}
        )
        self._settings = {"device": device, "output": output}
        self._output, backend = open_output(output, device)
        self._context, self._warned = Context(backend, WHERE), set[DeferredWarning]()
        self._unsigned = set[str]()
        for category in (category for spec in specs.values() for category in _categories(spec)):
            if coding := category.own_coding():  # So that the first request need not wait.
                with backend.background():
                    coding.lookup(self._context)
                if coding.type == pa.uint64():
                    self._unsigned.add(category.name)
        self._bindings = {key: Bindings(spec) for key, spec in specs.items()}
        assumed = [pair for spec in specs.values() for pair in spec.assumed_types().items()]
        self._assumed = dict(sorted(assumed, key=lambda pair: _detail(pair[1])))
        self._names = list(dict.fromkeys(name for one in self._bindings.values() for name in one.columns))
        self._whole = [name for spec in specs.values() for name in spec.whole_columns()]

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Encoder, **self._settings), (self._columns,)

    def __call__(self, rows: Any) -> dict[Any, Any]:
        """The batch of a dict of lists, a list of dicts or a frame."""
        arrays = read_columns(rows, self._names, self._whole)
        types = {name: str(array.type) for name, array in arrays.items()}
        for name, type in types.items():
            if type in _UNTYPED or name in self._unsigned:
                arrays[name] = self._typed(name, arrays[name])
                types[name] = str(arrays[name].type)
        with suppress(ValueError):  # What was bound for earlier rows has the lengths of their vectors.
            return self._encode(arrays, types, afresh=False)
        return self._encode(arrays, types, afresh=True)

    @property
    def columns(self) -> dict[Any, str | Spec]:
        """For `Loader(..., columns=encoder.columns)`."""
        return dict(self._columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the columns to a folder, as JSON and Arrow."""
        saving.save(self._columns, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: Any = None, output: str = "torch") -> "Encoder":
        """From a folder that `save` wrote, in this release or an earlier one. No code in it is run."""
        return cls(saving.load(path), device=device, output=output)

    def _typed(self, name: str, array: pa.Array) -> pa.Array:
        """As its specs want it, where its values do not say."""
        type = array.type
        if pa.types.is_null(item := arrow_types.item_type(type)):
            wanted = self._assumed.get(name, type)
            type = wanted if pa.types.is_null(type) or arrow_types.is_list(wanted) else pa.large_list(wanted)
        elif pa.types.is_integer(item):
            type = arrow_types.with_leaf(type, pa.uint64())
        return conform(array, type, name, WHERE)

    def _encode(self, arrays: Mapping[str, pa.Array], types: Mapping[str, str], *, afresh: bool) -> dict[Hashable, Any]:
        features = {key: bindings.feature(arrays, types, afresh=afresh) for key, bindings in self._bindings.items()}
        untyped = {name: arrays[name] for name, type in types.items() if "null" in type}
        typed = {name: conform(one, without_null_type(one.type), name, WHERE) for name, one in untyped.items()}
        context, backend = replace(self._context, warnings=set()), self._context.backend
        request = DecodeRequest(backend, [one for feature in features.values() for one in feature.projections], {})
        slots = [slot for feature in features.values() for slot in feature.slots]
        with backend.foreground(self._output.stream(backend)):
            inputs, lists = encode_all(features.values(), context, request.upload({**arrays, **typed}, WHERE))
            chunk = Chunk.of_batch(backend, slots, inputs, lists, len(arrays[self._names[0]]))
            batch = {
                key: member.feature.assemble_joined([Gathered(chunk, member)], self._output)(0, 1)[0]
                for key, member in members_of(features).items()
            }
        warn_once(self._warned, context.warnings)
        return batch


def _categories(value: Any) -> Iterator[Category]:
    if isinstance(value, Category):
        yield value
    elif isinstance(value, Padded):
        yield from _categories(value.name)
    elif isinstance(value, Stack | Jagged | tuple):
        for item in value if isinstance(value, tuple) else value.items:
            yield from _categories(item)


def _detail(type: pa.DataType) -> tuple[bool, bool]:
    """Where specs assume different types for one column, the one that says most wins."""
    return arrow_types.is_list(type), not pa.types.is_null(arrow_types.item_type(type))
