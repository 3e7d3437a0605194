"""What every kind of file system must do, for every format."""

import contextlib
import io
import itertools
import multiprocessing
import os
import pickle
import sys
import tarfile
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.local import LocalFileOpener
from fsspec.spec import AbstractBufferedFile

from gpu_shuffle.sources.files import remote
from gpu_shuffle.sources.files.client import Client
from gpu_shuffle.sources.files.listing import list_files
from tests.sources.files.support import SOURCES, encode, entries, keys, loader
from tests.support import ftp, s3, web

SLOW = pytest.mark.slow
KINDS = ["local", "memory", "zip", "tar"]
KINDS += [pytest.param(kind, marks=SLOW) for kind in ("http", "tar over http", "moto", "seaweedfs", "ftp", "sftp")]
_seconds = itertools.count(1_700_000_000, 10)  # Some servers give times to the second.


class Folder:
    """`put` replaces all its files, and `url` gives the address of one, or of a glob."""

    def __init__(self, path, base, options=None):
        self.path, self.base, self.options = path, base, options or {}

    def url(self, name):
        return f"{self.base}/{name}"

    def put(self, files):
        for name, contents in files.items():
            self.write(name, contents)

    def write(self, name, contents):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
        os.utime(path, (next(_seconds),) * 2)

    def source(self, suffix, name=None):
        return SOURCES[suffix](self.url(name or f"*/*.{suffix}"), storage_options=self.options)


class Bucket(Folder):
    def write(self, name, contents):
        self.path(Bucket="data", Key=self.url(name).removeprefix("s3://data/"), Body=contents)


class Memory(Folder):
    def write(self, name, contents):
        fsspec.filesystem("memory").pipe(self.url(name), contents)


class Zip(Folder):
    def url(self, name):
        return f"zip://{name}::{self.base}/all"

    def put(self, files):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, contents in files.items():
                archive.writestr(zipfile.ZipInfo(name), contents)
        self.write("all", buffer.getvalue())


class Tar(Folder):
    def url(self, name):
        return f"tar://{name}::{self.base}/all"

    def put(self, files):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            for name, contents in files.items():
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(contents), 1  # As in an archive that is built to be reproducible.
                archive.addfile(member, io.BytesIO(contents))
        self.write("all", buffer.getvalue())


@pytest.fixture(scope="module", params=KINDS)
def new_folder(request, tmp_path_factory):
    kind, root = request.param, tmp_path_factory.mktemp("store")
    with contextlib.ExitStack() as stack:
        base, options = str(root), None
        if kind in ("moto", "seaweedfs"):
            port, client = stack.enter_context(s3.serve(getattr(s3, f"{kind}_command"), root))
            yield lambda name: Bucket(client.put_object, f"s3://data/{name}", s3.options(port))
            return
        if kind == "memory":
            base = f"memory://{uuid.uuid4().hex}"
        elif "http" in kind:
            pytest.importorskip("aiohttp")
            base = stack.enter_context(web.Server(root)).url
        elif "ftp" in kind:
            base, options = stack.enter_context(getattr(ftp, f"serve_{kind}")(root))
        make = {"memory": Memory, "zip": Zip, "tar": Tar}.get(kind.split()[0], Folder)
        yield lambda name: make(root / name, f"{base}/{name}", options)


@pytest.fixture
def folder(new_folder):
    return new_folder(uuid.uuid4().hex)


@pytest.fixture(params=SOURCES)
def suffix(request):
    return request.param


def shards(suffix, first=1000):
    names = [f"day=2/a.{suffix}", f"day=2/b@c.{suffix}", f"day=10/a.{suffix}"]
    return {name: encode(suffix, range(first + 100 * i, first + 100 * (i + 1)), 50) for i, name in enumerate(names)}


ROWS, OTHER_ROWS = list(range(1000, 1300)), list(range(2000, 2300))


