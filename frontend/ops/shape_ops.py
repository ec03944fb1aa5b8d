"""Ops that rearrange elements, or make tensors from sizes. All sizes are global."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from shardfuse.frontend.ops.pointwise_ops import PointwiseOps
from shardfuse.frontend.ops.recorder import Operand, Size, check_dtype, user_line
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, Shape, floor_div, maximum, minimum, product
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.graph.values import Scalar, Val
from shardfuse.ir.ops.attrs import AxesAttrs, AxisAttrs, SliceAttrs

# A longer cat is made of several, as one kernel takes only so many pointers.
_LONGEST_CAT = 32


class ShapeOps(PointwiseOps):
    def size(self, arg: TensorView, dim: int) -> Scalar:
        tensor = self._tensor(arg)
        return tensor.size(self._axis(dim, tensor.ndim))

    def shape(self, arg: TensorView) -> list[Scalar]:
        return self._tensor(arg).shape()

    def set(self, arg: TensorView) -> TensorView:
        """The same values as a new tensor: the way to ask for another sharding."""
        return self._record_tensor(ops.SET, self._tensor(arg))

    def segment_set(self, arg: TensorView) -> TensorView:
        """The same values, with no kernel reaching across."""
        return self._record_tensor(ops.SEGMENT_SET, self._tensor(arg))

    def broadcast(self, arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
        tensor = self._tensor(arg)
        if sum(not is_new for is_new in is_broadcast_dim) != tensor.ndim:
            raise self._error(
                f"{list(is_broadcast_dim)} must have one False for each axis of {tensor}"
            )
        if not any(is_broadcast_dim):
            return tensor
        sizes = iter(tensor.extents)
        shape = tuple(1 if is_new else next(sizes) for is_new in is_broadcast_dim)
        return self._record_tensor(ops.BROADCAST, tensor, shape=shape)

    def expand(self, arg: TensorView, shape: Sequence[Size]) -> TensorView:
        tensor, wanted = self._tensor(arg), self._shape(shape, placeholder=True)
        if len(wanted) < tensor.ndim:
            raise self._error(f"{list(wanted)} has fewer axes than {tensor}; give one size each")
        tensor = self._with_rank(tensor, len(wanted))
        sizes = []
        for axis, (held, size) in enumerate(zip(tensor.extents, wanted, strict=True)):
            if held != 1 and size != -1:
                what = f"the old and new size of axis {axis} (only a declared 1 broadcasts)"
                self._require_equal(what, held, size)
            sizes.append(size if held == 1 and size != -1 else held)
        result = self._record_tensor(ops.EXPAND, tensor, shape=tuple(sizes))
        for old, new in zip(tensor.axes, result.axes, strict=True):
            new.expanded = old.expanded or old.size != new.size
        return result

    def broadcast_in_dim(
        self, arg: TensorView, shape: Sequence[Size], broadcast_dims: Sequence[int]
    ) -> TensorView:
        kept = self._axes(broadcast_dims, len(shape))
        if len(kept) != self._tensor(arg).ndim or list(kept) != sorted(kept):
            raise self._error(
                f"broadcast_dims must give each axis of {arg} a place, in rising order"
            )
        return self.expand(
            self.broadcast(arg, [axis not in kept for axis in range(len(shape))]), shape
        )

    def squeeze(
        self, arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False
    ) -> TensorView:
        tensor = self._tensor(arg)
        axes = self._axes(dims, tensor.ndim)
        if squeeze_expanded:
            repeated = [axis for axis in axes if _is_expanded(tensor, axis)]
            sizes = (tensor.extents[axis] for axis in repeated)
            self._require_at_least(f"an expanded axis of {tensor.name}", sizes, 1)
            tensor = self._unexpanded(tensor, repeated)
        for axis in axes:
            self._require_equal(f"axis {axis} of {tensor.name} and 1", tensor.extents[axis], 1)
        shape = tuple(size for axis, size in enumerate(tensor.extents) if axis not in axes)
        return self._record_tensor(ops.SQUEEZE, tensor, shape=shape)

    def reshape(self, arg: TensorView, new_shape: Sequence[Size]) -> TensorView:
        tensor, shape = self._tensor(arg), self._shape(new_shape, placeholder=True)
        if shape.count(-1) > 1 or (-1 in shape and 0 in shape):
            raise self._error(f"the -1 in {list(shape)} could be any size; state it")
        shape = tuple(_inferred(tensor.extents, shape) if size == -1 else size for size in shape)
        what = f"the numbers of elements in {tensor.name} and in {list(new_shape)}"
        self._require_equal(what, product(tensor.extents), product(shape))
        return self._record_tensor(ops.RESHAPE, tensor, shape=shape)

    def permute(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        tensor = self._tensor(arg)
        if len(dims) != tensor.ndim:
            raise self._error(f"{list(dims)} must name each axis of {tensor} once")
        axes = self._axes(dims, tensor.ndim)
        return self._record_tensor(ops.PERMUTE, tensor, attrs=AxesAttrs(axes))

    def stride_order(self, arg: TensorView, stride_order: Sequence[int]) -> TensorView:
        """A dense copy, where axis `i` has the place `stride_order[i]` in memory; 0 is inmost."""
        tensor = self._tensor(arg)
        if len(stride_order) != tensor.ndim:
            raise self._error(f"give one place for each axis of {tensor}")
        places = self._axes(stride_order, tensor.ndim)
        attrs = AxesAttrs(tuple(map(places.index, reversed(range(tensor.ndim)))))
        return self._record_tensor(ops.ORDERED_COPY, tensor, attrs=attrs, shape=tensor.extents)

    def slice(
        self,
        arg: TensorView,
        start_indices: Sequence[Size],
        end_indices: Sequence[Size],
        strides: Sequence[Size] | None = None,
        manual_normalization: bool = False,
    ) -> TensorView:
        tensor = self._tensor(arg)
        if not len(start_indices) == len(end_indices) == tensor.ndim:
            raise self._error(f"give one start and one end for each axis of {tensor}")
        if any(stride != 1 for stride in self._shape(strides or ())):
            raise self._error("strides must be 1; reshape, then slice the new axis")
        starts, shape = [], []
        bounds = zip(map(self._extent, start_indices), map(self._extent, end_indices), strict=True)
        for axis, ((start, end), size) in enumerate(zip(bounds, tensor.extents, strict=True)):
            self._require_at_least(f"the start of axis {axis}", [start], 0)
            self._require_at_least(f"the end of axis {axis}", [end], start)
            # One element of a dynamic axis must be known to be there, for the result to broadcast.
            if manual_normalization or (end - start == 1 and not isinstance(size - end, int)):
                self._require_at_least(f"axis {axis} of {tensor.name}", [size], end)
            else:
                start, end = minimum(start, size), minimum(end, size)
            starts.append(start)
            shape.append(end - start)
        return self._record_tensor(
            ops.SLICE, tensor, attrs=SliceAttrs(tuple(starts)), shape=tuple(shape)
        )

    def cat(
        self, tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False
    ) -> TensorView:
        """With `manual_padding`, each piece already has the final size, and zeros elsewhere."""
        pieces = list(map(self._tensor, tensors))
        if len({(piece.data_type, piece.ndim) for piece in pieces}) != 1:
            raise self._error(f"{pieces} must be one or more tensors of one dtype and rank")
        if manual_padding:
            return self._tensor(self._cast(functools.reduce(self.add, pieces), pieces[0].data_type))
        if len(pieces) > _LONGEST_CAT:
            starts = range(0, len(pieces), _LONGEST_CAT)
            return self.cat([self.cat(pieces[at : at + _LONGEST_CAT], dim) for at in starts], dim)
        attrs = AxisAttrs(self._axis(dim, pieces[0].ndim))
        return self._record_tensor(ops.CAT, *pieces, attrs=attrs)

    def pad(
        self, arg: TensorView, pad_widths: Sequence[Size], value: Operand | None = None
    ) -> TensorView:
        """The widths are pairs (before, after), last axis first. A negative one trims."""
        tensor, widths = self._tensor(arg), list(map(self._extent, pad_widths))
        if len(widths) % 2 or len(widths) > 2 * tensor.ndim:
            raise self._error(f"give a pair of widths for each of the last axes of {tensor}")
        fill = self._filling(0 if value is None else value, tensor.data_type)
        build, result = Builder(self._fusion, user_line()), tensor
        for axis, before, after in zip(
            reversed(range(tensor.ndim)), widths[::2], widths[1::2], strict=False
        ):
            start, kept = maximum(-before, 0), tensor.extents[axis] - maximum(-after, 0)
            self._require_at_least(f"what is left of axis {axis}", [kept - start], 0)
            if kept - start != result.extents[axis]:
                result = build.narrow(result, axis, start, kept - start)
            result = build.padded(result, axis, maximum(before, 0), maximum(after, 0), fill)
        is_new = result is not tensor and result.producer and result.producer.op is ops.CAT
        return result if is_new else self._record_tensor(ops.COPY, result)

    def triu(self, arg: TensorView, diagonal: Operand = 0) -> TensorView:
        if (tensor := self._tensor(arg)).ndim < 2:
            raise self._error(f"{tensor} must have two or more axes; broadcast it")
        distance = self.sub(self._positions(tensor, -1), self._positions(tensor, -2))
        zero = self._filling(0, tensor.data_type)
        return self._tensor(self.where(self.ge(distance, diagonal), tensor, zero))

    def full(self, shape: Sequence[Size], fill_value: Operand, dtype: DataType) -> TensorView:
        sizes, fill = self._shape(shape), self._filling(fill_value, dtype)
        return self._tensor(self._record(ops.FULL, [fill], dtype, shape=sizes))

    def iota(
        self,
        length: Size,
        start: Operand | None = None,
        step: Operand | None = None,
        dtype: DataType = DataType.Int,
    ) -> TensorView:
        result = self._record(ops.IOTA, [], check_dtype(dtype).widened, shape=self._shape([length]))
        result = result if step is None else self.mul(result, step)
        result = result if start is None else self.add(result, start)
        return self._tensor(self._cast(result, dtype))

    def _filling(self, value: Operand, dtype: DataType) -> Val:
        if not isinstance(fill := self._value(value), Scalar):
            raise TypeError(f"{self._open_ops[-1]} takes a scalar to fill with, not {fill}")
        return self._cast(fill, check_dtype(dtype))

    def _positions(self, tensor: TensorView, axis: int) -> TensorView:
        """Each element's global index along one axis, as a tensor that broadcasts to this one."""
        others = [other != axis % tensor.ndim for other in range(tensor.ndim)]
        return self.broadcast(self.iota(tensor.size(axis)), others)

    def _pointwise(self, op: ops.Op, dtype: DataType, *values: Val) -> Val:
        """As in nvFuser, an axis that was expanded to a fixed size broadcasts to any other."""

        def unexpanded(tensor: TensorView) -> TensorView:
            axes = [
                axis % tensor.ndim
                for axis, size in enumerate(tensor.extents, -tensor.ndim)
                if isinstance(size, int)
                and size > 1
                and any(
                    other.ndim >= -axis
                    and other.extents[axis] not in (1, size)
                    and _is_expanded(tensor, axis)
                    and not _is_expanded(other, axis)
                    for other in given
                )
            ]
            return self._unexpanded(tensor, axes)

        given = [value for value in values if isinstance(value, TensorView)]
        if len({tensor.extents for tensor in given}) < 2:
            return super()._pointwise(op, dtype, *values)
        matched = (unexpanded(v) if isinstance(v, TensorView) else v for v in values)
        return super()._pointwise(op, dtype, *matched)

    def _unexpanded(self, tensor: TensorView, axes: Collection[int]) -> TensorView:
        for axis in axes:
            tensor = Builder(self._fusion, user_line()).narrow(tensor, axis, 0, 1)
        return tensor


def _is_expanded(tensor: TensorView, axis: int) -> bool:
    """Looks through the ops that take each element from one other."""
    while not tensor.axes[axis].expanded and (expr := tensor.producer) and operands(expr):
        (source, *others), axis = operands(expr), axis % tensor.ndim
        if expr.op is ops.PERMUTE:
            axis = expr.axes[axis]
        elif expr.op is ops.BROADCAST and tensor.extents[axis] != 1:
            place = sum(size != 1 for size in tensor.extents[:axis])
            axis = [n for n, size in enumerate(source.extents) if size != 1][place]
        elif others or not (expr.op.kind is ops.OpKind.POINTWISE or expr.op is ops.SET):
            return False
        tensor = source
    return tensor.axes[axis].expanded


def _inferred(old: Shape, new: Shape) -> Extent:
    """The size for -1. Sizes on both sides cancel first, which keeps the formula simple."""
    remaining, divisors = list(old), []
    for size in new:
        if size in remaining:
            remaining.remove(size)
        elif size != -1:
            divisors.append(size)
    return floor_div(product(remaining), product(divisors))
