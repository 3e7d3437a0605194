"""Loaders that are dropped, closed, interrupted and collected at random moments leave nothing behind."""

import gc
import importlib.util
import threading
import time

import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.fragments import Fragment
from tests.support import data, processes


def test_the_collector_may_run_on_the_loaders_own_decode_thread(tmp_path, engine, monkeypatch):
    dropped, collected, earlier = threading.Event(), threading.Event(), set(threading.enumerate())

    def read(fragment, *arguments, read=Fragment.read):
        if threading.current_thread().name == "gpu_shuffle-decode":
            dropped.wait()
            gc.collect()
            collected.set()
        yield from read(fragment, *arguments)

    monkeypatch.setattr(Fragment, "read", read)
    monkeypatch.setattr("gpu_shuffle.common.host.cores", lambda *_: 1)
    gc.disable()
    try:
        loader = gs.Loader(data.keys(tmp_path, 100, files=4), 10, device="cpu", engine=engine)
        loader.cycle = loader
        loader.start()
        del loader
        dropped.set()
        assert collected.wait(30)
    finally:
        gc.enable()
    deadline = time.monotonic() + 30
    while [thread for thread in set(threading.enumerate()) - earlier if "gpu_shuffle" in thread.name]:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.timeout(processes.PATIENCE)
@pytest.mark.parametrize("engine_name", ["Resident", "Buckets", "Cluster"])
def test_nothing_is_left_however_and_whenever_loaders_end(tmp_path, engine_name):
    if engine_name == "Cluster" and not importlib.util.find_spec("distributed"):
        pytest.skip("needs Dask")
    arguments = [*processes.job("random_endings"), engine_name, 0, 30 if engine_name == "Cluster" else 150]
    with processes.python(arguments, tmp_path) as process:
        assert processes.finish(process) == "nothing is left\n"
