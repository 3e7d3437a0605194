"""One interface over Hugging Face tokenizers and plain functions."""

from typing import Any

import pyarrow as pa


class Tokenizer:
    """Turns a column of strings into lists of int64 ids."""

    def __init__(self, tokenizer: Any) -> None:
        if not callable(tokenizer):
            raise TypeError(f"tokenizer must be a function from a string to ids, got {tokenizer!r}.")
        self._tokenizer = tokenizer
        self.pad_id: int | None = None

    def fingerprint(self) -> str | None:
        """What identifies the ids that it gives, or None if nothing does and they must not be cached."""
        return None

    def encode(self, texts: pa.Array) -> pa.Array:
        """A `large_list<int64>` with one row for each of `texts`; a null stays null."""
        ids = [None if text is None else self._tokenizer(text) for text in texts.to_pylist()]
        return pa.array(ids, pa.large_list(pa.int64()))
