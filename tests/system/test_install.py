"""The package as users get it: installed outside the checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_shuffle as gs

ROOT = Path(__file__).parents[2]
PUBLIC = (
    "Buckets ByLength Category Cluster Column Csv Custom Lanes Loader Padded Parquet Ragged Resident Sequential "
    "Shuffle ShufflingDataset Stack Stratified Text TorchShufflingDataset Weighted Windows launch split vocabulary"
)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def first_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def test_the_public_names():
    assert gs.__all__ == PUBLIC.split()
    assert all(getattr(gs, name).__doc__ for name in gs.__all__)


def test_importing_the_package_loads_no_heavy_library():
    script = "import sys, gpu_shuffle; print(*{'torch', 'numba', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert run(sys.executable, "-c", script).strip() == ""


def test_cached_kernels_load_without_numbas_compiler():
    script = (
        "import sys, pyarrow, gpu_shuffle as gs; list(gs.Loader(pyarrow.table({'x': [1, 2]}), 1, device='cpu'))\n"
        "print('numba.np.linalg' in sys.modules)"
    )
    assert [run(sys.executable, "-c", script).strip() for _ in range(2)][-1] == "False"


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_runs_the_first_example_of_the_readme(tmp_path, route):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    requirement = f"git+{ROOT.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # By way of the source archive.
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    # The dependencies are borrowed. A folder added like this has its own .pth files ignored.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shown = run(python, "-c", f"{first_example()}\nprint(gs.__file__)", cwd=tmp_path)
    assert shown.splitlines()[-1].startswith(str(packages))
    assert (packages / "gpu_shuffle/py.typed").exists()
    assert list(packages.glob("gpu_shuffle/backends/cuda/**/*.cu"))
    assert list(packages.glob("gpu_shuffle/backends/cpu/__pycache__/*.nbi")), "Kernels are kept on disk."
    assert "cpu" in run(tmp_path / "env/bin/gpu-shuffle", "doctor", cwd=tmp_path).lower()


@pytest.mark.slow
def test_kernels_compile_where_nothing_can_be_written(tmp_path):
    # Files stand where the cache folders would go, because permissions do not stop root.
    copy = shutil.copytree(ROOT / "gpu_shuffle", tmp_path / "gpu_shuffle", ignore=shutil.ignore_patterns("__pycache__"))
    for package in copy.rglob("__init__.py"):
        (package.parent / "__pycache__").touch()
    (tmp_path / "home").touch()
    env = {**os.environ, "HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    env.pop("NUMBA_CACHE_DIR", None)
    shown = run(sys.executable, "-c", f"{first_example()}\nprint(gs.__file__)", cwd=tmp_path, env=env)
    assert shown.splitlines()[-1].startswith(str(copy))
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.slow
def test_the_demo_learns():
    shown = run(sys.executable, ROOT / "examples/flights.py")
    constant, *losses = map(float, re.findall(r"held-out loss ([\d.]+)", shown))
    assert losses[-1] < 0.9 * constant
    assert "Back end: " in shown
