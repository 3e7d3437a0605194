"""The cache on mounts that have no lasting inode numbers, or no `flock`."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpu_shuffle.common import caching
from tests.sources.files.support import encode, entries, keys, replace_keeping_time, write

SUFFIXES = ["parquet", "csv", "txt"]


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Each `remount` gives its files other inode numbers. Without `has_ctime`, that is a copy of mtime."""
    stat, state = os.stat, SimpleNamespace(folder=tmp_path / "mount", shift=0, has_ctime=True)

    def mounted_stat(path, **options):
        found = stat(path, **options)
        if not str(path).startswith(f"{state.folder}/"):
            return found
        fields = {name: getattr(found, name) for name in dir(found) if name.startswith("st_")}
        ctime = found.st_ctime_ns if state.has_ctime else found.st_mtime_ns
        return SimpleNamespace(**fields | {"st_ino": found.st_ino + state.shift, "st_ctime_ns": ctime})

    def remount():
        state.shift += 1 << 40

    monkeypatch.setattr(os, "stat", mounted_stat)
    state.remount = remount
    return state


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_new_inode_numbers_find_the_cache(mount, tmp_path, suffix):
    write(mount.folder / f"a.{suffix}", [1, 2])
    assert keys(mount.folder, cache_dir=tmp_path / "cache") == [1, 2]
    before = sorted((tmp_path / "cache").iterdir())
    mount.remount()
    assert keys(mount.folder, cache_dir=tmp_path / "cache") == [1, 2]
    assert sorted((tmp_path / "cache").iterdir()) == before


@pytest.mark.parametrize("suffix", ["parquet", "csv", "txt"])
@pytest.mark.parametrize(("has_ctime", "swapped"), [(True, 30_000), (False, 5), (False, 59_990)])
def test_a_replaced_file_of_equal_size_and_time_is_read_again(mount, tmp_path, suffix, has_ctime, swapped):
    mount.has_ctime, rows = has_ctime, list(range(100_000, 160_000))
    path = write(mount.folder / f"a.{suffix}", rows)
    assert keys(path, cache_dir=tmp_path) == rows
    rows[swapped : swapped + 2] = rows[swapped + 1], rows[swapped]  # The footer's statistics stay as they were.
    replace_keeping_time(path, encode(suffix, rows))
    mount.remount()
    assert keys(path, cache_dir=tmp_path) == rows


def test_a_damaged_alias_is_written_again(mount, tmp_path):
    path = write(mount.folder / "a.parquet", [1])
    keys(path, cache_dir=tmp_path)
    (alias,) = tmp_path.glob("*.alias")
    alias.write_bytes(b"\xff" + alias.read_bytes()[1:])
    for _ in range(2):
        assert keys(path, cache_dir=tmp_path) == [1]
        mount.remount()
    assert len(entries(tmp_path)) == 1


def refuse_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_flock_an_entry_is_still_built_once(tmp_path, monkeypatch, code):
    import filelock  # noqa: F401 - It tries flock as it is imported.

    refuse_flock(monkeypatch, code)
    builders = []

    def make():
        builders.append(threading.get_ident())
        time.sleep(0.1)
        return 7

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: caching.keep_json(tmp_path / "a.json", make), range(3))) == [7] * 3
    assert len(builders) == 1
    assert keys(write(tmp_path / "a.csv", [1, 2]), cache_dir=tmp_path) == [1, 2]
    assert len(entries(tmp_path)) == 1


DIE_HOLDING_THE_LOCK = """
import errno, fcntl, os, pathlib, sys, filelock
from gpu_shuffle.common import caching
def flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = flock
caching.keep_json(pathlib.Path(sys.argv[1]), lambda: os._exit(9))
"""


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_without_flock_a_killed_process_leaves_no_lasting_lock(tmp_path, monkeypatch, caplog):
    command = [sys.executable, "-c", DIE_HOLDING_THE_LOCK, tmp_path / "a.json"]
    assert subprocess.run(command, cwd=Path(__file__).parents[3], check=False).returncode == 9
    refuse_flock(monkeypatch, errno.ENOLCK)
    assert caching.keep_json(tmp_path / "a.json", lambda: 7) == 7
    assert "a.soft.lock" in caplog.text
