"""Adds a product's bias once, where the product is a sum of parts."""

from collections.abc import Callable, Sequence

from shardfuse.ir import ops
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView


def with_addend(
    build: Builder,
    total: TensorView,
    addend: TensorView,
    axes: Sequence[int],
    moved: Callable[[TensorView, Layout], TensorView],
) -> TensorView:
    """`axes` are those of the total that the addend has."""
    mesh, tilings = layout_of(total).mesh, layout_of(total).axes
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(total.extents))
    # An axis of size 1 cannot stay sharded through a broadcast, so it is cut afterwards.
    kept = tuple(() if n == 1 else levels for n, levels in zip(shape, tilings, strict=True))
    placed = moved(addend, Layout(mesh, tuple(kept[axis] for axis in sorted(axes))))
    spread = build.record(ops.BROADCAST, placed, shape=shape, layout=Layout(mesh, kept))
    matching = zip(shape, total.extents, tilings, strict=True)
    cut = tuple(levels if size == whole else () for size, whole, levels in matching)
    widened = build.cast(moved(spread, Layout(mesh, cut)), total.data_type)
    return build.pointwise(ops.ADD, total, widened)
