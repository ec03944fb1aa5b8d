"""ATen's views, and its ops that index."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from shardfuse.frontend.pytorch.lowering.site import Rules, Site, decline_if, fitting
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Kind
from shardfuse.ir.extent import Extent, Shape, product
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.ops.attrs import IndexAttrs
from shardfuse.ir.ops.shapes import with_size

RULES = Rules()
_MASKS = (DataType.Bool, DataType.UInt8)


@RULES.add("view _unsafe_view _reshape_alias squeeze unsqueeze prims.squeeze")
def _reshape(at: Site, x: TensorView, *rest: Any) -> Any:
    if x.data_type is at.dtype:
        return at.reshape(x, at.shape)
    is_plain = all(dtype.kind in (Kind.INTEGER, Kind.FLOATING) for dtype in (x.data_type, at.dtype))
    decline_if(not is_plain or x.data_type.itemsize != at.dtype.itemsize)
    return at.ops._pointwise(ops.BITCAST, at.dtype, x)


@RULES.add("expand")
def _expand(at: Site, x: TensorView, *rest: Any, **options: Any) -> TensorView:
    return at.expand(x, at.shape)


@RULES.add("prims.broadcast_in_dim")
def _broadcast_in_dim(at: Site, x: TensorView, shape: Any, axes: Sequence[int]) -> TensorView:
    return at.ops.broadcast_in_dim(x, at.sizes(at.shape), axes)


@RULES.add("permute prims.transpose")
def _permute(at: Site, x: TensorView, axes: Sequence[int]) -> TensorView:
    return at.permute(x, axes)


@RULES.add("t transpose")
def _transpose(at: Site, x: TensorView, first: int = 0, second: int = -1) -> TensorView:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return at.permute(x, order)


def _position(at: Site, index: Any, length: Extent) -> Extent:
    """Counted from the start, and clamped. The capture holds only while the same case applies."""
    now, size = at.now(index), at.now(at.scalar(length))
    if not -size < now < size:
        return 0 if now < 0 else length
    return at.ops._extent(index) + (length if now < 0 else 0)


@RULES.add("slice")
def _slice(
    at: Site, x: TensorView, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> TensorView:
    axis = dim % x.ndim
    first = _position(at, start or 0, x.extents[axis])
    if step == 1:
        return at.narrow(x, axis, first, at.shape[axis])
    places = at.ops.iota(at.scalar(at.shape[axis]), at.scalar(first), step)
    return _at_places(at, ops.INDEX_SELECT, axis, places, x)


def _at_places(at: Site, op: ops.Op, axis: int, *given: TensorView) -> TensorView:
    """With indices of our own, so that no rank need ask whether another's were in range."""
    return at.ops._record_tensor(op, *given, attrs=IndexAttrs(axis, is_in_range=True))


@RULES.add("select")
def _select(at: Site, x: TensorView, dim: int, index: Any) -> TensorView:
    axis = dim % x.ndim
    return at.reshape(at.narrow(x, axis, _position(at, index, x.extents[axis]), 1), at.shape)


