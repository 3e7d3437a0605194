"""The shipped kernels through NVIDIA's real compiler, which needs no GPU."""

import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from typing import NamedTuple

from cuda.bindings import nvrtc

from gpu_shuffle.backends.cuda import generated, jit
from gpu_shuffle.columns.batches import BatchColumns
from gpu_shuffle.columns.encoder import specs_of
from gpu_shuffle.sources.opening import open_source

ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "sm_120")
ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")


class Usage(NamedTuple):
    registers: int
    local_bytes: int
    """Stack and spills."""


class Compiled(NamedTuple):
    ptx: str
    log: str
    cubin: bytes

    def instructions(self, kernel):
        """Its machine code, less the padding at its end."""
        program = shutil.which("nvdisasm") or next(
            file.locate() for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm"
        )
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            listing = subprocess.run([program, "--print-code", file.name], capture_output=True, text=True, check=True)
        code = listing.stdout.partition(f".text.{kernel}:")[2].partition(".section")[0]
        return [name for name in re.findall(r"\*/\s+(?:@!?\w+ )?([A-Z][\w.]*).*;", code) if name != "NOP"]

    @property
    def usage(self):
        pattern = r"properties for (\w+)\n(.*)\n.*Used (\d+) registers"
        return {
            name: Usage(int(registers), sum(map(int, re.findall(r"(\d+) bytes", local))))
            for name, local, registers in re.findall(pattern, self.log)
        }


def compile_kernels(architecture, source=None):
    options = [*jit.OPTIONS, *ADDED_BY_CUPY, f"--gpu-architecture={architecture}", "--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram((source or jit.source()).encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        assert cubin
        return Compiled(_text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program), log, bytes(cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def generated_for(source, columns=None):
    """The gather of a loader of `source` under `Shuffle`, for sm_90."""
    scan = open_source(source)
    layout = BatchColumns(specs_of(columns or scan.names), scan).rows.guess
    return compile_kernels("sm_90", jit.source(generated.gather_for(layout, computed=True).source))


def _text(get_size, get, program):
    text = bytearray(get_size(program)[1])
    get(program, text)
    return text.decode().rstrip("\0")
