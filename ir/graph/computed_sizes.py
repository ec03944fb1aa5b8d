"""Sizes that are no formula of integers, such as a length times a ratio, rounded up.

Each is a symbol with the name of its Scalar. The host works it out before a call is planned.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardfuse.errors import InputError
from shardfuse.ir.dtypes import DataType, Kind
from shardfuse.ir.extent import Sizes, Symbolic, evaluate
from shardfuse.ir.graph.values import Scalar, Val, scalar_ancestry

_TYPES: dict[DataType, Any] = {
    **{DataType.Double: np.float64, DataType.Float: np.float32, DataType.Bool: np.bool_},
    **{DataType.Index: np.int64, DataType.Int: np.int64, DataType.Int32: np.int32},
}
# These are exact, or rounded as IEEE 754 says, so the host and a kernel find the same.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "abs", "minimum", "maximum", "fmod", "where")},
    **{name: getattr(np, name) for name in ("ceil", "floor", "round", "trunc", "sqrt")},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "reciprocal": np.reciprocal},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "cast": lambda x: x},
    "div": lambda a, b: (a - np.fmod(a, b)) // b if isinstance(a, np.integer) else a / b,
}


def can_compute(size: Scalar) -> bool:
    return all(
        x.data_type in _TYPES and (x.producer is None or x.producer.op.name in FUNCTIONS)
        for x in scalar_ancestry([size])
    )


def inputs_of(sizes: Sequence[Scalar]) -> list[Scalar]:
    return [x for x in scalar_ancestry(sizes) if x.producer is None and x.value is None]


def compute(wanted: Sequence[Scalar], sizes: Sizes, inputs: Mapping[str, Any]) -> dict[str, int]:
    """`inputs` are the scalar ones, by name. A size may use one that comes before it."""
    found: dict[str, int] = {}
    for size in wanted:
        numbers: dict[Val, Any] = {}
        try:
            for scalar in scalar_ancestry([size]):
                numbers[scalar] = _number(scalar, numbers, {**sizes, **found}, inputs)
        except (ArithmeticError, ValueError):
            numbers[size] = "no integer"
        if isinstance(numbers[size], str) or numbers[size] < 0:
            assert size.producer is not None
            raise InputError(
                f"the size computed at {size.producer.source} is {numbers[size]}; pass inputs for "
                "which it is 0 or more"
            )
        found[size.name] = int(numbers[size])
    return found


def _number(
    scalar: Scalar, numbers: Mapping[Val, Any], sizes: Sizes, inputs: Mapping[str, Any]
) -> Any:
    number: Any = inputs.get(scalar.name, scalar.value)
    if (expr := scalar.producer) is not None:
        with np.errstate(all="raise", under="ignore"):
            number = FUNCTIONS[expr.op.name](*(numbers[x] for x in expr.inputs))
    elif isinstance(number, Symbolic):
        number = evaluate(number, sizes)
    return _TYPES[scalar.data_type](
        int(number) if scalar.data_type.kind is Kind.INTEGER else number
    )
