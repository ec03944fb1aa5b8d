"""Builds C++ kernels with the system's compiler and calls them."""

import copy
import ctypes
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch

from shardfuse.codegen.cpu import CpuLaunch, schedule_cpu
from shardfuse.codegen.printing.printer import header_text
from shardfuse.errors import CompileError, InputError
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.ops.attrs import AttentionAttrs, Attrs, GroupedProductAttrs, ProductAttrs
from shardfuse.runtime.cpu import routines
from shardfuse.runtime.cpu.attention import attention_routine
from shardfuse.runtime.cpu.matrices import grouped_routine, product_routine
from shardfuse.runtime.cpu.memory import POOL, RESULTS, Pool, cpu_allocator
from shardfuse.runtime.kernels.disk_cache import cached_file
from shardfuse.runtime.kernels.errors import out_of_range
from shardfuse.runtime.kernels.kernel import Backend, Capture, Kernel, Launcher, Routine, Strided
from shardfuse.runtime.kernels.modules import Modules

# Contraction is off: a product that is rounded in one pass and not in the next breaks x - max(x).
FLAGS = (
    *("-std=c++17", "-O3", "-fopenmp-simd", "-fPIC", "-pipe", "-shared"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fno-exceptions"),
)
# Linking to the C++ library, which no kernel uses, takes a sixth of a small one's time.
_LIBRARIES = ("-nodefaultlibs", "-lm", "-lc", "-lgcc")
_TARGET_FLAGS = {
    "x86_64": ("-march=native", "-mprefer-vector-width=512"),
    "aarch64": ("-mcpu=native",),
}
_OUT_OF_RANGE, _OUT_OF_MEMORY = 1, 2
_INSTALL = "install g++ (apt install g++), or set CXX to a C++17 compiler with OpenMP"


class _Complex(ctypes.Structure):
    _fields_ = (("re", ctypes.c_double), ("im", ctypes.c_double))

    @classmethod
    def from_param(cls, number: complex) -> "_Complex":
        return cls(number.real, number.imag)


_SCALAR_TYPES: dict[DataType, Any] = {
    DataType.Int: ctypes.c_int64,
    DataType.Double: ctypes.c_double,
    DataType.ComplexDouble: _Complex,
}


class CpuBackend:
    device = torch.device("cpu")
    processors = 16  # fixed, so that a result does not depend on the machine
    capture: Capture | None = None
    pool: Pool = POOL

    def __init__(self, compiler: tuple[str, ...] | None, cache_dir: Path) -> None:
        self._compiler = compiler
        self._cache_dir = cache_dir
        self._modules = Modules(partial(self._build, _LIBRARIES), self._load)
        contracted = ("-ffp-contract=fast", *_LIBRARIES)
        self._routines = Modules(partial(self._build, contracted), self._load)

    def allocator(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        return cpu_allocator(shape, dtype, self.pool)

    def bind(self, kernels: Sequence[Kernel], sizes: Sizes) -> list[Launcher]:
        launches = [schedule_cpu(kernel.nest, sizes) for kernel in kernels]
        sources = [
            k.cpu_source(launch.variant) for k, launch in zip(kernels, launches, strict=True)
        ]
        bound = zip(kernels, launches, sources, self._modules.functions(sources), strict=True)
        return [
            _launcher(kernel, launch, evaluate_all(source.sizes, sizes), address)
            for kernel, launch, source, address in bound
        ]

    def routine(
        self, op: ops.Op, attrs: Attrs, operands: Sequence[Strided], results: Sequence[Strided]
    ) -> Routine | None:
        def load(name: str) -> int:
            return self._routines.functions([routines.source(name)])[0]

        if isinstance(attrs, AttentionAttrs):
            return attention_routine(op, attrs, operands, results, load, self.pool)
        if isinstance(attrs, GroupedProductAttrs):
            return grouped_routine(attrs, operands[0], results[0], load)
        if type(attrs) is ProductAttrs:
            return product_routine(op, attrs, operands, results[0], load, self.pool)
        return None

    @cached_property
    def _command(self) -> tuple[str, ...]:
        installed = filter(None, map(shutil.which, ("g++", "c++", "clang++")))
        if not (compiler := self._compiler or list(installed)[:1]):
            raise CompileError(f"CPU kernels need a C++ compiler, and none is on PATH; {_INSTALL}")
        return (*compiler, *FLAGS, *_TARGET_FLAGS.get(platform.machine(), ()))

    @cached_property
    def _target(self) -> str:
        """The predefined macros name the compiler's version and the processor's features."""
        return self._run("", "-dM", "-E")

    @cached_property
    def _threads(self) -> int:
        path = self._build(["-fopenmp"], header_text("threads.h"))
        return _address(_library(path), "shardfuse_threads")

    def _build(self, more: Sequence[str], text: str) -> Path:
        def build(path: Path) -> None:
            self._run(text, *more, "-o", str(path))

        ingredients = [text, self._target, *self._command, *more]
        return cached_file(self._cache_dir, ingredients, ".so", build)

    def _run(self, text: str, *arguments: str) -> str:
        command = [*self._command, "-x", "c++", "-", *arguments]
        try:
            done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        except OSError as error:
            raise CompileError(
                f"cannot run the compiler {command[0]}: {error}; {_INSTALL}"
            ) from error
        if done.returncode:
            raise CompileError(f"{shlex.join(command)} failed; {_INSTALL}\n{done.stderr[-4000:]}")
        return done.stdout

    def _load(self, path: Path, entry: str) -> int:
        ctypes.c_void_p.in_dll(library := _library(path), "shardfuse_deal").value = self._threads
        return _address(library, entry)


def _library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(
            f"cannot load a kernel: {error}; delete that file, or set SHARDFUSE_CACHE_DIR to a "
            "folder that programs may run from"
        ) from error


def _address(library: ctypes.CDLL, entry: str) -> int:
    address = ctypes.cast(library[entry], ctypes.c_void_p).value
    assert address is not None
    return address


@cache
def cpu_backend(compiler: tuple[str, ...] | None, cache_dir: Path) -> CpuBackend:
    return CpuBackend(compiler, cache_dir)


def for_results(backend: Backend) -> Backend:
    """The same, for a step whose buffers the caller gets."""
    if isinstance(backend, CpuBackend):
        backend = copy.copy(backend)
        backend.pool = RESULTS
    return backend


def _launcher(kernel: Kernel, launch: CpuLaunch, sizes: Sequence[int], address: int) -> Launcher:
    nest = kernel.nest
    scalars = (_SCALAR_TYPES[parameter.dtype] for parameter in nest.parameters)
    pointers = [ctypes.c_void_p] * len(nest.pointers)
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, *pointers, *scalars)
    function: Any = signature(address)
    packed = (ctypes.c_int64 * (len(sizes) + 2))(launch.tasks, launch.splits, *sizes)
    most = launch.max_threads

    def run(*arguments: float) -> None:
        if failure := function(packed, most == 1 or min(most, torch.get_num_threads()), *arguments):
            raise _error(kernel, failure)

    return run


def _error(kernel: Kernel, failure: int) -> Exception:
    if failure & _OUT_OF_MEMORY:
        return MemoryError(
            f"no memory for the scratch space of the kernel at {kernel.exprs[0].source}"
        )
    if failure & _OUT_OF_RANGE:
        indexed = (*ops.GATHERS, *ops.SCATTERS, ops.ONE_HOT)
        return out_of_range(expr for expr in kernel.exprs if expr.op in indexed)
    nest = kernel.nest
    return InputError(next(c.complaint for c in nest.checks if failure & nest.failure_bit(c)))
