"""The `engine` fixture: a test that takes it runs in every engine that needs no cluster."""

import pytest

import gpu_shuffle as gs


@pytest.fixture(params=["resident"])
def engine(request):
    return gs.Resident()
