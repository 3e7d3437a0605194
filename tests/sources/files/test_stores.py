"""Stores with ways of their own. The Hub, Azure and GCS are mocks; SFTP is a real server."""

import os
import tarfile
import uuid
import zipfile
from typing import ClassVar

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import gpu_shuffle as gs
from gpu_shuffle.sources.files.listing import list_files
from tests.sources.files.support import encode, entries, keys, loader, write
from tests.support import data, ftp
from tests.support.hub import Hub


@pytest.fixture
def hub(tmp_path):
    pytest.importorskip("huggingface_hub")
    (tmp_path / "hub").mkdir()
    with Hub(tmp_path / "hub") as server:
        options = {"endpoint": server.url, "token": False, "skip_instance_cache": True}
        server.source = lambda path: gs.Parquet(f"hf://datasets/org/set{path}", storage_options=options)
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("path", ["", "@main/data/*.parquet", "/data/a.parquet"])
def test_the_hub_is_asked_no_more_for_more_row_groups(hub, path):
    counts = []
    for row_group_size in (8, 1):
        hub.commit({"README.md": b"# Set", "data/a.parquet": encode("parquet", range(8), row_group_size)})
        hub.requests.clear()
        assert keys(hub.source(path)) == list(range(8))
        counts.append(sum("/api/" in request for request in hub.requests))
    assert counts[0] == counts[1]


def test_a_hub_cache_lasts_until_the_data_changes_and_a_loader_keeps_its_commit(hub, tmp_path):
    for readme in (b"One", b"Two"):
        hub.commit({"README.md": readme, "a.parquet": encode("parquet", [1, 2])})
        assert keys(hub.source(""), cache_dir=tmp_path) == [1, 2]
    assert len(entries(tmp_path)) == 1
    made_before = loader(hub.source(""))
    hub.commit({"a.parquet": encode("parquet", [2, 1])})
    assert keys(made_before) == [1, 2]
    assert keys(hub.source(""), cache_dir=tmp_path) == [2, 1]


@pytest.mark.parametrize("top", [".", ""])
@pytest.mark.parametrize("inside", ["", "*/*.parquet"])
def test_an_archive_is_a_folder_with_partitions(tmp_path, monkeypatch, top, inside):
    write(tmp_path / "rows/day=3/a.parquet", [1])
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(tmp_path / "rows/day=3", os.path.join(top, "day=3"))
    monkeypatch.chdir(tmp_path)
    with loader(f"tar://{inside}::all.tar") as made:
        assert data.columns(made) == {"key": [1], "day": [3]}


def test_a_zip_member_keeps_its_cache_when_another_is_added(tmp_path):
    for name in ("a.parquet", "README.md"):
        with zipfile.ZipFile(tmp_path / "all.zip", "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, encode("parquet", [1, 2]))
        assert keys(f"zip://::{tmp_path}/all.zip", cache_dir=tmp_path) == [1, 2]
    assert len(entries(tmp_path)) == 1


class Azure(MemoryFileSystem):
    """As in adlfs, `info` answers from the folder's listing, and `invalidate_cache` forgets just one path."""

    protocol = "mockazure"

    def ls(self, path, detail=True, **_):
        self.dircache[path] = [self.describe(info) for info in super().ls(path)]
        return self.dircache[path]

    def info(self, path, **_):
        cached = [info for info in self.dircache.get(self._parent(path), ()) if info["name"] == path]
        return cached[0] if cached else self.describe(super().info(path))

    def describe(self, info):
        return info | {"etag": str(hash(self.cat_file(info["name"])))} if info["type"] == "file" else info

    def invalidate_cache(self, path=None):
        self.dircache.pop(path, None) if path else self.dircache.clear()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix(f"{cls.protocol}:/"))


class Gcs(Azure):
    """As on GCS, the ETag changes with an object's metadata, and the generation only with its contents."""

    protocol = "mockgcs"
    metadata: ClassVar[dict] = {}

    def describe(self, info):
        found = super().describe(info)
        return found | {"generation": found.get("etag"), "etag": f"{found.get('etag')}/{self.metadata}"}


@pytest.fixture
def blob():
    for kind in (Azure, Gcs):
        fsspec.register_implementation(kind.protocol, kind, clobber=True)
    path = f"/{uuid.uuid4().hex}/a.csv"
    MemoryFileSystem().pipe(path, encode("csv", [1, 2]))
    yield path
    MemoryFileSystem().rm(path)


@pytest.mark.parametrize("protocol", ["mockazure", "mockgcs"])
def test_a_replaced_blob_is_noticed_though_its_folder_was_listed(blob, protocol):
    made = loader(f"{protocol}:/{blob.replace('a.csv', '*.csv')}")
    MemoryFileSystem().pipe(blob, encode("csv", [3, 4]))
    with pytest.raises(OSError, match=r"a\.csv was changed"):
        keys(made)


def test_new_metadata_on_gcs_is_no_change(blob, tmp_path, monkeypatch):
    MemoryFileSystem().pipe(blob, encode("parquet", [1, 2]))
    source = gs.Parquet(f"mockgcs:/{blob}")
    ((file, _),) = list_files([f"mockgcs:/{blob}"])
    assert file.version == f"{file.size}:{Gcs().info(blob)['etag']}", "The released key."
    made = loader(source, cache_dir=tmp_path)
    monkeypatch.setattr(Gcs, "metadata", {"owner": "me"})
    assert keys(made) == keys(source, cache_dir=tmp_path) == [1, 2]
    assert len(entries(tmp_path)) == 1


class HttpError(Exception):
    """As in gcsfs."""

    code = 401


@pytest.mark.parametrize("error", [HttpError("Invalid Credentials, 401"), OSError("Forbidden: b/a.csv\nNo access")])
def test_a_refusal_by_gcs_is_not_retried(blob, error, monkeypatch):
    calls = []

    def refuse(*_, **__):
        calls.append(1)
        raise error

    monkeypatch.setattr(Gcs, "info", refuse)
    with pytest.raises(PermissionError, match="credentials"):
        loader(f"mockgcs:/{blob}")
    assert len(calls) == 1


@pytest.mark.slow
def test_links_on_sftp_are_followed(tmp_path):
    write(tmp_path / "data/a.csv", [1])
    (tmp_path / "data/b.csv").symlink_to(write(tmp_path / "elsewhere/x.csv", [2, 3]))
    (tmp_path / "data/c").symlink_to(write(tmp_path / "more/y.csv", [4]).parent)
    with ftp.serve_sftp(tmp_path) as (url, options):
        for path in ("data", "data/*"):
            assert keys(gs.Csv(f"{url}/{path}", storage_options=options)) == [1, 2, 3, 4]
        (tmp_path / "elsewhere/x.csv").unlink()
        with pytest.raises(FileNotFoundError, match=r"^sftp://127.0.0.1:\d+/data/b.csv is a link"):
            loader(gs.Csv(f"{url}/data", storage_options=options))


@pytest.mark.slow
def test_one_path_on_two_sftp_servers_is_two_files(tmp_path):
    for rows in ([1], [2]):
        os.utime(path := write(tmp_path / str(rows) / "a.csv", rows), (1e9, 1e9))
        with ftp.serve_sftp(path.parent) as (url, options):
            assert keys(gs.Csv(f"{url}/a.csv", storage_options=options), cache_dir=tmp_path / "cache") == rows
