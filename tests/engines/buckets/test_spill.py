"""The bucket engine's files, threads and failures."""

import contextlib
import errno
import os
import resource
import stat
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_shuffle as gs
from gpu_shuffle.backends.cpu.backend import CpuBackend
from gpu_shuffle.engines.buckets.engine import _RunningBuckets
from gpu_shuffle.sources.parquet.row_groups import RowGroup
from tests.support import data
from tests.support.watching import open_files

PATIENCE = 60


@pytest.fixture
def spill(tmp_path):
    return tmp_path / "spill"


@pytest.fixture
def make(tmp_path, spill):
    source = data.keys(tmp_path / "data", 20_000, files=4, row_group_size=2500)
    with contextlib.ExitStack() as stack:
        yield lambda batch_size=100, order=None, **settings: stack.enter_context(
            gs.Loader(source, batch_size, order=order, device="cpu", engine=gs.Buckets(spill_dir=spill, **settings))
        )


@pytest.fixture
def dealing(monkeypatch):
    """Records map passes. That of an epoch in `held` waits until it is cancelled."""
    deal, changed = _RunningBuckets._map, threading.Condition()

    class Record:
        def __init__(self):
            self.begun, self.buckets, self.held = [], {}, set()

        def wait(self, condition):
            with changed:
                assert changed.wait_for(condition, PATIENCE)

    record = Record()

    def watched(self, loaded, rank_plan, stop):
        with changed:
            record.begun.append(rank_plan.epoch)
            changed.notify_all()
        assert rank_plan.epoch not in record.held or stop.wait(PATIENCE)
        dealt = deal(self, loaded, rank_plan, stop)
        buckets = 1
        for reducer in dealt.reducers(stop):
            if reducer().steps.stop == rank_plan.steps:
                break
            buckets += 1
        with changed:
            record.buckets[rank_plan.epoch] = buckets
            changed.notify_all()
        return dealt

    monkeypatch.setattr(_RunningBuckets, "_map", watched)
    return record


@pytest.mark.parametrize("concurrent", [1, 2, 3])
def test_epochs_are_dealt_ahead_and_each_only_once(make, dealing, concurrent):
    loader = make(max_concurrent_epochs=concurrent)
    loader.start()
    for epoch in range(3):
        loader.set_epoch(epoch)
        batches = iter(loader)
        next(batches)
        dealing.wait(lambda epoch=epoch: epoch + concurrent - 1 in dealing.buckets)
        assert dealing.begun == list(range(epoch + concurrent))
        assert len(list(batches)) == 199


def test_a_jump_cancels_what_is_no_longer_wanted(make, dealing):
    dealing.held.add(1)
    loader = make()
    next(iter(loader))
    dealing.wait(lambda: 1 in dealing.begun)
    loader.set_epoch(7)
    assert len(list(loader)) == 200
    assert 1 not in dealing.buckets


def test_num_reducers_is_a_minimum(make, dealing):
    list(make(num_reducers=7, max_concurrent_epochs=1))
    assert dealing.buckets[0] == 7
    list(make(num_reducers=7, max_concurrent_epochs=1, memory_limit="200kB"))
    assert dealing.buckets[0] == 40  # A bucket holds 5 of the 200 batches, at 32 bytes a row.


def test_files_are_decoded_once_and_a_large_row_group_in_parts(make, monkeypatch):
    reads, sizes, read = Counter(), [], RowGroup.read_stored

    def watched(self, *arguments):
        reads[self.where, self.index] += 1
        for piece in read(self, *arguments):
            sizes.append(len(piece["key"]))
            yield piece

    monkeypatch.setattr(RowGroup, "read_stored", watched)
    loader = make(memory_limit="19kB", batch_size=90)
    for _ in range(2):
        assert sorted(data.columns(loader)["key"]) == list(range(20_000))
    assert list(reads.values()) == [1] * 8
    assert 8 * max(sizes) < 19_000


def test_rows_wait_in_memory_unless_a_folder_or_a_tight_limit_is_given(tmp_path, spill):
    source = data.keys(tmp_path / "data", 20_000)
    for settings, on_disk in (({}, False), ({"spill_dir": spill}, True), ({"memory_limit": "200kB"}, True)):
        with gs.Loader(source, 100, device="cpu", engine=gs.Buckets(**settings)) as loader:
            list(loader)
            assert (loader.stats()["bytes_spilled"] > 0) == on_disk
            assert on_disk or loader.stats()["bytes_held"] >= 2 * 160_000


