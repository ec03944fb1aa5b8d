"""A fused kernel's dropout depends on how the work is cut, so a backward is cut as its forward was.

The log-sum-exp goes from one to the other, and its layout decides for both.
"""

from shardfuse.ir import ops
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import (
    TensorView,
    before_sets,
    involved,
    operands,
    tensors,
)
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops.attention_roles import LAST_AXES
from shardfuse.ir.ops.attrs import AttentionAttrs
from shardfuse.ir.tiling import MeshLevel, in_blocks, is_ragged, mesh_axes
from shardfuse.ir.transforms.rewrite import Site, rewrite
from shardfuse.multidevice.decomposition.ring_attention import roles_of


def pin_dropout(fusion: Fusion) -> Fusion:
    """Takes and returns a propagated Fusion."""
    if not any(map(draws_by_shard, fusion.exprs())):
        return fusion
    return rewrite(fusion, _cut_like_its_sums)


def draws_by_shard(expr: Expr) -> bool:
    has_dropout = isinstance(expr.attrs, AttentionAttrs) and expr.attrs.dropout > 0
    return has_dropout and not operands(expr)[-1].ndim


def _cut_like_its_sums(site: Site) -> None:
    if not draws_by_shard(expr := site.expr):
        return site.keep()
    roles, given, build = roles_of(expr), tensors(site.inputs), site.build
    sums = layout_of(before_sets(involved(expr)[roles.index("logsumexp")]))
    *heads, rows = (in_blocks(levels) if is_ragged(levels) else levels for levels in sums.axes)
    along, lengths = mesh_axes(rows), [x.extents[-2] for x in given[:2]]
    is_ring = len(along) == 1 and 1 not in lengths
    blocks = (MeshLevel(along[0], sums.mesh.axis_size(along[0])),) if is_ring else ()

    def layout(tensor: TensorView, role: str) -> Layout:
        cuts = [*heads, blocks, *[()] * (len(LAST_AXES[role]) - 1)]
        sized = zip(cuts, tensor.extents, strict=False)
        return Layout(sums.mesh, tuple(() if size == 1 else levels for levels, size in sized))

    placed = [build.moved(x, layout(x, role)) for x, role in zip(given, roles, strict=False)]
    outputs = zip(tensors(site.outputs), roles[len(given) :], strict=True)
    made = [build.tensor(x.data_type, x.extents, layout(x, role)) for x, role in outputs]
    site.keep(placed, made)
    for output, tensor in zip(site.outputs, made, strict=True):
        site.build.define(output, ops.SET, tensor)
