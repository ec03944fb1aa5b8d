"""How types, constants and ops are written. CUDA and C++ share this, over scalar.h."""

import math

from shardfuse.codegen.lowering.nest import OnlineReduce, Reduce
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Kind, Number

C_TYPES = {
    DataType.Double: "double",
    DataType.Float: "float",
    DataType.Half: "half_bits",
    DataType.BFloat16: "bfloat_bits",
    DataType.Int: "i64",
    DataType.Index: "i64",
    DataType.Int32: "int",
    DataType.Int16: "short",
    DataType.Int8: "i8",
    DataType.UInt8: "u8",
    DataType.UInt64: "u64",
    DataType.Bool: "u8",
    DataType.ComplexFloat: "complex_float",
    DataType.ComplexDouble: "complex_double",
    DataType.Float8_e4m3fn: "e4m3_bits",
    DataType.Float8_e5m2: "e5m2_bits",
    DataType.Float8_e8m0fnu: "e8m0_bits",
}

_CALLED = (
    *ops.FLOATING_UNARY,
    *ops.ROUNDING,
    *(ops.NEG, ops.ABS, ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FMOD, ops.POW, ops.ATAN2),
    *(ops.MINIMUM, ops.MAXIMUM, ops.NEXTAFTER, ops.GCD, *ops.SHIFTS),
)
_INFIX = {
    ops.BITWISE_AND: "&",
    ops.BITWISE_OR: "|",
    ops.BITWISE_XOR: "^",
    ops.EQ: "==",
    ops.NE: "!=",
    ops.LT: "<",
    ops.LE: "<=",
    ops.GT: ">",
    ops.GE: ">=",
}
SPELLINGS = {
    **{op: f"sf::{op.name}({{all}})" for op in _CALLED},
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    ops.BITWISE_NOT: "~{0}",
    ops.PHILOX: "(u64){1} << 32 | (unsigned){0}",  # of its two Draws
    ops.WHERE: "{0} ? {1} : {2}",
    ops.BITCAST: "sf::bit_cast<{type}>({0})",
    ops.COMPLEX: "{type}({all})",
    ops.REAL: "{0}.re",
    ops.IMAG: "{0}.im",
}
# The structs of scalar.h that give a reduction's identity and its step.
REDUCERS = {ops.SUM: "sf::Sum", ops.PROD: "sf::Prod", ops.MAX: "sf::Max", ops.MIN: "sf::Min"}


def spell(op: ops.Op, dtype: DataType, arguments: list[str]) -> str:
    return SPELLINGS[op].format(*arguments, all=", ".join(arguments), type=C_TYPES[dtype])


def spell_reducer(reduction: Reduce, dtype: DataType | None = None) -> str:
    """The struct that accumulates in `dtype`, which by default is the result's."""
    name = reduction.reducer if isinstance(reduction, OnlineReduce) else REDUCERS[reduction.op]
    if reduction.op is ops.MIN and reduction.dtype is DataType.Bool:
        name = "sf::All"  # as a byte, its identity would be 255
    return f"{name}<{C_TYPES[dtype or reduction.dtype]}>"


def spell_result(reduction: Reduce, total: str) -> str:
    result = f"{total}.sum()" if isinstance(reduction, OnlineReduce) else total
    return f"({C_TYPES[reduction.dtype]}){result}"


def spell_cast(source: DataType, target: DataType, argument: str) -> str:
    """A type that is held as bits converts to and from Float alone."""
    if source.widened is not source:
        return f"sf::from_{C_TYPES[source].removesuffix('_bits')}({argument})"
    if target.widened is not target:
        return f"sf::to_{C_TYPES[target].removesuffix('_bits')}({argument})"
    if target is DataType.Bool:
        return f"{argument} != 0"
    if source.is_complex and not target.is_complex:
        argument = f"{argument}.re"
    if source.is_inexact and target.kind is Kind.INTEGER and target is not DataType.UInt64:
        # As in torch, a small type wraps, where a GPU would clamp.
        is_wide = target is DataType.UInt8 and source.real is DataType.Double
        argument = (
            f"sf::to_integer<{'i64' if is_wide or target.itemsize == 8 else 'int'}>({argument})"
        )
    return f"({C_TYPES[target]}){argument}"


def spell_constant(number: Number, dtype: DataType) -> str:
    if dtype.is_complex or isinstance(number, complex):
        parts = (spell_constant(part, dtype.real) for part in (number.real, number.imag))
        return f"{C_TYPES[dtype]}({', '.join(parts)})"
    if not dtype.is_floating:
        literal = f"{int(number)}LL" if abs(number) < 2**63 else f"{int(number) % 2**64}ULL"
    elif math.isnan(number):
        literal = "sf::not_a_number()"
    elif math.isinf(number):
        literal = "sf::infinity()" if number > 0 else "-sf::infinity()"
    else:
        literal = repr(float(number))
    return f"({C_TYPES[dtype]}){literal}"
