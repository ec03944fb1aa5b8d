"""Elementwise ops. As in nvFuser, arithmetic on halves and 8-bit floats gives Float."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from shardfuse.frontend.ops.promotion import promoted
from shardfuse.frontend.ops.recorder import Operand, Recorder, check_dtype
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.graph.tensor_view import tensors
from shardfuse.ir.graph.values import Scalar, Val

# The results are typed Any: a tensor if any operand is one, else a scalar.
Unary = Callable[["PointwiseOps", Operand], Any]
Binary = Callable[["PointwiseOps", Operand, Operand], Any]
TypeRule = Callable[[DataType], DataType]

_ON_BOOLS = {ops.ADD: ops.BITWISE_OR, ops.MUL: ops.BITWISE_AND}


def _widened(dtype: DataType) -> DataType:
    return dtype.widened


def _floating(dtype: DataType) -> DataType:
    return dtype.widened if dtype.is_inexact else DataType.Float


def _compared(dtype: DataType) -> DataType:
    """As in torch, a constant is rounded to a half. An 8-bit type may lack even 0 or infinity."""
    return dtype.widened if dtype.is_float8 else dtype


def _math(name: str) -> Unary:
    return lambda self, arg, /: self._apply(ops.BY_NAME[name], _floating, arg)


def _rounding(name: str) -> Unary:
    def method(self: PointwiseOps, arg: Operand, /) -> Val:
        value = self._value(arg)
        op = ops.BY_NAME[name] if value.data_type.is_inexact else ops.COPY
        return self._pointwise(op, value.data_type, value)

    return method


def _arithmetic(op: ops.Op, rule: TypeRule = _widened) -> Binary:
    return lambda self, a, b, /: self._apply(op, rule, a, b)


def _comparison(op: ops.Op) -> Binary:
    def method(self: PointwiseOps, a: Operand, b: Operand, /) -> Val:
        return self._pointwise(op, DataType.Bool, *self._promote(_compared, a, b))

    return method


def _bitwise(op: ops.Op) -> Binary:
    return lambda self, a, b, /: self._apply(op, _widened, self._bits(a), self._bits(b))


def _logical(op: ops.Op) -> Binary:
    return lambda self, a, b, /: self._apply(op, lambda dtype: DataType.Bool, a, b)


class PointwiseOps(Recorder):
    exp, exp2, expm1, sqrt, rsqrt = map(_math, ("exp", "exp2", "expm1", "sqrt", "rsqrt"))
    log, log2, log10, log1p, lgamma = map(_math, ("log", "log2", "log10", "log1p", "lgamma"))
    sin, cos, tan, asin, acos, atan = map(_math, ("sin", "cos", "tan", "asin", "acos", "atan"))
    sinh, cosh, tanh, asinh, acosh = map(_math, ("sinh", "cosh", "tanh", "asinh", "acosh"))
    atanh, erf, erfc, sigmoid = map(_math, ("atanh", "erf", "erfc", "sigmoid"))
    reciprocal, erfinv, erfcinv = map(_math, ("reciprocal", "erfinv", "erfcinv"))
    ceil, floor, round, trunc = map(_rounding, ("ceil", "floor", "round", "trunc"))

    add, sub, mul, div, fmod = map(_arithmetic, (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FMOD))
    mod, nextafter = _arithmetic(ops.FMOD), _arithmetic(ops.NEXTAFTER, _floating)
    minimum, maximum = map(_arithmetic, (ops.MINIMUM, ops.MAXIMUM))
    truediv, atan2 = _arithmetic(ops.DIV, _floating), _arithmetic(ops.ATAN2, _floating)
    eq, ne, lt, le, gt, ge = map(_comparison, (ops.EQ, ops.NE, ops.LT, ops.LE, ops.GT, ops.GE))
    bitwise_and, bitwise_or = map(_bitwise, (ops.BITWISE_AND, ops.BITWISE_OR))
    bitwise_xor, gcd = map(_bitwise, (ops.BITWISE_XOR, ops.GCD))
    bitwise_left_shift, bitwise_right_shift, logical_right_shift = map(_bitwise, ops.SHIFTS)
    logical_and, logical_or = map(_logical, (ops.BITWISE_AND, ops.BITWISE_OR))

    def cast(self, arg: Operand, dtype: DataType) -> Any:
        value = self._value(arg)
        if value.data_type is check_dtype(dtype):
            return value
        return self._record(ops.CAST, [value], dtype)

    def neg(self, arg: Operand, /) -> Any:
        return self._apply(ops.NEG, _widened, arg)

    def abs(self, arg: Operand, /) -> Any:
        value = self._value(arg)
        return self._pointwise(ops.ABS, value.data_type.real, value)

    def sign(self, arg: Operand, /) -> Any:
        """-1, 0 or 1; as in torch, 0 for NaN."""
        dtype = self._value(arg).data_type
        counted = DataType.Int8 if dtype is DataType.Bool else dtype.widened
        above, below = (self._cast(test(arg, 0), counted) for test in (self.gt, self.lt))
        return self._cast(self.sub(above, below), dtype)

    def signbit(self, arg: Operand, /) -> Any:
        value = self._value(arg)
        if value.data_type.is_floating and value.data_type.limits[0] < 0:  # for -0.0 and NaN
            value = self._pointwise(ops.BITCAST, value.data_type.bits, value)
        return self.lt(value, 0)

    def frac(self, arg: Operand, /) -> Any:
        value = self._value(arg)
        return self._cast(self.sub(value, self.trunc(value)), value.data_type)

    def complex(self, real: Operand, imag: Operand, /) -> Any:
        parts = self._promote(_floating, real, imag)
        return self._pointwise(ops.COMPLEX, parts[0].data_type.complex, *parts)

    def real(self, arg: Operand, /) -> Any:
        value = self._value(arg)
        op = ops.REAL if value.data_type.is_complex else ops.COPY
        return self._pointwise(op, value.data_type.real, value)

    def imag(self, arg: Operand, /) -> Any:
        if not (value := self._value(arg)).data_type.is_complex:
            self._refuse(value, "cast it to a complex type first")
        return self._pointwise(ops.IMAG, value.data_type.real, value)

    def relu(self, arg: Operand, /) -> Any:
        value = self._value(arg)
        return self._apply(ops.MAXIMUM, lambda _: value.data_type, value, 0)

    def silu(self, arg: Operand, /) -> Any:
        value = self._value(arg)
        result = self.mul(value, self.sigmoid(value))
        return self._cast(result, value.data_type) if value.data_type.is_floating else result

    def pow(self, base: Operand, exponent: Operand, /) -> Any:
        value, power = self._promote(_widened, base, exponent)
        if isinstance(power, Scalar) and power.value in (2, 3):
            square = self.mul(value, value)
            return square if power.value == 2 else self.mul(square, value)
        return self._apply(ops.POW, _widened, value, power)

    def remainder(self, a: Operand, b: Operand, /) -> Any:
        """Has the sign of the divisor, where fmod has the dividend's."""
        rest = self.fmod(a, b)
        signs_differ = self.logical_and(self.ne(rest, 0), self.ne(self.lt(rest, 0), self.lt(b, 0)))
        return self.where(signs_differ, self.add(rest, b), rest)

    def logical_not(self, arg: Operand, /) -> Any:
        return self.eq(arg, False)

    def bitwise_not(self, arg: Operand, /) -> Any:
        value = self._bits(arg)
        if value.data_type is DataType.Bool:
            return self.logical_not(value)
        return self._pointwise(ops.BITWISE_NOT, value.data_type, value)

    def isnan(self, arg: Operand, /) -> Any:
        return self.ne(arg, arg)

    def isinf(self, arg: Operand, /) -> Any:
        if self._value(arg).data_type.is_complex:
            return self.logical_or(self.isinf(self.real(arg)), self.isinf(self.imag(arg)))
        return self.eq(self.abs(arg), math.inf)

    def isposinf(self, arg: Operand, /) -> Any:
        return self.eq(self._real(arg), math.inf)

    def isneginf(self, arg: Operand, /) -> Any:
        return self.eq(self._real(arg), -math.inf)

    def isreal(self, arg: Operand, /) -> Any:
        if self._value(arg).data_type.is_complex:
            return self.eq(self.imag(arg), 0)
        return self.logical_or(arg, True)

    def isfinite(self, arg: Operand, /) -> Any:
        if self._value(arg).data_type.is_complex:
            return self.logical_and(self.isfinite(self.real(arg)), self.isfinite(self.imag(arg)))
        return self.lt(self.abs(arg), math.inf)

    def where(self, condition: Operand, a: Operand, b: Operand, /) -> Any:
        test, branches = self._value(condition), [self._value(a), self._value(b)]
        if test.data_type is not DataType.Bool:
            raise self._error(f"the condition {test} must be Bool; compare or cast it")
        # Beside a tensor, Python floats are Float. Scalars that were defined have their own say.
        dtype, defined = promoted([test, *branches]), [x for x in (a, b) if isinstance(x, Scalar)]
        if defined and not tensors(branches) and promoted(defined).kind is dtype.kind:
            dtype = promoted(defined)
        return self._pointwise(ops.WHERE, dtype, test, *(self._cast(v, dtype) for v in branches))

    def clamp(
        self, arg: Operand, low: Operand | None = None, high: Operand | None = None, /
    ) -> Any:
        result = self._value(arg)
        for op, bound in ((ops.MAXIMUM, low), (ops.MINIMUM, high)):
            if bound is not None:
                result = self._apply(op, lambda dtype: dtype, result, bound)
        return result

    def threshold(self, arg: Operand, limit: Operand, value: Operand, /) -> Any:
        """`value` wherever `arg` is at most `limit`. The result has the type of `arg`."""
        dtype = self._value(arg).data_type
        own, bound = (self._cast(self._value(x), dtype.widened) for x in (arg, limit))
        return self.where(self.le(own, bound), self._cast(self._value(value), dtype), arg)

    def lerp(self, start: Operand, end: Operand, weight: Operand, /) -> Any:
        distance = self.sub(end, start)
        from_start = self.add(start, self.mul(weight, distance))
        from_end = self.sub(end, self.mul(self.sub(1, weight), distance))
        is_complex = self._value(weight).data_type.is_complex
        is_near_start = self.lt(self.real(weight) if is_complex else weight, 0.5)
        return self.where(is_near_start, from_start, from_end)  # exact at both ends

    def addcmul(self, a: Operand, b: Operand, c: Operand, alpha: Operand, /) -> Any:
        return self.add(a, self.mul(self.mul(b, alpha), c))

    def _promote(self, rule: TypeRule, *arguments: Operand) -> list[Val]:
        values = list(map(self._value, arguments))
        dtype = rule(promoted(values))
        return [self._cast(value, dtype) for value in values]

    def _apply(self, op: ops.Op, rule: TypeRule, *arguments: Operand) -> Val:
        values = self._promote(rule, *arguments)
        if (dtype := values[0].data_type) is DataType.Bool:
            if op in (ops.NEG, ops.SUB, ops.DIV, ops.FMOD, ops.POW, ops.GCD, *ops.SHIFTS):
                self._refuse(values[0], "cast to an integer type first")
            op = _ON_BOOLS.get(op, op)
        return self._pointwise(op, dtype, *values)

    def _bits(self, arg: Operand) -> Val:
        if (value := self._value(arg)).data_type.is_inexact:
            self._refuse(value, "cast to an integer type first")
        return value
