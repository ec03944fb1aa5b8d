"""The product's CUDA backend, with the CPU as its device."""

from types import SimpleNamespace

import torch

from shardfuse.codegen.cuda.schedule import Gpu
from shardfuse.options import read_options
from shardfuse.runtime.cuda.backend import CudaBackend
from tests.emulator.buffers import OffsetTracking
from tests.emulator.build import build_kernel
from tests.emulator.kernel import EmulatedKernel

CPU = torch.device("cpu")


class Stream:
    """As much of CuPy's stream as a launch uses."""

    def __init__(self, ptr):
        self.ptr = ptr


class Emulator:
    """`step_limit` is how many basic blocks the threads of one block may run, all together."""

    def __init__(self, gpu=None, step_limit=2**28):
        self.gpu = gpu or Gpu()
        self.step_limit = step_limit
        self.launches = []
        self.current_stream = Stream(0)
        self._backend = OffsetTracking(self._make_backend())

    def backend(self, device, options):
        """An Executor's `choose_backend`."""
        assert device == CPU, f"the emulator's memory is the CPU's, but the inputs are on {device}"
        return self._backend

    def load(self, source):
        """The one __global__ function of any CUDA text, as CuPy would give it."""
        return EmulatedKernel(source, self)

    def run(self, source, grid, block, arguments, shared_bytes=0):
        """Launches any CUDA text, and returns the Launch. A tensor stands for its address."""
        values = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments)
        kernel = self.load(source)
        kernel(grid, block, values, shared_mem=shared_bytes)
        return self.launches[-1]

    def _make_backend(self):
        return _EmulatedBackend(self)


class _EmulatedBackend(CudaBackend):
    def __init__(self, emulator):
        super().__init__(
            CPU, emulator.gpu, lambda: emulator.current_stream.ptr, read_options().cache_dir
        )
        streams = SimpleNamespace(from_external=lambda stream: Stream(stream.__cuda_stream__()[1]))
        self._cupy = SimpleNamespace(cuda=SimpleNamespace(Stream=streams))
        self._emulator = emulator
        self._sources = {}

    def _build(self, text):
        path = build_kernel(text)
        self._sources[path] = text
        return path

    def _load(self, path, entry):
        kernel = self._emulator.load(self._sources[path])
        assert kernel.name == entry
        return kernel
