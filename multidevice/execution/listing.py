"""A Fusion's ops and numbers, in a form that is the same on all ranks that compute the same."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardfuse.ir.dtypes import Number
from shardfuse.ir.formats.serialization import checksum
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Expr, Scalar, Val
from shardfuse.ir.ops.attrs import ForeignAttrs
from shardfuse.ir.transforms.repeats import Repeat, written_out
from shardfuse.launch.control.tally import PRIME, place_weights

# In the arguments of a call to torch: which GPU, and where an object lies.
_OF_ONE_PROCESS = re.compile(r", index=\d+| at 0x[0-9a-f]+")


@dataclass(frozen=True)
class Order:
    """Of a captured function's tensors and ops, which the ranks may record differently."""

    # Of the tensors that the function found by itself, in the order of the inputs.
    names: tuple[str, ...]
    is_canonical: bool

    @cached_property
    def digest(self) -> str:
        """Of the order alone, as the ranks may reach one tensor by different paths."""
        return checksum(sorted(range(len(self.names)), key=self.names.__getitem__))


class Listing:
    """A number counts alike as a constant and as an input.

    A float is captured as a constant until it changes, which it may have done on only some ranks,
    in a call that was refused.
    """

    def __init__(self, fusion: Fusion, repeats: Sequence[Repeat] = ()) -> None:
        self._fusion, self._repeats, self._exprs = fusion, repeats, fusion.exprs()
        given = list(enumerate(fusion.inputs()))
        self._positions = {value: n for n, value in given if isinstance(value, Scalar)}
        self._names: dict[Val, str] = {x: f"input {n}" for n, x in given if x.is_tensor()}
        made = (value for expr in self._exprs for value in expr.outputs)
        self._names |= {value: f"value {n}" for n, value in enumerate(made)}
        self._returned = f"return {', '.join(self._names[x] for x in fusion.outputs())}"
        texts = [self._text(expr, None) for expr in self._exprs]
        folded = [(repeat.inputs, repeat.outputs) for repeat in repeats]
        self.digest = checksum([*texts, self._returned, *folded])
        weights: Counter[Val] = Counter()
        operands = (value for expr in self._exprs for value in expr.inputs)
        for value, weight in zip(filter(self._is_number, operands), place_weights(), strict=False):
            weights[value] += weight
        self._weights = [(x, weights.pop(x)) for x in self._positions if x in weights]
        self.constants = sum(n * _code(self._number(x, ())) for x, n in weights.items()) % PRIME
        self.takes_numbers = bool(self._weights)

    @cached_property
    def whole(self) -> Listing:
        """With all its layers, as ranks that differ may not have folded the same ones."""
        return Listing(written_out(self._fusion, self._repeats)) if self._repeats else self

    def numbers(self, inputs: Sequence[Any]) -> int:
        """What the scalar inputs add to `constants`."""
        return sum(weight * _code(self._number(x, inputs)) for x, weight in self._weights)

    def lines(self, inputs: Sequence[Any]) -> list[tuple[str, str]]:
        """Each op with its numbers, and the user's line."""
        ops = [(self._text(expr, inputs), expr.source) for expr in self._exprs]
        return [*ops, (self._returned, "its end")]

    def unordered(self, inputs: Sequence[Any]) -> list[str]:
        """The ops and their numbers, in whatever order they come."""

        def text(expr: Expr) -> str:
            numbers = [self._number(x, inputs) for x in expr.inputs if self._is_number(x)]
            return f"{expr.op.name}{numbers}"

        return sorted(map(text, self._exprs))

    def _is_number(self, value: Val) -> bool:
        return value in self._positions or not value.is_symbolic()

    def _number(self, value: Val, inputs: Sequence[Any]) -> Number:
        assert isinstance(value, Scalar)
        number: Any = inputs[self._positions[value]] if value.value is None else value.value
        dtype = value.data_type
        return (complex if dtype.is_complex else float if dtype.is_floating else int)(number)

    def _text(self, expr: Expr, inputs: Sequence[Any] | None) -> str:
        def operand(value: Val) -> str:
            if not self._is_number(value):
                return self._names.get(value, value.name)
            return value.data_type.name if inputs is None else repr(self._number(value, inputs))

        def kind(value: Val) -> str:
            shape = list(value.extents) if isinstance(value, TensorView) else ""
            return f"{value.data_type.name}{shape}"

        arguments = [*map(operand, expr.inputs), *expr.attrs.describe()]
        if isinstance(expr.attrs, ForeignAttrs):
            arguments.append(_OF_ONE_PROCESS.sub("", repr(vars(expr.attrs.call))))
        return f"{expr.op.name}({', '.join(arguments)}) -> {', '.join(map(kind, expr.outputs))}"


def _code(number: Number) -> int:
    return zlib.crc32(repr(number).encode())  # `hash` tells NaNs apart, and not -1 from -2
