"""Records plain ops for a pass that spells one Expr out as several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Number
from shardfuse.ir.extent import Extent, Shape
from shardfuse.ir.graph.values import Val
from shardfuse.ir.ops.shapes import Attrs, with_size

if TYPE_CHECKING:
    from shardfuse.ir.graph.fusion import Fusion
    from shardfuse.ir.graph.tensor_view import TensorView


def identity(reduction: ops.Op, dtype: DataType) -> Number:
    lowest, highest = dtype.limits
    return {ops.SUM: 0, ops.PROD: 1, ops.MAX: lowest, ops.MIN: highest}[reduction]


@dataclass(frozen=True)
class Builder:
    fusion: Fusion
    source: str

    def record(
        self,
        op: ops.Op,
        *inputs: Val,
        dtype: DataType | None = None,
        shape: Shape | None = None,
        axes: Sequence[int] = (),
        offsets: Shape = (),
    ) -> TensorView:
        """The result has the type of the last operand, unless `dtype` says otherwise."""
        attrs, dtypes = Attrs(tuple(axes), offsets), [dtype or inputs[-1].data_type]
        (result,) = self.fusion.record(op, inputs, dtypes, self.source, attrs, shape)
        return cast("TensorView", result)

    def define(self, result: Val, op: ops.Op, *inputs: Val, axes: Sequence[int] = ()) -> None:
        self.fusion.append(op, inputs, [result], Attrs(tuple(axes)), self.source)

    def constant(self, number: Number, dtype: DataType) -> Val:
        if dtype.is_inexact:
            number = complex(number) if dtype.is_complex else float(number.real)
        return self.fusion.constant(dtype, number)

    def reshape(self, tensor: TensorView, shape: Shape) -> TensorView:
        return tensor if tensor.extents == shape else self.record(ops.RESHAPE, tensor, shape=shape)

    def permute(self, tensor: TensorView, axes: Sequence[int]) -> TensorView:
        return self.record(ops.PERMUTE, tensor, axes=axes)

    def first(self, tensor: TensorView, axis: int, count: Extent) -> TensorView:
        shape = with_size(tensor.extents, axis, count)
        return self.record(ops.SLICE, tensor, shape=shape, offsets=(0,) * tensor.ndim)

    def padded(
        self, tensor: TensorView, axis: int, before: Extent, after: Extent, fill: Val
    ) -> TensorView:
        def filling(count: Extent) -> list[TensorView]:
            shape = with_size(tensor.extents, axis, count)
            return [] if count == 0 else [self.record(ops.FULL, fill, shape=shape)]

        pieces = [*filling(before), tensor, *filling(after)]
        return tensor if len(pieces) == 1 else self.record(ops.CAT, *pieces, axes=[axis])
