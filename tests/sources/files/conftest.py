import socket

import pytest

from gpu_shuffle.sources.files import client
from tests.support import web


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(client, "RETRY_PAUSES", (0, 0, 0))


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """A client that overlooks its `endpoint` must not reach the real service."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            pytest.fail(f"A test tried to reach {host}.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def site(tmp_path):
    pytest.importorskip("aiohttp")
    (tmp_path / "site").mkdir()
    with web.Server(tmp_path / "site") as server:
        yield server
