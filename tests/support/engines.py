"""The `engine` fixture: a test that takes it runs in every engine that needs no cluster."""

import pytest

import gpu_shuffle as gs


@pytest.fixture(params=["resident", "shared", "buckets"])
def engine(request, tmp_path_factory):
    if request.param == "resident":
        return gs.Resident()
    if request.param == "shared":
        return gs.Shared()
    return gs.Buckets(num_reducers=3, spill_dir=tmp_path_factory.getbasetemp() / "spill")
