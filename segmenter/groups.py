"""Groups of Exprs, and the edges between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.graph.values import Expr, scalar_ancestry

COMPUTE, COMMUNICATION = "compute", "communication"


def inputs_of(exprs: Sequence[Expr]) -> tuple[TensorView, ...]:
    inside = set(exprs)
    read = (tensor for expr in exprs for tensor in operands(expr))
    return tuple(dict.fromkeys(tensor for tensor in read if tensor.producer not in inside))


@dataclass(frozen=True)
class Part:
    """A group to be: its Exprs in order, and those of them that it only computes for itself."""

    exprs: tuple[Expr, ...]
    copies: frozenset[Expr] = frozenset()

    def mapped(self, became: Mapping[Expr, Sequence[Expr]]) -> Part:
        """The same part of a rewritten Fusion."""
        exprs, copies = (
            [new for old in side for new in became[old]] for side in (self.exprs, self.copies)
        )
        return Part(tuple(exprs), frozenset(copies))


@dataclass(frozen=True, eq=False)
class SegmentedGroup:
    """Scalar Exprs are in no group's `exprs`: each user computes them for itself."""

    id: int
    scheduler: str
    part: Part
    inputs: tuple[TensorView, ...]
    outputs: tuple[TensorView, ...]

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.part.exprs

    def as_fusion(self) -> Fusion:
        """The group and its scalars. It shares the complete Fusion's statements and names."""
        scalars = scalar_ancestry(value for expr in self.exprs for value in expr.inputs)
        given = [s for s in scalars if s.producer is None and s.value is None]
        exprs = [*(s.producer for s in scalars if s.producer), *self.exprs]
        container = self.exprs[0].outputs[0].container
        return Fusion.over(container, [*self.inputs, *given], exprs, self.outputs)

    def __repr__(self) -> str:
        return f"{self.scheduler}{{{', '.join(str(expr.number) for expr in self.exprs)}}}"


@dataclass(frozen=True)
class SegmentedEdge:
    producer: SegmentedGroup
    consumer: SegmentedGroup
    value: TensorView

    def __repr__(self) -> str:
        return f"e{{ {self.producer} -> {self.consumer}({self.value}) }}"
