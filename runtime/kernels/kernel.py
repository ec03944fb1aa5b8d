"""A generated kernel, and the back ends that run one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from shardfuse.codegen.cpu import CpuVariant, print_cpu
from shardfuse.codegen.cuda.schedule import CudaVariant
from shardfuse.codegen.cuda.source import print_cuda
from shardfuse.codegen.lowering.nest import LoopNest
from shardfuse.codegen.printing.printer import Source
from shardfuse.ir.extent import Sizes
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops import Op
from shardfuse.ir.ops.attrs import Attrs


@dataclass(frozen=True, eq=False)
class Kernel:
    nest: LoopNest
    exprs: tuple[Expr, ...]
    _printed: dict[CpuVariant | CudaVariant, Source] = field(default_factory=dict)

    def cpu_source(self, variant: CpuVariant) -> Source:
        if variant not in self._printed:
            self._printed[variant] = print_cpu(self.nest, variant)
        return self._printed[variant]

    def cuda_source(self, variant: CudaVariant) -> Source:
        if variant not in self._printed:
            self._printed[variant] = print_cuda(self.nest, variant)
        return self._printed[variant]


# Takes the address for each of the nest's pointers, then its scalar parameters.
Launcher = Callable[..., None]
# Takes a Fusion's inputs, and returns its outputs.
Run = Callable[..., list[torch.Tensor]]
# Takes a library call's operands, and returns its results.
Routine = Callable[..., Sequence[torch.Tensor]]
Work = Callable[[], list[torch.Tensor]]
Replay = Callable[[], None]
# Records device work without running it. Returns what replays it, and its results.
Capture = Callable[[Work], tuple[Replay, list[torch.Tensor]]]


class Strided(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Backend(Protocol):
    device: torch.device
    processors: int  # how many parts keep the device busy
    capture: Capture | None  # if the device has graphs

    def allocator(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        """Makes row-major tensors for kernels to write."""

    def bind(self, kernels: Sequence[Kernel], sizes: Sizes) -> list[Launcher]:
        """Compiles what these sizes need and is not yet compiled."""

    def routine(
        self, op: Op, attrs: Attrs, operands: Sequence[Strided], results: Sequence[Strided]
    ) -> Routine | None:
        """For a library call that this back end does faster than torch."""
