"""Remote files, against real S3 servers on loopback."""

import io
import logging
import traceback
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.files import urls
from tests.support import data, s3

SERVERS = [
    pytest.param(s3.moto_command, id="moto"),
    pytest.param(s3.seaweedfs_command, id="seaweedfs", marks=pytest.mark.slow),
]
TABLE = pa.table({"key": np.arange(40_000), "noise": np.random.default_rng(0).random(40_000)})


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    with s3.serve(request.param, tmp_path_factory.mktemp("s3")) as running:
        yield running


class Folder:
    def __init__(self, client, proxy):
        self.client, self.proxy, self.prefix = client, proxy, uuid.uuid4().hex
        self.url, self.options = f"s3://data/{self.prefix}", s3.options(proxy.server_port)

    def put(self, name, contents):
        if isinstance(contents, pa.Table):
            pq.write_table(contents, buffer := io.BytesIO(), row_group_size=10_000, use_dictionary=False)
            contents = buffer.getvalue()
        self.client.put_object(Bucket="data", Key=f"{self.prefix}/{name}", Body=contents)
        return len(contents)

    def loader(self, suffix="", **options):
        return gs.Loader(gs.Parquet(self.url + suffix, storage_options=self.options), 5000, device="cpu", **options)


@pytest.fixture
def folder(server, monkeypatch):
    import s3fs

    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)  # So that it is our retries that are tested.
    with s3.Proxy(server[0]) as proxy:
        yield Folder(server[1], proxy)


def keys(loader):
    with loader:
        return data.columns(loader)["key"]


def test_folders_globs_and_files_read_as_local_ones_do(folder, engine):
    folder.put("day=2/a.parquet", TABLE[:15_000])
    folder.put("day=10/a.parquet", TABLE[15_000:])
    for marker in ("_SUCCESS", "day=2/.a.crc", "day=2/"):
        folder.put(marker, b"")
    expected = keys(gs.Loader(TABLE, 5000, device="cpu"))
    for suffix in ("", "/", "/*/*.parquet"):
        with folder.loader(suffix, engine=engine) as loader:
            got = data.columns(loader)
        assert got["key"] == expected
        assert got["day"] == [2 if key < 15_000 else 10 for key in expected]
    assert folder.loader("/day=2/a.parquet").num_rows == 15_000


def test_text_is_streamed(folder):
    folder.put("rows.csv", b"key,word\n" + b"".join(b"%d,w\n" % i for i in range(100)))
    assert sorted(keys(gs.Loader(gs.Csv(folder.url, storage_options=folder.options), 7, device="cpu"))) == list(
        range(100)
    )


def test_only_the_needed_bytes_are_fetched_and_a_cache_needs_only_footers(folder, tmp_path):
    size = folder.put("a.parquet", TABLE)
    loader = folder.loader(columns=["key"], cache_dir=tmp_path)
    footers = folder.proxy.file_bytes
    expected = keys(loader)
    assert 0 < folder.proxy.file_bytes - footers < 0.4 * size
    folder.proxy.file_bytes = 0
    assert keys(folder.loader(columns=["key"], cache_dir=tmp_path)) == expected
    assert folder.proxy.file_bytes == footers < 0.15 * size
    folder.put("a.parquet", TABLE.take(np.arange(40_000)[::-1]))
    assert keys(folder.loader(columns=["key"], cache_dir=tmp_path)) == [39_999 - key for key in expected]


def test_dropped_connections_are_retried_but_not_for_ever(folder):
    folder.put("a.parquet", TABLE)
    recovers, fails = folder.loader(), folder.loader()
    folder.proxy.drops = 3
    assert sorted(keys(recovers)) == list(range(40_000))
    assert folder.proxy.drops == 0
    folder.proxy.drops = 1000
    with pytest.raises(OSError, match=f"Could not read {folder.url}/a.parquet.*network"):
        keys(fails)


def test_an_object_that_is_replaced_or_removed_is_named(folder):
    folder.put("a.parquet", TABLE)
    replaced, removed = folder.loader(), folder.loader()
    folder.put("a.parquet", TABLE.take(np.arange(40_000)[::-1]))
    with pytest.raises(OSError, match=r"a\.parquet was changed"):
        keys(replaced)
    folder.client.delete_object(Bucket="data", Key=f"{folder.prefix}/a.parquet")
    with pytest.raises(FileNotFoundError, match=r"a\.parquet was removed"):
        keys(removed)
    with pytest.raises(FileNotFoundError, match=folder.url):
        folder.loader()


def test_secrets_reach_no_log_state_or_cache(folder, tmp_path, caplog):
    folder.put("a.parquet", TABLE)
    folder.proxy.drops = 1
    caplog.set_level(logging.DEBUG, "gpu_shuffle")
    with folder.loader(cache_dir=tmp_path) as loader:
        list(loader)
        source = gs.Parquet(folder.url, storage_options=folder.options)
        shown = [loader.explain(), loader.state_dict(), loader.stats(), source, caplog.text]
    shown += [(path, path.is_file() and path.read_bytes()) for path in tmp_path.rglob("*")]
    assert "trying again" in caplog.text
    assert s3.SECRET not in repr(shown)
    assert s3.KEY not in repr(shown)


@pytest.mark.slow
def test_listings_go_past_1000_keys(folder, server):
    for i in range(1010):
        folder.put(f"{i}.parquet", pa.table({"key": [i]}))
    folder.options = s3.options(server[0])
    assert keys(folder.loader(order=gs.Sequential())) == list(range(1010))


def test_another_file_system_takes_the_same_road_and_its_errors_lose_their_secrets(monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem

    url, secret = f"memory://{uuid.uuid4().hex}/a.parquet", "open" + "sesame"
    pq.write_table(TABLE, buffer := io.BytesIO())
    MemoryFileSystem().pipe(url, buffer.getvalue())
    source = gs.Parquet(url, storage_options={"auth": {"token": secret}})
    assert sorted(keys(gs.Loader(source, 5000, device="cpu"))) == list(range(40_000))

    def refuse(*_, **__):
        raise PermissionError(
            f"token {secret} was refused by https://me:{secret[::-1]}@127.0.0.1/x?sig={secret.upper()}"
        )

    monkeypatch.setattr(MemoryFileSystem, "cat_file", refuse)
    with pytest.raises(PermissionError, match=r"token \*\*\* was refused by https://127.0.0.1/x\. ") as refusal:
        gs.Loader(source, 5000)
    assert secret not in "".join(traceback.format_exception(refusal.value))
    assert refusal.value.__context__ is None


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cret@bucket/a.parquet", "s3://bucket/a.parquet"),
        ("https://127.0.0.1/a.parquet?X-Amz-Signature=abc&b=c", "https://127.0.0.1/a.parquet"),
        ("s3://bucket/part-?.parquet", "s3://bucket/part-?.parquet"),
        ("s3://bucket/day=?/user=a@b/x", "s3://bucket/day=?/user=a@b/x"),
    ],
)
def test_urls_are_shown_without_their_secrets(url, shown):
    assert urls.public(url) == shown


def test_an_unknown_protocol_is_named():
    with pytest.raises(ValueError, match="nonesuch://bucket cannot be opened"):
        gs.Loader("nonesuch://bucket", 1)
