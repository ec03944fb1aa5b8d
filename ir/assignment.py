"""A sharding of an Expr's factors, and the layouts that let it run with no communication."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, wraps
from typing import Any, TypeVar, cast

from shardfuse.ir import ops
from shardfuse.ir.extent import Shape, floor_div
from shardfuse.ir.graph.layout import Form, Layout, form_of
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import DeviceMesh, ParallelType
from shardfuse.ir.ops.attrs import Attrs, PartialAttrs, ReductionAttrs
from shardfuse.ir.ops.factors import Factor
from shardfuse.ir.tiling import (
    MeshLevel,
    RaggedLevel,
    Tiling,
    Window,
    canonical,
    cuts_of,
    flatten,
    has_window,
    in_blocks,
    is_ragged,
    mesh_axes,
    mesh_levels,
    unflatten,
    ways,
)

Method = TypeVar("Method", bound=Callable[..., Any])


def _remembered(method: Method) -> Method:
    """Layers repeat their ops, and so ask the same of the same Assignment."""

    @wraps(method)
    def remembered(self: Assignment, *arguments: Hashable) -> Any:
        if (answer := self._answers.get(key := (method, arguments))) is None:
            answer = self._answers[key] = method(self, *arguments)
        return answer

    return cast(Method, remembered)


@dataclass(frozen=True)
class Assignment:
    """Tiling for each factor. A slot is a tensor's place among the operands, then the results."""

    mesh: DeviceMesh
    shapes: tuple[Shape, ...]
    factors: tuple[Factor, ...]
    levels: tuple[Tiling, ...]
    _answers: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False)

    @staticmethod
    def unsharded(expr: Expr, mesh: DeviceMesh) -> Assignment:
        parts = expr.partial_axes
        shapes = [x.extents for x in expr.inputs if isinstance(x, TensorView)]
        shapes += [x.extents[parts:] for x in expr.outputs if isinstance(x, TensorView)]
        return _unsharded(expr.op, tuple(shapes), expr.attrs, mesh, id(mesh))

    @cached_property
    def reductions(self) -> tuple[Tiling, ...]:
        """The levels of the reduced factors."""
        return tuple(cuts for f, cuts in zip(self.factors, self.levels, strict=True) if f.reduced)

    @cached_property
    def partial_over(self) -> list[ParallelType]:
        """The mesh axes along which each rank computes only a partial result."""
        return mesh_axes(level for levels in self.reductions for level in levels)

    @_remembered
    def layout(self, slot: int) -> Layout:
        axes: list[Tiling] = [()] * len(self.shapes[slot])
        for factor, levels in zip(self.factors, self.levels, strict=True):
            if levels and factor.axes[slot]:
                spread = self._spread(factor, levels, slot)
                assert spread is not None
                for axis, axis_levels in zip(factor.axes[slot], spread, strict=True):
                    axes[axis] = axis_levels
        return Layout(self.mesh, tuple(axes))

    @_remembered
    def layout_without_windows(self, slot: int) -> Layout:
        """As `layout`, but a window of an axis is cut afresh, as any other tensor would be."""
        axes = zip(self.layout(slot).axes, self.shapes[slot], strict=True)
        return Layout(self.mesh, tuple(canonical(cuts_of(levels), n) for levels, n in axes))

    def following(self, slot: int, layout: Layout, for_result: bool = False) -> Assignment:
        """Adopts what it can of a tensor's layout. Earlier claims win.

        `for_result` asks how a result should be laid out, rather than how to compute it. A mesh
        axis that shards a reduced factor may then shard another one too (a reduce-scatter), and a
        sharding that the op cannot keep gives way to a like one, not to none.
        """
        return self._following(slot, layout.axes, for_result) if any(layout.axes) else self

    @_remembered
    def _following(self, slot: int, axes: tuple[Tiling, ...], for_result: bool) -> Assignment:
        layout = Layout(self.mesh, axes)
        candidates = (
            self._gather(factor, layout, slot) if for_result or not factor.is_sequential else ()
            for factor in self.factors
        )
        exact = self._claiming(candidates, for_result)
        if not for_result:
            return exact
        return exact._claiming((self._nearest(f, layout, slot) for f in self.factors), for_result)

    def reducing(self, reductions: Sequence[Tiling]) -> Assignment:
        """Adopts levels for the reduced factors."""
        return self._reducing(tuple(reductions)) if any(reductions) else self

    @_remembered
    def _reducing(self, reductions: tuple[Tiling, ...]) -> Assignment:
        remaining = iter(reductions)
        return self._claiming(next(remaining, ()) if f.reduced else () for f in self.factors)

    def _claiming(self, candidates: Iterable[Tiling], share_reduced: bool = False) -> Assignment:
        claimed = list(self.levels)
        for index, (factor, candidate) in enumerate(zip(self.factors, candidates, strict=True)):
            held = claimed[index]
            if len(candidate) <= len(held) or candidate[: len(held)] != held:
                continue
            rivals = zip(self.factors, claimed, strict=True)
            if any(
                cuts and other is not factor and other.axes == factor.axes for other, cuts in rivals
            ):
                continue
            taken = {
                axis
                for other, levels in zip(self.factors, claimed, strict=True)
                if not (share_reduced and other.reduced and not factor.reduced)
                for axis in mesh_axes(levels)
            }
            added = mesh_axes(candidate[len(held) :])
            if taken.isdisjoint(added) and self._fits(factor, candidate):
                claimed[index] = candidate
        return Assignment(self.mesh, self.shapes, self.factors, tuple(claimed))

    def _fits(self, factor: Factor, levels: Tiling) -> bool:
        on_mesh = all(
            level.axis in self.mesh.axes and self.mesh.axis_size(level.axis) == level.ways
            for level in mesh_levels(levels)
        )
        slots = (slot for slot, axes in enumerate(factor.axes) if axes)
        return on_mesh and all(self._spread(factor, levels, slot) is not None for slot in slots)

    def _shape_of(self, factor: Factor, slot: int) -> Shape:
        shape = tuple(self.shapes[slot][axis] for axis in factor.axes[slot])
        if factor.period is None:
            return shape
        return floor_div(shape[0], factor.period), factor.period

    def _spread(self, factor: Factor, levels: Tiling, slot: int) -> tuple[Tiling, ...] | None:
        """From a factor's levels to those of its axes in one tensor."""
        shape = self._shape_of(factor, slot)
        if slot in factor.ragged:
            cuts = [x for x in levels if type(x) is MeshLevel and isinstance(x.block, int)]
            ragged = (
                RaggedLevel(cut.axis, cut.ways, cut.block, factor.grouping, tuple(cuts[:depth]))
                for depth, cut in enumerate(cuts)
            )
            return (tuple(ragged),) if len(cuts) == len(levels) else None
        if is_ragged(levels) and not _is_one_axis(factor):
            return None
        if factor.windows:
            return (canonical((factor.windows[slot], *levels), shape[0]),)
        if factor.period is None:
            return unflatten(levels, shape)
        return (flatten([(), levels], shape),)

    def _gather(self, factor: Factor, layout: Layout, slot: int) -> Tiling:
        """From the levels of a tensor's axes to the factor's; none if they do not translate."""
        axes = [layout.axes[axis] for axis in factor.axes[slot]]
        if not any(axes):
            return ()
        shape = self._shape_of(factor, slot)
        if slot in factor.ragged:
            ragged = (x for x in axes[0] if isinstance(x, RaggedLevel))
            is_ragged_first = isinstance(axes[0][0], RaggedLevel)
            return (
                tuple(x.of_groups for x in ragged if x.grouping == factor.grouping)
                * is_ragged_first
            )
        if any(map(is_ragged, axes)) and not _is_one_axis(factor):
            return ()
        if factor.windows:
            return axes[0] if factor.windows[slot] == Window(0, shape[0]) else ()
        if factor.period is None:
            return flatten(axes, shape)
        parts = unflatten(axes[0], shape)
        return parts[1] if parts and not parts[0] else ()

    def _nearest(self, factor: Factor, layout: Layout, slot: int) -> Tiling:
        """The same mesh axes, cutting the longer axis of a cat, or the first one of a reshape."""
        held = tuple(level for axis in factor.axes[slot] for level in layout.axes[axis])
        held = in_blocks(held) if is_ragged(held) else held
        if factor.windows:
            return canonical(held, factor.windows[slot].total)
        if not held or factor.period is not None or all(len(axes) < 2 for axes in factor.axes):
            return ()
        first, *rest = self._shape_of(factor, -1)
        if isinstance(first, int) and first < ways(held):
            return ()
        return flatten([in_blocks(held), *[()] * len(rest)], (first, *rest))


