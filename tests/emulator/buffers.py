"""Finds the tensors behind pointer arguments, which reach a launch as bare addresses."""

import gc
import inspect
import threading

import torch

from shardfuse.ir.extent import evaluate
from tests.emulator.records import Finding

_launching = threading.local()


class OffsetTracking:
    """Wraps a backend, to say which tensor each pointer was offset from.

    The address alone cannot tell: under a cat's mask it may lie before its own buffer, and so
    inside another.
    """

    def __init__(self, backend):
        self.wrapped = backend

    def __getattr__(self, name):
        return getattr(self.wrapped, name)

    def bind(self, kernels, sizes):
        bound = zip(kernels, self.wrapped.bind(kernels, sizes), strict=True)
        return [_tracking(launcher, kernel.nest.pointers, sizes) for kernel, launcher in bound]


def _tracking(launcher, pointers, sizes):
    offsets = [evaluate(p.offset, sizes) * p.buffer.data_type.itemsize for p in pointers]

    def launch(*arguments):
        _launching.origins = [(at, at - by) for at, by in zip(arguments, offsets, strict=False)]
        try:
            launcher(*arguments)
        finally:
            _launching.origins = []

    return launch


def buffers_behind(pointers):
    """The base and size of each distinct storage. A null pointer, as of no elements, has none."""
    known = getattr(_launching, "origins", [])
    origins = (
        origin
        for pointer in pointers
        for origin in [origin for at, origin in known if at == pointer] or [pointer]
    )
    return list(dict.fromkeys(map(_storage_around, filter(None, origins))))


def _storage_around(address):
    for found in _live_objects():
        is_tensor = type(found) in (torch.Tensor, torch.nn.Parameter)
        if is_tensor and found.is_cpu and found.layout == torch.strided:
            storage = found.untyped_storage()
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return storage.data_ptr(), storage.nbytes()
    raise Finding("dangling pointer", f"no live tensor holds the address {address:#x}")


def _live_objects():
    """The callers' variables first: they nearly always have it, and the heap is slow to list."""
    frame = inspect.currentframe().f_back
    while frame := frame.f_back:
        yield from list(frame.f_locals.values())
    yield from gc.get_objects()
    gc.unfreeze()  # conftest.py has frozen what test modules made as they were imported
    yield from gc.get_objects()
