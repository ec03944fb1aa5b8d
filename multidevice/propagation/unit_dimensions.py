"""What a mesh dimension of size 1 shards. It cuts nothing, so no Layout shows it.

A program should still see the same shardings on one device as on many. So they are propagated
again, on meshes in which each such dimension has two ranks.
"""

import numpy

from shardfuse.ir.extent import Sizes
from shardfuse.ir.graph.domain import IterDomain
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout, tilings_of
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.tiling import MeshLevel, Tiling
from shardfuse.ir.transforms.concretize import concretize
from shardfuse.ir.transforms.rewrite import copy_fusion
from shardfuse.multidevice.propagation.propagate import propagate


def widened_output_layouts(fusion: Fusion, sizes: Sizes) -> list[Layout]:
    widened = copy_fusion(concretize(fusion, sizes)[0])
    for tensor in widened.tensors():
        if tensor.mesh is not None:
            _widen(tensor, tensor.mesh)
    return list(map(layout_of, propagate(widened).returned()))


def _widen(tensor: TensorView, mesh: DeviceMesh) -> None:
    domain, is_inherited = tensor.domain(), tensor.mesh_is_inherited
    units = [along for along in mesh.axes if mesh.axis_size(along) == 1]

    def levels(logical: IterDomain) -> Tiling:
        loops = (axis for axis in domain.loop if logical in domain.logical_ancestors(axis))
        added = (MeshLevel(axis.parallel_type, 2) for axis in loops if axis.parallel_type in units)
        return (*tilings_of(tensor, [logical])[0], *added)

    shape = [max(size, 2) for size in mesh.shape]
    wide = DeviceMesh(numpy.arange(numpy.prod(shape)).reshape(shape))
    layout = Layout(wide, tuple(map(levels, tensor.axes)))
    set_layout(tensor, layout, list(map(levels, tensor.reduction_axes)))
    tensor.mesh_is_inherited = is_inherited
