"""Ops that rearrange elements, or make tensors from sizes. All sizes are global."""

from __future__ import annotations

from collections.abc import Sequence

from shardfuse.frontend.pointwise_ops import PointwiseOps
from shardfuse.frontend.recorder import Operand, Size, check_dtype
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, Shape, floor_div, minimum, product
from shardfuse.ir.shapes import Attrs
from shardfuse.ir.tensor_view import TensorView
from shardfuse.ir.values import Scalar

# A longer cat is made of several, as one kernel takes only so many pointers.
_LONGEST_CAT = 32


class ShapeOps(PointwiseOps):
    def size(self, arg: TensorView, dim: int) -> Scalar:
        tensor = self._tensor(arg)
        return tensor.size(self._axis("size", dim, tensor.ndim))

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
                "broadcast",
                f"{list(is_broadcast_dim)} must have one False for each axis of {tensor}",
            )
        if not any(is_broadcast_dim):
            return tensor
        sizes = iter(tensor.extents)
        shape = tuple(1 if is_new else next(sizes) for is_new in is_broadcast_dim)
        return self._record_tensor(ops.BROADCAST, tensor, shape=shape)

    def expand(self, arg: TensorView, shape: Sequence[Size]) -> TensorView:
        tensor, wanted = self._tensor(arg), self._shape("expand", shape, placeholder=True)
        if len(wanted) < tensor.ndim:
            raise self._error(
                "expand", f"{list(wanted)} has fewer axes than {tensor}; give one size each"
            )
        tensor = self._with_rank(tensor, len(wanted))
        sizes = []
        for axis, (held, size) in enumerate(zip(tensor.extents, wanted, strict=True)):
            if held != 1 and size != -1:
                what = f"the old and new size of axis {axis} (only a declared 1 stretches)"
                self._require_equal("expand", what, held, size)
            sizes.append(size if held == 1 and size != -1 else held)
        return self._record_tensor(ops.EXPAND, tensor, shape=tuple(sizes))

    def broadcast_in_dim(
        self, arg: TensorView, shape: Sequence[Size], broadcast_dims: Sequence[int]
    ) -> TensorView:
        kept = self._axes("broadcast_in_dim", broadcast_dims, len(shape))
        if len(kept) != self._tensor(arg).ndim or list(kept) != sorted(kept):
            raise self._error(
                "broadcast_in_dim",
                f"broadcast_dims must give each axis of {arg} a place, in rising order",
            )
        return self.expand(
            self.broadcast(arg, [axis not in kept for axis in range(len(shape))]), shape
        )

    def squeeze(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        tensor = self._tensor(arg)
        axes = self._axes("squeeze", dims, tensor.ndim)
        for axis in axes:
            self._require_equal(
                "squeeze", f"axis {axis} of {tensor.name} and 1", tensor.extents[axis], 1
            )
        shape = tuple(size for axis, size in enumerate(tensor.extents) if axis not in axes)
        return self._record_tensor(ops.SQUEEZE, tensor, shape=shape)

    def reshape(self, arg: TensorView, new_shape: Sequence[Size]) -> TensorView:
        tensor, shape = self._tensor(arg), self._shape("reshape", new_shape, placeholder=True)
        if shape.count(-1) > 1 or (-1 in shape and 0 in shape):
            raise self._error("reshape", f"the -1 in {list(shape)} could be any size; state it")
        shape = tuple(_inferred(tensor.extents, shape) if size == -1 else size for size in shape)
        what = f"the numbers of elements in {tensor.name} and in {list(new_shape)}"
        self._require_equal("reshape", what, product(tensor.extents), product(shape))
        return self._record_tensor(ops.RESHAPE, tensor, shape=shape)

    def permute(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        tensor = self._tensor(arg)
        if len(dims) != tensor.ndim:
            raise self._error("permute", f"{list(dims)} must name each axis of {tensor} once")
        axes = self._axes("permute", dims, tensor.ndim)
        return self._record_tensor(ops.PERMUTE, tensor, attrs=Attrs(axes=axes))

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
            raise self._error("slice", f"give one start and one end for each axis of {tensor}")
        if any(stride != 1 for stride in self._shape("slice", strides or ())):
            raise self._error("slice", "strides must be 1; reshape, then slice the new axis")
        starts, shape = [], []
        bounds = zip(map(self._extent, start_indices), map(self._extent, end_indices), strict=True)
        for axis, ((start, end), size) in enumerate(zip(bounds, tensor.extents, strict=True)):
            self._require_at_least("slice", f"the start of axis {axis}", [start], 0)
            self._require_at_least("slice", f"the end of axis {axis}", [end], start)
            # One element of a dynamic axis must be known to be there, for the result to broadcast.
            if manual_normalization or (end - start == 1 and not isinstance(size - end, int)):
                self._require_at_least("slice", f"axis {axis} of {tensor.name}", [size], end)
            else:
                start, end = minimum(start, size), minimum(end, size)
            starts.append(start)
            shape.append(end - start)
        return self._record_tensor(
            ops.SLICE, tensor, attrs=Attrs(offsets=tuple(starts)), shape=tuple(shape)
        )

    def cat(self, tensors: Sequence[TensorView], dim: int = 0) -> TensorView:
        pieces = list(map(self._tensor, tensors))
        if len({(piece.data_type, piece.ndim) for piece in pieces}) != 1:
            raise self._error("cat", f"{pieces} must be one or more tensors of one dtype and rank")
        if len(pieces) > _LONGEST_CAT:
            starts = range(0, len(pieces), _LONGEST_CAT)
            return self.cat([self.cat(pieces[at : at + _LONGEST_CAT], dim) for at in starts], dim)
        attrs = Attrs(axes=(self._axis("cat", dim, pieces[0].ndim),))
        return self._record_tensor(ops.CAT, *pieces, attrs=attrs)

    def full(self, shape: Sequence[Size], fill_value: Operand, dtype: DataType) -> TensorView:
        if not isinstance(fill := self._value(fill_value), Scalar):
            raise TypeError(f"full takes a scalar to fill with, not {fill}")
        sizes, fill = self._shape("full", shape), self._cast(fill, check_dtype(dtype))
        return self._tensor(self._record(ops.FULL, [fill], dtype, shape=sizes))

    def iota(
        self,
        length: Size,
        start: Operand | None = None,
        step: Operand | None = None,
        dtype: DataType = DataType.Int,
    ) -> TensorView:
        result = self._record(
            ops.IOTA, [], check_dtype(dtype).widened, shape=self._shape("iota", [length])
        )
        result = result if step is None else self.mul(result, step)
        result = result if start is None else self.add(result, start)
        return self._tensor(self._cast(result, dtype))


def _inferred(old: Shape, new: Shape) -> Extent:
    """The size for -1. Sizes on both sides cancel first, which keeps the formula simple."""
    remaining, divisors = list(old), []
    for size in new:
        if size in remaining:
            remaining.remove(size)
        elif size != -1:
            divisors.append(size)
    return floor_div(product(remaining), product(divisors))
