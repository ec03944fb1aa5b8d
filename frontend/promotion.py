"""The type of an op's result. It follows torch; the ops themselves then widen halves."""

from collections.abc import Sequence
from functools import reduce

from shardfuse.ir.dtypes import DataType, Kind
from shardfuse.ir.tensor_view import TensorView
from shardfuse.ir.values import Val

_ASCENDING = (
    DataType.Bool,
    DataType.Int32,
    DataType.Index,
    DataType.Int,
    DataType.UInt64,
    DataType.Half,
    DataType.BFloat16,
    DataType.Float,
    DataType.Double,
)


def promoted(values: Sequence[Val]) -> DataType:
    """Tensors with dimensions decide; 0-d tensors, then scalars, count only if of a higher kind."""
    classes: tuple[list[DataType], ...] = ([], [], [])
    for value in values:
        rank = 2 if not isinstance(value, TensorView) else 0 if value.ndim else 1
        classes[rank].append(value.data_type)
    if classes[0] or classes[1]:
        defaults = {Kind.FLOATING: DataType.Float, Kind.INTEGER: DataType.Int}
        classes[2][:] = [defaults.get(dtype.kind, dtype) for dtype in classes[2]]
    winners = [reduce(_wider, dtypes) for dtypes in classes if dtypes]
    return max(winners, key=lambda dtype: dtype.kind)


def _wider(first: DataType, second: DataType) -> DataType:
    if {first, second} == {DataType.Half, DataType.BFloat16}:
        return DataType.Float
    return max(first, second, key=_ASCENDING.index)