@RULES.add("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(at: Site, x: TensorView, sizes: Any, dim: int = 0) -> list[TensorView]:
    lengths = [shape[dim] for shape in at.shapes]
    spans = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return [at.narrow(x, dim % x.ndim, *span) for span in spans]


@RULES.add("unbind")
def _unbind(at: Site, x: TensorView, dim: int = 0) -> list[TensorView]:
    return [at.reshape(at.narrow(x, dim % x.ndim, n, 1), s) for n, s in enumerate(at.shapes)]


@RULES.add("cat prims.cat")
def _cat(at: Site, pieces: Sequence[TensorView], dim: int = 0) -> Any:
    # torch lets a 1-D empty tensor stand beside any other.
    kept = [at.cast(x, at.dtype) for x in pieces if 0 not in x.extents]
    if not kept:
        return at.full(at.shape, 0, at.dtype)
    return at.ops.cat(kept, dim) if kept[1:] else kept[0]


@RULES.add("slice_scatter")
def _slice_scatter(
    at: Site,
    base: TensorView,
    new: TensorView,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Any:
    axis, new = dim % base.ndim, at.cast(new, at.dtype)
    length, count = base.extents[axis], new.extents[axis]
    first = _position(at, start or 0, length)
    if step != 1:
        places = at.ops.iota(at.scalar(count), at.scalar(first), step)
        spread = at.ops.broadcast_in_dim(places, new.shape(), [axis])
        return _at_places(at, ops.SCATTER, axis, spread, new, base)
    after = at.narrow(base, axis, first + count, length - first - count)
    return _cat(at, [at.narrow(base, axis, 0, first), new, after], axis)


@RULES.add("select_scatter")
def _select_scatter(at: Site, base: TensorView, new: TensorView, dim: int, index: Any) -> Any:
    axis = dim % base.ndim
    return _slice_scatter(at, base, at.reshape(new, with_size(at.shape, axis, 1)), axis, index)


class _Diagonal:
    """A diagonal, as places along its two axes, which are moved last and flattened."""

    def __init__(
        self, at: Site, x: TensorView, length: Extent, offset: Any, dim1: int, dim2: int
    ) -> None:
        decline_if(not isinstance(offset, int))
        both = [dim1 % x.ndim, dim2 % x.ndim]
        self.order = [*(axis for axis in range(x.ndim) if axis not in both), *both]
        self.moved = at.permute(x, self.order)
        *batch, rows, columns = self.moved.extents
        self.flat = at.reshape(self.moved, (*batch, rows * columns))
        start = offset if offset >= 0 else -offset * columns
        self.places = at.ops.iota(at.scalar(length), at.scalar(start), at.scalar(columns + 1))


@RULES.add("diagonal")
def _diagonal(at: Site, x: TensorView, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> Any:
    own = _Diagonal(at, x, at.shape[-1], offset, dim1, dim2)
    return _at_places(at, ops.INDEX_SELECT, x.ndim - 2, own.places, own.flat)


@RULES.add("diagonal_scatter")
def _diagonal_scatter(
    at: Site, base: TensorView, new: TensorView, offset: Any = 0, dim1: int = 0, dim2: int = 1
) -> Any:
    own, axis = _Diagonal(at, base, new.extents[-1], offset, dim1, dim2), new.ndim - 1
    spread = at.ops.broadcast_in_dim(own.places, new.shape(), [axis])
    flat = _at_places(at, ops.SCATTER, axis, spread, at.cast(new, at.dtype), own.flat)
    back = [own.order.index(axis) for axis in range(base.ndim)]
    return at.permute(at.reshape(flat, own.moved.extents), back)


@RULES.add("unfold")
def _unfold(at: Site, x: TensorView, dim: int, size: Any, step: Any) -> TensorView:
    decline_if(not x.ndim)
    axis, fd = dim % x.ndim, at.ops
    starts = fd.broadcast(fd.iota(at.scalar(at.shape[axis]), None, step), [False, True])
    windows = _at_places(at, ops.INDEX_SELECT, axis, fd.add(starts, fd.iota(size)), x)
    return at.permute(windows, [*range(axis + 1), *range(axis + 2, x.ndim + 1), axis + 1])


@RULES.add("constant_pad_nd")
def _pad(at: Site, x: TensorView, widths: Sequence[Any], value: Any = 0) -> TensorView:
    return at.ops.pad(x, widths, fitting(value, at.dtype))


@RULES.add("flip prims.rev")
def _flip(at: Site, x: TensorView, dims: Sequence[int]) -> TensorView:
    for axis in dims if x.ndim else ():
        size = x.extents[axis]
        places = at.ops.iota(at.scalar(size), at.scalar(size - 1), -1)
        x = _at_places(at, ops.INDEX_SELECT, axis % x.ndim, places, x)
    return x


@RULES.add("repeat")
def _repeat(at: Site, x: TensorView, counts: Sequence[Any]) -> TensorView:
    sizes = (1,) * (len(counts) - x.ndim) + x.extents
    pairs = [(at.ops._extent(count), size) for count, size in zip(counts, sizes, strict=True)]
    spaced = at.reshape(x, tuple(n for size in sizes for n in (1, size)))
    return at.reshape(at.expand(spaced, tuple(itertools.chain(*pairs))), at.shape)


@RULES.add("embedding")
def _embedding(at: Site, weight: TensorView, indices: TensorView, *options: Any) -> TensorView:
    return at.ops.index_select(weight, indices, 0)


@RULES.add("one_hot")
def _one_hot(at: Site, classes: TensorView) -> TensorView:
    return at.ops.one_hot(classes, at.scalar(at.shape[-1]))


@RULES.add("index_select")
def _index_select(at: Site, x: TensorView, dim: int, index: TensorView) -> TensorView:
    decline_if(not x.ndim)
    return at.reshape(at.ops.index_select(x, index, dim), at.shape)


def _check_index(index: TensorView, x: TensorView, dim: int, *sources: TensorView) -> None:
    """torch takes a 0-d tensor as 1-D, and checks nothing about an empty index."""
    decline_if(not index.ndim or index.data_type.kind is not Kind.INTEGER)
    decline_if(any(other.ndim != index.ndim for other in (x, *sources)))
    covered = with_size(x.extents, dim % x.ndim, index.extents[dim])
    for shape in (covered, *(source.extents for source in sources)):
        spare = (size - used for size, used in zip(shape, index.extents, strict=True))
        decline_if(any(isinstance(n, int) and n < 0 for n in spare))


@RULES.add("gather")
def _gather(at: Site, x: TensorView, dim: int, index: TensorView, **options: Any) -> Any:
    """Picks before it subtracts a row's statistic, so that a loss never makes the log-softmax."""
    _check_index(index, x, dim)
    made, axis = x.producer, dim % x.ndim
    if made is not None and made.op is ops.SUB and len(given := operands(made)) == 2:
        rows = with_size(x.extents, axis, 1)
        is_whole = with_size(index.extents, axis, 1) == rows
        if is_whole and (given[0].extents, given[1].extents) == (x.extents, rows):
            return at.ops.sub(_gather(at, given[0], dim, index), given[1])
    return at.ops.gather(x, index, dim)


@RULES.add("scatter scatter_add")
def _scatter(at: Site, x: TensorView, dim: int, index: TensorView, source: Any, **how: Any) -> Any:
    decline_if(how or (at.node.name == "scatter_add" and at.dtype is DataType.Bool))
    if not x.ndim and not index.ndim and getattr(source, "ndim", 0) == 0:
        x, index = at.reshape(x, (1,)), at.reshape(index, (1,))
        source = at.reshape(source, (1,)) if isinstance(source, TensorView) else source
    _check_index(index, x, dim, *[source] * isinstance(source, TensorView))
    axis, fd = dim % x.ndim, at.ops
    covered = with_size(index.extents, axis, x.extents[axis])
    return _on_corner(
        at,
        x,
        covered,
        lambda part: getattr(fd, at.node.name)(part, index, fitting(source, at.dtype), dim),
    )


def _on_corner(
    at: Site, x: TensorView, shape: Shape, update: Callable[[TensorView], TensorView]
) -> TensorView:
    """Updates the leading entries of each axis. The capture holds while the same are short."""
    for axis, (used, size) in enumerate(zip(shape, x.extents, strict=True)):
        if at.now(at.scalar(used)) < at.now(at.scalar(size)):
            part = _on_corner(at, at.narrow(x, axis, 0, used), shape, update)
            return at.ops.cat([part, at.narrow(x, axis, used, size - used)], axis)
    return update(x)


class _Indexed:
    """Advanced indexing, as one index into the indexed axes, moved together and flattened."""

    def __init__(self, at: Site, x: TensorView, indices: Sequence[TensorView | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        axes, fd = list(given), at.ops
        # As in NumPy, the new axes come first unless the indexed ones are neighbours.
        self.axis = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        others = [axis for axis in range(x.ndim) if axis not in given]
        self.order = [*others[: self.axis], *axes, *others[self.axis :]]
        self.moved = at.permute(x, self.order)
        kept = tuple(x.extents[axis] for axis in others)
        self.before, self.after = kept[: self.axis], kept[self.axis :]
        self.table = at.reshape(self.moved, self.around((product(x.extents[a] for a in axes),)))
        flat: Any = None
        for axis, index in given.items():
            index, size = at.cast(index, DataType.Int), x.size(axis)
            place = fd.where(fd.lt(index, 0), fd.add(index, size), index)
            if flat is not None:  # a bad index must not turn into a good one of another row
                is_inside = fd.logical_and(fd.ge(place, 0), fd.lt(place, size))
                place = fd.where(is_inside, fd.add(fd.mul(flat, size), place), -1)
            flat = place
        self.index: TensorView = flat

    def around(self, middle: Shape) -> Shape:
        return (*self.before, *middle, *self.after)


@RULES.add("index _unsafe_index")
def _index(at: Site, x: TensorView, indices: Sequence[TensorView | None]) -> Any:
    indexed = _Indexed(at, x, indices)
    return at.ops.index_select(indexed.table, indexed.index, indexed.axis)


@RULES.add("index_put _unsafe_index_put")
def _index_put(
    at: Site,
    x: TensorView,
    indices: Sequence[TensorView | None],
    values: TensorView,
    accumulate: bool = False,
) -> Any:
    masks = [index for index in indices if index and index.data_type in _MASKS]
    if masks:
        decline_if(len(indices) > 1 or product(values.extents) != 1)
        mask = at.reshape(masks[0], masks[0].extents + (1,) * (x.ndim - masks[0].ndim))
        value = at.cast(at.reshape(values, ()), at.dtype)
        new = at.cast(at.ops.add(x, value), at.dtype) if accumulate else value
        return at.ops.where(at.cast(mask, DataType.Bool), new, x)
    decline_if(accumulate and at.dtype is DataType.Bool)
    indexed = _Indexed(at, x, indices)
    spread, count = indexed.around(indexed.index.extents), product(indexed.index.extents)
    values = at.reshape(values, values.extents[max(values.ndim - len(spread), 0) :])
    updates = at.reshape(at.expand(at.cast(values, at.dtype), spread), indexed.around((count,)))
    flat = at.reshape(indexed.index, (count,))
    places = at.ops.broadcast_in_dim(flat, updates.shape(), [indexed.axis])
    scatter = at.ops.scatter_add if accumulate else at.ops.scatter
    result = scatter(indexed.table, places, updates, indexed.axis)
    back = [indexed.order.index(axis) for axis in range(x.ndim)]
    return at.permute(at.reshape(result, indexed.moved.extents), back)
