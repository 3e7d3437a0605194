"""The kernels under NVRTC, and under the host's sanitizers."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_shuffle.backends.cuda import generated, jit
from gpu_shuffle.cli import workloads
from gpu_shuffle.rows.layout import Slot, layout_of
from tests.simulation import kernels

pytest.importorskip("cuda.bindings")
nvrtc = importlib.import_module("tests.simulation.nvrtc")

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
def test_every_kernel_compiles_cleanly_into_few_registers_and_no_local_memory(architecture):
    compiled = nvrtc.compile_kernels(architecture)
    assert "warning" not in compiled.log
    assert compiled.usage.keys() == kernels.signatures(jit.source()).keys()
    assert {name: usage.local_bytes for name, usage in compiled.usage.items() if usage.local_bytes} == {}
    assert max(usage.registers for usage in compiled.usage.values()) <= 64
    # Division borrows a float reciprocal; no value is ever loaded, stored or converted between float types.
    assert not re.search(r"\b(ld|st)\.\S*f(16|32|64)\b|\bcvt\.\S*f\d\d\.f\d\d", compiled.ptx)


def generated_for(workload, folder):
    return nvrtc.generated_for(workloads.generate(workload, folder, rows=2000, files=1)[0])


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
def test_a_generated_gather_of_the_largest_size_spills_nothing(architecture):
    count = generated._MAX_STATEMENTS - 8
    layout = layout_of((Slot("int64"),) * count + (Slot("int64", (99,), (99,)),), ((5, 2**40),) * (count + 1))
    compiled = nvrtc.compile_kernels(architecture, jit.source(generated.gather_for(layout, computed=True).source))
    assert ("warning" in compiled.log, compiled.usage["gather_rows"].local_bytes) == (False, 0)


def test_the_tabular_gather_is_short_and_loads_each_word_once(tmp_path):
    code = generated_for("tabular", tmp_path).instructions("gather_rows")
    assert 100 < len(code) <= 350
    assert sum(name.startswith("LDG") for name in code) == 5
    assert sum(name.startswith("STG") for name in code) == 21


def test_wide_rows_are_stored_16_bytes_at_a_time_with_no_division(tmp_path):
    compiled = generated_for("embeddings", tmp_path)
    stores = [name for name in compiled.instructions("gather_rows") if name.startswith("STG")]
    assert stores == ["STG.E.64"] + ["STG.E.128"] * 6
    assert not re.search(r"\b(div|rem)\.", compiled.ptx)


def test_local_memory_would_be_noticed():
    spilling = "KERNEL spill(i64* to) { i64 own[64]; for (i64 i = 0; i < 64; i++) own[to[i]] = i; *to = own[to[1]]; }"
    assert nvrtc.compile_kernels("sm_90", jit.source() + spilling).usage["spill"].local_bytes >= 512


def test_every_scalar_parameter_and_every_counter_has_64_bits():
    parameters = [one for own in kernels.signatures(jit.source()).values() for one in own]
    assert {one.type for one in parameters if not one.pointer} == {"i64", "u64"}
    assert set(re.findall(r"for \((\w+) \w+ =", jit.source())) == {"i64"}


def sanitized(*arguments):
    asked = subprocess.run(["g++", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True)
    cxx = subprocess.run(["g++", "-print-file-name=libstdc++.so"], capture_output=True, text=True, check=True)
    environment = os.environ | {
        "SIMULATION_SANITIZED": "1",
        "LD_PRELOAD": f"{asked.stdout.strip()} {cxx.stdout.strip()}",  # The second lets it see C++ exceptions.
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_kernel_tests_pass_under_address_and_undefined_behaviour_sanitizers():
    options = "-q", "-s", "-p", "no:cacheprovider", "--timeout=600", "-k", "simulated"
    result = sanitized("-m", "pytest", *options, "tests/backends/cuda/test_kernels.py")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_the_sanitizers_catch_a_read_past_the_end():
    program = """
from gpu_shuffle.backends.cuda.backend import CudaBackend
from tests import simulation
simulation.install(torch=False)
backend = CudaBackend(0)
with backend.background():
    backend.take_rows(backend.empty((1000, 2), "uint64"), backend.runs(1000, 1, 0, 1))
"""
    result = sanitized("-c", program)
    assert result.returncode != 0
    assert "heap-buffer-overflow" in result.stderr
