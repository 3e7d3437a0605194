"""Programs that end with a loader at work. The arguments are the engine and the way to end."""

import gc
import signal
import sys
import threading
import time
from pathlib import Path

import gpu_shuffle as gs
from gpu_shuffle.sources.fragments import Fragment
from tests.support import data

gc.disable()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have started the tests with it ignored.
engine, ending = getattr(gs, sys.argv[1]), sys.argv[2]
source = data.keys(Path("keys"), 10_000, row_group_size=2 if ending.endswith("mid-load") else 1000)
reading = threading.Event()


def slow_read(part, *arguments, read=Fragment.read):
    """Reading all the parts would take longer than the test waits."""
    reading.set()
    time.sleep(2)
    yield from read(part, *arguments)


def announce():
    reading.wait()
    print("waiting", flush=True)


if ending.endswith("mid-load"):
    Fragment.read = slow_read
loader = gs.Loader(source, 1, engine=engine())

if ending == "exit in mid-load":
    loader.start()
    reading.wait()
elif ending == "exit in mid-epoch":
    running = iter(loader)
    next(running)
else:
    try:
        with loader:
            threading.Thread(target=announce).start()
            while True:
                for _ in loader:
                    reading.set()
    except KeyboardInterrupt:
        print("threads left:", [thread.name for thread in threading.enumerate() if "gpu_shuffle" in thread.name])
