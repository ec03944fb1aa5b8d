"""Records ops for a pass. Users' ops go through the front end's Recorder, which checks them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Number
from shardfuse.ir.extent import Extent, Shape, Sizes
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout
from shardfuse.ir.graph.loops import Scope
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.attrs import NO_ATTRS, Attrs, AxesAttrs, AxisAttrs, ReductionAttrs, SliceAttrs
from shardfuse.ir.ops.shapes import Domain, with_size
from shardfuse.ir.tiling import Tiling

if TYPE_CHECKING:
    from shardfuse.ir.graph.fusion import Fusion
    from shardfuse.ir.graph.tensor_view import TensorView


def identity(reduction: ops.Op, dtype: DataType) -> Number:
    lowest, highest = dtype.limits
    return {ops.SUM: 0, ops.PROD: 1, ops.MAX: lowest, ops.MIN: highest}[reduction]


@dataclass(frozen=True)
class Builder:
    """A tensor that is given no layout is left for propagation."""

    fusion: Fusion
    source: str
    scope: Scope = ()

    def tensor(
        self,
        dtype: DataType,
        domain: Domain,
        layout: Layout | None = None,
        reductions: Sequence[Tiling] = (),
    ) -> TensorView:
        made = self.fusion.new_tensor(dtype, domain)
        if layout is not None:
            set_layout(made, layout, reductions)
        return made

    def record(
        self,
        op: ops.Op,
        *inputs: Val,
        attrs: Attrs = NO_ATTRS,
        dtype: DataType | None = None,
        shape: Domain | None = None,
        layout: Layout | None = None,
    ) -> TensorView:
        """By default, the result has the last operand's type, and the shape that the op gives."""
        dtypes = [dtype or inputs[-1].data_type]
        results = self.fusion.record(op, inputs, dtypes, self.source, attrs, shape, self.scope)
        made = cast("TensorView", results[0])
        if layout is not None:
            set_layout(made, layout)
        return made

    def define(self, result: Val, op: ops.Op, *inputs: Val, attrs: Attrs = NO_ATTRS) -> None:
        self.fusion.append(op, inputs, [result], attrs, self.source, self.scope)

    def like(self, expr: Expr, inputs: Sequence[Val], outputs: Sequence[Val]) -> None:
        self.fusion.append(expr.op, inputs, outputs, expr.attrs, expr.source, self.scope)

    def carry(self, start: TensorView, layout: Layout) -> TensorView:
        return self.record(ops.CARRY, start, shape=start.extents, layout=layout)

    def hand_on(self, carried: TensorView, value: TensorView, last: Sizes) -> TensorView:
        """Returns the value that the last step hands on. `last` has the index of that step."""
        layout = layout_of(value).at_steps(last)
        return self.record(ops.NEXT, carried, value, shape=value.extents, layout=layout)

    def constant(self, number: Number, dtype: DataType) -> Val:
        if dtype.is_inexact:
            number = complex(number) if dtype.is_complex else float(number.real)
        return self.fusion.constant(dtype, number)

    def pointwise(
        self, op: ops.Op, first: TensorView, *others: Val, dtype: DataType | None = None
    ) -> TensorView:
        """The result has the shape of `first`, and its layout if it has one."""
        layout = None if first.mesh is None else layout_of(first)
        return self.record(op, first, *others, dtype=dtype, shape=first.extents, layout=layout)

    def cast(self, tensor: TensorView, dtype: DataType) -> TensorView:
        if tensor.data_type is dtype:
            return tensor
        return self.pointwise(ops.CAST, tensor, dtype=dtype)

    def moved(self, tensor: TensorView, layout: Layout) -> TensorView:
        return self.record(ops.SET, tensor, shape=tensor.extents, layout=layout)

    def reduce(self, op: ops.Op, tensor: TensorView, axis: int) -> TensorView:
        return self.record(op, tensor, attrs=ReductionAttrs((axis,)))

    def reshape(self, tensor: TensorView, shape: Shape) -> TensorView:
        return tensor if tensor.extents == shape else self.record(ops.RESHAPE, tensor, shape=shape)

    def permute(self, tensor: TensorView, axes: Sequence[int]) -> TensorView:
        return self.record(ops.PERMUTE, tensor, attrs=AxesAttrs(tuple(axes)))

    def narrow(self, tensor: TensorView, axis: int, start: Extent, length: Extent) -> TensorView:
        attrs = SliceAttrs(with_size((0,) * tensor.ndim, axis, start))
        shape = with_size(tensor.extents, axis, length)
        return self.record(ops.SLICE, tensor, attrs=attrs, shape=shape)

    def cat(self, pieces: Sequence[TensorView], axis: int) -> TensorView:
        return self.record(ops.CAT, *pieces, attrs=AxisAttrs(axis))

    def padded(
        self, tensor: TensorView, axis: int, before: Extent, after: Extent, fill: Val
    ) -> TensorView:
        def filling(count: Extent) -> list[TensorView]:
            shape = with_size(tensor.extents, axis, count)
            return [] if count == 0 else [self.record(ops.FULL, fill, shape=shape)]

        pieces = [*filling(before), tensor, *filling(after)]
        return tensor if len(pieces) == 1 else self.cat(pieces, axis)
