"""A Fusion: inputs, outputs and the Exprs between them, in the order that they were recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from shardfuse.errors import DefinitionError
from shardfuse.ir.dtypes import DataType, Number
from shardfuse.ir.extent import Extent, Requirement
from shardfuse.ir.graph.container import IrContainer
from shardfuse.ir.graph.loops import Scope
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Expr, Scalar, Val, live_exprs
from shardfuse.ir.ops import ASSIGN, COUNT_ROWS, Op
from shardfuse.ir.ops.attrs import NO_ATTRS, Attrs
from shardfuse.ir.ops.shapes import Domain

V = TypeVar("V", bound=Val)
Readers = Mapping[Val, Sequence[Expr | None]]


class Fusion:
    def __init__(self, container: IrContainer | None = None) -> None:
        self.container = container or IrContainer()
        self._inputs: list[Val] = []
        self._outputs: list[TensorView] = []
        self.recorded: list[Expr] = []  # dead ones too
        self._values: list[Val] = []
        self._constants: dict[tuple[DataType, str], Scalar] = {}
        # While a StatementGuard is open: what undoes each change, oldest first.
        self.journal: list[Callable[[], object]] | None = None
        # Each with the subject of its error message.
        self.requirements: dict[Requirement, str] = {}
        self.computed_sizes: tuple[Scalar, ...] = ()  # see computed_sizes.py
        self.is_frozen = False
        # Every pass asks for these several times. Each comes after what it was worked out from.
        self._live: tuple[object, list[Expr]] = (None, [])
        self._used: tuple[object, list[Val]] = (None, [])

    @classmethod
    def over(
        cls,
        container: IrContainer,
        inputs: Iterable[Val],
        exprs: Iterable[Expr],
        outputs: Iterable[TensorView],
        like: Fusion | None = None,
    ) -> Fusion:
        """A Fusion that shares existing statements, such as one segment of another.

        It has the requirements and the computed sizes of `like`.
        """
        fusion = cls(container)
        fusion.requirements = {} if like is None else like.requirements
        fusion.computed_sizes = () if like is None else like.computed_sizes
        fusion.is_frozen = like is not None and like.is_frozen
        fusion._inputs, fusion.recorded, fusion._outputs = list(inputs), list(exprs), list(outputs)
        return fusion

    def freeze(self) -> None:
        """From now on only `set_layout` changes a tensor's loops, which makes copies cheap."""
        self.is_frozen = True
        for tensor in tensors(self._values):
            tensor.is_frozen = True

    def take_apart(self) -> None:
        """For one that is no longer needed. Without cycles, its memory is free at once."""
        for value in self._values:
            del value.producer, value.consumers
        vars(self).clear()

    def inputs(self) -> list[Val]:
        return list(self._inputs)

    def outputs(self) -> list[TensorView]:
        return list(self._outputs)

    def returned(self) -> list[TensorView]:
        """The outputs, less those that are only there for their effect."""
        effects = (ASSIGN, COUNT_ROWS)
        return [t for t in self._outputs if t.producer is None or t.producer.op not in effects]

    def add_input(self, value: Val) -> None:
        self._add_terminal(self._inputs, value)

    def add_output(self, tensor: TensorView) -> None:
        self._add_terminal(self._outputs, tensor)

    def exprs(self) -> list[Expr]:
        """The Exprs that the outputs depend on, producers first."""
        if self._live[0] != (state := (self.recorded[-1:], self._outputs)):
            self._live = (state[0], list(self._outputs)), self.ancestors(self._outputs)
        return list(self._live[1])

    def ancestors(self, values: Iterable[Val]) -> list[Expr]:
        return live_exprs(self.recorded, values)

    def readers(self) -> Readers:
        """For each value, the live Exprs that read it, and None if it is an output."""
        found = defaultdict[Val, list[Expr | None]](list, {x: [None] for x in self._outputs})
        for expr in self.exprs():
            for value in expr.inputs:
                found[value].append(expr)
        return found

    def vals(self) -> list[Val]:
        exprs = self.exprs()
        if self._used[0] != (state := (self._live[1], self.inputs())):
            used = [value for expr in exprs for value in expr.inputs + expr.outputs]
            self._used = state, list(dict.fromkeys([*self._inputs, *used]))
        return list(self._used[1])

    def tensors(self) -> list[TensorView]:
        return tensors(self.vals())

    def statements(self) -> list[Val | Expr]:
        """All that this Fusion made, and so owns."""
        return [*self._values, *self.recorded]

    def adopt(self, value: V) -> V:
        if isinstance(value, TensorView):
            value.fusion = self
        self._values.append(value)
        if self.journal is not None:
            self.journal.append(self._values.pop)
        return value

    def constant(self, dtype: DataType, number: Number) -> Scalar:
        """One Scalar for each constant."""
        key = (dtype, repr(number))  # repr tells 0.0 from -0.0
        if key not in self._constants:
            self._constants[key] = self.adopt(Scalar(self.container, dtype, number))
            self._on_rollback(lambda: self._constants.pop(key))
        return self._constants[key]

    def new_tensor(self, dtype: DataType, domain: Domain, name: str | None = None) -> TensorView:
        made = TensorView(self.container, dtype, tuple(domain), name)
        made.is_frozen = self.is_frozen
        return self.adopt(made)

    def append(
        self,
        op: Op,
        inputs: Iterable[Val],
        outputs: Iterable[Val],
        attrs: Attrs,
        source: str,
        scope: Scope = (),
    ) -> None:
        """Records an Expr whose results the caller has made."""
        assert type(attrs) is op.attrs, f"{op} takes {op.attrs.__name__}, not {attrs}"
        number = self.container.next_number("expr")
        expr = Expr(number, op, tuple(inputs), tuple(outputs), attrs, source, scope)
        for value in expr.inputs:
            value.consumers[expr] = None
        for value in expr.outputs:
            value.producer = expr
        self.recorded.append(expr)
        if self.journal is not None:
            self.journal.append(self._remove_last_expr)

    def append_like(self, expr: Expr, inputs: Iterable[Val], outputs: Iterable[Val]) -> None:
        self.append(expr.op, inputs, outputs, expr.attrs, expr.source, expr.scope)

    def record(
        self,
        op: Op,
        inputs: Sequence[Val],
        dtypes: Sequence[DataType],
        source: str,
        attrs: Attrs = NO_ATTRS,
        shape: Domain | None = None,
        scope: Scope = (),
    ) -> list[Val]:
        """Records an Expr and makes its results. If the shapes do not fit, nothing is recorded."""
        shapes = [tensor.extents for tensor in tensors(list(inputs))]
        attrs = op.attrs() if attrs is NO_ATTRS and op.attrs is not Attrs else attrs
        outputs: list[Val]
        if shape is not None:
            outputs = [self.new_tensor(dtypes[0], shape)]
        elif not shapes:
            outputs = [self.adopt(Scalar(self.container, dtypes[0]))]
        else:
            assert op.shape is not None, f"{op} must be given its shape"
            demands: dict[Requirement, str] = {}
            subject = f"{op}({', '.join(value.name for value in inputs)}) at {source}"

            def equal(left: Extent, right: Extent, what: str) -> None:
                demands.setdefault(Requirement(left, right, equal=True), f"{subject}: {what}")

            domains = op.shape(shapes, attrs, equal)
            self.require(demands)
            outputs = [self.new_tensor(*result) for result in zip(dtypes, domains, strict=True)]
        self.append(op, inputs, outputs, attrs, source, scope)
        return outputs

    @contextmanager
    def replacing(self, expr: Expr) -> Iterator[None]:
        """What is recorded inside takes the Expr's place, and must define its results."""
        later = self.recorded[self.recorded.index(expr) + 1 :]
        for _ in range(len(later) + 1):
            self._remove_last_expr()
        yield
        for old in later:
            self.append_like(old, old.inputs, old.outputs)

    def require(self, demands: Mapping[Requirement, str]) -> None:
        """Checks at once what can be, and keeps the rest for when the sizes are known."""
        deferred = {}
        for demand, subject in demands.items():
            if isinstance(demand.left, int) and isinstance(demand.right, int):
                if not demand.holds({}):
                    raise DefinitionError(f"{demand.complaint({}, subject)}; check the shapes")
            elif demand.left != demand.right and demand not in self.requirements:
                deferred[demand] = subject
        for demand, subject in deferred.items():
            self.requirements[demand] = subject
            self._on_rollback(self.requirements.popitem)

    def add_computed_size(self, size: Scalar) -> None:
        if size not in (before := self.computed_sizes):
            self.computed_sizes = (*before, size)
            self._on_rollback(lambda: setattr(self, "computed_sizes", before))

    def _add_terminal(self, terminals: list[V], value: V) -> None:
        self.container.revision += 1
        terminals.append(value)
        self._on_rollback(terminals.pop)
        if isinstance(value, TensorView) and not value.is_global:
            value.is_global = True
            self._on_rollback(lambda: setattr(value, "is_global", False))

    def _remove_last_expr(self) -> None:
        expr = self.recorded.pop()
        for value in expr.inputs:
            value.consumers.pop(expr, None)
        for value in expr.outputs:
            value.producer = None

    def _on_rollback(self, undo: Callable[[], object]) -> None:
        if self.journal is not None:
            self.journal.append(undo)
