"""Compiles CUDA source with NVRTC, which needs no GPU.

CuPy's own compile step needs a device, and forces denormals to zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardfuse.errors import CompileError

# No fused multiply-add: a product rounded in one pass and not in the next breaks x - max(x).
FLAGS = ("--std=c++17", "--fmad=false")


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    log: str


def install_advice() -> str:
    major = (torch.version.cuda or "13").split(".")[0]
    return f"install shardfuse with the 'cuda{major}' extra, which matches this build of torch"


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise CompileError(
            f"GPU kernels need CuPy, but: {error}\nTo mend it, {install_advice()}"
        ) from error
    return cupy


def nvrtc_version() -> tuple[int, int]:
    nvrtc = import_cupy().cuda.nvrtc
    try:
        major, minor = nvrtc.getVersion()
    except (RuntimeError, OSError) as error:
        raise CompileError(
            f"CuPy cannot load NVRTC: {error}\nTo mend it, {install_advice()}"
        ) from error
    return major, minor


def compile_cuda(text: str, architecture: str, flags: Sequence[str] = ()) -> Compiled:
    """`architecture` is such as sm_90."""
    version, nvrtc = nvrtc_version(), import_cupy().cuda.nvrtc
    if int(architecture.removeprefix("sm_")) not in nvrtc.getSupportedArchs():
        raise CompileError(
            f"NVRTC {version[0]}.{version[1]} cannot compile for {architecture}; use the 'cuda12' "
            "extra for GPUs before sm_75, or a newer NVRTC for a newer GPU"
        )
    program = nvrtc.createProgram(text, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}", *FLAGS, *flags])
        # CuPy takes the cubin for a string, and drops its last byte, a zero.
        cubin = nvrtc.getCUBIN(program) + b"\0"
        return Compiled(cubin, nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        raise CompileError(f"NVRTC failed:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
