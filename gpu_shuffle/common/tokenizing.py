"""One interface over Hugging Face tokenizers and plain functions."""

import array
import copy
import importlib
import reprlib
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.common import arrow_types
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import NEVER, Stop

_BATCH_BYTES = 128 << 10  # While it works, a Hugging Face tokenizer holds some 50 times its input.
_ROW_BYTES = 32  # What even an empty text costs, in the same measure.
_STAND_IN = 2**32 - 1  # An id that stands for a text.
_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>", "<|padding|>")


class Tokenizer:
    """Turns a column into lists of int64 ids. It is picklable, and threads may share it.

    With `whole`, a truncation that is set on a Hugging Face tokenizer is ignored, as padding always is.
    """

    def __init__(self, tokenizer: Any, *, whole: bool = False) -> None:
        bases = _bases(tokenizer)
        self._encoder: _Function | _Tokenizers | _Transformers
        if ("transformers", "PreTrainedTokenizerBase") in bases:
            self._encoder = _Transformers(tokenizer)
        elif ("tokenizers", "Tokenizer") in bases:
            self._encoder = _Tokenizers(tokenizer, whole)
        elif ("tokenizers", "BaseTokenizer") in bases:
            self._encoder = _Tokenizers(tokenizer._tokenizer, whole)
        elif callable(tokenizer) and not isinstance(tokenizer, type):
            self._encoder = _Function(tokenizer)
        else:
            if isinstance(tokenizer, str):
                remedy = " Load it first, with tokenizers.Tokenizer.from_file or AutoTokenizer.from_pretrained."
            else:
                remedy = " Pass its encode method." if hasattr(tokenizer, "encode") else ""
            raise TypeError(
                "tokenizer must be a Hugging Face tokenizer or a function from a row's value to ids, got "
                f"{reprlib.repr(tokenizer)}.{remedy}"
            )
        self.pad_id: int | None = self._encoder.pad_id
        self.id_dtype = "int64" if isinstance(self._encoder, _Function) else "uint32"
        """A type that holds every id."""

    def fingerprint(self) -> str | None:
        """What identifies the ids that it gives, or None if nothing does and they must not be cached."""
        return self._encoder.fingerprint

    def takes(self, type: pa.DataType) -> bool:
        return isinstance(self._encoder, _Function) or bool(pa.types.is_large_string(type))

    def encode_joined(self, columns: Sequence[pa.Array], stop: Stop) -> list[pa.Array]:
        """`encode` for the parts of one text, around the whole of which any special tokens go once."""
        before, after = self._encoder.special_tokens() if len(columns) > 1 else (0, 0)
        if not before + after:
            return [self.encode(texts, stop) for texts in columns]
        absent = reduce(pc.and_, (texts.is_null() for texts in columns))
        encoded = (self.encode(pc.if_else(absent, texts, texts.fill_null("")), stop) for texts in columns)
        return [_trimmed(ids, before * (i > 0), after * (i < len(columns) - 1)) for i, ids in enumerate(encoded)]

    def encode(self, texts: pa.Array, stop: Stop = NEVER) -> pa.Array:
        """A `large_list<int64>` with one row for each of `texts`; a null stays null."""
        ids, ends = array.array("q"), []
        for batch in _batches(texts.drop_null()):
            for text, row in zip(batch, self._encoder.encode(batch), strict=True):
                stop.check()
                try:
                    ids.extend(row if isinstance(row, list) else _as_list(row))
                except (TypeError, OverflowError):
                    raise _not_ids(text, row) from None
                ends.append(len(ids))
        return _lists_for(texts, ends, np.frombuffer(ids, np.int64))


class WordTokenizer:
    """Turns a column into lists of strings, by a function."""

    def __init__(self, function: Any) -> None:
        if not callable(function):
            raise TypeError(
                "Here tokenizer must be a function from a string to its words, such as str.split, got "
                f"{reprlib.repr(function)}. For a tokenizer's own ids, use Ragged or Padded."
            )
        self._function = _Function(function)
        self.fingerprint = "str.split" if function is str.split else self._function.fingerprint

    def encode(self, texts: pa.Array) -> pa.Array:
        """A `large_list<large_string>` with one row for each of `texts`; a null stays null."""
        words, ends, count = [pa.array([], pa.large_string())], [], 0
        for batch in _batches(texts.drop_null()):
            found: list[str] = []
            for text, result in zip(batch, self._function.encode(batch), strict=True):
                row: list[Any] = list(result) if isinstance(result, list | tuple | Iterator | np.ndarray) else [None]
                if not all(map(isinstance, row, repeat(str))):
                    raise TypeError(
                        f"The tokenizer gave {reprlib.repr(result)} for {_shown(text)}. Return a list "
                        "of words; for a tokenizer's own ids, use Ragged or Padded."
                    )
                found += row
                ends.append(count + len(found))
            words.append(pa.array(found, pa.large_string()))
            count += len(found)
        return _lists_for(texts, ends, pa.concat_arrays(words))


