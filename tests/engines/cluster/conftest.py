import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("distributed") else ["test_*.py"]


@pytest.fixture(scope="package")
def _two_workers():
    from tests.engines.cluster.support import local_cluster

    with local_cluster(2) as client:
        yield client


@pytest.fixture
def client(_two_workers):
    """Two worker processes with one thread each. The test must leave nothing on them."""
    from tests.engines.cluster.support import wait_until_empty

    yield _two_workers
    wait_until_empty(_two_workers)
