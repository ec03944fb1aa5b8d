"""The steps of a host program that stay on one device. Their tensors are local."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from shardfuse.codegen.lowering.indexing import Placement
from shardfuse.codegen.lowering.nest import Pointer
from shardfuse.ir.extent import Shape
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops.attrs import ForeignAttrs
from shardfuse.runtime.kernels.kernel import Kernel

Rename = Callable[[TensorView], TensorView]


@dataclass(frozen=True)
class View:
    """A tensor, as strides over a buffer. Making one costs no pass over memory."""

    tensor: TensorView
    placement: Placement

    @property
    def buffer(self) -> TensorView:
        return self.placement.buffer

    @property
    def is_whole(self) -> bool:
        return self.tensor.name == self.buffer.name

    def renamed(self, rename: Rename) -> View:
        at = self.placement
        return View(rename(self.tensor), Placement(rename(at.buffer), at.strides, at.offset))

    def __str__(self) -> str:
        if self.is_whole:
            return self.tensor.name
        return (
            f"view({self.buffer.name}, shape={list(self.tensor.extents)}, "
            f"strides={list(self.placement.strides)}, offset={self.placement.offset})"
        )


@dataclass(frozen=True)
class Alloc:
    """With `reuse`, the buffer takes over that one's memory and contents."""

    buffer: TensorView
    reuse: TensorView | None = None
    strides: Shape | None = None  # dense, but in another order than row-major

    @property
    def buffers(self) -> list[TensorView]:
        return [self.buffer] if self.reuse is None else [self.buffer, self.reuse]

    @property
    def written(self) -> list[TensorView]:
        return self.buffers

    def renamed(self, rename: Rename) -> Alloc:
        return Alloc(rename(self.buffer), self.reuse and rename(self.reuse), self.strides)

    def __str__(self) -> str:
        buffer = self.buffer
        if self.reuse is not None:
            return f"{buffer.name} = Reuse({self.reuse.name})"
        strides = "" if self.strides is None else f", strides={list(self.strides)}"
        return f"{buffer.name} = Allocate({buffer.data_type.label}{list(buffer.extents)}{strides})"


@dataclass(frozen=True)
class Launch:
    """Launches share a kernel, so the buffers that its nest names are only the first one's."""

    kernel: Kernel
    pointers: tuple[Pointer, ...]

    @cached_property
    def buffers(self) -> list[TensorView]:
        return list(dict.fromkeys(pointer.buffer for pointer in self.pointers))

    @property
    def written(self) -> list[TensorView]:
        nest = self.kernel.nest
        return [self.pointers[nest.pointers.index(store.pointer)].buffer for store in nest.stores]

    def renamed(self, rename: Rename) -> Launch:
        return Launch(
            self.kernel, tuple(Pointer(rename(x.buffer), x.offset) for x in self.pointers)
        )

    def __str__(self) -> str:
        written = self.written
        inputs = ", ".join(buffer.name for buffer in self.buffers if buffer not in written)
        return (
            f"LaunchKernel(scheduler={self.kernel.nest.scheduler}, inputs=({inputs}), "
            f"outputs=({', '.join(buffer.name for buffer in written)}))"
        )


@dataclass(frozen=True)
class LibraryCall:
    """A library call. It allocates its results, of which it computes the leading `outputs`.

    Calls may share an Expr, whose tensors are then only the first one's.
    """

    expr: Expr
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    @property
    def name(self) -> str:
        """For people to read. It may be a user's text, so it stays out of generated source."""
        attrs = self.expr.attrs
        return str(attrs.call if isinstance(attrs, ForeignAttrs) else self.expr.op)

    @property
    def buffers(self) -> list[TensorView]:
        return [view.buffer for view in (*self.inputs, *self.outputs)]

    @property
    def written(self) -> list[TensorView]:
        return [view.buffer for view in self.outputs]

    def renamed(self, rename: Rename) -> LibraryCall:
        given, made = (
            tuple(x.renamed(rename) for x in side) for side in (self.inputs, self.outputs)
        )
        return LibraryCall(self.expr, given, made)

    def __str__(self) -> str:
        arguments = ", ".join([*map(str, self.inputs), *self.expr.attrs.describe()])
        return f"{', '.join(map(str, self.outputs))} = {self.name}({arguments})"
