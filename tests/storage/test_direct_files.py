import os

import numpy as np
import pytest

from gpu_shuffle.backends.cpu.memory import allocate
from gpu_shuffle.rows import offsets_of
from gpu_shuffle.sharing.raw_files import Folder, RawFile
from gpu_shuffle.storage import direct_files
from gpu_shuffle.storage.direct_files import DirectFile

SIZE = 5_000_123


@pytest.fixture
def written(tmp_path):
    """A file, part of which was written past the page cache, and its bytes."""
    file, data = DirectFile.of(RawFile.unnamed(Folder(tmp_path, "spill_dir")), os.O_RDWR), allocate(SIZE)
    if not isinstance(file, DirectFile):
        pytest.skip("needs a file system with direct I/O")
    data[:] = np.random.default_rng(0).integers(0, 256, SIZE)
    for first, stop in ((0, 1 << 20), (1 << 20, 3_000_001), (3_000_001, SIZE)):
        file.write(data[first:stop], first)
    return file, data


@pytest.mark.parametrize(("first", "stop"), [(0, SIZE), (1, 70_000), (4095, 4097), (123_457, SIZE), (8192, 8192)])
def test_any_span_is_read(written, first, stop):
    (file, data), target = written, np.zeros(stop - first, np.uint8)
    file.read_into(target, first)
    assert np.array_equal(target, data[first:stop])


@pytest.mark.parametrize("longest", [100, 900_000])
def test_spans_are_cut_into_columns(written, monkeypatch, longest):
    monkeypatch.setattr(direct_files, "_thread", type("Thread", (), {"buffer": allocate(1 << 18)}))
    (file, data), rng = written, np.random.default_rng(1)
    sizes = rng.integers(0, longest, (6, 3)) * (rng.random((6, 3)) > 0.2)
    bounds = np.array([start + offsets_of(own) for start, own in zip(rng.integers(0, 2**21, 6), sizes, strict=True)])
    targets = [np.zeros(total, np.uint8) for total in sizes.sum(axis=0)]
    file.read_columns(bounds, targets, sizes.cumsum(axis=0) - sizes)
    for column, target in enumerate(targets):
        assert np.array_equal(target, np.concatenate([data[row[column] : row[column + 1]] for row in bounds]))


def test_a_file_that_was_cut_short_is_an_error(written):
    with pytest.raises(OSError, match="cut short"):
        written[0].read_into(np.zeros(200_000, np.uint8), SIZE - 100_000)


def test_a_file_in_memory_stays_as_it_is():
    file = RawFile.in_memory("test")
    assert DirectFile.of(file, os.O_RDWR) is file
