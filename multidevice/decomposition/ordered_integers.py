"""Stands signed integers in for values whose max or min a library would get wrong.

MPI and Gloo drop a floating NaN, and not every library has every integer.
"""

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.tensor_view import TensorView


def as_carried(build: Builder, shares: TensorView, combine: ops.Op) -> TensorView:
    dtype, is_extreme = shares.data_type, combine in (ops.MAX, ops.MIN)
    if dtype.is_small_integer:
        return build.cast(shares, DataType.Int32)
    if dtype is DataType.UInt64:
        shares = build.cast(shares, DataType.Int)
        return _flip_sign_bit(build, shares) if is_extreme else shares
    if not is_extreme or not dtype.is_floating:
        return shares
    ordered = _flip_negatives(build, build.pointwise(ops.BITCAST, shares, dtype=dtype.bits))
    is_nan = build.pointwise(ops.NE, shares, shares, dtype=DataType.Bool)
    winning = build.constant(dtype.bits.limits[combine is ops.MAX], dtype.bits)
    return build.pointwise(ops.WHERE, is_nan, winning, ordered)


def from_carried(
    build: Builder, joined: TensorView, combine: ops.Op, dtype: DataType
) -> TensorView:
    """Undoes `as_carried` for shares of this type, but for a plain cast."""
    if combine not in (ops.MAX, ops.MIN):
        return joined
    if dtype.is_floating:
        return build.pointwise(ops.BITCAST, _flip_negatives(build, joined), dtype=dtype)
    return _flip_sign_bit(build, joined) if dtype is DataType.UInt64 else joined


def _flip_negatives(build: Builder, bits: TensorView) -> TensorView:
    """Between sign-and-magnitude order and two's complement, either way."""
    zero, magnitude = (build.constant(n, bits.data_type) for n in (0, bits.data_type.limits[1]))
    negative = build.pointwise(ops.LT, bits, zero, dtype=DataType.Bool)
    flipped = build.pointwise(ops.BITWISE_XOR, bits, magnitude)
    return build.pointwise(ops.WHERE, negative, flipped, bits)


def _flip_sign_bit(build: Builder, bits: TensorView) -> TensorView:
    """Between unsigned order and signed, either way."""
    sign = build.constant(bits.data_type.limits[0], bits.data_type)
    return build.pointwise(ops.BITWISE_XOR, bits, sign)
