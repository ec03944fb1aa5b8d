"""For passes that work on each rank's shard by itself, within a global Fusion."""

from shardfuse.ir import ops
from shardfuse.ir.dtypes import Number
from shardfuse.ir.extent import Extent
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.ops.shapes import with_size
from shardfuse.ir.tiling import in_blocks, local_length, ways
from shardfuse.ir.transforms.rewrite import Site


def builder_for(site: Site) -> Builder:
    return Builder(site.fusion, f"{site.expr.source} (for {site.expr.op})")


def placed(build: Builder, tensor: TensorView, layout: Layout) -> TensorView:
    set_layout(moved := build.record(ops.SET, tensor), layout)
    return moved


def stacked(build: Builder, tensor: TensorView, axis: int, fill: Number) -> TensorView:
    """With an axis for the ranks and one for a shard, padded with `fill`, in the place of one."""
    layout = layout_of(tensor)
    shape = with_size(tensor.extents, axis, ways(layout.axes[axis]), longest_shard(tensor, axis))
    padding = build.constant(fill, tensor.data_type)
    shards = build.record(ops.STACK_SHARDS, tensor, padding, shape=shape, axes=[axis])
    set_layout(shards, layout.with_axis(axis, in_blocks(layout.axes[axis]), ()))
    return shards


def longest_shard(tensor: TensorView, axis: int) -> Extent:
    """Every cut gives the first rank the most."""
    layout = layout_of(tensor)
    first = layout.coordinates(layout.mesh.ranks[0])
    return local_length(layout.axes[axis], tensor.extents[axis], first)
