"""For passes that work on each rank's shard by itself, within a global Fusion."""

from shardfuse.ir import ops
from shardfuse.ir.dtypes import Number
from shardfuse.ir.extent import Extent
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.ops.attrs import AxisAttrs
from shardfuse.ir.ops.shapes import with_size
from shardfuse.ir.tiling import in_blocks, ways
from shardfuse.ir.transforms.rewrite import Site
from shardfuse.stack import with_note


def builder_for(site: Site) -> Builder:
    return Builder(site.fusion, with_note(site.expr.source, f" (for {site.expr.op})"))


def stacked(build: Builder, tensor: TensorView, axis: int, fill: Number) -> TensorView:
    """With an axis for the ranks and one for a shard, padded with `fill`, in the place of one."""
    layout = layout_of(tensor)
    shape = with_size(tensor.extents, axis, ways(layout.axes[axis]), longest_shard(tensor, axis))
    padding = build.constant(fill, tensor.data_type)
    cut = layout.with_axis(axis, in_blocks(layout.axes[axis]), ())
    attrs = AxisAttrs(axis)
    return build.record(ops.STACK_SHARDS, tensor, padding, attrs=attrs, shape=shape, layout=cut)


def longest_shard(tensor: TensorView, axis: int) -> Extent:
    return layout_of(tensor).largest_shape(tensor.extents)[axis]
