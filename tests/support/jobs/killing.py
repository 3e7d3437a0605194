"""A rank is killed at each write in turn, while another waits on it. Prints how many moments were tried."""

import itertools
import os
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

import gpu_shuffle as gs
from gpu_shuffle.engines.buckets.budget import Budget
from gpu_shuffle.sharing.board import Board
from gpu_shuffle.sharing.raw_files import Extent, RawFile
from tests.support import data

COLUMNS = {"key": "key", "small": "small", "word": "word", "tokens": gs.Ragged("tokens")}
SETTINGS = {
    "shared": {"engine": gs.Shared()},
    "cache": {"engine": gs.Shared(), "cache_dir": "cache"},
    "buckets": {"engine": gs.Buckets(spill_dir="spill", num_reducers=2, max_concurrent_epochs=1)},
}


def batches(rank, **settings):
    with gs.Loader("data", 20, columns=COLUMNS, rank=rank, world_size=2, device="cpu", **settings) as loader:
        return data.exact(list(loader))


def forked(work):
    if not (process := os.fork()):
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return process


def freeze_at(moment, settings):
    events = itertools.count()

    def counted(function):
        def call(*arguments):
            if next(events) == moment:
                os.kill(os.getpid(), signal.SIGSTOP)
            return function(*arguments)

        return call

    Board._write, RawFile.write, Extent.discard = map(counted, (Board._write, RawFile.write, Extent.discard))
    batches(0, **settings)


def survive(expected, settings):
    assert batches(1, **settings) == expected


def main(settings, statistics):
    data.write(Path("data"), data.mixed_table(120), files=3, write_statistics=statistics)
    Budget.mapper_rows = lambda *_, **__: 40  # Several tasks for a map pass.
    expected = batches(1, engine=gs.Resident())
    survive(expected, settings)
    for moment in range(1000):
        shutil.rmtree("cache", ignore_errors=True)
        victim = forked(lambda moment=moment: freeze_at(moment, settings))
        if not os.WIFSTOPPED(status := os.waitpid(victim, os.WUNTRACED)[1]):
            assert status == 0
            return moment
        survivor = forked(lambda: survive(expected, settings))
        time.sleep(0.1)
        os.kill(victim, signal.SIGKILL)
        os.waitpid(victim, 0)
        assert os.waitpid(survivor, 0)[1] == 0, f"after a kill at write {moment}"
        assert not [*Path().glob("spill/*"), *Path().glob("cache/*.draft")]
    raise AssertionError("The build never ends.")


if __name__ == "__main__":
    print(main(SETTINGS[sys.argv[1]], sys.argv[2] == "True"))
