"""Random numbers. Each is a function of a seed, an offset and its element's global index, so a
tensor is the same however it is sharded, and on any number of ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardfuse.frontend.ops.order_ops import OrderOps
from shardfuse.frontend.ops.recorder import Operand, Size, check_dtype
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Kind
from shardfuse.ir.extent import Shape, row_major_strides
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Val
from shardfuse.ir.ops.attrs import POSITION, FormulaAttrs


class RngState(NamedTuple):
    """Scalars or 0-d tensors, of type Int."""

    seed: Val
    offset: Val


class RandomOps(OrderOps):
    def uniform(
        self,
        minval: Operand,
        maxval: Operand,
        shape: Sequence[Size],
        *,
        rng_seed: Operand | None = None,
        rng_offset: Operand | None = None,
        dtype: DataType = DataType.Float,
    ) -> TensorView:
        """In [minval, maxval)."""
        rng, dtype = self._rng_state(rng_seed, rng_offset), self._drawable(dtype)
        return self._uniform(rng, self._flat_indices(self._shape(shape)), minval, maxval, dtype)

    def normal(
        self,
        mean: Operand,
        std: Operand,
        shape: Sequence[Size],
        *,
        rng_seed: Operand | None = None,
        rng_offset: Operand | None = None,
        dtype: DataType = DataType.Float,
    ) -> TensorView:
        rng, dtype = self._rng_state(rng_seed, rng_offset), self._drawable(dtype)
        standard = self._normal(rng, self._flat_indices(self._shape(shape)), dtype)
        return self._tensor(self._cast(self.add(self.mul(standard, std), mean), dtype))

    def rand_like(self, arg: TensorView, /) -> TensorView:
        dtype = self._drawable(self._tensor(arg).data_type)
        return self._uniform(self._rng_state(), self._flat_indices(arg.extents, arg), 0, 1, dtype)

    def randn_like(self, arg: TensorView, /) -> TensorView:
        dtype = self._drawable(self._tensor(arg).data_type)
        standard = self._normal(self._rng_state(), self._flat_indices(arg.extents, arg), dtype)
        return self._tensor(self._cast(standard, dtype))

    def _rng_state(self, seed: Operand | None = None, offset: Operand | None = None) -> RngState:
        if seed is None and offset is None:
            drawn = self._record(ops.SEED, [], DataType.Int, shape=())
            # All the ops of one call share its seed.
            count = sum(expr.op is ops.SEED for expr in self._fusion.recorded)
            return RngState(drawn, self._value(count))
        if seed is None or offset is None:
            raise self._error("give both rng_seed and rng_offset, or neither")
        given = [self._value(seed), self._value(offset)]
        if any(v.data_type.kind is not Kind.INTEGER or getattr(v, "ndim", 0) for v in given):
            raise self._error("the seed and the offset must be integer scalars or 0-d tensors")
        return RngState(*(self.cast(value, DataType.Int) for value in given))

    def _drawable(self, dtype: DataType) -> DataType:
        """As in torch, the 8-bit types are left out: their rounding would skew the draws."""
        if not check_dtype(dtype).is_floating or dtype.is_float8:
            raise self._error(f"it does not make {dtype}; draw Float, and cast the result")
        return dtype

    def _flat_indices(self, shape: Shape, *sharded_like: TensorView) -> Val:
        if not shape:
            return self.full([], 0, DataType.Int)
        attrs = FormulaAttrs(tuple(POSITION * stride for stride in row_major_strides(shape)))
        return self._record(ops.IOTA, sharded_like, DataType.Int, attrs, shape)

    def _unit(self, rng: RngState, indices: Val, dtype: DataType) -> Val:
        """In [0, 1), on the finest even grid that Float or Double holds."""
        digits = 53 if dtype is DataType.Double else 24
        bits = self._pointwise(ops.PHILOX, DataType.Int, *rng, indices)
        steps = self.cast(self.bitwise_and(bits, 2**digits - 1), dtype.widened)
        return self._value(self.mul(steps, 2.0**-digits))

    def _uniform(
        self, rng: RngState, indices: Val, low: Operand, high: Operand, dtype: DataType
    ) -> TensorView:
        unit = self._unit(rng, indices, dtype)
        result = self.cast(self.add(self.mul(unit, self.sub(high, low)), low), dtype)
        return self._tensor(self.where(self.eq(result, high), low, result))  # rounded up to it

    def _normal(self, rng: RngState, indices: Val, dtype: DataType) -> Val:
        """The Box-Muller transform. Its second draws have the indices below zero."""
        radius = self.sqrt(self.mul(self.log1p(self.neg(self._unit(rng, indices, dtype))), -2))
        angle = self.mul(self._unit(rng, self.bitwise_not(indices), dtype), 2 * math.pi)
        return self._value(self.mul(radius, self.cos(angle)))
