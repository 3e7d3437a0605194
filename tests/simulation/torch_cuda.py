"""The little of `torch.cuda` that a loader touches, for any build of torch."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.simulation.machine import machine

_thread = threading.local()
_Generator = torch.Generator


class Stream:
    def __init__(self, pointer=None):
        self.cuda_stream = machine.queue().pointer if pointer is None else pointer

    def wait_stream(self, stream):
        machine.order_after(machine.queue(self.cuda_stream), machine.snapshot(machine.queue(stream.cuda_stream)))


def current_stream(device=None):
    return getattr(_thread, "stream", Stream(0))


@contextmanager
def stream(chosen):
    previous, _thread.stream = current_stream(), chosen
    try:
        yield
    finally:
        _thread.stream = previous


class _GeneratorType(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)

    def __call__(cls, device="cpu"):
        return _Generator("cpu")  # Where the simulation's tensors are.


@contextmanager
def patched():
    replaced = {
        "Stream": Stream,
        "current_stream": current_stream,
        "device_count": lambda: machine.gpus,
        "set_device": lambda device: machine.select(device if isinstance(device, int) else torch.device(device).index),
        "stream": stream,
        "synchronize": lambda device=None: machine.wait_for_gpu(machine.gpu()),
    }
    with patch.multiple(torch.cuda, **replaced), patch.object(torch, "Generator", _GeneratorType("Generator", (), {})):
        yield
