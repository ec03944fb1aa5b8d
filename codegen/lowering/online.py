"""Saves a pass over rows that are too long to keep.

Softmax sums exp(x - max) and a variance sums (x - mean)^2, each after a pass for the max or the
mean. Both sums can be had in that first pass, by correcting them as the max or the mean moves.
"""

from dataclasses import replace
from typing import cast

from shardfuse.codegen.lowering.nest import (
    Apply,
    Constant,
    LoopNest,
    OnlineReduce,
    Position,
    Reduce,
    Value,
)
from shardfuse.ir import ops


def online(nest: LoopNest) -> LoopNest:
    copies: dict[Value, Value] = {}
    for value in nest.values:
        if isinstance(value, Reduce) and (found := _online_form(value, nest)):
            reducer, element = found
            copies[value] = OnlineReduce(value.dtype, (copies[element],), value.op, reducer)
        elif all(copies[operand] is operand for operand in value.operands):
            copies[value] = value
        else:
            copies[value] = replace(value, operands=tuple(map(copies.__getitem__, value.operands)))
    stores = (
        replace(s, position=cast(Position, copies[s.position]), value=copies[s.value])
        for s in nest.stores
    )
    return replace(nest, stores=tuple(stores))


def _online_form(total: Reduce, nest: LoopNest) -> tuple[str, Value] | None:
    if isinstance(total, OnlineReduce) or total.op is not ops.SUM:
        return None
    match total.operands[0]:
        case Apply(op=ops.EXP, operands=(Apply(op=ops.SUB, operands=(x, Reduce() as peak)),)):
            if peak.op is ops.MAX and peak.operands == (x,):
                return "sf::SumOfExps", x
        case Apply(op=ops.MUL, operands=(Apply(op=ops.SUB, operands=(x, mean)) as first, second)):
            if first is second and _is_mean(mean, x, nest):
                return "sf::SumOfSquares", x
    return None


def _is_mean(value: Value, x: Value, nest: LoopNest) -> bool:
    if not isinstance(value, Apply) or value.op is not ops.DIV:
        return False
    total, count = value.operands
    if type(total) is not Reduce or total.op is not ops.SUM or total.operands != (x,):
        return False
    while isinstance(count, Apply) and count.op is ops.CAST:
        count = count.operands[0]
    if isinstance(count, Position):
        return count.formula == nest.row_length
    return isinstance(count, Constant) and count.number == nest.row_length
