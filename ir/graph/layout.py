"""Layouts: the frozen, comparable form of a tensor's mesh and loop transforms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from shardfuse.errors import ShardingError
from shardfuse.ir.extent import Extent, Requirement, Shape, Sizes, evaluate, substitute
from shardfuse.ir.graph.container import IrContainer
from shardfuse.ir.graph.domain import (
    IterDomain,
    Merge,
    Resize,
    Split,
    Swizzle1D,
    TensorDomain,
    new_axis,
)
from shardfuse.ir.mesh import MESH_AXES, Coordinates, DeviceMesh, ParallelType
from shardfuse.ir.ops.shapes import Domain, Reduced
from shardfuse.ir.tiling import (
    Level,
    LocalLevel,
    MeshLevel,
    RaggedLevel,
    StreamLevel,
    Tiling,
    Window,
    at_rest,
    canonical,
    cuts_of,
    local_length,
    mesh_axes,
    stream_levels,
)

if TYPE_CHECKING:
    from shardfuse.ir.graph.tensor_view import TensorView


@dataclass(frozen=True)
class Layout:
    """Tiling for each logical axis but reductions. Along other mesh axes, data is replicated."""

    mesh: DeviceMesh
    axes: tuple[Tiling, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.mesh, self.axes))

    @staticmethod
    def replicated(mesh: DeviceMesh, ndim: int) -> Layout:
        return Layout(mesh, ((),) * ndim)

    @cached_property
    def mesh_axes(self) -> list[ParallelType]:
        return mesh_axes(level for levels in self.axes for level in levels)

    @cached_property
    def streams(self) -> list[StreamLevel]:
        return stream_levels(level for levels in self.axes for level in levels)

    def with_axis(self, axis: int, *levels: Tiling) -> Layout:
        """With axes of these levels in the place of one."""
        return Layout(self.mesh, (*self.axes[:axis], *levels, *self.axes[axis + 1 :]))

    def at_steps(self, indices: Sizes) -> Layout:
        """With numbers in the place of these loops' indices."""

        def settled(level: Level | Window) -> Level | Window:
            if not isinstance(level, StreamLevel):
                return level
            return replace(level, step=substitute(level.step, indices))

        return Layout(self.mesh, tuple(tuple(map(settled, levels)) for levels in self.axes))

    def coordinates(self, rank: int) -> Coordinates:
        """As in nvFuser, a rank outside the mesh has the shapes of the first one in it."""
        return self.mesh.coordinates(rank if rank in self.mesh else self.mesh.ranks[0])

    def local_shape(self, shape: Shape, rank: int) -> Shape:
        at = self.coordinates(rank)
        return tuple(local_length(*axis, at) for axis in zip(self.axes, shape, strict=True))

    def largest_shape(self, shape: Shape) -> Shape:
        """Every cut gives the first rank the most."""
        return self.local_shape(shape, self.mesh.ranks[0])

    def contains(self, other: Layout) -> bool:
        """Whether every rank's shard under `other` is part of what it holds under this one."""
        axes = self.axes
        if self.mesh != other.mesh:
            same = _same_axes(self.mesh, other.mesh)
            if same is None or not same.keys() >= set(self.mesh_axes):
                return False
            axes = tuple(_renamed(levels, same) for levels in axes)
        pairs = zip(axes, other.axes, strict=True)
        return all(at_rest(theirs[: len(ours)]) == at_rest(ours) for ours, theirs in pairs)

    def on(self, mesh: DeviceMesh) -> Layout:
        """The most similar layout on another mesh. Mesh axes match by name, or else by place."""
        names = {axis: self.mesh.axis_name(axis) for axis in self.mesh_axes}
        by_name = dict(zip(mesh.names, mesh.axes, strict=True))
        spare = [axis for name, axis in by_name.items() if name not in names.values()]
        found = ((axis, by_name.get(name, axis in spare and axis)) for axis, name in names.items())
        same = {a: b for a, b in found if b and mesh.axis_size(b) == self.mesh.axis_size(a)}
        fitting = (levels if same.keys() >= set(mesh_axes(levels)) else () for levels in self.axes)
        return Layout(mesh, tuple(_renamed(levels, same) for levels in fitting))

    def __str__(self) -> str:
        def describe(level: Level | Window) -> str:
            if isinstance(level, Window):
                return f"from {level.start} of {level.total}"
            if isinstance(level, LocalLevel):
                return f"each {level.block}"
            if isinstance(level, StreamLevel):
                ring = "" if level.ring is None else f" round {self.mesh.axis_name(level.ring)}"
                return f"step {level.step} of {level.ways}{ring}"
            name = self.mesh.axis_name(level.axis)
            if isinstance(level, RaggedLevel):
                return f"{name} by groups"
            return name if level.block == 1 else f"{name} by {level.block}"

        axes = (" > ".join(map(describe, levels)) or "-" for levels in self.axes)
        return f"[{', '.join(axes)}]"


