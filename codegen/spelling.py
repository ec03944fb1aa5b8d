"""How types, constants and ops are written. CUDA and C++ share this, over scalar.h."""

import math

from shardfuse.codegen.nest import OnlineReduce, Reduce
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Number

C_TYPES = {
    DataType.Double: "double",
    DataType.Float: "float",
    DataType.Half: "half_bits",
    DataType.BFloat16: "bfloat_bits",
    DataType.Int: "i64",
    DataType.Index: "i64",
    DataType.Int32: "int",
    DataType.UInt64: "u64",
    DataType.Bool: "u8",
}

_CALLED = (
    *ops.FLOATING_UNARY,
    *ops.ROUNDING,
    *(ops.NEG, ops.ABS, ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FMOD, ops.POW, ops.ATAN2),
    *(ops.MINIMUM, ops.MAXIMUM, ops.PHILOX),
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
    ops.WHERE: "{0} ? {1} : {2}",
    ops.BITCAST: "sf::bit_cast<{type}>({0})",
}
# The structs of scalar.h that give a reduction's identity and its step.
REDUCERS = {ops.SUM: "sf::Sum", ops.PROD: "sf::Prod", ops.MAX: "sf::Max", ops.MIN: "sf::Min"}

_HALF_NAMES = {DataType.Half: "half", DataType.BFloat16: "bfloat"}


def spell(op: ops.Op, dtype: DataType, arguments: list[str]) -> str:
    return SPELLINGS[op].format(*arguments, all=", ".join(arguments), type=C_TYPES[dtype])


def spell_reducer(reduction: Reduce, kind: str) -> str:
    """The struct that accumulates in the C type `kind`."""
    name = reduction.reducer if isinstance(reduction, OnlineReduce) else REDUCERS[reduction.op]
    return f"{name}<{kind}>"


def spell_step(reduction: Reduce, kind: str, total: str, element: str) -> str:
    """The statement that takes one element into a running total."""
    reducer = spell_reducer(reduction, kind)
    state = f"{reducer}::of({element})" if isinstance(reduction, OnlineReduce) else element
    return f"{total} = {reducer}::combine({total}, {state});"


def spell_result(reduction: Reduce, total: str) -> str:
    result = f"{total}.sum()" if isinstance(reduction, OnlineReduce) else total
    return f"({C_TYPES[reduction.dtype]}){result}"


def spell_cast(source: DataType, target: DataType, argument: str) -> str:
    if source in _HALF_NAMES:
        return f"sf::from_{_HALF_NAMES[source]}({argument})"
    if target in _HALF_NAMES:
        return f"sf::to_{_HALF_NAMES[target]}({argument})"
    return f"{argument} != 0" if target is DataType.Bool else f"({C_TYPES[target]}){argument}"


def spell_constant(number: Number, dtype: DataType) -> str:
    if not dtype.is_floating:
        literal = f"{int(number)}LL" if abs(number) < 2**63 else f"{int(number) % 2**64}ULL"
    elif math.isnan(number):
        literal = "sf::not_a_number()"
    elif math.isinf(number):
        literal = "sf::infinity()" if number > 0 else "-sf::infinity()"
    else:
        literal = repr(float(number))
    return f"({C_TYPES[dtype]}){literal}"