def test_spill_files_are_private_and_go_with_close(make, spill):
    loader = make()
    batches = iter(loader)
    next(batches)
    files = open_files(spill)
    assert files
    assert all(stat.S_IMODE(file.stat().st_mode) == 0o600 for file in files)
    assert not list(spill.iterdir())
    loader.close()
    assert not open_files(spill)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gpu_shuffle")]


def test_nothing_is_left_after_kill_9(tmp_path, spill):
    script = (
        "import sys, gpu_shuffle as gs\n"
        "rows = gs.ShufflingDataset(sys.argv[1], 9, 1, 10, 0, device='cpu', engine=gs.Buckets(spill_dir=sys.argv[2]))\n"
        "next(iter(rows)); print('running', flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, data.keys(tmp_path / "data", 1000), spill]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"running\n"
        assert open_files(spill, process.pid)
        process.kill()
    assert not list(spill.iterdir())


@pytest.mark.parametrize("room", [50_000, 250_000], ids=["while loading", "while mapping"])
def test_a_full_disk_is_named_and_leaves_no_file(make, spill, monkeypatch, room):
    write, left = os.pwrite, [room]

    def filling(descriptor, buffer, offset):
        if left[0] <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        count = write(descriptor, buffer[: left[0]], offset)
        left[0] -= count
        return count

    monkeypatch.setattr(os, "pwrite", filling)
    loader = make(max_concurrent_epochs=1)
    with pytest.raises(OSError, match=f"No space left on device.*{spill}.*spill_dir"):
        list(loader)
    if room > 160_000:  # The decoded rows are whole, so the same loader can go on once there is room.
        left[0] = 10**9
        assert sorted(data.columns(loader)["key"]) == list(range(20_000))
        loader.close()
    assert not open_files(spill)


@pytest.mark.parametrize(
    ("change", "said"), [(Path.unlink, "removed"), (lambda path: path.write_bytes(b"x"), "changed")]
)
def test_a_file_that_changes_before_it_is_decoded_is_named(make, tmp_path, change, said):
    early, late = make(), make()
    expected = data.batches(early)
    change(tmp_path / "data" / "part-2.parquet")
    early.set_epoch(0)
    assert data.batches(early) == expected
    early.close()  # Or the other would share its table.
    with pytest.raises(OSError, match=rf"part-2\.parquet was {said}"):
        list(late)


def test_a_limit_too_small_says_what_would_do(make):
    with pytest.raises(ValueError, match=r"memory_limit of 1 kB is too small.* at least [\d,]+ bytes") as refusal:
        list(make(memory_limit=1000))
    needed = int(str(refusal.value).split("at least ")[1].split()[0].replace(",", ""))
    assert len(list(make(memory_limit=needed))) == 200


def test_bad_settings_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="spill_dir"):
        gs.Buckets(spill_dir=tmp_path / "file" / "below")
    for name in ("num_reducers", "max_concurrent_epochs"):
        with pytest.raises(ValueError, match=name):
            gs.Buckets(**{name: 0})
        with pytest.raises(ValueError, match=f"{name} is set both"):
            gs.ShufflingDataset(
                pa.table({"a": [1]}), 1, 1, 1, 0, device="cpu", engine=gs.Buckets(**{name: 3}), **{name: 4}
            )


@pytest.mark.slow
def test_open_files_stay_bounded_with_10_000_inputs_and_2_000_buckets(tmp_path, spill, dealing):
    (tmp_path / "data").mkdir()
    for i in range(10_000):
        pq.write_table(pa.table({"key": [2 * i, 2 * i + 1]}), tmp_path / "data" / f"{i}.parquet")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(open_files("")) + 40, limits[1]))
    try:
        with gs.Loader(
            tmp_path / "data", 10, device="cpu", engine=gs.Buckets(spill_dir=spill, num_reducers=2000)
        ) as loader:
            assert sorted(data.columns(loader)["key"]) == list(range(20_000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert dealing.buckets[0] == 2000


def test_large_batches_are_gathered_only_one_ahead(tmp_path, monkeypatch):
    gathered, gather = [], CpuBackend.gather
    monkeypatch.setattr(CpuBackend, "gather", lambda *arguments: gathered.append(1) or gather(*arguments))
    with gs.Loader(data.keys(tmp_path, 40_000), 4000, device="cpu", engine=gs.Buckets(memory_limit="1MB")) as loader:
        for taken, _ in enumerate(loader, 1):
            time.sleep(0.01)
            assert len(gathered) <= taken + 1
