"""A kernel that is built for the CPU and loaded."""

import ctypes
import itertools
import re
import sys
import threading
from functools import cache

from tests.emulator import abi
from tests.emulator.arguments import pack_arguments
from tests.emulator.buffers import buffers_behind
from tests.emulator.build import KERNEL_FILE, build_kernel, find_entry, run_tool, runtime_path
from tests.emulator.limits import DEFAULT_SHARED_BYTES, checked_shape, most_shared_bytes
from tests.emulator.records import Finding, Launch, Traffic

_one_launch_at_a_time = threading.Lock()


class EmulatedKernel:
    """Has the interface of cupy.RawKernel, and adds each launch to its emulator's list."""

    def __init__(self, source, emulator):
        self._emulator = emulator
        self._library = _library(source)
        self._dynamic_limit = DEFAULT_SHARED_BYTES - self.shared_size_bytes
        if self._dynamic_limit < 0:
            raise Finding("invalid launch", "static shared memory is over 48 KB")

    @property
    def name(self):
        return self._library.entry

    @property
    def shared_size_bytes(self):
        return sum(size for _, size in self._library.shared_arrays)

    @property
    def max_dynamic_shared_size_bytes(self):
        return self._dynamic_limit

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size):
        gpu = self._emulator.gpu
        if not 0 <= size <= most_shared_bytes(gpu) - self.shared_size_bytes:
            raise Finding(
                "invalid launch", f"{gpu.architecture} lacks {size} bytes of shared memory"
            )
        self._dynamic_limit = size

    def __call__(self, grid, block, args, *, shared_mem=0, stream=None):
        self.launch(grid, block, self.pack(args), shared_mem or 0, stream.ptr if stream else 0)

    def pack(self, arguments):
        return pack_arguments(arguments, self._library.parameters)

    def checked_shape(self, grid, block):
        return checked_shape(grid, block, self._library.launch_bound)

    def launch(self, grid, block, packed, shared_bytes, stream):
        """`packed` has the bytes of each argument."""
        grid, block = self.checked_shape(grid, block)
        if not 0 <= shared_bytes <= self._dynamic_limit:
            raise Finding(
                "invalid launch",
                f"{shared_bytes} bytes of dynamic shared memory, but "
                f"max_dynamic_shared_size_bytes is {self._dynamic_limit}",
            )
        library = self._library
        pointers = [
            int.from_bytes(argument, sys.byteorder, signed=True)
            for argument, (_, kind) in zip(packed, library.parameters, strict=True)
            if kind == "p"
        ]
        traffic, printed = library.run(
            grid, block, packed, buffers_behind(pointers), shared_bytes, self._emulator.step_limit
        )
        shape, widths = (grid, block, shared_bytes), tuple(map(len, packed))
        self._emulator.launches.append(
            Launch(self.name, library.source, *shape, stream, traffic, printed, widths)
        )


class _Library:
    def __init__(self, source):
        self.source = source
        self.entry, _ = find_entry(source)
        self._path = build_kernel(source)
        self._loaded = loaded = ctypes.CDLL(str(self._path))
        loaded.emulator_anchor_address.restype = ctypes.c_size_t
        self._entry_address = ctypes.cast(loaded.emulator_entry, ctypes.c_void_p).value
        self.launch_bound = ctypes.c_int.in_dll(loaded, "emulator_max_threads").value
        listed = ctypes.POINTER(abi.Parameter).in_dll(loaded, "emulator_parameters")
        self.parameters = [
            (parameter.bytes, parameter.kind.decode())
            for parameter in itertools.takewhile(lambda parameter: parameter.bytes, listed)
        ]
        symbols = _symbols(self._path)
        self._load_address = self._entry_address - symbols["FUNC"]["emulator_entry"][0]
        anchor, _ = symbols["TLS"].pop("emulator_anchor")
        self.shared_arrays = [(offset - anchor, size) for offset, size in symbols["TLS"].values()]

    def run(self, grid, block, packed, buffers, shared_bytes, step_limit):
        anchor = self._loaded.emulator_anchor_address()  # each Python thread has its own
        shared = [(anchor + offset, size) for offset, size in self.shared_arrays]
        values = [ctypes.create_string_buffer(argument, len(argument) + 16) for argument in packed]
        arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        spans, report = (abi.Span * len(buffers))(*buffers), abi.Report()
        request = abi.Request(
            *(self._entry_address, arguments, grid, block, spans, len(spans)),
            *((abi.Span * len(shared))(*shared), len(shared), shared_bytes, step_limit),
        )
        runtime = _runtime()
        with _one_launch_at_a_time:
            runtime.emulator_launch(ctypes.byref(request), ctypes.byref(report))
            last_block = tuple(abi.Dim3.in_dll(runtime, "blockIdx"))
        if report.kind:
            lines = [
                report.detail.decode(errors="replace").rstrip(),
                f"in block {last_block} of {self.entry}<<<{grid}, {block}, {shared_bytes}>>>",
                *self._source_lines(report.site),
            ]
            raise Finding(report.kind.decode(), "\n  ".join(lines))
        traffic = (Traffic(s.base, s.bytes, _by_width(s.reads), _by_width(s.writes)) for s in spans)
        return tuple(traffic), report.printed.decode(errors="replace")

    def _source_lines(self, return_address):
        """The line of a call, and those that it was inlined into."""
        call = hex(return_address - 1 - self._load_address)
        places = run_tool("addr2line", "--inlines", "-e", self._path, call)
        lines = dict(enumerate(self.source.split("\n"), start=1))
        numbers = map(int, re.findall(rf"{KERNEL_FILE}:(\d+)", places))
        return [f"line {number}: {lines[number].strip()}" for number in numbers if number in lines]


_library = cache(_Library)


@cache
def _runtime():
    return ctypes.CDLL(str(runtime_path()))


def _symbols(path):
    """The offset and size of each function and thread-local variable that a library defines."""
    symbols = {"FUNC": {}, "TLS": {}}
    for line in run_tool("readelf", "--syms", "--wide", path).splitlines():
        match line.split():
            case [_, offset, size, "FUNC" | "TLS" as kind, *_, name] if size != "0":
                symbols[kind][name] = int(offset, 16), int(size, 0)
    return symbols


def _by_width(counts):
    return {width: count for width, count in zip(abi.WIDTHS, counts, strict=True) if count}
