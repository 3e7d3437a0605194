"""Which device a loader gets, and which GPU."""

import sys
import threading
from types import SimpleNamespace

import pytest
import torch

import gpu_shuffle as gs
from gpu_shuffle.backends import choice
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.backends.cuda import libraries
from gpu_shuffle.backends.cuda.backend import why_no_decoder
from tests import simulation
from tests.support import data


@pytest.fixture
def packages(monkeypatch):
    """Name to version, or to the error of importing it. Others are as they are."""
    with simulation.installed(), monkeypatch.context() as patch:
        replaced, load = {}, libraries.load

        def fake(name):
            if isinstance(replaced.get(name), Exception):
                raise replaced[name]
            return SimpleNamespace(__version__=replaced[name]) if name in replaced else load(name)

        patch.setattr(libraries, "load", fake)
        yield replaced


def missing(name):
    return ModuleNotFoundError(f"No module named {name!r}", name=name)


@pytest.fixture
def gpu_file(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "_DEVICE_FILES", tmp_path / "nvidia[0-9]*")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    choice._warn_once.cache_clear()
    (tmp_path / "nvidiactl").touch()
    return tmp_path / "nvidia0"


def test_a_gpu_is_the_default_and_the_cpu_can_be_asked_for(machine):
    assert [Device.choose(d).name for d in (None, "cuda", torch.device("cuda", 0))] == ["cuda:0"] * 3
    assert [Device.choose(d).name for d in ("cpu", torch.device("cpu"))] == ["cpu"] * 2
    assert machine.contexts == set()


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", 0, "mps", "cuda:1"])
def test_a_device_that_is_not_there_is_refused(machine, device):
    with pytest.raises(ValueError, match=r"sees 1 GPU" if device == "cuda:1" else "device must be"):
        Device.choose(device)


@pytest.mark.parametrize(
    ("name", "state", "cause"),
    [
        ("cupy", missing("cupy"), "cupy is not installed"),
        ("cupy", ImportError("libcudart.so.13:\n cannot open"), r"cupy fails to import \(libcudart.so.13: cannot open"),
        ("cupy", "13.6.0", "cupy 13.6.0 is older than 14.0"),
        ("cudf", missing("cudf"), "cudf is not installed"),
        ("cudf", "26.08.00", "cudf 26.08.00 is older than 26.10"),
    ],
)
def test_cuda_never_falls_back_and_the_default_warns_once(packages, gpu_file, monkeypatch, name, state, cause):
    packages[name] = state
    with pytest.raises(RuntimeError, match=rf"{cause}.*pip install \"gpu-shuffle\[cu13\]\""):
        Device.choose("cuda", needs_cudf=True)
    assert Device.choose(None, needs_cudf=True) == Device("cpu", None, "no GPU was found")
    gpu_file.touch()
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert Device.choose(None, needs_cudf=True).reason == "no GPU was found"
    with pytest.warns(UserWarning, match=f"has a GPU, but {cause}") as caught:
        assert [Device.choose(None, needs_cudf=True).name for _ in range(2)] == ["cpu"] * 2
    assert len(caught) == 1


def test_tensors_need_a_cuda_build_of_torch_and_frames_need_cudf(packages, monkeypatch):
    packages["cudf"] = missing("cudf")
    assert Device.choose(None).name == "cuda:0"
    packages["cudf"] = "26.12.00"
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        assert Device.choose(None, needs_cudf=True).name == "cuda:0"
        with pytest.raises(RuntimeError, match="Install a CUDA build of torch"):
            Device.choose("cuda")
        patch.delitem(sys.modules, "torch")
        assert Device.choose("cuda").name == "cuda:0"


def test_packages_without_a_gpu(machine):
    machine.gpus = 0
    with pytest.raises(RuntimeError, match="CuPy finds no GPU"):
        Device.choose("cuda")


def test_the_decoder_can_be_turned_off_or_demanded(packages, monkeypatch):
    def answer(setting):
        monkeypatch.setenv("GPU_SHUFFLE_DECODER", setting)
        return why_no_decoder()

    packages["pylibcudf"] = "26.10.02"
    assert [answer(setting) for setting in ("", "cudf", "pyarrow")] == [None, None, "GPU_SHUFFLE_DECODER is pyarrow"]
    packages["pylibcudf"] = missing("pylibcudf")
    assert answer("") == "pylibcudf is not installed"
    with pytest.raises(RuntimeError, match="is cudf, but pylibcudf is not installed"):
        answer("cudf")
    with pytest.raises(ValueError, match=r"must be .* got 'arrow'"):
        answer("arrow")


@pytest.mark.parametrize(
    ("gpus", "local_rank", "selected", "device", "expected"),
    [
        (4, None, None, None, 0),
        (4, 3, None, None, 3),
        (4, 3, 0, "cuda", 0),
        (4, 3, 2, None, 2),
        (4, 3, 2, "cuda:1", 1),
        (4, None, None, "cuda:1", 1),
        (1, 3, None, None, 0),
    ],
)
def test_all_threads_work_on_the_ranks_gpu_and_touch_no_other(
    tmp_path, machine, engine, monkeypatch, gpus, local_rank, selected, device, expected
):
    machine.gpus = gpus
    if local_rank is not None:
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    with gs.Loader(data.keys(tmp_path, 60, files=3), 8, device=device, engine=engine) as loader:
        if selected is not None:
            torch.cuda.set_device(selected)  # After the constructor is soon enough.
        assert sorted(data.columns(loader)["key"]) == list(range(60))
        assert loader.device == torch.device("cuda", expected)
    assert machine.contexts == {expected, selected} - {None}
    assert libraries.selected_gpu() == selected


def test_the_last_gpu_can_be_asked_for_while_the_first_is_current(tmp_path, gpu, engine):
    simulation.machine.gpus = 2
    last = torch.device("cuda", libraries.gpu_count() - 1)
    torch.cuda.set_device(0)
    with gs.Loader(data.keys(tmp_path, 60, files=3), 8, device=last, engine=engine) as loader:
        keys = torch.cat([batch["key"] for batch in loader])
    simulated = libraries.version_of("cupy").endswith("simulated")
    assert keys.device == (torch.device("cpu") if simulated else last)
    assert (sorted(keys.tolist()), libraries.selected_gpu()) == (list(range(60)), 0)


def test_more_ranks_than_gpus(machine, monkeypatch):
    machine.gpus = 2
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="local rank is 2, but this process sees 2 GPUs"):
        Device.choose("cuda").open(4)


def test_selecting_another_gpu_after_the_start_is_an_error(tmp_path, machine):
    machine.gpus = 2
    with gs.Loader(data.keys(tmp_path, 20), 8) as loader:
        loader.start()
        torch.cuda.set_device(1)
        with pytest.raises(RuntimeError, match="started on cuda:0, but the program's current GPU is now cuda:1"):
            next(iter(loader))


def test_a_thread_that_selected_no_gpu_can_consume(tmp_path, machine):
    machine.gpus, keys = 2, []
    torch.cuda.set_device(1)
    with gs.Loader(data.keys(tmp_path, 20), 8) as loader:
        loader.start()
        consumer = threading.Thread(target=lambda: keys.extend(data.columns(loader)["key"]))
        consumer.start()
        consumer.join()
    assert (sorted(keys), machine.contexts) == (list(range(20)), {1})