def test_a_file_and_each_glob_give_their_rows_in_order(folder, suffix):
    folder.put(shards(suffix) | {"README.md": b"# Data\n", "_SUCCESS": b"", f"day=2/.a.{suffix}": b"x"})
    for pattern in (f"*/*.{suffix}", "*", "day=*", f"**/*.{suffix}"):
        assert keys(folder.source(suffix, pattern)) == ROWS
    assert keys(folder.source(suffix, f"day=2/b@c.{suffix}")) == ROWS[100:200]
    with pytest.raises(FileNotFoundError, match=f"day=2/none.{suffix}"):
        loader(folder.source(suffix, f"day=2/none.{suffix}"))


def test_a_glob_inside_a_table_is_refused(folder):
    folder.put(shards("parquet") | {"_delta_log/0.json": b"{}"})
    for pattern in ("*/*.parquet", "day=2/*.parquet"):
        with pytest.raises(ValueError, match="is a Delta Lake table"):
            loader(folder.source("parquet", pattern))
    assert keys(folder.source("parquet", "day=2/a.parquet")) == ROWS[:100]


def pausing(seek):
    def paused(*arguments):
        position = seek(*arguments)
        time.sleep(0.001)  # Another thread now moves a handle that they share.
        return position

    return paused


def test_many_threads_get_their_own_bytes(folder, monkeypatch):
    for handle in (LocalFileOpener, AbstractBufferedFile):
        monkeypatch.setattr(handle, "seek", pausing(handle.seek))
    contents = [os.urandom(50_000) for _ in range(4)]
    folder.put({f"{index}.bin": one for index, one in enumerate(contents)})
    files = [listed.file for listed in list_files([folder.url("*.bin")], folder.options)]
    spans = [(index % 4, index * 97, index * 97 + 20_000) for index in range(48)]
    with ThreadPoolExecutor(16) as pool:
        got = list(pool.map(lambda span: files[span[0]].read(span[1:]), spans))
    assert [span for span, one in zip(spans, got, strict=True) if one != contents[span[0]][span[1] : span[2]]] == []


def test_passing_errors_cost_no_row(folder, suffix, monkeypatch):
    if "://" not in folder.url(""):
        pytest.skip("Local reads are not retried.")
    folder.put(shards(suffix))
    failed = set()
    call = Client.call

    def fail_once(client, name, request):
        def flaky(opened):
            if request not in failed:
                failed.add(request)
                raise ConnectionResetError
            return request(opened)

        return call(client, name, flaky)

    monkeypatch.setattr(Client, "call", fail_once)
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 300)
    assert keys(folder.source(suffix)) == ROWS
    assert len(failed) > 6


def test_a_replaced_file_is_named_and_gets_another_cache_entry(folder, suffix, tmp_path):
    folder.put(shards(suffix))
    for _ in range(2):
        assert keys(folder.source(suffix), cache_dir=tmp_path) == ROWS
        assert len(entries(tmp_path)) == 1
    made_before = loader(folder.source(suffix))
    folder.put(shards(suffix, first=2000))
    with pytest.raises(OSError, match=rf"(\.{suffix}|/all) was changed after"):
        keys(made_before)
    assert keys(folder.source(suffix), cache_dir=tmp_path) == OTHER_ROWS


def test_files_of_one_name_size_and_date_in_two_places_share_no_cache_entry(new_folder, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "_seconds", itertools.repeat(1_600_000_000))
    for rows in (ROWS, OTHER_ROWS):
        (folder := new_folder(uuid.uuid4().hex)).put(shards(suffix, first=rows[0]))
        assert keys(folder.source(suffix), cache_dir=tmp_path) == rows


def test_a_file_can_be_sent_to_a_worker(folder):
    folder.put({"a.bin": b"0123456789"})
    ((file, _),) = pickle.loads(pickle.dumps(list_files([folder.url("a.bin")], folder.options)))
    with file.stream() as stream:
        assert stream.read() == b"0123456789"


@SLOW
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_a_loader_that_has_not_started_works_after_a_fork(folder, suffix):
    folder.put(shards(suffix))
    made = loader(folder.source(suffix))
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(keys(made) != ROWS))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert keys(made) == ROWS
