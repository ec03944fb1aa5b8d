"""Packs arguments as CuPy does, and checks them against a kernel's parameters."""

import numpy as np

from tests.emulator.records import Finding

_PYTHON_TYPES = ((bool, np.bool_), (int, np.int64), (float, np.float64), (complex, np.complex128))
# For each kind of parameter in shim.h: its name, and the NumPy kinds that may be passed to it.
_KINDS = {
    "p": ("a pointer", "iu"),
    "i": ("an integer", "iub"),
    "f": ("a float", "f"),
    "s": ("a struct", "iubfcV"),
}


def pack_arguments(arguments, parameters):
    """Each argument's bytes. `parameters` has the size and kind of each parameter."""
    if len(arguments) != len(parameters):
        raise Finding("wrong argument count", f"{len(arguments)} for {len(parameters)} parameters")
    values = list(map(_as_numpy, arguments))
    for position, (value, (size, kind)) in enumerate(zip(values, parameters, strict=True)):
        name, accepted = _KINDS[kind]
        mismatch = f"argument {position} is {value.dtype}, for {name} of {size} bytes"
        if value.nbytes != size:
            raise Finding("wrong argument width", mismatch)
        if value.dtype.kind not in accepted:
            raise Finding("wrong argument type", mismatch)
    return [value.tobytes() for value in values]


def _as_numpy(argument):
    if argument is None:
        return np.uint64(0)
    if isinstance(argument, np.generic | np.ndarray) and argument.size == 1:
        return argument
    for python_type, numpy_type in _PYTHON_TYPES:
        if isinstance(argument, python_type):
            return numpy_type(argument)
    raise Finding("wrong argument type", f"CuPy cannot pass this {type(argument).__name__}")