class _Function:
    def __init__(self, function: Any) -> None:
        self._function = function
        pad_id = getattr(function, "pad_id", None)
        self.pad_id = int(pad_id) if isinstance(pad_id, int | np.integer) else None
        # No inspection can tell what a function depends on, so only its author can vouch for it.
        # Its code is added because `functools.wraps` hands the attribute on to wrappers.
        self.fingerprint = None
        if declared := _declared_fingerprint(function):
            code = getattr(function, "__code__", None)
            constants = code and [value for value in code.co_consts if isinstance(value, str | int | float)]
            body = code and (code.co_code.hex(), code.co_names, constants)
            self.fingerprint = digest(declared, getattr(function, "__qualname__", type(function).__qualname__), body)

    def special_tokens(self) -> tuple[int, int]:
        """How many it adds before a text, and how many after."""
        return 0, 0

    def encode(self, texts: list[Any]) -> Iterator[Any]:
        for text in texts:
            try:
                ids = self._function(text)
            except Exception as error:
                remedy = "" if isinstance(text, str) else " Leave the tokenizer out if the column has numbers already."
                error.add_note(f"The tokenizer raised this for {_shown(text)}.{remedy}")
                raise
            yield ids


class _Tokenizers:
    """A `tokenizers.Tokenizer`, copied so that later changes to it reach neither ids nor cache."""

    def __init__(self, tokenizer: Any, whole: bool) -> None:
        named = (tokenizer.token_to_id(token) for token in _PAD_TOKENS)
        padding = tokenizer.padding
        self.pad_id = padding["pad_id"] if padding else next((found for found in named if found is not None), None)
        self._splits_special = tokenizer.encode_special_tokens  # Neither JSON nor pickle keeps it.
        self._tokenizer, self.fingerprint = tokenizer, None
        if (saved := _saved(tokenizer)) is not None:
            self._tokenizer = from_json(saved, self._splits_special)
            self._tokenizer.no_padding()
            if whole:
                self._tokenizer.no_truncation()
            self.fingerprint = digest(_release("tokenizers"), self._tokenizer.to_str(), self._splits_special)
        elif whole and tokenizer.truncation:
            raise ValueError("The tokenizer truncates its texts, which would lose tokens. Call its no_truncation().")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._tokenizer.encode_special_tokens = self._splits_special

    def special_tokens(self) -> tuple[int, int]:
        return _special_tokens(self._tokenizer)

    def encode(self, texts: list[str]) -> Iterable[Any]:
        encodings = self._tokenizer.encode_batch_fast(texts)
        if self._tokenizer.padding:  # One with Python components, which could not be copied.
            return (np.compress(encoding.attention_mask, encoding.ids) for encoding in encodings)
        return (encoding.ids for encoding in encodings)


class _Transformers:
    """A tokenizer of `transformers`. Each call changes its settings, so a copy is called, under a lock."""

    _lock = threading.Lock()

    def __init__(self, tokenizer: Any) -> None:
        self.pad_id = tokenizer.pad_token_id
        backend = getattr(tokenizer, "backend_tokenizer", None)
        copyable = backend is None or _saved(backend) is not None
        self._tokenizer = copy.deepcopy(tokenizer) if copyable else tokenizer
        state = None
        if copyable and backend is not None and type(tokenizer).__module__.startswith("transformers."):
            self._tokenizer.backend_tokenizer.no_padding()
            self._tokenizer.backend_tokenizer.no_truncation()
            settings = {name: value for name, value in vars(tokenizer).items() if isinstance(value, str | int)}
            state = self._tokenizer.backend_tokenizer.to_str(), settings, _release("tokenizers")
        known = state or _declared_fingerprint(tokenizer)
        self.fingerprint = digest(_release("transformers"), type(tokenizer).__qualname__, known) if known else None

    def special_tokens(self) -> tuple[int, int]:
        with self._lock:
            if (backend := getattr(self._tokenizer, "backend_tokenizer", None)) is not None:
                return _special_tokens(backend)
            return _around_stand_in(self._tokenizer.build_inputs_with_special_tokens([_STAND_IN]))

    def encode(self, texts: list[str]) -> Any:
        only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
        with self._lock:
            return self._tokenizer(texts, padding=False, truncation=False, verbose=False, **only_ids)["input_ids"]


