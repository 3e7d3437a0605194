"""CSV, text and windows through a loader, on every device and in every engine."""

import gzip

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpu_shuffle as gs
from tests.sources.text.reading import save, word_tokenizer
from tests.support import data


def test_a_csv_gives_the_batches_of_the_same_rows_in_parquet(tmp_path, device, engine):
    rows = {"key": list(range(300)), "x": [i / 8 if i % 7 else None for i in range(300)]}
    rows["word"] = [f"w{i % 5},\n" for i in range(300)]
    lines = [f'{key},{"NA" if x is None else x},"{word}"\n' for key, x, word in zip(*rows.values(), strict=True)]
    save(tmp_path / "csv", "key,x,word\n" + "".join(lines[:70]), "1.csv")
    save(tmp_path / "csv", gzip.compress(("key,x,word\n" + "".join(lines[70:])).encode()), "2.csv.gz")
    columns = {"key": "key", "x": gs.Column("x", fill=-1), "word": "word", "code": gs.Category("word", buckets=9)}
    found, right = (
        data.exact(list(gs.Loader(source, 32, columns=columns | {"row": "_row"}, seed=3, device=device, engine=engine)))
        for source in (tmp_path / "csv", data.write(tmp_path / "parquet", rows))
    )
    assert found == right


def test_pairs_of_lines_stay_together_through_tokenizing_and_bucketing(tmp_path, device, engine):
    pytest.importorskip("tokenizers")
    paths = {
        "a": save(tmp_path, "".join("a " * (i % 11) + "\n" for i in range(200)), "a"),
        "b": save(tmp_path, "".join(f"{i}\n" for i in range(200)), "b"),
    }
    columns = {"a": gs.Padded("a", tokenizer=word_tokenizer()), "b": gs.Ragged("b", tokenizer=str.encode)}
    seen = []
    for batch in gs.Loader(gs.Text(paths), 16, columns=columns, order=gs.ByLength("a"), device=device, engine=engine):
        for padded, digits in zip(batch["a"].values.tolist(), data.rows_of(batch["b"]), strict=True):
            seen.append(int(bytes(digits)))
            ids = [3] * (seen[-1] % 11) + [2]
            assert padded == ids + [1] * (len(padded) - len(ids))
    assert sorted(seen) == list(range(200)) != seen


def test_windows_are_shuffled_and_their_targets_are_one_token_on(device, engine):
    source = gs.Windows(pa.table({"ids": np.array_split(np.arange(1003), 37)}), "ids", 10)
    batches = list(gs.Loader(source, 16, device=device, engine=engine))
    inputs, targets = (torch.cat([batch[key] for batch in batches]).cpu() for key in ("input", "target"))
    assert inputs.dtype == targets.dtype == torch.int64
    assert torch.equal(targets, inputs + 1)
    assert sorted(inputs.tolist()) == np.arange(1000).reshape(100, 10).tolist() != inputs.tolist()


def test_with_lanes_each_row_continues_the_one_before(tmp_path, device, engine):
    source = gs.Windows(pa.table({"id": np.arange(1003)}), "id", 10)
    batches = list(gs.Loader(source, 8, order=gs.Lanes(), device=device, engine=engine))
    lanes = torch.cat([batch["input"] for batch in batches], dim=1).cpu()
    assert lanes.shape == (8, 120)
    assert (lanes.diff() == 1).all()


@pytest.mark.filterwarnings("ignore:cache_dir is not used")
@pytest.mark.parametrize("fingerprints", [(None, None), ("one", "other")])
def test_a_cache_never_serves_another_tokenizers_ids(tmp_path, device, engine, fingerprints):
    path = save(tmp_path, "ab\nc\n", "a.txt")
    options = {"order": gs.Sequential(), "device": device, "engine": engine, "cache_dir": tmp_path / "cache"}
    for shift, fingerprint in enumerate(fingerprints):

        def letters(text, shift=shift):
            return [ord(letter) - 97 + shift for letter in text]

        letters.fingerprint = fingerprint
        lists = gs.Loader(path, 2, columns={"ids": gs.Ragged("text", tokenizer=letters)}, **options)
        assert data.batches(lists, "ids") == [[[shift, shift + 1], [shift + 2]]]
        windows = gs.Loader(gs.Windows(path, "text", 2, tokenizer=letters), 2, **options)
        assert data.batches(windows, "target") == [[[shift + 1, shift + 2]]]


def test_a_column_of_unclear_type_fails_in_the_constructor_even_through_a_split(tmp_path, device):
    path = save(tmp_path, "id,price\n1,2.5\n2,n.a.\n3,4\n4,5\n")
    with pytest.raises(ValueError, match=r"'price' .* line 3 .* 'n.a.'"):
        gs.Loader(gs.split(path, [0.5, 0.5])[0], 2, device=device)


def test_dates_and_thousands_that_one_spelling_fits_give_the_batches_of_plain_ones(tmp_path, device, engine):
    spelt = save(tmp_path, 'day,n\n31 Jan 2024,7\n1 Feb 2024,"1,234,567"\nNA,-3\n', "spelt.csv")
    plain = save(tmp_path, "day,n\n2024-01-31,7\n2024-02-01,1234567\nNA,-3\n", "plain.csv")
    options = {"columns": {"day": gs.Column("day", fill=0), "n": "n"}, "device": device, "engine": engine}
    assert data.exact(list(gs.Loader(spelt, 3, **options))) == data.exact(list(gs.Loader(plain, 3, **options)))


def test_hashing_text_that_another_file_would_read_as_numbers_is_a_warning_that_types_ends(tmp_path):
    paths = [save(tmp_path, "k\n123\nab1\n", "train.csv"), save(tmp_path, "k\n123\n456\n", "test.csv")]

    def first_code(source):
        columns = {"k": gs.Category("k", buckets=1000)}
        return next(iter(gs.Loader(source, 2, columns=columns, order=gs.Sequential(), device="cpu")))["k"][0].item()

    with pytest.warns(UserWarning, match=r"""line 2 of .*train.csv has '123'.*types={'k': "string"}"""):
        as_text = first_code(paths[0])
    assert as_text != first_code(paths[1])
    assert [first_code(gs.Csv(path, types={"k": "string"})) for path in paths] == [as_text, as_text]
