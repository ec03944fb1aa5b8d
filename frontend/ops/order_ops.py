"""Scans and sorting: ops that go along one axis in order."""

from __future__ import annotations

from collections.abc import Callable

from shardfuse.frontend.ops.index_ops import IndexOps
from shardfuse.frontend.ops.recorder import Operand, Size
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.ops.attrs import AxisAttrs, TopKAttrs


def _scan(reduction: ops.Op, step: str) -> Callable[..., TensorView]:
    def method(
        self: OrderOps, arg: TensorView, dim: int, init: Operand | None = None
    ) -> TensorView:
        """Sums and products of integers and bools are Int, as in `sum`. Halves round once."""
        op, tensor = ops.SCANS[reduction], self._tensor(arg)
        attrs, dtype = AxisAttrs(self._axis(dim, tensor.ndim)), tensor.data_type
        if reduction in (ops.MAX, ops.MIN):
            tensor = self._comparable(tensor)
        else:
            dtype = dtype if dtype.is_inexact else DataType.Int
            tensor = self.cast(tensor, dtype.widened)
        result = self._record_tensor(op, tensor, attrs=attrs)
        if init is not None:
            result = getattr(self, step)(result, self._filling(init, dtype))
        return self._tensor(self._cast(result, dtype))

    return method


class OrderOps(IndexOps):
    cumsum, cumprod = _scan(ops.SUM, "add"), _scan(ops.PROD, "mul")
    cummax, cummin = _scan(ops.MAX, "maximum"), _scan(ops.MIN, "minimum")

    def topk(
        self, arg: TensorView, k: Size, dim: int = -1, largest: bool = True, sorted: bool = False
    ) -> tuple[TensorView, TensorView]:
        """Values and indices, always sorted. The earlier of equals wins; NaN is the largest."""
        tensor = self._comparable(arg)
        axis, (count,) = self._axis(dim, tensor.ndim), self._shape([k])
        self._require_at_least(f"axis {axis} of {arg.name}", [tensor.extents[axis]], count)
        attrs = TopKAttrs(axis, count, descending=bool(largest))
        dtypes = [tensor.data_type, DataType.Int]
        values, indices = self._record_several(ops.TOPK, [tensor], dtypes, attrs)
        return self._tensor(self._cast(values, arg.data_type)), indices

    def argsort(
        self, arg: TensorView, dim: int, descending: bool = False, stable: bool = False
    ) -> TensorView:
        """Always stable."""
        axis = self._axis(dim, self._tensor(arg).ndim)
        return self.topk(arg, arg.size(axis), axis, descending)[1]

    def _comparable(self, arg: TensorView) -> TensorView:
        """The same order, in a type that torch sorts and scans."""
        dtype = self._real(self._tensor(arg)).data_type
        if dtype is DataType.UInt64:
            self._refuse(arg, f"cast {arg.name} to Int")
        if dtype is DataType.Bool or dtype.is_float8:
            dtype = DataType.Float if dtype.is_float8 else DataType.Int32
        return self._tensor(self._cast(arg, dtype))
