"""Records ops for a pass that comes after propagation, and so gives each tensor its layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Shape
from shardfuse.ir.graph.fusion import NO_ATTRS, Fusion
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Val
from shardfuse.ir.ops.shapes import Attrs


@dataclass(frozen=True)
class LaidOut:
    fusion: Fusion
    source: str

    def tensor(self, dtype: DataType, shape: Shape, layout: Layout) -> TensorView:
        set_layout(made := self.fusion.new_tensor(dtype, shape), layout)
        return made

    def record(
        self,
        op: ops.Op,
        inputs: Sequence[Val],
        layout: Layout,
        dtype: DataType | None = None,
        shape: Shape | None = None,
        attrs: Attrs = NO_ATTRS,
    ) -> TensorView:
        """By default, the result has the shape of the first tensor, and the last operand's type."""
        shape = tensors(inputs)[0].extents if shape is None else shape
        made = self.tensor(dtype or inputs[-1].data_type, shape, layout)
        self.fusion.append(op, inputs, [made], attrs, self.source)
        return made

    def pointwise(self, op: ops.Op, *inputs: Val, dtype: DataType | None = None) -> TensorView:
        return self.record(op, inputs, layout_of(tensors(inputs)[0]), dtype)

    def cast(self, tensor: TensorView, dtype: DataType) -> TensorView:
        is_so = tensor.data_type is dtype
        return tensor if is_so else self.pointwise(ops.CAST, tensor, dtype=dtype)

    def moved(self, tensor: TensorView, layout: Layout) -> TensorView:
        """In one step: a slice, or one collective."""
        return self.record(ops.SET, [tensor], layout)
