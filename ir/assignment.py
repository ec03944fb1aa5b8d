"""A sharding of an Expr's factors, and the layouts that let it run with no communication."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from shardfuse.ir import ops
from shardfuse.ir.digits import Digits, MeshDigit, flatten, mesh_axes, unflatten
from shardfuse.ir.extent import Shape, floor_div
from shardfuse.ir.factors import Factor
from shardfuse.ir.layout import Layout, layout_of
from shardfuse.ir.mesh import DeviceMesh, ParallelType
from shardfuse.ir.shapes import Attrs
from shardfuse.ir.tensor_view import operands, results
from shardfuse.ir.values import Expr


@dataclass(frozen=True)
class Assignment:
    """Digits for each factor. A slot is a tensor's place among the operands, then the results."""

    mesh: DeviceMesh
    shapes: tuple[Shape, ...]
    factors: tuple[Factor, ...]
    digits: tuple[Digits, ...]

    @staticmethod
    def unsharded(expr: Expr, mesh: DeviceMesh) -> Assignment:
        shapes = (
            *(tensor.extents for tensor in operands(expr)),
            *(tensor.extents[expr.attrs.partial_axes :] for tensor in results(expr)),
        )
        factors = _factors(expr.op, shapes, expr.attrs)
        return Assignment(mesh, shapes, factors, ((),) * len(factors))

    @property
    def reductions(self) -> tuple[Digits, ...]:
        """The digits of the reduced factors."""
        return tuple(cuts for f, cuts in zip(self.factors, self.digits, strict=True) if f.reduced)

    @property
    def partial_over(self) -> list[ParallelType]:
        """The mesh axes along which each rank computes only a partial result."""
        return mesh_axes(digit for digits in self.reductions for digit in digits)

    def layout(self, slot: int) -> Layout:
        axes: list[Digits] = [()] * len(self.shapes[slot])
        for factor, digits in zip(self.factors, self.digits, strict=True):
            if digits and factor.axes[slot]:
                spread = self._spread(factor, digits, slot)
                assert spread is not None
                for axis, axis_digits in zip(factor.axes[slot], spread, strict=True):
                    axes[axis] = axis_digits
        return Layout(self.mesh, tuple(axes))

    def following(self, slot: int, layout: Layout, share_reduced: bool = False) -> Assignment:
        """Adopts what it can of a tensor's layout. Earlier claims win.

        With `share_reduced`, a mesh axis that shards a reduced factor may shard another one too.
        That describes a result's layout (a reduce-scatter) rather than how to compute it.
        """
        if not any(layout.axes):
            return self
        offers = (self._gather(factor, layout, slot) for factor in self.factors)
        return self._claiming(offers, share_reduced)

    def reducing(self, reductions: Sequence[Digits]) -> Assignment:
        """Adopts digits for the reduced factors."""
        remaining = iter(reductions)
        return self._claiming(next(remaining, ()) if f.reduced else () for f in self.factors)

    def _claiming(self, offers: Iterable[Digits], share_reduced: bool = False) -> Assignment:
        claimed = list(self.digits)
        for index, (factor, offer) in enumerate(zip(self.factors, offers, strict=True)):
            held = claimed[index]
            if len(offer) <= len(held) or offer[: len(held)] != held:
                continue
            taken = {
                axis
                for other, digits in zip(self.factors, claimed, strict=True)
                if not (share_reduced and other.reduced and not factor.reduced)
                for axis in mesh_axes(digits)
            }
            if taken.isdisjoint(mesh_axes(offer[len(held) :])) and self._fits(factor, offer):
                claimed[index] = offer
        return Assignment(self.mesh, self.shapes, self.factors, tuple(claimed))

    def _fits(self, factor: Factor, digits: Digits) -> bool:
        on_mesh = all(
            digit.axis in self.mesh.axes and self.mesh.axis_size(digit.axis) == digit.ways
            for digit in digits
            if isinstance(digit, MeshDigit)
        )
        slots = (slot for slot, axes in enumerate(factor.axes) if axes)
        return on_mesh and all(self._spread(factor, digits, slot) is not None for slot in slots)

    def _shape_of(self, factor: Factor, slot: int) -> Shape:
        shape = tuple(self.shapes[slot][axis] for axis in factor.axes[slot])
        if factor.period is None:
            return shape
        return floor_div(shape[0], factor.period), factor.period

    def _spread(self, factor: Factor, digits: Digits, slot: int) -> tuple[Digits, ...] | None:
        """From a factor's digits to those of its axes in one tensor."""
        shape = self._shape_of(factor, slot)
        if factor.period is None:
            return unflatten(digits, shape)
        return (flatten([(), digits], shape),)

    def _gather(self, factor: Factor, layout: Layout, slot: int) -> Digits:
        """From the digits of a tensor's axes to the factor's; none if they do not translate."""
        axes = [layout.axes[axis] for axis in factor.axes[slot]]
        if not any(axes):
            return ()
        shape = self._shape_of(factor, slot)
        if factor.period is None:
            return flatten(axes, shape)
        parts = unflatten(axes[0], shape)
        return parts[1] if parts and not parts[0] else ()


@lru_cache(maxsize=1 << 12)
def _factors(op: ops.Op, shapes: tuple[Shape, ...], attrs: Attrs) -> tuple[Factor, ...]:
    return tuple(op.factors(shapes, attrs))


def is_resharding(expr: Expr) -> bool:
    """Whether the Expr, with its tensors laid out as they are, needs data from another rank."""
    involved = [*operands(expr), *results(expr)]
    if not involved or any(tensor.mesh is None for tensor in involved):
        return False
    layouts = [layout_of(tensor) for tensor in involved]
    if all(layout.mesh == layouts[0].mesh and not any(layout.axes) for layout in layouts):
        return False
    if expr.op is ops.SET:
        return not layouts[0].contains(layouts[1])
    mesh, result = layouts[-1].mesh, layouts[-1].axes
    partial_over = Layout(mesh, result[: expr.attrs.partial_axes]).mesh_axes
    if partial_over:
        layouts[-1] = Layout(mesh, result[expr.attrs.partial_axes :])
    assignment = Assignment.unsharded(expr, mesh)
    for slot, layout in enumerate(layouts):
        assignment = assignment.following(slot, layout)
    return assignment.partial_over != partial_over or any(
        assignment.layout(slot) != layout for slot, layout in enumerate(layouts)
    )
