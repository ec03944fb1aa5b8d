"""The result of segmentation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from shardfuse.ir.fusion import Fusion
from shardfuse.ir.printer import indented, print_fusion
from shardfuse.ir.tensor_view import TensorView, operands, results
from shardfuse.ir.values import Expr


@dataclass(frozen=True, eq=False)
class SegmentedGroup:
    """Tensor Exprs in order. Scalar Exprs are in no group: each user computes them for itself."""

    id: int
    scheduler: str
    exprs: tuple[Expr, ...]
    inputs: tuple[TensorView, ...]
    outputs: tuple[TensorView, ...]

    def __repr__(self) -> str:
        return f"{self.scheduler}{{{', '.join(str(expr.number) for expr in self.exprs)}}}"


@dataclass(frozen=True)
class SegmentedEdge:
    producer: SegmentedGroup
    consumer: SegmentedGroup
    value: TensorView

    def __repr__(self) -> str:
        return f"e{{ {self.producer} -> {self.consumer}({self.value}) }}"


class Boundaries:
    """Finds the tensors that enter and leave a set of a Fusion's Exprs."""

    def __init__(self, fusion: Fusion) -> None:
        self._outputs = set(fusion.outputs())
        self._live = set(fusion.exprs())

    def inputs(self, exprs: Sequence[Expr]) -> tuple[TensorView, ...]:
        inside = set(exprs)
        read = (tensor for expr in exprs for tensor in operands(expr))
        return tuple(dict.fromkeys(tensor for tensor in read if tensor.producer not in inside))

    def outputs(self, exprs: Sequence[Expr]) -> tuple[TensorView, ...]:
        inside = set(exprs)
        return tuple(
            tensor
            for expr in exprs
            for tensor in results(expr)
            if tensor in self._outputs
            or any(use in self._live and use not in inside for use in tensor.consumers)
        )


class SegmentedFusion:
    """A complete Fusion, its groups with producers first, and the edges between them."""

    def __init__(
        self,
        fusion: Fusion,
        partition: Iterable[Sequence[Expr]],
        scheduler_of: Callable[[Sequence[Expr]], str],
    ) -> None:
        boundaries = Boundaries(fusion)
        self.fusion = fusion
        self.groups = tuple(
            SegmentedGroup(
                number,
                scheduler_of(exprs),
                tuple(exprs),
                boundaries.inputs(exprs),
                boundaries.outputs(exprs),
            )
            for number, exprs in enumerate(partition)
        )
        made_by = {tensor: group for group in self.groups for tensor in group.outputs}
        self.edges = tuple(
            SegmentedEdge(made_by[tensor], group, tensor)
            for group in self.groups
            for tensor in group.inputs
            if tensor in made_by
        )

    def __str__(self) -> str:
        lines = [
            print_fusion(self.fusion),
            "",
            "Segmented_Fusion{",
            "groups:",
            *indented(self.groups),
            "edges:",
            *indented(self.edges),
            "",
            "group details:",
        ]
        for group in self.groups:
            lines += [f"g{{({group.scheduler})", f"group id: {group.id}"]
            lines += ["inputs:", *indented(group.inputs), "outputs:", *indented(group.outputs), ""]
            lines += [*(f"{expr} ({expr.number})" for expr in group.exprs), "}", ""]
        return "\n".join([*lines, "} //Segmented_Fusion"])
