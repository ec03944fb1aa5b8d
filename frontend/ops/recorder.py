"""What all of `fd.ops` share: checking operands, and recording Exprs with the user's line."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Complex, Integral, Real
from typing import Any, NoReturn

from shardfuse.errors import DefinitionError
from shardfuse.ir import extent, ops
from shardfuse.ir.dtypes import DataType, Kind, Number
from shardfuse.ir.extent import Extent, Requirement, Shape, Symbolic
from shardfuse.ir.graph import computed_sizes
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.statement_guard import StatementGuard
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Scalar, Val
from shardfuse.ir.ops.attrs import NO_ATTRS, Attrs
from shardfuse.stack import calling_line

Operand = Val | Number
Size = Scalar | int

_SIZE_ARITHMETIC: dict[ops.Op, Callable[..., Extent]] = {
    ops.CAST: lambda size: size,
    ops.NEG: operator.neg,
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.DIV: extent.floor_div,
    ops.FMOD: lambda size, divisor: size - extent.floor_div(size, divisor) * divisor,
    ops.MINIMUM: extent.minimum,
    ops.MAXIMUM: extent.maximum,
}
# The types that a bare Python number gets.
PYTHON_TYPES = (DataType.Bool, DataType.Int, DataType.Double, DataType.ComplexDouble)
_INHERIT_MESH = (ops.BROADCAST, ops.SQUEEZE, ops.LINEAR)


# Set while ops are recorded for a line that is not on the stack, such as one of a captured model.
RECORDED_LINE: ContextVar[str | None] = ContextVar("recorded_line", default=None)


def user_line() -> str:
    return RECORDED_LINE.get() or calling_line()


def check_dtype(dtype: DataType) -> DataType:
    if not isinstance(dtype, DataType):
        raise TypeError(f"expected a DataType, such as DataType.Float, not {dtype!r}")
    if dtype.kind is Kind.UNSUPPORTED:
        names = ", ".join(other.name for other in DataType if other.kind is not Kind.UNSUPPORTED)
        raise DefinitionError(f"{dtype} at {user_line()} is not supported; use one of {names}")
    return dtype


def constant(fusion: Fusion, number: object, dtype: DataType | None = None) -> Scalar:
    if not isinstance(number, Complex):
        raise TypeError(f"expected a value of this fusion or a number, not {number!r}")
    if dtype is None and not isinstance(number, Real):
        dtype = DataType.ComplexDouble
    if dtype is None:
        integer = DataType.Bool if isinstance(number, bool) else DataType.Int
        dtype = integer if isinstance(number, Integral) else DataType.Double
    if check_dtype(dtype).is_complex or dtype is DataType.Bool:
        return fusion.constant(dtype, complex(number) if dtype.is_complex else bool(number))
    if not isinstance(number, Real):
        raise DefinitionError(f"{number} at {user_line()} does not fit {dtype}; use a complex type")
    if dtype.is_floating:
        return fusion.constant(dtype, float(number))
    lowest, highest = dtype.limits
    whole = int(number) if isinstance(number, Integral) else float(number)
    if not lowest <= whole < highest + 1:
        raise DefinitionError(f"{number} at {user_line()} does not fit {dtype}; use a wider type")
    return fusion.constant(dtype, int(whole))


def _as_op(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def recorded(self: Recorder, *arguments: object, **named: object) -> Any:
        with self._recording(name):
            return method(self, *arguments, **named)

    return recorded


class Recorder:
    def __init_subclass__(cls) -> None:
        for name, member in list(vars(cls).items()):
            if callable(member) and not name.startswith("_"):
                setattr(cls, name, _as_op(member, name))

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._open_ops: list[str] = []  # the one that the user called, then those it is made of

    @contextmanager
    def _recording(self, op: str) -> Iterator[None]:
        """Errors inside name this op, and leave nothing behind in the Fusion."""
        self._open_ops.append(op)
        try:
            with StatementGuard(self._fusion) as guard:
                yield
                guard.keep()
        finally:
            self._open_ops.pop()

    def _located(self, text: str) -> str:
        return f"{self._open_ops[-1]} at {user_line()}: {text}"

    def _error(self, problem: str) -> DefinitionError:
        return DefinitionError(self._located(problem))

    def _refuse(self, value: Val, remedy: str) -> NoReturn:
        """Names the op that the user called, not one that it is made of."""
        problem = f"it does not take {value.data_type}; {remedy}"
        raise DefinitionError(f"{self._open_ops[0]} at {user_line()}: {problem}")

    def _real(self, operand: Operand) -> Val:
        if (value := self._value(operand)).data_type.is_complex:
            self._refuse(value, "use real, imag or abs first")
        return value

    def _value(self, operand: Operand) -> Val:
        if not isinstance(operand, Val):
            return constant(self._fusion, operand)
        if operand.container is not self._fusion.container:
            raise DefinitionError(
                f"{operand} at {user_line()} belongs to another FusionDefinition; "
                "define it in this one"
            )
        return operand

    def _tensor(self, operand: Operand) -> TensorView:
        if not isinstance(value := self._value(operand), TensorView):
            raise TypeError(f"expected a tensor at {user_line()}, not the scalar {value}")
        return value

    def _axis(self, axis: int, ndim: int) -> int:
        if not -ndim <= operator.index(axis) < ndim:
            raise self._error(f"there is no axis {axis} among {ndim}; use {-ndim} to {ndim - 1}")
        return operator.index(axis) % ndim

    def _axes(self, given: Iterable[int], ndim: int) -> tuple[int, ...]:
        axes = tuple(self._axis(axis, ndim) for axis in given)
        if len(set(axes)) < len(axes):
            raise self._error(f"{list(axes)} repeats an axis; name each one once")
        return axes

    def _extent(self, size: Size) -> Extent:
        """An integer scalar, as a formula over the sizes and the scalar inputs."""
        scalar = self._value(size)
        if not isinstance(scalar, Scalar) or scalar.data_type.kind is not Kind.INTEGER:
            raise TypeError(f"a size at {user_line()} must be an integer, not {scalar}")
        if isinstance(scalar.value, int | Symbolic):
            return scalar.value
        if (expr := scalar.producer) is None:
            return extent.symbol(scalar.name)
        with self._recording(expr.op.name):
            is_whole = all(value.data_type.kind is Kind.INTEGER for value in expr.inputs)
            if expr.op not in _SIZE_ARITHMETIC or not is_whole:
                if not computed_sizes.can_compute(scalar):
                    names = ", ".join(computed_sizes.FUNCTIONS)
                    raise self._error(f"a size cannot be computed so; use only {names}")
                self._fusion.add_computed_size(scalar)
                return extent.symbol(scalar.name)
            arguments = [self._extent(value) for value in expr.inputs if isinstance(value, Scalar)]
            if expr.op in (ops.DIV, ops.FMOD):  # they round towards zero, and floor_div downwards
                self._require_at_least("an operand that gives a size", arguments, 0)
        return _SIZE_ARITHMETIC[expr.op](*arguments)

    def _shape(self, sizes: Iterable[Size], placeholder: bool = False) -> Shape:
        """With `placeholder`, the constant -1 is let through."""
        shape = tuple(map(self._extent, sizes))
        checked = [size for size in shape if not (placeholder and size == -1)]
        self._require_at_least("a size", checked, 0)
        return shape

    def _require_at_least(self, what: str, sizes: Iterable[Extent], least: Extent) -> None:
        unproven = (size for size in sizes if not extent.never_negative(size - least))
        subject = self._located(what)
        self._fusion.require({Requirement(least, size, equal=False): subject for size in unproven})

    def _require_equal(self, what: str, left: Extent, right: Extent) -> None:
        self._fusion.require({Requirement(left, right, equal=True): self._located(what)})

    def _record(
        self,
        op: ops.Op,
        inputs: Sequence[Val],
        dtype: DataType,
        attrs: Attrs = NO_ATTRS,
        shape: Shape | None = None,
    ) -> Val:
        for value in inputs if op in ops.REAL_ONLY else ():
            self._real(value)
        (result,) = self._fusion.record(op, inputs, [dtype], user_line(), attrs, shape)
        if op.kind in (ops.OpKind.POINTWISE, ops.OpKind.REDUCTION) or op in _INHERIT_MESH:
            mesh = next((tensor.mesh for tensor in tensors(list(inputs)) if tensor.mesh), None)
            if mesh is not None and isinstance(result, TensorView):
                result.mesh, result.mesh_is_inherited = mesh, True
        return result

    def _record_tensor(
        self, op: ops.Op, *inputs: TensorView, attrs: Attrs = NO_ATTRS, shape: Shape | None = None
    ) -> TensorView:
        """An op whose result has the type of its last operand."""
        return self._tensor(self._record(op, inputs, inputs[-1].data_type, attrs, shape))

    def _record_several(
        self, op: ops.Op, inputs: Sequence[Val], dtypes: Sequence[DataType], attrs: Attrs
    ) -> list[TensorView]:
        return tensors(self._fusion.record(op, inputs, dtypes, user_line(), attrs))

    def _cast(self, value: Val, dtype: DataType) -> Val:
        if value.data_type is dtype:
            return value
        # Only what a Python number holds exactly is folded. A size stays an argument of a kernel.
        is_exact = value.data_type in PYTHON_TYPES
        if is_exact and isinstance(value, Scalar) and isinstance(value.value, Number):
            return constant(self._fusion, value.value, dtype)
        is_real = dtype.kind in (Kind.INTEGER, Kind.FLOATING)
        if isinstance(value, Scalar) and value.data_type.is_complex and is_real:
            self._refuse(value, "use real, imag or abs first")
        return self._record(ops.CAST, [value], dtype)

    def _with_rank(self, tensor: TensorView, ndim: int) -> TensorView:
        """Adds leading broadcast axes."""
        if tensor.ndim >= ndim:
            return tensor
        shape = (1,) * (ndim - tensor.ndim) + tensor.extents
        return self._record_tensor(ops.BROADCAST, tensor, shape=shape)

    def _pointwise(self, op: ops.Op, dtype: DataType, *values: Val) -> Val:
        """The operands already have the types that the op takes."""
        ndim = max((tensor.ndim for tensor in tensors(values)), default=0)
        aligned = [self._with_rank(v, ndim) if isinstance(v, TensorView) else v for v in values]
        return self._record(op, aligned, dtype)
