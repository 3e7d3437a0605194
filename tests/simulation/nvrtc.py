"""The shipped kernels through NVIDIA's real compiler, which needs no GPU."""

import re
from typing import NamedTuple

from cuda.bindings import nvrtc

from gpu_shuffle.backends.cuda import jit

ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "sm_120")
ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")


class Usage(NamedTuple):
    registers: int
    local_bytes: int
    """Stack and spills."""


class Compiled(NamedTuple):
    ptx: str
    log: str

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
        assert nvrtc.nvrtcGetCUBINSize(program)[1]
        return Compiled(_text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _text(get_size, get, program):
    text = bytearray(get_size(program)[1])
    get(program, text)
    return text.decode().rstrip("\0")
