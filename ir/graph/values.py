"""Values and the expressions between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from shardfuse.ir.dtypes import DataType, Kind, Number
from shardfuse.ir.extent import Extent, Symbolic
from shardfuse.ir.graph.container import IrContainer
from shardfuse.ir.graph.loops import Scope, loop_at
from shardfuse.ir.ops import DIV, FMOD, NEXT, Op
from shardfuse.ir.ops.attrs import Attrs, AxesAttrs, AxisAttrs, PartialAttrs

A = TypeVar("A", bound=Attrs)


class Val:
    __slots__ = ("__weakref__", "consumers", "container", "data_type", "name", "producer")

    def __init__(self, container: IrContainer, name: str, dtype: DataType) -> None:
        self.container = container
        self.name = name
        self.data_type = dtype
        self.producer: Expr | None = None
        self.consumers: dict[Expr, None] = {}

    def dtype(self) -> DataType:
        return self.data_type

    def definition(self) -> Expr | None:
        return self.producer

    def uses(self) -> list[Expr]:
        return list(self.consumers)

    def is_tensor(self) -> bool:
        return not isinstance(self, Scalar)

    def is_symbolic(self) -> bool:
        return True


class Scalar(Val):
    """A constant or an extent if it has a `value`; else an input, or the result of an Expr."""

    def __init__(
        self,
        container: IrContainer,
        dtype: DataType,
        value: Number | Symbolic | None = None,
        name: str | None = None,
    ) -> None:
        if name is None:
            name = f"s{container.next_number('scalar')}" if value is None else repr(value)
        super().__init__(container, name, dtype)
        self.value = value

    @staticmethod
    def of_extent(container: IrContainer, extent: Extent) -> Scalar:
        return Scalar(container, DataType.Index, extent)

    def is_symbolic(self) -> bool:
        return not isinstance(self.value, Number)

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False, slots=True)
class Expr:
    """One use of an op. It is never changed. `source` is the user's file and line."""

    number: int
    op: Op
    inputs: tuple[Val, ...]
    outputs: tuple[Val, ...]
    attrs: Attrs
    source: str
    scope: Scope = ()

    def input(self, index: int) -> Val:
        return self.inputs[index]

    def output(self, index: int) -> Val:
        return self.outputs[index]

    def attrs_as(self, kind: type[A]) -> A:
        assert isinstance(self.attrs, kind), f"{self.op} has no {kind.__name__}"
        return self.attrs

    @property
    def axis(self) -> int:
        return self.attrs_as(AxisAttrs).axis

    @property
    def axes(self) -> tuple[int, ...]:
        """Those that it reduces or reorders, if any."""
        return self.attrs.axes if isinstance(self.attrs, AxesAttrs) else ()

    @property
    def partial_axes(self) -> int:
        return self.attrs.partial_axes if isinstance(self.attrs, PartialAttrs) else 0

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.outputs[0], Scalar)

    @property
    def may_divide_by_zero(self) -> bool:
        """Of integers, for which that is an error."""
        if self.op not in (DIV, FMOD) or self.outputs[0].data_type.kind is not Kind.INTEGER:
            return False
        divisor = self.inputs[1]
        return not isinstance(divisor, Scalar) or divisor.is_symbolic() or divisor.value == 0

    def __repr__(self) -> str:
        arguments = ", ".join([*map(str, self.inputs), *self.attrs.describe()])
        tasks = "".join(f" // task {n} of the loop over {loop.index}" for loop, n in self.scope)
        return f"{', '.join(map(str, self.outputs))}\n   = {self.op.name}( {arguments} );{tasks}"


def live_exprs(exprs: Sequence[Expr], values: Iterable[Val]) -> list[Expr]:
    """Those that the values depend on. Both lists have producers first."""
    wanted = set(values)
    while True:
        needed, found, skipped = set(wanted), [], []
        for expr in reversed(exprs):
            if not needed.isdisjoint(expr.outputs):
                needed.update(expr.inputs)
                found.append(expr)
            elif expr.op is NEXT:
                skipped.append(expr)
        # A carry depends on a later Expr.
        if not (missed := [expr.outputs[0] for expr in skipped if expr.inputs[0] in needed]):
            return found[::-1]
        wanted.update(missed)


def outermost_runs(exprs: Iterable[Expr], depth: int = 0) -> list[list[Expr]]:
    """Each Expr by itself, but those together that share a loop inside `depth` others."""
    runs: list[list[Expr]] = []
    for expr in exprs:
        loop = loop_at(expr.scope, depth)
        if loop is not None and runs and loop is loop_at(runs[-1][0].scope, depth):
            runs[-1].append(expr)
        else:
            runs.append([expr])
    return runs


def scalar_ancestry(values: Iterable[Val]) -> list[Scalar]:
    """The scalars among the values and all that those are computed from, operands first."""
    found = dict.fromkeys(value for value in values if isinstance(value, Scalar))
    pending = list(found)
    for scalar in pending:
        for operand in scalar.producer.inputs if scalar.producer else ():
            if isinstance(operand, Scalar) and operand not in found:
                found[operand] = None
                pending.append(operand)
    return sorted(found, key=lambda scalar: scalar.producer.number if scalar.producer else -1)
