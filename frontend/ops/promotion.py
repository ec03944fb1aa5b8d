"""The type of an op's result. It follows torch; the ops themselves then widen halves."""

from collections.abc import Sequence
from functools import reduce

from shardfuse.ir.dtypes import DataType, Kind
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Val

_ASCENDING = (
    DataType.Bool,
    DataType.UInt8,
    DataType.Int8,
    DataType.Int16,
    DataType.Int32,
    DataType.Index,
    DataType.Int,
    DataType.UInt64,
)
# What a scalar counts as, beside a tensor.
_DEFAULTS = {
    Kind.INTEGER: DataType.Int,
    Kind.FLOATING: DataType.Float,
    Kind.COMPLEX: DataType.ComplexFloat,
}


def promoted(values: Sequence[Val]) -> DataType:
    """Tensors with dimensions decide; 0-d tensors, then scalars, count only if of a higher kind."""
    classes: tuple[list[DataType], ...] = ([], [], [])
    for value in values:
        rank = 2 if not isinstance(value, TensorView) else 0 if value.ndim else 1
        classes[rank].append(value.data_type)
    if classes[0] or classes[1]:
        classes[2][:] = [_DEFAULTS.get(dtype.kind, dtype) for dtype in classes[2]]
    winners = [reduce(_wider, dtypes) for dtypes in classes if dtypes]
    winner = max(winners, key=lambda dtype: dtype.kind)
    # A lower class may make the result complex, but has no say in its precision.
    return next(d for d in winners if d.is_inexact).complex if winner.is_complex else winner


def _wider(first: DataType, second: DataType) -> DataType:
    if first is second or first.is_inexact != second.is_inexact:
        return max(first, second, key=lambda dtype: dtype.kind)
    if first.is_inexact:
        real = DataType.Double if DataType.Double in (first.real, second.real) else DataType.Float
        return real.complex if first.is_complex or second.is_complex else real
    if {first, second} == {DataType.Int8, DataType.UInt8}:
        return DataType.Int16
    return max(first, second, key=_ASCENDING.index)
