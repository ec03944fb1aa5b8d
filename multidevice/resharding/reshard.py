"""From one layout to another: the layouts in between, and the collective for each step."""

import itertools
import math
from collections.abc import Collection

from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.mesh import DeviceMesh, ParallelType
from shardfuse.ir.tiling import MeshLevel, Tiling, has_window, mesh_axes, varying_axes, ways
from shardfuse.launch.transport import Kind


def route(source: Layout, target: Layout) -> list[Layout]:
    """The layouts after each step. Whatever can be cut off locally goes first, so less moves."""
    if source == target:
        return []
    if source.contains(target) or source.mesh != target.mesh:
        return [target]
    cut = _cut_towards(source, target)
    return [target] if cut == source else [cut, target]


def after_reduction(
    source: Layout, partial_over: Collection[ParallelType], target: Layout
) -> Layout:
    """Where one collective should leave partial results that are wanted as `target`."""
    if source.mesh == target.mesh:
        cut = _cut_towards(source, target)
        return cut if set(partial_over) <= set(cut.mesh_axes) else source
    team_size = math.prod(map(source.mesh.axis_size, partial_over))
    if target.mesh.size == 1 and team_size == source.mesh.size:
        is_member = target.mesh.ranks[0] in source.mesh
        root = target.mesh if is_member else DeviceMesh(source.mesh.ranks[:1])
        return Layout.replicated(root, len(source.axes))
    return source


def reduction_kind(source: Layout, target: Layout) -> Kind:
    if source.mesh != target.mesh:
        return Kind.reduce
    return Kind.all_reduce if source == target else Kind.reduce_scatter


def movement(source: Layout, target: Layout) -> tuple[Kind, list[ParallelType]]:
    """The collective for a step that `source.contains` rules out, and the mesh axes it spans
    (none between meshes).

    send_recv moves any layout to any other, and only the bytes that a rank lacks. The standard
    collectives are for the cases that they do exactly.
    """
    if source.mesh != target.mesh:
        return _between_meshes(source, target), []
    tails = [beyond_common(*pair) for pair in zip(source.axes, target.axes, strict=True)]
    leaving, arriving = (
        {axis for tail in side for axis in varying_axes(tail)} for side in zip(*tails, strict=True)
    )
    spanned = [axis for axis in source.mesh.axes if axis in leaving | arriving]
    if not arriving:
        return Kind.all_gather, spanned
    is_exchange = leaving == arriving and not any(itertools.starmap(_is_shift, tails))
    return Kind.all_to_all if is_exchange else Kind.send_recv, spanned


def _is_shift(held: Tiling, wanted: Tiling) -> bool:
    """Whether blocks stay blocks along this axis, so that a rank hears from only a few others."""
    if has_window(held) or has_window(wanted):
        return True
    return bool(held and wanted) and all(isinstance(level, MeshLevel) for level in (*held, *wanted))


def _between_meshes(source: Layout, target: Layout) -> Kind:
    if not source.mesh_axes:
        if not target.mesh_axes:
            return Kind.broadcast
        if _is_partition(target):
            return Kind.scatter
    if _is_partition(source) and source.mesh.size > target.mesh.size == 1:
        return Kind.gather
    return Kind.send_recv


def _is_partition(layout: Layout) -> bool:
    return math.prod(map(ways, layout.axes)) == layout.mesh.size


def _cut_towards(source: Layout, target: Layout) -> Layout:
    """`source`, with each axis that only needs cutting, by free mesh axes, as in `target`."""
    taken = set(source.mesh_axes)
    axes = []
    for held, wanted in zip(source.axes, target.axes, strict=True):
        leaving, arriving = beyond_common(held, wanted)
        axes.append(wanted if not leaving and taken.isdisjoint(mesh_axes(arriving)) else held)
    return Layout(source.mesh, tuple(axes))


def beyond_common(first: Tiling, second: Tiling) -> tuple[Tiling, Tiling]:
    common = 0
    while common < min(len(first), len(second)) and first[common] == second[common]:
        common += 1
    return first[common:], second[common:]
