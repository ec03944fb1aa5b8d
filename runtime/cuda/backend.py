"""Launches CUDA kernels through CuPy, on torch's memory and current stream."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from shardfuse.codegen.cuda.schedule import (
    SLOT_BYTES,
    CudaLaunch,
    Gpu,
    required_alignments,
    schedule_cuda,
)
from shardfuse.errors import CompileError
from shardfuse.ir.extent import Sizes, evaluate, evaluate_all
from shardfuse.runtime.cuda.graph import capture_with_torch
from shardfuse.runtime.cuda.nvrtc import (
    FLAGS,
    compile_cuda,
    import_cupy,
    install_advice,
    nvrtc_version,
)
from shardfuse.runtime.kernels.disk_cache import cached_file
from shardfuse.runtime.kernels.kernel import Capture, Kernel, Launcher
from shardfuse.runtime.kernels.modules import Modules
from shardfuse.runtime.torch_private import raw_stream_getter


class _RawStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class CudaBackend:
    """`device` must be current when kernels are bound and launched.

    `current_stream` gives a raw handle: making torch's Stream object costs more than a launch.
    """

    def __init__(
        self, device: torch.device, gpu: Gpu, current_stream: Callable[[], int], cache_dir: Path
    ) -> None:
        self.device = device
        self.processors = gpu.multiprocessors
        self.capture: Capture | None = capture_with_torch
        self._gpu = gpu
        self._current_stream = current_stream
        self._cache_dir = cache_dir
        self._cupy = import_cupy()
        self._borrowed_stream = lru_cache(maxsize=256)(self._borrow_stream)
        self._modules: Modules[Any] = Modules(self._build, self._load)

    def allocator(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        return partial(torch.empty, shape, dtype=dtype, device=self.device)

    def bind(self, kernels: Sequence[Kernel], sizes: Sizes) -> list[Launcher]:
        launches = [schedule_cuda(kernel.nest, sizes, self._gpu) for kernel in kernels]
        pairs = list(zip(kernels, launches, strict=True))
        self._modules.functions(kernel.cuda_source(launch.variant) for kernel, launch in pairs)
        return [self._checking_alignment(kernel, launch, sizes) for kernel, launch in pairs]

    def routine(self, *call: object) -> None:
        return None

    def _checking_alignment(self, kernel: Kernel, launch: CudaLaunch, sizes: Sizes) -> Launcher:
        """A view may start anywhere, so the addresses of each call choose the variant."""
        nest, fast = kernel.nest, self._launcher(kernel, launch, sizes)
        if launch.variant.width == 1:
            return fast
        alignments = list(required_alignments(nest, launch.variant).items())

        @cache
        def safe() -> Launcher:
            return self._launcher(
                kernel, schedule_cuda(nest, sizes, self._gpu, aligned=False), sizes
            )

        def run(*arguments: int) -> None:
            for position, alignment in alignments:
                if arguments[position] % alignment:
                    return safe()(*arguments)
            return fast(*arguments)

        return run

    def _launcher(self, kernel: Kernel, launch: CudaLaunch, sizes: Sizes) -> Launcher:
        if launch.blocks == 0:  # CuPy would launch one
            return lambda *arguments: None
        nest, source = kernel.nest, kernel.cuda_source(launch.variant)
        (function,) = self._modules.functions([source])
        index = np.int64 if launch.variant.wide_index else np.int32
        packed = np.array(
            [(evaluate_all(source.sizes, sizes),)], [("n", index, (len(source.sizes),))]
        )
        grid, block, shared = (launch.blocks, launch.splits), launch.block, launch.shared_bytes
        if shared and shared > function.max_dynamic_shared_size_bytes:
            function.max_dynamic_shared_size_bytes = shared
        borrowed_stream, current_stream = self._borrowed_stream, self._current_stream

        def run(*arguments: object) -> None:
            stream = borrowed_stream(current_stream())
            function(grid, block, (packed, *arguments), shared_mem=shared, stream=stream)

        if not launch.variant.split:
            return run
        slots = len(nest.reductions) * evaluate(nest.row_count, sizes) * launch.splits

        def run_stages(*arguments: float) -> None:
            # torch reuses this memory only for later work on the same stream.
            partials = torch.empty(slots * SLOT_BYTES, dtype=torch.uint8, device=self.device)
            for stage in range(launch.stages):
                run(*arguments, partials.data_ptr(), np.int32(launch.splits), np.int32(stage))

        return run_stages

    def _borrow_stream(self, handle: int) -> Any:
        """It holds only the handle, so it also serves a later stream that gets the same one."""
        return self._cupy.cuda.Stream.from_external(_RawStream(handle))

    def _build(self, text: str) -> Path:
        def build(path: Path) -> None:
            path.write_bytes(compile_cuda(text, self._gpu.architecture).cubin)

        ingredients = [text, self._gpu.architecture, str(nvrtc_version()), *FLAGS]
        return cached_file(self._cache_dir, ingredients, ".cubin", build)

    def _load(self, path: Path, entry: str) -> Any:
        try:
            return self._cupy.RawModule(path=str(path)).get_function(entry)
        except RuntimeError as error:
            major, minor = nvrtc_version()
            raise CompileError(
                f"CuPy cannot load {path}: {error}\nThe NVIDIA driver must support CUDA {major}, "
                f"for NVRTC {major}.{minor}: update it, or {install_advice()}"
            ) from error


@cache
def cuda_backend(device: torch.device, cache_dir: Path) -> CudaBackend:
    return CudaBackend(device, gpu_of(device), raw_stream_getter(device.index), cache_dir)


def gpu_of(device: torch.device) -> Gpu:
    """The device's properties; for the CPU, those that CUDA source is shown for."""
    if device.type != "cuda":
        return Gpu()
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(
        f"sm_{found.major}{found.minor}",
        found.multi_processor_count,
        found.max_threads_per_multi_processor,
        found.shared_memory_per_block_optin,
    )
