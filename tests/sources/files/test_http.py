"""Web servers, with what is peculiar to them: queries, index pages, statuses and ranges."""

import logging
import os
import traceback

import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.files import remote_storage, urls
from tests.sources.files.support import SOURCES, entries, keys, loader, write


@pytest.fixture
def splits(site):
    """Two files of one size and date at one path, which the query chooses between."""
    site.etags, site.aliases = False, {"=train": "/train.csv", "=valid": "/valid.csv"}
    for name, rows in (("train", [1, 2]), ("valid", [3, 4])):
        os.utime(write(site.folder / f"{name}.csv", rows), (1e9, 1e9))
    return site


@pytest.mark.parametrize("etags", [False, True])
@pytest.mark.parametrize("query", ["split={}", "st={}", "token={}", "split={}&X-Amz-Signature=abc"])
def test_another_query_is_other_data(splits, tmp_path, query, etags):
    splits.etags = etags  # Made of the size and date, as nginx's are.
    for name, rows in (("train", [1, 2]), ("valid", [3, 4])):
        assert keys(gs.Csv(f"{splits.url}/get?{query.format(name)}"), cache_dir=tmp_path) == rows


def test_a_query_in_the_options_counts_too(splits, tmp_path):
    for name, rows in (("train", [1, 2]), ("valid", [3, 4])):
        source = gs.Csv(f"{splits.url}/get", storage_options={"params": {"split": name}})
        assert keys(source, cache_dir=tmp_path) == rows


@pytest.mark.parametrize(
    "signature",
    [
        "X-Amz-Date={0}&X-Amz-Credential={0}&X-Amz-Signature={0}",
        "X-Goog-Date={0}&X-Goog-Signature={0}",
        "Expires={0}&Signature={0}&Key-Pair-Id={0}",
        "sv={0}&se={0}&st={0}&sp=r&sig={0}",
        "access_token={0}",
    ],
)
def test_a_url_that_is_signed_again_finds_its_cache_and_shows_no_secret(splits, tmp_path, caplog, signature):
    caplog.set_level(logging.DEBUG, "gpu_shuffle")
    cache, shown = tmp_path / "cache", []
    for secret in ("sesame-one", "sesame-two"):
        source = gs.Csv(f"{splits.url}/get?split=train&{signature.format(secret)}")
        splits.failures = [503, 503]
        made = loader(source, cache_dir=cache)
        shown += [source, made.explain(), made.state_dict()]
        assert keys(made) == [1, 2]
    assert len(entries(cache)) == 1
    splits.failures = [403, 403]
    with pytest.raises(PermissionError) as refusal:
        loader(source)
    shown += [(path, path.is_file() and path.read_bytes()) for path in cache.rglob("*")]
    assert "trying again" in caplog.text
    assert "sesame" not in repr([shown, caplog.text, traceback.format_exception(refusal.value)])


def test_a_signature_alone_leaves_the_released_key(site):
    from gpu_shuffle.sources.files.listing import list_files

    status = write(site.folder / "a.csv", [1]).stat()
    ((file, _),) = list_files([f"{site.url}/a.csv?X-Amz-Signature=abc/"])
    assert (file.name, file.version) == (f"{site.url}/a.csv", f"6:{status.st_mtime_ns}-6")


@pytest.mark.parametrize("suffix", SOURCES)
@pytest.mark.parametrize("path", ["/folder/", "/folder", "/"])
def test_an_index_page_is_no_data(site, path, suffix):
    write(site.folder / f"folder/a.{suffix}", [1])
    with pytest.raises(ValueError, match=f"{site.url}{path.rstrip('/')} is a web page"):
        loader(SOURCES[suffix](site.url + path))


def test_data_sent_as_html_and_a_page_asked_for_by_name_are_read(site):
    site.types["export.csv"] = "text/html"
    write(site.folder / "export.csv", [1, 2])
    (site.folder / "page.html").write_text("<html>\n</html>\n")
    assert keys(f"{site.url}/export.csv") == [1, 2]
    assert loader(gs.Text(f"{site.url}/page.html")).num_rows == 2


