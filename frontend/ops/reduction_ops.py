"""Reductions. A result keeps its reduced axes in its domain, where they can be sharded."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from shardfuse.frontend.ops.recorder import check_dtype
from shardfuse.frontend.ops.shape_ops import ShapeOps
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import product
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Scalar
from shardfuse.ir.ops.attrs import ReductionAttrs

Dims = Sequence[int] | int | None

_ON_BOOLS = {ops.SUM: ops.MAX, ops.PROD: ops.MIN}


def _reduction(op: ops.Op) -> Callable[..., TensorView]:
    def method(
        self: ReductionOps,
        arg: TensorView,
        dims: Dims | DataType = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: int | None = None,
    ) -> TensorView:
        """Over `dims`, one `dim`, or with neither, every axis."""
        if dim is not None and dims is not None:
            raise TypeError(f"{op} takes dims or dim, not both")
        if isinstance(dims, DataType):
            return self._reduce(op, arg, dim, keepdim, dims)
        return self._reduce(op, arg, dims if dim is None else dim, keepdim, dtype)

    return method


class ReductionOps(ShapeOps):
    sum, prod, max, min = map(_reduction, (ops.SUM, ops.PROD, ops.MAX, ops.MIN))

    def any(self, arg: TensorView, dims: Dims = None, keepdim: bool = False) -> TensorView:
        return self._reduce(ops.SUM, arg, dims, keepdim, DataType.Bool)

    def all(self, arg: TensorView, dims: Dims = None, keepdim: bool = False) -> TensorView:
        return self._reduce(ops.PROD, arg, dims, keepdim, DataType.Bool)

    def mean(self, arg: TensorView, dims: Dims = None, keepdim: bool = False) -> TensorView:
        if not self._tensor(arg).data_type.is_inexact:
            self._refuse(arg, "cast it to a floating type first")
        tensor = self.cast(arg, arg.data_type.widened)
        axes, count = self._counted(tensor, dims)
        mean = self.truediv(self._reduce(ops.SUM, tensor, axes or None, keepdim), count)
        return self._tensor(self._cast(mean, arg.data_type))

    def softmax(self, arg: TensorView, dim: int) -> TensorView:
        dtype = self._floating_type(arg)
        tensor, axes = self.cast(arg, dtype.widened), (self._axis(dim, arg.ndim),)
        # Unlike `max`, this may be of no elements.
        peak = self._record_tensor(ops.MAX, tensor, attrs=ReductionAttrs(axes))
        weights = self.exp(self.sub(tensor, self._keep_dims(peak, axes)))
        return self._tensor(self._cast(self.div(weights, self.sum(weights, axes, True)), dtype))

    def argmax(self, arg: TensorView, dim: int, keepdim: bool = False) -> TensorView:
        """The first of equal values. A NaN wins."""
        return self._position_of(ops.MAX, arg, dim, keepdim)

    def argmin(self, arg: TensorView, dim: int, keepdim: bool = False) -> TensorView:
        return self._position_of(ops.MIN, arg, dim, keepdim)

    def welford(self, arg: TensorView, dims: Dims) -> tuple[TensorView, TensorView, TensorView]:
        """The mean, the sum of squared deviations from it, and the count, in one pass."""
        tensor, axes, count = self._statistics_of(arg, dims)
        if count.value == 1:
            mean = self._reduce(ops.SUM, tensor, axes or None)
            squares = self.sub(mean, mean)
        else:
            dtypes, attrs = [tensor.data_type] * 2, ReductionAttrs(axes)
            mean, squares = self._record_several(ops.WELFORD, [tensor], dtypes, attrs)
        return mean, squares, self.full(mean.shape(), count, DataType.Index)

    def var_mean(
        self, arg: TensorView, dims: Dims, correction: float = 1, keepdim: bool = False
    ) -> tuple[TensorView, TensorView]:
        """Two passes, which keeps the variance accurate however large the mean."""
        tensor, axes, count = self._statistics_of(arg, dims)
        mean = self.truediv(self._reduce(ops.SUM, tensor, axes), count)
        deviation = self.sub(tensor, spread := self._keep_dims(mean, axes))
        squares = self._reduce(ops.SUM, self.mul(deviation, deviation), axes)
        variance = self.truediv(squares, self.maximum(self.sub(count, correction), 0))
        return (self._keep_dims(variance, axes), spread) if keepdim else (variance, mean)

    def var(
        self, arg: TensorView, dims: Dims, correction: float = 1, keepdim: bool = False
    ) -> TensorView:
        return self.var_mean(arg, dims, correction, keepdim)[0]

    def _position_of(self, op: ops.Op, arg: TensorView, dim: int, keepdim: bool) -> TensorView:
        axis = self._axis(dim, self._tensor(arg).ndim)
        is_best = self.logical_or(self.eq(arg, self._reduce(op, arg, axis, True)), self.isnan(arg))
        candidates = self.where(is_best, self._positions(arg, axis), arg.size(axis))
        return self._reduce(ops.MIN, candidates, axis, keepdim)

    def _floating_type(self, arg: TensorView) -> DataType:
        if not self._tensor(arg).data_type.is_floating:
            raise self._error(f"{arg} must be floating; cast it first")
        return arg.data_type

    def _statistics_of(
        self, arg: TensorView, dims: Dims
    ) -> tuple[TensorView, tuple[int, ...], Scalar]:
        tensor = self._tensor(arg)
        if tensor.data_type not in (DataType.Float, DataType.Double):
            self._refuse(tensor, f"cast {tensor.name} to Float or Double first")
        return tensor, *self._counted(tensor, dims)

    def _counted(self, tensor: TensorView, dims: Dims) -> tuple[tuple[int, ...], Scalar]:
        axes = self._reduced_axes(tensor, dims)
        count = product(tensor.extents[axis] for axis in axes)
        return axes, Scalar.of_extent(tensor.container, count)

    def _reduce(
        self,
        op: ops.Op,
        arg: TensorView,
        dims: Dims,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
    ) -> TensorView:
        tensor = self._tensor(arg)
        axes = self._reduced_axes(tensor, dims)
        if op in (ops.MAX, ops.MIN):
            if dtype is not DataType.Null:
                raise self._error("it takes no dtype; cast the operand or the result")
            what = f"a reduced axis of {tensor.name}"
            self._require_at_least(what, (tensor.extents[axis] for axis in axes), 1)
        elif dtype is not DataType.Null or not tensor.data_type.is_inexact:
            dtype = DataType.Int if dtype is DataType.Null else check_dtype(dtype)
            tensor = self._tensor(self._cast(tensor, dtype))
            op = _ON_BOOLS[op] if dtype is DataType.Bool else op
        if not axes:
            return self.set(tensor)
        result = self._record_tensor(op, tensor, attrs=ReductionAttrs(axes))
        return self._keep_dims(result, axes) if keepdim else result

    def _reduced_axes(self, tensor: TensorView, dims: Dims) -> tuple[int, ...]:
        if dims is None:
            return tuple(range(tensor.ndim))
        given = dims if isinstance(dims, Sequence) else [operator.index(dims)]
        if not given:
            raise self._error("dims is empty; name the axes, or leave it out to reduce them all")
        return tuple(sorted(self._axes(given, tensor.ndim)))

    def _keep_dims(self, reduced: TensorView, axes: Sequence[int]) -> TensorView:
        return self.broadcast(reduced, [axis in axes for axis in range(reduced.ndim + len(axes))])