@lru_cache(maxsize=1 << 10)
def _same_axes(whole: DeviceMesh, part: DeviceMesh) -> dict[ParallelType, ParallelType] | None:
    """The axes along which every rank of `part` has one place in both. None unless it is a part."""
    if not all(rank in whole for rank in part.ranks):
        return None
    places = [(whole.coordinates(rank), part.coordinates(rank)) for rank in part.ranks]
    return {
        ours: theirs
        for ours in whole.axes
        for theirs in part.axes
        if whole.axis_size(ours) == part.axis_size(theirs)
        and all(here[ours] == there[theirs] for here, there in places)
    }


def _renamed(levels: Tiling, axes: dict[ParallelType, ParallelType]) -> Tiling:
    return tuple(
        replace(level, axis=axes[level.axis])
        if isinstance(level, MeshLevel) and level.axis in axes
        else level
        for level in levels
    )


@dataclass(frozen=True, eq=False)
class Form:
    """All that passes read of a tensor's domain and mesh. Tensors that are alike mostly share one,
    so what is worked out for it serves every layer."""

    extents: Shape
    layout: Layout
    reductions: tuple[Tiling, ...]
    is_sharded: bool  # if only over a mesh axis of one rank
    # For each axis, whether it has one element on each rank, as one of partial results has.
    are_ranks: tuple[bool, ...]
    # What `new_domain` makes the domain from, and how many axes that adds to the logical ones.
    written: tuple[Sequence[Tiling], Sequence[Tiling]]
    added_axes: int = 0
    model: TensorDomain | None = None  # if it was written, such a domain, which is only to be read


def form_of(tensor: TensorView) -> Form:
    if (form := tensor.form) is None or form.layout.mesh is not (mesh := tensor.mesh):
        mesh = tensor.mesh
        assert mesh is not None, f"{tensor} has no mesh"
        if tensor.is_bare and form is None:
            form = _written_form(
                tensor.logical_shape, Layout.replicated(mesh, tensor.ndim), (), id(mesh)
            )
        else:
            form = _read_form(tensor.domain(), mesh)
        tensor.form = form if tensor.is_frozen else None
    return form


def layout_of(tensor: TensorView) -> Layout:
    if (form := tensor.form) is not None and form.layout.mesh is tensor.mesh:
        return form.layout
    return form_of(tensor).layout


def _read_form(domain: TensorDomain, mesh: DeviceMesh) -> Form:
    kept, reduced = ([a for a in domain.logical if a.reduced is side] for side in (False, True))
    axes, reductions = (_tilings(domain, mesh, side) for side in (kept, reduced))
    is_sharded = any(axis.parallel_type in MESH_AXES for axis in domain.loop)
    are_ranks = tuple(axis.parallel_type in MESH_AXES for axis in kept)
    extents = tuple(axis.size for axis in kept)
    return Form(extents, Layout(mesh, axes), reductions, is_sharded, are_ranks, (axes, reductions))


@lru_cache(maxsize=1 << 12)
def _written_form(
    shape: Domain, layout: Layout, reductions: tuple[Tiling, ...], identity: int
) -> Form:
    """`identity` is the mesh's, as equal meshes may differ in their names."""
    domain = new_domain(shape, layout.axes, reductions)
    written, added = (layout.axes, reductions), len(domain.all_axes()) - len(shape)
    return replace(_read_form(domain, layout.mesh), written=written, added_axes=added, model=domain)


def new_domain(
    shape: Domain, axes: Sequence[Tiling] = (), reductions: Sequence[Tiling] = ()
) -> TensorDomain:
    """In a container of its own."""
    container = IrContainer()
    domain = TensorDomain(
        new_axis(container, x.size, True) if isinstance(x, Reduced) else new_axis(container, x)
        for x in shape
    )
    if any(axes) or any(reductions):
        _write_loops(domain, axes, reductions)
    return domain


def layout_at(tensor: TensorView, shape: tuple[int, ...]) -> Layout:
    """The layout at a known shape, which need not say what the extents' symbols are."""
    sized = type(tensor)(tensor.container, tensor.data_type, tensor.domain().at(shape), tensor.name)
    sized.mesh = tensor.mesh
    return layout_of(sized)


def tilings_of(tensor: TensorView, axes: Sequence[IterDomain]) -> tuple[Tiling, ...]:
    return _tilings(tensor.domain(), tensor.mesh, axes)


