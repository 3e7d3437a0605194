"""However a loader ends, it leaves nothing behind, and does not need the garbage collector for that."""

import gc
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.fragments import Fragment
from tests.support import data
from tests.support.ranks import Uneven


@pytest.fixture(autouse=True)
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def new_threads():
    earlier = set(threading.enumerate())
    return lambda: [
        thread for thread in threading.enumerate() if thread not in earlier and "gpu_shuffle" in thread.name
    ]


@pytest.fixture
def source(tmp_path):
    return data.keys(tmp_path, 20_000, files=2, row_group_size=100)


@pytest.fixture
def stalled_reads(monkeypatch):
    """Reads wait for `go`, and are counted."""

    class Reads:
        begun, go, count = threading.Event(), threading.Event(), 0

    def read(part, *arguments, read=Fragment.read):
        Reads.count += 1
        Reads.begun.set()
        Reads.go.wait()
        yield from read(part, *arguments)

    monkeypatch.setattr(Fragment, "read", read)
    yield Reads
    Reads.go.set()


def test_dropping_a_loader_in_mid_epoch_frees_it(source, device, engine, new_threads):
    loader = gs.Loader(source, 1, order=Uneven(), device=device, engine=engine)
    for _ in loader:
        break
    held = [weakref.ref(item) for item in (loader, loader._runtime.start(), loader._planner.plan(0))]
    del loader
    assert [item() for item in held] == [None] * 3
    assert new_threads() == []


def test_an_iterator_keeps_its_loader_alive(source, device, engine, new_threads):
    running = iter(gs.Loader(source, 5000, device=device, engine=engine))
    assert len(list(running)) == 4
    del running
    assert new_threads() == []


def test_many_breaks_leave_no_more_threads_than_one(source, device, engine, new_threads):
    with gs.Loader(source, 50, device=device, engine=engine) as loader:
        abandoned = [iter(loader) for _ in range(8)]
        for running in abandoned:
            next(running)
        assert len(list(loader)) == 400
        kept_between_passes = 4 if isinstance(engine, gs.Buckets) else 0
        assert len([thread for thread in new_threads() if "gather" in thread.name]) <= kept_between_passes
    assert new_threads() == []


def test_a_caller_that_stops_at_len_leaves_no_gather_thread(source, new_threads):
    with gs.Loader(source, 2, device="cpu", engine=gs.Resident()) as loader:
        running = iter(loader)
        list(islice(running, len(loader) - 1))
        assert [thread for thread in new_threads() if "gather" in thread.name]
        next(running)
        assert [thread for thread in new_threads() if "gather" in thread.name] == []


def test_a_closed_loader_refuses_batches_but_keeps_its_state(source, device, engine, new_threads):
    loader = gs.Loader(source, 100, device=device, engine=engine)
    running = iter(loader)
    keys = (batch := next(running))["key"].tolist()
    loader.close()
    loader.close()
    assert (new_threads(), loader.stats()["bytes_held"]) == ([], 0)
    assert (batch["key"].tolist(), loader.state_dict()["position"]) == (keys, 100)
    with pytest.raises(RuntimeError, match="the loader was closed"):
        next(running)
    for use in (loader.start, lambda: list(loader)):
        with pytest.raises(RuntimeError, match="The loader is closed"):
            use()


def test_closing_in_mid_load_stops_the_reads_and_wakes_the_reader(source, engine, new_threads, stalled_reads):
    loader = gs.Loader(source, 100, device="cpu", engine=engine)
    with ThreadPoolExecutor(1) as reader:
        waiting = reader.submit(list, loader)
        stalled_reads.begun.wait()
        timer = threading.Timer(0.5, stalled_reads.go.set)
        timer.start()
        loader.close()
        with pytest.raises((CancelledError, RuntimeError), match="closed"):
            waiting.result()
    timer.join()
    assert stalled_reads.count < 100
    assert new_threads() == []


def test_a_background_failure_reaches_the_loop_and_can_be_retried(source, device, engine, new_threads):
    loader = gs.Loader(source, 5000, device=device, engine=engine)
    file, away = source / "part-1.parquet", source / "_away"
    file.rename(away)
    running = iter(loader)
    with pytest.raises(OSError, match=r"part-1\.parquet"):
        next(running)
    assert (new_threads(), loader.stats()["bytes_held"]) == ([], 0)
    with pytest.raises(RuntimeError, match="cannot go on"):
        next(running)
    away.rename(file)
    assert loader.epoch == 0
    assert sorted(data.columns(loader)["key"]) == list(range(20_000))
    dropped = weakref.ref(loader)
    del loader, running
    gc.collect()  # An exception and its frames are a cycle.
    assert dropped() is None


def test_a_failure_in_mid_epoch_leaves_a_state_to_go_on_from(source, engine, monkeypatch):
    from gpu_shuffle.backends.cpu.backend import CpuBackend

    with gs.Loader(source, 2, device="cpu", engine=engine) as loader:
        whole, seen, running = data.batches(loader), [], iter(loader)
        loader.set_epoch(0)
        with monkeypatch.context() as patch:
            patch.setattr(CpuBackend, "gather", fails_at(whole[-1][-1], CpuBackend.gather))
            with pytest.raises(MemoryError):
                seen.extend(batch["key"].tolist() for batch in running)
        loader.load_state_dict(loader.state_dict())
        assert 0 < len(seen) < len(whole)
        assert seen + data.batches(loader) == whole


def fails_at(key, gather):
    def failing(backend, layout, words, rows):
        slab = gather(backend, layout, words, rows)
        if key in layout.slot_views(slab, len(rows))[0]:
            raise MemoryError
        return slab

    return failing


@pytest.mark.slow
@pytest.mark.parametrize("many", ["loaders", "epochs"])
def test_memory_threads_and_files_stay_flat(tmp_path, device, engine, many):
    process = pytest.importorskip("psutil").Process()
    # 1 MB when packed, so a leak of the rows is 200 MB or more.
    source = data.write(tmp_path, {"wide": list(np.random.default_rng(0).random((1000, 128)))})

    def make():
        return gs.Loader(source, 250, device=device, engine=engine)

    def use(times):
        kept = make()
        for turn in range(times):
            assert list(islice(make() if many == "loaders" else kept, 1 + turn % 5))
        # Counted with the long-lived loader still open. Its engine may have an epoch or two in hand.
        return np.array([process.memory_info().rss, threading.active_count(), process.num_fds(), len(gc.get_objects())])

    use(10)
    before = use(10)
    growth = use(200 if many == "loaders" else 500) - before
    assert (growth < [50 << 20, 5, 10, 3000]).all(), growth