def _is_one_axis(factor: Factor) -> bool:
    return factor.period is None and not factor.windows and max(map(len, factor.axes)) == 1


@lru_cache(maxsize=1 << 12)
def _unsharded(
    op: ops.Op, shapes: tuple[Shape, ...], attrs: Attrs, mesh: DeviceMesh, identity: int
) -> Assignment:
    """`identity` is the mesh's, as equal meshes may differ in their names."""
    factors = tuple(op.factors(shapes, attrs))
    return Assignment(mesh, shapes, factors, ((),) * len(factors))


def joins_parts(expr: Expr) -> bool:
    """Whether it reduces axes that hold one partial result for each rank, and nothing else."""
    is_laid_out = expr.op.kind is ops.OpKind.REDUCTION and operands(expr)[0].mesh is not None
    return is_laid_out and _joins_parts(expr.op, expr.attrs, form_of(operands(expr)[0]))


def _joins_parts(op: ops.Op, attrs: Attrs, source: Form) -> bool:
    if op.kind is not ops.OpKind.REDUCTION or not isinstance(attrs, ReductionAttrs):
        return False
    return not attrs.partial_axes and all(source.are_ranks[axis] for axis in attrs.axes)


def is_resharding(expr: Expr) -> bool:
    """Whether the Expr, with its tensors laid out as they are, needs data from another rank."""
    forms = [x.mesh and form_of(x) for x in expr.inputs + expr.outputs if type(x) is TensorView]
    if not forms or None in forms:
        return False
    if expr.op.is_routed or expr.op.is_on_shards:
        return expr.op.is_routed
    return _is_resharding(expr.op, expr.attrs, *forms)


