import dataclasses
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpu_shuffle as gs
from tests.support import data, events

VERSION_1 = Path(__file__).parents[1] / "compatibility" / "encoder-v1"
WORDS = gs.Category("text", vocabulary=["b", "é"], tokenizer=str.split)
COLUMNS = {
    "id": "id",
    7: gs.Column("bytes", fill=b"\xff"),
    ("dense", 0): gs.Stack(["id", gs.Column("x", dtype="float16", fill=-math.inf)], dtype="float32", fill=0),
    "big": gs.Category("id", vocabulary=np.array([2**64 - 1, 3], np.uint64)),
    "none": gs.Category("text", vocabulary=[]),
    "recent": gs.Padded(WORDS, length=2, keep="last", side="left", value=-1, dtype="int32"),
    "sparse": gs.Jagged({"words": WORDS, "hashed": gs.Category("bytes", buckets=9), "id": gs.Ragged("id", fill=0)}),
}
ROWS = {"id": np.array([3, 4], np.uint64), "bytes": [b"a", None], "x": [0.1, None], "text": ["é a b", None]}


def saved(folder, columns=COLUMNS):
    gs.Encoder(columns, device="cpu").save(folder)
    return folder


def test_a_loaded_encoder_has_the_same_columns_and_batches(tmp_path, device):
    encoder = gs.Encoder.load(saved(tmp_path / "new" / "encoder"), device=device)
    assert list(encoder.columns.items()) == list(COLUMNS.items())
    assert [data.exact(encoder(ROWS))] == events.epoch(ROWS, encoder.columns, order=gs.Sequential())


def test_version_1_is_read_and_written_again_the_same(tmp_path):
    encoder = gs.Encoder.load(VERSION_1, device="cpu")
    assert encoder.columns == COLUMNS
    assert encoder(ROWS)["sparse"].values.tolist() == [2, 0, 1, 3, 3, 4]
    assert (saved(tmp_path) / "encoder.json").read_text() == (VERSION_1 / "encoder.json").read_text()


def test_saving_again_leaves_only_what_is_needed_and_others_files(tmp_path):
    (tmp_path / "model.pt").touch()
    saved(saved(tmp_path), {"words": WORDS})
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".arrow", ".json", ".pt"]
    assert gs.Encoder.load(tmp_path, device="cpu").columns == {"words": WORDS}


def test_a_tokenizer_is_saved_as_its_json(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "b": 1, "[PAD]": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    encoder = gs.Encoder.load(saved(tmp_path, {"ids": gs.Padded("text", tokenizer=tokenizer)}), device="cpu")
    assert encoder(ROWS)["ids"].values.tolist() == [[0, 0, 1], [2, 2, 2]]


def test_code_is_never_saved_and_the_way_round_works(tmp_path):
    spec = dataclasses.replace(WORDS, tokenizer=list)
    with pytest.raises(TypeError, match=r"column 'text' is code.*dataclasses\.replace"):
        saved(tmp_path, {"x": spec})
    with pytest.raises(TypeError, match="saved as JSON, which cannot hold"):
        saved(tmp_path, {frozenset(): "id"})
    assert not list(tmp_path.iterdir())
    loaded = gs.Encoder.load(saved(tmp_path, {"x": dataclasses.replace(spec, tokenizer=None)}), device="cpu")
    assert dataclasses.replace(loaded.columns["x"], tokenizer=list) == spec


def edit(folder, old, new):
    manifest = folder / "encoder.json"
    manifest.write_text(manifest.read_text().replace(old, new, 1))


def vocabulary_file(folder):
    return min(folder.glob("*.arrow"))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: edit(folder, '"version": 1', '"version": 2'), "has version 2.*Upgrade"),
        (lambda folder: edit(folder, "{", ""), "is damaged"),
        (lambda folder: edit(folder, '"Stack"', '"os.system"'), "is damaged"),
        (lambda folder: edit(folder, '"str.split"', '"os.system"'), "is damaged"),
        (lambda folder: edit(folder, '"vocabulary-', '"../vocabulary-'), "not a name that Encoder.save gives"),
        (lambda folder: vocabulary_file(folder).unlink(), "is damaged.*Copy the whole folder"),
        (lambda folder: vocabulary_file(folder).write_bytes(vocabulary_file(folder).read_bytes()[1:]), "checksum"),
        (shutil.rmtree, "Pass the folder that Encoder.save wrote"),
    ],
)
def test_a_damaged_or_newer_encoder_is_refused(tmp_path, harm, message):
    harm(saved(tmp_path / "encoder"))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        gs.Encoder.load(tmp_path / "encoder", device="cpu")


def test_the_manifest_is_strict_json(tmp_path):
    assert json.loads((saved(tmp_path) / "encoder.json").read_text(), parse_constant=pytest.fail)["version"] == 1
