"""The product's own CudaBackend, through real NVRTC and CuPy, onto the emulator.

The cubin is loaded but not run: it only says which source the emulator is to run.

A test that takes its emulator from `new_emulator()` runs here too, if `pytest_under_driver` is
given its name or its marker.
"""

import ctypes
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

from shardfuse.runtime.cuda.backend import CudaBackend
from shardfuse.runtime.cuda.nvrtc import compile_cuda, import_cupy
from tests.emulator.build import find_entry
from tests.emulator.emulator import CPU, Emulator
from tests.emulator.kernel import EmulatedKernel
from tests.emulator.libcuda import install_libcuda

_SUCCESS, _INVALID_VALUE = 0, 1
_ATTRIBUTES = {1: "shared_size_bytes", 8: "max_dynamic_shared_size_bytes"}

_exports = {}
_sources = {}  # by cubin
_owners = {}  # each StandInDriver, by the folder of its cubins
_handles = {}  # modules and functions
_call = threading.local()  # what passes between CuPy's caller and the driver, around CuPy


def pytest_under_driver(*arguments, timeout=550):
    """Runs pytest in a process with the driver installed. Fails unless tests ran and passed."""
    command = [sys.executable, "-m", "tests.emulator", "-q", "-p", "no:cacheprovider", *arguments]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_emulator(*arguments, **options):
    """A StandInDriver under `pytest_under_driver`, and elsewhere an Emulator."""
    return (StandInDriver if is_installed() else Emulator)(*arguments, **options)


class StandInDriver(Emulator):
    def load(self, source):
        path = Path(self._cubins.name, f"{uuid.uuid4()}.cubin")
        path.write_bytes(compile_cuda(source, self.gpu.architecture).cubin)
        entry, _ = find_entry(source)
        return import_cupy().RawModule(path=str(path)).get_function(entry)

    def _make_backend(self):
        assert is_installed(), "a StandInDriver works only under pytest_under_driver"
        # An empty cache, so that every cubin is seen to come from its source.
        self._cubins = tempfile.TemporaryDirectory()
        folder = Path(self._cubins.name)
        _owners[folder] = self
        return CudaBackend(CPU, self.gpu, lambda: self.current_stream.ptr, folder)


def install():
    install_libcuda(_exports)
    cupy = import_cupy()
    _watch_compiles(cupy.cuda.nvrtc)
    _watch_calls(cupy)


def is_installed():
    return hasattr(getattr(sys.modules.get("cupy"), "RawModule", None), "is_watched")


def _watch_compiles(nvrtc):
    create_program, get_cubin, texts = nvrtc.createProgram, nvrtc.getCUBIN, {}

    def create_and_note(text, *rest):
        program = create_program(text, *rest)
        texts[program] = text
        return program

    def get_and_note(program):
        cubin = get_cubin(program)
        _sources[cubin.rstrip(b"\0")] = texts[program]
        return cubin

    nvrtc.createProgram, nvrtc.getCUBIN = create_and_note, get_and_note


def _watch_calls(cupy):
    class WatchedModule(cupy.RawModule):
        is_watched = True

        def __init__(self, **options):
            with _raising_findings():
                super().__init__(**options)

        def get_function(self, name):
            with _raising_findings():
                function = super().get_function(name)
            return _WatchedKernel(function, _handles[function.kernel.ptr])

    cupy.RawModule = WatchedModule


class _WatchedKernel:
    """A driver is not told how many arguments there are or how wide, so that is checked here."""

    def __init__(self, real, emulated):
        vars(self).update(_real=real, _emulated=emulated)

    def __call__(self, grid, block, args, **options):
        self._emulated.checked_shape(grid, block)  # CuPy would quietly change a bad one
        _call.expected = self._emulated.pack(args)
        with _raising_findings():
            self._real(grid, block, args, **options)

    def __getattr__(self, name):
        with _raising_findings():
            return getattr(self._real, name)

    def __setattr__(self, name, value):
        with _raising_findings():
            setattr(self._real, name, value)


@contextmanager
def _raising_findings():
    """An exception crosses CuPy as an error code, and is raised again here."""
    try:
        yield
    except RuntimeError as error:
        if cause := vars(_call).pop("failure", None):
            raise cause from error
        raise


def _export(name, *parameter_types):
    def register(function):
        def call(*arguments):
            try:
                function(*arguments)
            except BaseException as failure:
                _call.failure = failure
                return _INVALID_VALUE
            return _SUCCESS

        _exports[name] = CFUNCTYPE(c_int, *parameter_types)(call)
        return function

    return register


def _new_handle(target):
    _handles[id(target)] = target
    return id(target)


@_export("cuModuleLoad", POINTER(c_size_t), c_char_p)
def _load_module(module, name):
    path = Path(name.decode())
    (owner,) = (_owners[folder] for folder in path.parents if folder in _owners)
    module[0] = _new_handle((_sources[path.read_bytes().rstrip(b"\0")], owner))


@_export("cuModuleUnload", c_size_t)
def _unload_module(module):
    del _handles[module]


@_export("cuModuleGetFunction", POINTER(c_size_t), c_size_t, c_char_p)
def _get_function(function, module, name):
    kernel = EmulatedKernel(*_handles[module])
    assert kernel.name == name.decode(), f"the module has {kernel.name}, and no {name.decode()}"
    function[0] = _new_handle(kernel)


@_export("cuFuncGetAttribute", POINTER(c_int), c_int, c_size_t)
def _get_attribute(value, attribute, function):
    value[0] = getattr(_handles[function], _ATTRIBUTES[attribute])


@_export("cuFuncSetAttribute", c_size_t, c_int, c_int)
def _set_attribute(function, attribute, value):
    setattr(_handles[function], _ATTRIBUTES[attribute], value)


@_export("cuLaunchKernel", c_size_t, *[c_uint] * 7, c_size_t, POINTER(c_void_p), c_void_p)
def _launch(function, *rest):
    *shape, shared_bytes, stream, arguments, _extra = rest
    expected = vars(_call).pop("expected")
    packed = [ctypes.string_at(arguments[n], len(value)) for n, value in enumerate(expected)]
    assert packed == expected, "CuPy packed the arguments otherwise than arguments.py does"
    _handles[function].launch(tuple(shape[:3]), tuple(shape[3:]), packed, shared_bytes, stream)


@_export("cuGetErrorName", c_int, POINTER(c_char_p))
@_export("cuGetErrorString", c_int, POINTER(c_char_p))
def _describe_error(_code, text):
    text[0] = b"CUDA_ERROR_INVALID_VALUE"
