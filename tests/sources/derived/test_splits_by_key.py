import numpy as np
import pyarrow as pa
import pytest
import xxhash

import gpu_shuffle as gs
from tests.support import data, events
from tests.support.events import in_order


def parts(source, fractions=(0.5, 0.3, 0.2), column="user", **options):
    split = gs.split(source, fractions, by="user", seed=options.pop("seed", 0))
    return [in_order(part, [column], **options)[column] for part in split]


@pytest.mark.parametrize("kind", events.KEYS)
def test_every_row_is_in_one_part_with_all_of_its_key(tmp_path, device, kind):
    users = np.random.default_rng(0).integers(0, 60, 300)
    table = pa.table({"user": events.keys(users, kind)})
    rows = parts(data.write(tmp_path, table, 2, 70), column="_row", device=device)
    assert rows == parts(table, column="_row")
    assert sorted(row for part in rows for row in part) == list(range(300))
    assert sum(len(set(users[part])) for part in rows) == len(set(users))


def test_appending_moves_no_row_and_the_type_of_an_id_does_not_matter():
    before = parts({"user": np.arange(500, dtype=np.int16)})
    for later in (np.arange(900), np.arange(900.0)[::-1]):
        assert [sorted(user for user in part if user < 500) for part in parts({"user": later})] == before


def test_appended_files_that_change_the_keys_type_move_no_row(device):
    ids = [*range(-40, 40), -(2**63), 2**63 - 1]
    as_text = [*map(str, ids), "007", "-0", "1\n", "9" * 20, "online"]
    for later in (as_text, list(map(str.encode, as_text))):
        found = parts({"user": later}, column="_row", device=device)
        assert [[row for row in part if row < len(ids)] for part in found] == parts({"user": ids}, column="_row")
    seconds = pa.array(range(-40, 40), pa.timestamp("s"))
    for unit in ("ms", "us", "ns"):
        assert parts({"user": seconds.cast(pa.timestamp(unit))}, device=device) == parts({"user": seconds})


def test_sizes_follow_the_fractions_whatever_the_seed_or_an_earlier_split():
    users = {"user": np.arange(20_000)}
    first, other = parts(users), parts(users, seed=1)
    assert np.allclose([len(part) / 20_000 for part in first], [0.5, 0.3, 0.2], atol=0.015)
    assert len(set(first[0]) & set(other[0])) / 20_000 == pytest.approx(0.25, abs=0.015)
    again = parts(gs.split(users, [0.8, 0.2], by="user")[1], (0.5, 0.5))
    assert len(again[0]) / len(first[2]) == pytest.approx(0.5, abs=0.03)


def test_a_keys_part_never_changes():
    def draw(key):
        salted = xxhash.xxh64_intdigest(key) ^ 0xFDD6D4B3182EDB3E  # Of seed 7.
        return xxhash.xxh64_intdigest(salted.to_bytes(8, "little")) / 2**64

    for users, to_bytes in ((range(-50, 50), lambda n: n.to_bytes(8, "little", signed=True)), ("abcdéfgh", str.encode)):
        expected = [user for user in users if draw(to_bytes(user)) < 0.5]
        assert parts({"user": list(users)}, (0.5, 0.5), seed=7)[0] == expected


def test_its_rows_come_from_the_cache_as_they_were(tmp_path, engine):
    path = data.write(tmp_path / "log", {"user": np.arange(300) % 70}, 2)
    assert [parts(path, cache_dir=tmp_path / "cache", engine=engine) for _ in range(2)] == [parts(path)] * 2


def test_an_empty_part_is_refused():
    with pytest.raises(ValueError, match=r"no rows in part \d of a split by 'user'.*larger fraction"):
        parts({"user": [1, 1, 1]})
    with pytest.raises(ValueError, match="Did you mean 'user'"):
        gs.split({"user": [1]}, [0.5, 0.5], by="users")
