"""What a mesh dimension of size 1 shards. It cuts nothing, so no Layout shows it.

A program should still see the same shardings on one device as on many. So they are propagated
again, on meshes in which each such dimension has two ranks.
"""

import numpy

from shardfuse.ir.concretize import concretize
from shardfuse.ir.digits import Digits, MeshDigit
from shardfuse.ir.domain import IterDomain
from shardfuse.ir.extent import Sizes
from shardfuse.ir.fusion import Fusion
from shardfuse.ir.layout import Layout, digits_of, layout_of, set_layout
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.rewrite import copy_fusion
from shardfuse.ir.tensor_view import TensorView
from shardfuse.multidevice.propagate import propagate


def widened_output_layouts(fusion: Fusion, sizes: Sizes) -> list[Layout]:
    widened = copy_fusion(concretize(fusion, sizes)[0])
    for tensor in widened.tensors():
        if tensor.mesh is not None:
            _widen(tensor, tensor.mesh)
    return list(map(layout_of, propagate(widened).returned()))


def _widen(tensor: TensorView, mesh: DeviceMesh) -> None:
    domain, is_inherited = tensor.domain(), tensor.mesh_is_inherited
    units = [along for along in mesh.axes if mesh.axis_size(along) == 1]

    def digits(logical: IterDomain) -> Digits:
        loops = (axis for axis in domain.loop if logical in domain.logical_ancestors(axis))
        added = (MeshDigit(axis.parallel_type, 2) for axis in loops if axis.parallel_type in units)
        return (*digits_of(tensor, [logical])[0], *added)

    shape = [max(size, 2) for size in mesh.shape]
    wide = DeviceMesh(numpy.arange(numpy.prod(shape)).reshape(shape))
    layout = Layout(wide, tuple(map(digits, tensor.axes)))
    set_layout(tensor, layout, list(map(digits, tensor.reduction_axes)))
    tensor.mesh_is_inherited = is_inherited