def _special_tokens(tokenizer: Any) -> tuple[int, int]:
    text = importlib.import_module("tokenizers").Encoding()
    text.pad(1, pad_id=_STAND_IN)
    processor = tokenizer.post_processor
    return _around_stand_in(processor.process(text).ids) if processor else (0, 0)


def _around_stand_in(ids: list[int]) -> tuple[int, int]:
    return ids.index(_STAND_IN), ids[::-1].index(_STAND_IN)


def _trimmed(lists: pa.Array, before: int, after: int) -> pa.Array:
    offsets, present = lists.offsets.to_numpy(), np.asarray(lists.is_valid())
    kept = np.ones(len(lists.values), np.bool_)
    kept[np.add.outer(offsets[:-1][present], np.arange(before))] = False
    kept[np.add.outer(offsets[1:][present], np.arange(-after, 0))] = False
    return pa.LargeListArray.from_arrays(np.append(0, kept.cumsum())[offsets], lists.values.filter(kept))


def to_json(tokenizer: Any) -> tuple[str, bool] | None:
    """Of a tokenizer of `tokenizers` that holds no Python code, with the setting that its JSON lacks."""
    inner = tokenizer._tokenizer if ("tokenizers", "BaseTokenizer") in _bases(tokenizer) else tokenizer
    saved = _saved(inner) if ("tokenizers", "Tokenizer") in _bases(inner) else None
    return None if saved is None else (saved, inner.encode_special_tokens)


def from_json(saved: str, encode_special_tokens: bool) -> Any:
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_str(saved)
    tokenizer.encode_special_tokens = encode_special_tokens
    return tokenizer


def _bases(tokenizer: Any) -> set[tuple[str, str]]:
    """Tokenizers are told apart by name, so that neither library is imported for nothing."""
    return {(base.__module__.partition(".")[0], base.__name__) for base in type(tokenizer).__mro__}


def _batches(texts: pa.Array) -> Iterator[list[Any]]:
    mean = texts.nbytes // max(1, len(texts))
    lengths = np.asarray(pc.binary_length(texts)) if arrow_types.is_text(texts.type) else np.full(len(texts), mean)
    sizes = np.cumsum(lengths + _ROW_BYTES) // _BATCH_BYTES
    starts = np.flatnonzero(np.diff(sizes, prepend=-1))
    for start, count in zip(starts, np.diff(starts, append=len(texts)), strict=True):
        yield texts.slice(start, count).to_pylist()


def _lists_for(texts: pa.Array, ends: list[int], items: Any) -> pa.Array:
    """`ends` are those of the texts that are not null."""
    present = np.asarray(texts.is_valid())
    offsets = np.concatenate([[0], np.array([0, *ends])[np.cumsum(present)]])
    return pa.LargeListArray.from_arrays(offsets, items, mask=pa.array(~present))


def _as_list(ids: Any) -> Any:
    if isinstance(ids, str | set | frozenset | dict):
        raise TypeError
    return ids.tolist() if hasattr(ids, "tolist") else ids


def _shown(value: Any) -> str:
    return f"the {'text' if isinstance(value, str) else 'value'} {reprlib.repr(value)}"


def _not_ids(text: Any, result: Any) -> TypeError:
    if hasattr(result, "ids") or hasattr(result, "keys"):
        remedy = "Pass a Hugging Face tokenizer itself, or return only the ids"
    else:
        remedy = "Return a flat list of integers that fit int64, looking words up in a vocabulary if need be"
    return TypeError(f"The tokenizer gave {reprlib.repr(result)} for {_shown(text)}. {remedy}.")


def _declared_fingerprint(tokenizer: Any) -> str | None:
    declared = getattr(tokenizer, "fingerprint", None)
    if declared is not None and not isinstance(declared, str):
        raise TypeError(f"A tokenizer's fingerprint must be a string, got {reprlib.repr(declared)}.")
    return declared


def _saved(tokenizer: Any) -> str | None:
    try:
        return str(tokenizer.to_str())
    except Exception:  # It raises nothing narrower for a component that is written in Python.
        return None


def _release(library: str) -> str:
    return f"{library} {sys.modules[library].__version__}"
