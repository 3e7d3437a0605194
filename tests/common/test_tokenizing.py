import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from gpu_shuffle.common.tokenizing import Tokenizer
from tests.sources.text.reading import word_tokenizer

pytest.importorskip("tokenizers")

TEXTS = pa.array(["x", None, "a b c d", "", None, "b"], pa.large_string())[1:]
IDS = [None, [3, 4, 5, 6, 2], [2], None, [4, 2]]


def look_up(text):
    return [3 + "abcd".index(word) for word in text.split()] + [2]


def padding_tokenizer():
    tokenizer = word_tokenizer()
    tokenizer.enable_padding(pad_id=1, length=9, direction="left")
    return tokenizer


def wrapped(tokenizer):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=2)


def check(given, pad_id):
    tokenizer = Tokenizer(given)
    copy = pickle.loads(pickle.dumps(tokenizer))
    assert (copy.pad_id, copy.fingerprint()) == (pad_id, tokenizer.fingerprint())
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda each: each.encode(TEXTS), [tokenizer, copy] * 20))
    assert all(ids.to_pylist() == IDS and ids.type == pa.large_list(pa.int64()) for ids in found)
    assert tokenizer.encode(TEXTS[:1]).to_pylist() == [None]
    assert tokenizer.encode(TEXTS[:0]).to_pylist() == []


@pytest.mark.parametrize(("make", "pad_id"), [(lambda: look_up, None), (word_tokenizer, 1), (padding_tokenizer, 1)])
def test_each_kind_gives_the_same_unpadded_ids_from_any_thread_or_copy(make, pad_id):
    check(make(), pad_id)


@pytest.mark.slow
def test_a_transformers_tokenizer_is_neither_padded_cut_nor_changed():
    pytest.importorskip("transformers")
    given = wrapped(padding_tokenizer())
    before = Tokenizer(given).fingerprint()
    given(["a b c"], padding="max_length", truncation=True)
    check(given, 1)
    assert given.backend_tokenizer.truncation["max_length"] == 2
    assert Tokenizer(given).fingerprint() == before != Tokenizer(wrapped(word_tokenizer("bacd"))).fingerprint()
    given.add_tokens(["e"])
    assert Tokenizer(given).fingerprint() not in (before, None)


def test_long_columns_go_in_batches_and_keep_their_order():
    texts = ["a " * (i % 50) for i in range(8000)] + ["b " * 100_000, "c"]
    found = Tokenizer(word_tokenizer()).encode(pa.array(texts, pa.large_string()))
    assert found.to_pylist() == list(map(look_up, texts))


def test_truncation_is_kept_unless_whole_texts_are_wanted():
    given = word_tokenizer()
    given.enable_truncation(3)
    assert Tokenizer(given).encode(TEXTS)[1].as_py() == [3, 4, 2]
    assert Tokenizer(given, whole=True).encode(TEXTS).to_pylist() == IDS
    assert given.truncation["max_length"] == 3


def test_the_fingerprint_follows_all_that_decides_the_ids():
    from tokenizers import normalizers

    changes = [
        lambda given: None,
        lambda given: given.add_tokens(["e"]),
        lambda given: given.enable_truncation(3),
        lambda given: setattr(given, "normalizer", normalizers.Lowercase()),
        lambda given: setattr(given, "encode_special_tokens", True),
    ]
    found = [Tokenizer(word_tokenizer("bacd")).fingerprint()]
    for change in changes:
        change(given := word_tokenizer())
        found.append(Tokenizer(given).fingerprint())
    assert len(set(found) - {None}) == len(found)
    assert Tokenizer(padding_tokenizer()).fingerprint() == found[1]


def test_a_later_change_to_the_tokenizer_does_not_reach_the_ids():
    tokenizer = Tokenizer(given := word_tokenizer())
    given.enable_truncation(2)
    assert tokenizer.encode(TEXTS).to_pylist() == IDS


def test_a_tokenizer_with_python_components_works_but_is_not_cached():
    from tokenizers import normalizers

    class Lowercase:
        def normalize(self, text):
            text.lowercase()

    given = padding_tokenizer()
    given.normalizer = normalizers.Normalizer.custom(Lowercase())
    tokenizer = Tokenizer(given)
    assert (tokenizer.encode(pa.array(["A B"])).to_pylist(), tokenizer.fingerprint()) == ([[3, 4, 2]], None)


def test_a_function_has_a_fingerprint_only_if_it_declares_one():
    def split(text):
        return look_up(text)

    assert Tokenizer(split).fingerprint() is None
    split.fingerprint, split.pad_id = "v1", 7
    first = Tokenizer(split)
    wrapper = functools.wraps(split)(lambda text: split(text)[::-1])
    assert (first.fingerprint(), first.pad_id) == (Tokenizer(split).fingerprint(), 7)
    split.fingerprint = "v2"
    assert len({None, first.fingerprint(), Tokenizer(split).fingerprint(), Tokenizer(wrapper).fingerprint()}) == 4


@pytest.mark.parametrize("result", [b"\x01\x02", (1, 2), range(1, 3), np.array([1, 2], np.uint8)])
def test_ids_may_be_any_sequence_of_integers(result):
    assert Tokenizer(lambda text: result).encode(pa.array(["a"])).to_pylist() == [[1, 2]]


@pytest.mark.parametrize("result", [["a"], "", None, 3, [1.0], [[1]], [None], [2**63], {1, 2}, {"input_ids": [1]}])
def test_what_is_not_ids_is_refused_with_the_text(result):
    with pytest.raises(TypeError, match="for the text 'some text'"):
        Tokenizer(lambda text: result).encode(pa.array(["some text"]))


def test_a_failing_function_shows_its_text():
    with pytest.raises(ValueError, match="raised this for the text 'z'"):
        Tokenizer(look_up).encode(pa.array(["a", "z"]))


def test_a_models_name_is_not_a_tokenizer():
    with pytest.raises(TypeError, match="Load it first"):
        Tokenizer("gpt2")