@lru_cache(maxsize=1 << 13)
def _is_resharding(op: ops.Op, attrs: Attrs, *forms: Form) -> bool:
    layouts, shapes = [form.layout for form in forms], [form.extents for form in forms]
    if all(layout.mesh == layouts[0].mesh and not any(layout.axes) for layout in layouts):
        return False
    if op is ops.SET:
        return not layouts[0].contains(layouts[1])
    if any(layout.streams for layout in layouts):  # only a decomposed Fusion has loops
        return _joins_parts(op, attrs, forms[0])
    parts = attrs.partial_axes if isinstance(attrs, PartialAttrs) else 0
    shapes[-1] = shapes[-1][parts:]
    mesh, result = layouts[-1].mesh, layouts[-1].axes
    partial_over = Layout(mesh, result[:parts]).mesh_axes
    if partial_over:
        layouts[-1] = Layout(mesh, result[parts:])
    assignment = _unsharded(op, tuple(shapes), attrs, mesh, id(mesh))
    windowed = {
        n for layout in layouts for n, levels in enumerate(layout.axes) if has_window(levels)
    }
    if windowed:  # a periodic factor must not claim those axes first
        factors = [f for f in assignment.factors if f.windows or f.axes[0][0] not in windowed]
        assignment = replace(assignment, factors=tuple(factors), levels=((),) * len(factors))
    for slot, layout in enumerate(layouts):
        assignment = assignment.following(slot, layout)
    return assignment.partial_over != partial_over or any(
        assignment.layout(slot) != layout for slot, layout in enumerate(layouts)
    )
