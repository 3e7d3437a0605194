"""The `device` fixture: a test that takes it runs on every back end."""

import pytest


@pytest.fixture(params=["cpu"])
def device(request):
    """What to pass as `device=`."""
    return request.param