@pytest.mark.parametrize("suffix", SOURCES)
@pytest.mark.parametrize("status", [503, 429, 500, 0])
def test_a_passing_failure_is_retried_wherever_it_falls(site, suffix, status):
    write(site.folder / f"a.{suffix}", [1, 2])
    site.failures = [status] * 2
    made = loader(f"{site.url}/a.{suffix}")
    assert not site.failures
    # The read gets through, and the check after it does not.
    site.failures = _After(1, [status] * 2)
    assert keys(made) == [1, 2]
    assert not site.failures


class _After(list):
    def __init__(self, passing, failures):
        super().__init__(failures)
        self.passing = passing

    def pop(self):
        self.passing -= 1
        return [].pop() if self.passing >= 0 else super().pop()


@pytest.mark.parametrize(
    ("status", "kind", "message", "most_requests"),
    [
        (401, PermissionError, "401.*credentials", 2),
        (403, PermissionError, "403.*credentials", 2),
        (404, FileNotFoundError, "was removed|no file", 3),
        (410, FileNotFoundError, "was removed|no file", 3),
        (503, OSError, "503.*network", 12),
    ],
)
def test_a_lasting_status_is_told_for_what_it_is(site, status, kind, message, most_requests):
    write(site.folder / "a.parquet", [1])
    made, site.refused = loader(f"{site.url}/a.parquet"), {"/a.parquet": status}
    for source in (made, gs.Parquet(f"{site.url}/a.parquet")):
        site.requests.clear()
        with pytest.raises(OSError, match=message) as failure:
            keys(source)
        assert failure.type is kind
        assert len(site.requests) <= most_requests


def test_a_folder_that_cannot_be_listed_is_not_passed_over(site):
    for name in "ab":
        write(site.folder / name / "x.csv", [1])
    site.refused = {"/b/": 503}
    with pytest.raises(OSError, match=r"/b.*503"):
        loader(f"{site.url}/*/x.csv")
    site.refused = {"/b/": 403}
    with pytest.warns(UserWarning, match="/b may not be listed"):
        assert keys(f"{site.url}/*/x.csv") == [1]


@pytest.mark.parametrize("suffix", SOURCES)
@pytest.mark.parametrize("probed_bytes", [0, 1 << 30])
def test_a_server_that_ignores_ranges_is_refused_at_once(site, suffix, probed_bytes, monkeypatch):
    monkeypatch.setattr(remote_storage, "_PROBED_BYTES", probed_bytes)
    write(site.folder / f"a.{suffix}", range(10_000))
    assert loader(f"{site.url}/a.{suffix}").num_rows == 10_000
    site.ranges, site.requests = False, []
    with pytest.raises(OSError, match="ignores requests for a range"):
        loader(f"{site.url}/a.{suffix}")
    assert site.requests.count(f"GET /a.{suffix}") == 1


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://127.0.0.1:8000/a@b.csv", None),
        ("http://me:p@ss@127.0.0.1:8000/v@2/a.csv", "http://127.0.0.1:8000/v@2/a.csv"),
        ("https://token@127.0.0.1/a.csv?q='a b'&to=a@b&sig=c", "https://127.0.0.1/a.csv"),
        ("s3://key:12/cret@bucket/a.csv", "s3://bucket/a.csv"),
        ("hf://datasets/org/set@v1/a.csv", None),
        ("abfs://container@account/a.csv", None),
        ("memory://a@b/c.csv", None),
        ("zip://a@b.csv::s3://bucket/c@d.zip", None),
        ("zip://*.csv::ftp://me:secret@127.0.0.1/a.zip", "zip://*.csv::ftp://127.0.0.1/a.zip"),
    ],
)
def test_an_address_is_shown_whole_but_for_its_secrets(url, shown):
    assert urls.public(url) == (shown or url)
