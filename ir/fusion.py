"""A Fusion: inputs, outputs and the Exprs between them, in the order that they were recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardfuse.errors import DefinitionError
from shardfuse.ir.container import IrContainer
from shardfuse.ir.domain import TensorDomain, new_axis
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, Shape, Sizes, Symbolic, evaluate
from shardfuse.ir.ops import Op
from shardfuse.ir.shapes import Attrs, Domain, Reduced
from shardfuse.ir.tensor_view import TensorView, tensors
from shardfuse.ir.values import Expr, Scalar, Val

NO_ATTRS = Attrs()


@dataclass(frozen=True)
class Requirement:
    """`left == right`, or `left <= right`, which can only be checked once sizes are known."""

    left: Extent
    right: Extent
    equal: bool

    def holds(self, sizes: Sizes) -> bool:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        return left == right if self.equal else left <= right

    def complaint(self, sizes: Sizes, subject: str) -> str:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        if self.equal:
            return f"{subject} must be equal, but are {left} and {right}"
        return f"{subject} must be at least {left}, but is {right}"


class Fusion:
    def __init__(self, container: IrContainer | None = None) -> None:
        self.container = container or IrContainer()
        self._inputs: list[Val] = []
        self._outputs: list[TensorView] = []
        self._exprs: list[Expr] = []
        # Each with the subject of its error message.
        self.requirements: dict[Requirement, str] = {}

    @classmethod
    def over(
        cls,
        container: IrContainer,
        inputs: Iterable[Val],
        exprs: Iterable[Expr],
        outputs: Iterable[TensorView],
    ) -> Fusion:
        """A Fusion that shares existing statements, such as one segment of another."""
        fusion = cls(container)
        fusion._inputs, fusion._exprs, fusion._outputs = list(inputs), list(exprs), list(outputs)
        return fusion

    def inputs(self) -> list[Val]:
        return list(self._inputs)

    def outputs(self) -> list[TensorView]:
        return list(self._outputs)

    def add_input(self, value: Val) -> None:
        self._inputs.append(value)
        self._mark_global(value)

    def add_output(self, tensor: TensorView) -> None:
        self._outputs.append(tensor)
        self._mark_global(tensor)

    def exprs(self) -> list[Expr]:
        """The Exprs that the outputs depend on, producers first."""
        needed: set[Val] = set(self._outputs)
        live = []
        for expr in reversed(self._exprs):
            if not needed.isdisjoint(expr.outputs):
                needed.update(expr.inputs)
                live.append(expr)
        return live[::-1]

    def vals(self) -> list[Val]:
        used = (value for expr in self.exprs() for value in (*expr.inputs, *expr.outputs))
        return list(dict.fromkeys([*self._inputs, *used]))

    def tensors(self) -> list[TensorView]:
        return tensors(self.vals())

    def new_tensor(self, dtype: DataType, domain: Domain, name: str | None = None) -> TensorView:
        axes = (
            new_axis(self.container, axis.size, reduced=True)
            if isinstance(axis, Reduced)
            else new_axis(self.container, axis)
            for axis in domain
        )
        return TensorView(self.container, dtype, TensorDomain(axes), name)

    def append(
        self, op: Op, inputs: Iterable[Val], outputs: Iterable[Val], attrs: Attrs, source: str
    ) -> None:
        """Records an Expr whose results the caller has made."""
        number = self.container.next_number("expr")
        expr = Expr(number, op, tuple(inputs), tuple(outputs), attrs, source)
        for value in dict.fromkeys(expr.inputs):
            value.consumers.append(expr)
        for value in expr.outputs:
            value.producer = expr
        self._exprs.append(expr)

    def record(
        self,
        op: Op,
        inputs: Sequence[Val],
        dtypes: Sequence[DataType],
        source: str,
        attrs: Attrs = NO_ATTRS,
        shape: Shape | None = None,
    ) -> list[Val]:
        """Records an Expr and makes its results. If the shapes do not fit, nothing is recorded."""
        shapes = [tensor.extents for tensor in tensors(list(inputs))]
        outputs: list[Val]
        if shape is not None:
            outputs = [self.new_tensor(dtypes[0], shape)]
        elif not shapes:
            outputs = [Scalar(self.container, dtypes[0])]
        else:
            assert op.shape is not None, f"{op} must be given its shape"
            demands: dict[Requirement, str] = {}
            subject = f"{op}({', '.join(value.name for value in inputs)}) at {source}"

            def equal(left: Extent, right: Extent, what: str) -> None:
                demands.setdefault(Requirement(left, right, equal=True), f"{subject}: {what}")

            domains = op.shape(shapes, attrs, equal)
            self.require(demands)
            outputs = [self.new_tensor(*result) for result in zip(dtypes, domains, strict=True)]
        self.append(op, inputs, outputs, attrs, source)
        return outputs

    def require(self, demands: Mapping[Requirement, str]) -> None:
        """Checks at once what can be, and keeps the rest for when the sizes are known."""
        deferred = {}
        for demand, subject in demands.items():
            if isinstance(demand.left, int) and isinstance(demand.right, int):
                if not demand.holds({}):
                    raise DefinitionError(f"{demand.complaint({}, subject)}; check the shapes")
            elif demand.left != demand.right and demand not in self.requirements:
                deferred[demand] = subject
        self.requirements.update(deferred)

    def _mark_global(self, value: Val) -> None:
        self.container.revision += 1
        if isinstance(value, TensorView):
            value.is_global = True


def copy_value(
    value: Val, container: IrContainer, resize: Callable[[Extent], Extent] = lambda size: size
) -> Val:
    """The same value under the same name, with no definition yet."""
    if isinstance(value, TensorView):
        domain = value.domain().copy(container, resize)
        tensor = TensorView(container, value.data_type, domain, value.name)
        tensor.mesh, tensor.mesh_is_inherited = value.mesh, value.mesh_is_inherited
        tensor.is_host_scalar = value.is_host_scalar
        return tensor
    assert isinstance(value, Scalar)
    if isinstance(value.value, Symbolic):
        return Scalar(container, value.data_type, resize(value.value))
    return Scalar(container, value.data_type, value.value, value.name)


def copy_fusion(fusion: Fusion, resize: Callable[[Extent], Extent] = lambda size: size) -> Fusion:
    """A Fusion with the same names and no dead Exprs, with `resize` applied to every extent."""
    copy = Fusion(fusion.container.fork())
    values = {value: copy_value(value, copy.container, resize) for value in fusion.vals()}
    for value in fusion.inputs():
        copy.add_input(values[value])
    for expr in fusion.exprs():
        inputs, outputs = (
            [values[value] for value in side] for side in (expr.inputs, expr.outputs)
        )
        copy.append(expr.op, inputs, outputs, expr.attrs.resized(resize), expr.source)
    for tensor in tensors([values[output] for output in fusion.outputs()]):
        copy.add_output(tensor)
    copy.requirements = dict(fusion.requirements)
    return copy