def _tilings(
    domain: TensorDomain, mesh: DeviceMesh | None, axes: Sequence[IterDomain]
) -> tuple[Tiling, ...]:
    if not axes or all(axis.parallel_type is ParallelType.serial for axis in domain.loop):
        return ((),) * len(axes)
    uses = {step.ends[0][0]: step for step in domain.transforms}

    def swizzled(axis: IterDomain) -> IterDomain:
        return step.result if isinstance(step := uses.get(axis), Swizzle1D) else axis

    def read(axis: IterDomain, unit: Extent) -> Tiling:
        """`unit` is the number of elements in one step along this axis."""
        if (along := axis.parallel_type) in MESH_AXES:
            assert mesh is not None
            cut = (along, mesh.axis_size(along), unit)
            return (RaggedLevel(*cut, axis.grouping) if axis.grouping else MeshLevel(*cut),)
        ring = step.along if isinstance(step := uses.get(axis), Swizzle1D) else None
        if (loop := swizzled(axis)).step is not None:
            steps = evaluate(loop.size, {})
            return (StreamLevel(loop.parallel_type, steps, unit, loop.step, ring),)
        if isinstance(split := uses.get(axis), Resize):
            return (Window(split.start, split.result.size), *read(split.result, unit))
        if not isinstance(split, Split):  # nothing after a merge or a swizzle is sharded
            return (LocalLevel(unit),)
        is_dealt = split.outer.parallel_type in MESH_AXES or swizzled(split.outer).step is not None
        chunked = is_dealt and not split.inner_split
        outer_unit = unit * (split.block if chunked else split.inner.size)
        return read(split.outer, outer_unit) + read(split.inner, unit)

    return tuple(canonical(read(axis, 1), axis.size) for axis in axes)


def set_layout(tensor: TensorView, layout: Layout, reductions: Sequence[Tiling] = ()) -> None:
    """Writes a layout, and the levels of the reduction axes, as loop transforms."""
    tensor.set_device_mesh(mesh := layout.mesh)
    if tensor.is_frozen:
        cuts = tuple(reductions) if any(reductions) else ()
        tensor.set_form(_written_form(tensor.logical_shape, layout, cuts, id(mesh)))
    else:
        _write_loops(tensor.domain(), layout.axes, reductions)


def _write_loops(
    domain: TensorDomain, axes: Sequence[Tiling], reductions: Sequence[Tiling]
) -> None:
    domain.reset()
    kept, reduced = ([a for a in domain.logical if a.reduced is side] for side in (False, True))
    wanted = [*zip(kept, axes, strict=True), *zip(reduced, reductions, strict=False)]
    for axis, levels in wanted:
        first = domain.loop.index(axis)
        if levels and isinstance(levels[0], Window):
            domain.resize(first, levels[0].start, levels[0].total)
        for position, level in enumerate(cuts_of(levels), first):
            if isinstance(level, LocalLevel):
                domain.split(position, level.block, inner_split=True)
                continue
            if levels != (MeshLevel(level.axis, level.ways),) or axis.size != level.ways:
                domain.split(position, level.ways, inner_split=False, block=level.block)
            if isinstance(level, StreamLevel):
                if level.ring is not None:
                    domain.swizzle(position, level.ring)
                domain.loop[position].step = level.step
            elif isinstance(level, RaggedLevel):
                domain.loop[position].grouping = level.grouping
            domain.loop[position].parallelize(level.axis)


def check_sharding(tensor: TensorView) -> dict[Requirement, str]:
    """Raises unless the transforms describe a sharding. Returns what only sizes can settle."""
    if tensor.is_bare:
        return {}
    domain = tensor.domain()
    mixed: set[IterDomain] = set()
    for step in domain.transforms:
        sources, made = step.ends
        if isinstance(step, Merge | Swizzle1D) or not mixed.isdisjoint(sources):
            mixed.update(made)
        for source in sources:
            if source.parallel_type in MESH_AXES:
                raise ShardingError(
                    f"{tensor}: {source} was parallelized after it was transformed; "
                    "parallelize one of the current loop axes, from axis()"
                )
    requirements = {}
    taken: set[tuple[ParallelType, bool]] = set()
    for axis in domain.loop:
        if (along := axis.parallel_type) not in MESH_AXES:
            continue
        if tensor.mesh is None:
            raise ShardingError(f"{tensor} is sharded but has no mesh; call set_device_mesh on it")
        if along not in tensor.mesh.axes:
            names = " or ".join(other.name for other in tensor.mesh.axes)
            raise ShardingError(
                f"{tensor}: its mesh has no {along.name}; use {names}, or a mesh of more dimensions"
            )
        if axis in mixed:
            raise ShardingError(
                f"{tensor}: {axis} comes from a merge or a swizzle, so a shard would not be a box; "
                "reshape the tensor and split the new axis"
            )
        if (along, axis.reduced) in taken:
            raise ShardingError(f"{tensor}: {along.name} shards two axes; drop one of them")
        taken.add((along, axis.reduced))
        ranks = tensor.mesh.axis_size(along)
        if not isinstance(axis.size, int):
            subject = f"{tensor}: the size of {axis}, which is not split, and of {along.name}"
            requirements[Requirement(axis.size, ranks, equal=True)] = subject
        elif axis.size != ranks:
            raise ShardingError(
                f"{tensor}: {axis} has {axis.size} steps but {along.name} of the mesh has {ranks} "
                f"ranks; use outer_split(axis, {ranks}) and parallelize the outer piece"
            )
    return requirements
