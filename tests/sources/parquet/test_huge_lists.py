"""A list column past the reach of 32-bit offsets."""

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.sources.parquet.files import put

LENGTH, ROWS, FILES = 2**16, 2**8, 129


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_more_than_two_to_the_31_items(tmp_path):
    items = np.repeat(np.arange(ROWS, dtype=np.uint8), LENGTH)
    path = put(tmp_path / "a", {"x": pa.ListArray.from_arrays(np.arange(ROWS + 1) * LENGTH, items)})
    last = put(tmp_path / "b", {"x": pa.ListArray.from_arrays(np.arange(ROWS + 1) * LENGTH, 255 - items)})
    columns, total = {"x": gs.Ragged("x"), "row": "_row"}, 0
    with gs.Loader([path] * (FILES - 1) + [last], 64, columns=columns, engine=gs.Resident(), device="cpu") as loader:
        for batch in loader:
            rows, values = batch["row"].numpy(), batch["x"].values.numpy().reshape(-1, LENGTH)
            want = np.where(rows < (FILES - 1) * ROWS, rows % ROWS, 255 - rows % ROWS)
            assert values.min(axis=1).tolist() == values.max(axis=1).tolist() == want.tolist()
            total += int(batch["x"].offsets[-1])
    assert total == FILES * ROWS * LENGTH > 2**31
