import os
import pickle

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.rows.layout import Slot, layout_of
from gpu_shuffle.sources.derived import windows
from gpu_shuffle.sources.opening import open_source
from tests.sources.text.reading import save, values, word_tokenizer


def cut(tokens, length):
    starts = range(0, len(tokens) - length, length)
    return {
        "input": [tokens[i : i + length] for i in starts],
        "target": [tokens[i + 1 : i + length + 1] for i in starts],
    }


class Counting:
    def __init__(self, fingerprint, shift=0):
        self.fingerprint, self.shift, self.calls = fingerprint, shift, 0

    def __call__(self, text):
        self.calls += 1
        return [ord(letter) + self.shift for letter in text]


@pytest.mark.parametrize("length", [1, 2, 3, 8, 9])
def test_rows_are_joined_and_cut_whatever_the_fragments(monkeypatch, length):
    monkeypatch.setattr(windows, "_FRAGMENT_TOKENS", 4)
    lists = pa.table({"ids": pa.array([[9], [1, 2, 3], None, [], [4, -5, 6]], pa.list_(pa.int8()))})[1:]
    found = values(gs.Windows(lists, "ids", length, separator=300), piece_bytes=40)
    assert found == cut([1, 2, 3, 300, 300, 300, 4, -5, 6, 300], length)


def test_a_column_of_single_ids_is_a_stream_too():
    assert values(gs.Windows(pa.table({"id": [2**40, 1, 2, 3, 4, 5]}), "id", 2)) == cut([2**40, 1, 2, 3, 4], 2)


def test_a_tokenizers_truncation_loses_no_text(tmp_path):
    pytest.importorskip("tokenizers")
    tokenizer = word_tokenizer()
    tokenizer.enable_truncation(2)
    source = gs.Windows(save(tmp_path, "a b c\nd a\n", "a.txt"), "text", 3, tokenizer=tokenizer)
    assert values(source) == cut([3, 4, 5, 2, 6, 3, 2], 3)


def test_a_pickled_fragment_carries_only_its_own_tokens(monkeypatch):
    monkeypatch.setattr(windows, "_FRAGMENT_TOKENS", 1000)
    descriptors = len(os.listdir("/dev/fd"))
    scan = open_source(gs.Windows(pa.table({"id": range(10_001)}), "id", 500))
    sent = pickle.dumps(scan.fragments[3])
    del scan
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert len(sent) < 9000
    pieces = pickle.loads(sent).read_stored(["target"], 1)
    assert [piece["target"].to_pylist() for piece in pieces] == [[list(range(i, i + 500))] for i in (3001, 3501)]


def test_cached_tokens_serve_any_length_but_no_other_tokenizer(tmp_path):
    path, letters = save(tmp_path, "abc\ndefg\n", "a.txt"), list(b"abcdefg")

    def load(tokenizer, length=2, **options):
        return values(gs.Windows(path, "text", length, tokenizer=tokenizer, **options), cache_dir=tmp_path)

    first, again = Counting("v1"), Counting("v1")
    assert (load(first), load(again, 3)) == (cut(letters, 2), cut(letters, 3))
    assert (first.calls, again.calls) == (2, 0)
    assert load(Counting("v2", shift=1)) == cut([letter + 1 for letter in letters], 2)
    assert load(first, separator=0) == cut(list(b"abc\0defg\0"), 2)
    save(tmp_path, "xyz\n", "a.txt")
    assert load(first) == cut(list(b"xyz"), 2)


def test_nothing_is_kept_without_a_fingerprint(tmp_path):
    tokenizer = Counting(None)
    source = gs.Windows(save(tmp_path, "abc\n", "a.txt"), "text", 2, tokenizer=tokenizer)
    assert open_source(source, tmp_path).identity is None
    tokenizer.shift = -97
    assert values(source, cache_dir=tmp_path) == cut([0, 1, 2], 2)
    assert not list(tmp_path.glob("*tokens*"))


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_damaged_tokens_are_made_again(tmp_path, damage):
    path = save(tmp_path, "abcde\n", "a.txt")
    open_source(gs.Windows(path, "text", 2, tokenizer=Counting("v1")), tmp_path)
    (tokens,) = tmp_path.glob("*.tokens")
    assert tokens.read_bytes() == b"".join(letter.to_bytes(8, "little") for letter in b"abcde")
    damage(tokens)
    assert values(gs.Windows(path, "text", 2, tokenizer=Counting("v1")), cache_dir=tmp_path) == cut(list(b"abcde"), 2)


@pytest.mark.parametrize(
    ("column", "length", "options", "message"),
    [
        ("ids", 3, {}, "has 3 tokens, and one window of length 3 needs 4"),
        ("ids", 0, {}, "length must be at least 1"),
        ("ids", 1, {"separator": "\n"}, "token's id"),
        ("ids", 1, {"tokenizer": str.encode}, "Leave tokenizer= out"),
        ("text", 1, {}, "Pass tokenizer="),
        ("txt", 1, {}, "Did you mean 'text'"),
        ("floats", 1, {}, "Name another column"),
        ("gaps", 1, {}, "null or too large"),
    ],
)
def test_bad_input_is_named(column, length, options, message):
    source = pa.table({"ids": [[1, 2, 3]], "text": ["abc"], "floats": [[0.5, 1.5]], "gaps": [[1, None, 2]]})
    with pytest.raises((TypeError, ValueError), match=message):
        open_source(gs.Windows(source, column, length, **options))


@pytest.mark.parametrize("length", [4096, 4097, 100_000])
def test_long_windows_take_no_more_bytes_a_token_than_short_ones(device, length):
    source = gs.Windows(pa.table({"id": np.arange(2 * length + 1) % 50_000}), "id", length)
    with gs.Loader(source, 1, order=gs.Sequential(), device=device, engine=gs.Resident()) as loader:
        _, batch = loader
        assert batch["target"].tolist() == [[i % 50_000 for i in range(length + 1, 2 * length + 1)]]
        assert loader.stats()["bytes_held"] < 4.01 * 2 * length
        assert batch["target"].untyped_storage().nbytes() <= 2 * 16 * length


def test_a_slab_for_one_long_window_is_no_larger_than_it():
    layout = layout_of((Slot("int64", (10**6,), (10**6,)), Slot("int32")), (None, None))
    assert layout.slab_bytes(1) == 8 * 10**6 + 16 * 4


def test_a_limit_that_the_batches_of_long_windows_would_pass_is_refused():
    source = gs.Windows(pa.table({"id": np.arange(100_001) % 100}), "id", 100_000)
    with pytest.raises(ValueError, match="need at least 9,600,150 bytes"):
        list(gs.Loader(source, 1, device="cpu", engine=gs.Buckets(memory_limit="4MB")))
