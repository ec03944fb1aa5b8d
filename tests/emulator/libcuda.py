"""A stand-in for libcuda.so.1, whose functions are Python's, and CuPy's way onto it.

Installing it lasts for the rest of the process, and relies on the internals of CuPy 14.
"""

import atexit
import ctypes
import sys
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_int, c_void_p, py_object

from tests.emulator.build import build_library

_in_use = []  # ctypes frees a callback with its last reference


def install_libcuda(functions):
    """`functions` has a ctypes callback for each name that the library is to export."""
    assert "cupy" not in sys.modules, "the stand-in driver must be installed before CuPy's import"
    text = "\n".join(_forwarder(name, len(call.argtypes)) for name, call in functions.items())
    # Once a library of this name is loaded, dlopen looks for no other.
    library = ctypes.CDLL(str(build_library(text, "-Wl,-soname,libcuda.so.1")))
    for name, callback in functions.items():
        target = c_void_p.in_dll(library, f"{name}_target")
        target.value = _address(callback)
        # CuPy unloads its modules while Python shuts down, when a callback would crash.
        atexit.register(setattr, target, "value", None)
    _pretend_one_device()


def _forwarder(name, count):
    """Every argument is an integer or a pointer, so each takes one word."""
    parameters = ", ".join(f"long a{n}" for n in range(count))
    arguments = ", ".join(f"a{n}" for n in range(count))
    return (
        f"int (*{name}_target)({parameters});\n"
        f'extern "C" int {name}({parameters}) {{\n'
        f"  return {name}_target ? {name}_target({arguments}) : 0;\n}}"
    )


def _pretend_one_device():
    """CuPy links CUDA's runtime statically, so the calls to that are replaced one level up.

    Its modules take these C functions from capsules, as they are imported.
    """
    from cupy_backends.cuda.api import runtime

    replacements = {
        "_ensure_context": PYFUNCTYPE(py_object)(lambda: None),
        "getDevice": CFUNCTYPE(c_int, c_int)(lambda _: 0),
        "getDeviceCount": CFUNCTYPE(c_int, c_int)(lambda _: 1),
    }
    set_pointer = PYFUNCTYPE(c_int, py_object, c_void_p)(("PyCapsule_SetPointer", ctypes.pythonapi))
    for name, callback in replacements.items():
        set_pointer(runtime.__pyx_capi__[name], _address(callback))


def _address(callback):
    _in_use.append(callback)
    return ctypes.cast(callback, c_void_p).value
