"""Writes a Fusion's calls as the Python function `nvfuser_fusion(fd)`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from enum import Enum
from functools import reduce
from numbers import Complex, Integral, Real

from shardfuse.errors import DefinitionError
from shardfuse.frontend.nvfuser.repro.calls import RecordedCall, Rfactor, values_in
from shardfuse.frontend.nvfuser.repro.transforms import Loops, commit_lines, transform_lines
from shardfuse.frontend.ops.recorder import PYTHON_TYPES
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Atom, Extent, Symbolic
from shardfuse.ir.formats.printer import indented
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Scalar, Val

_SIZE_FUNCTIONS = {
    "floorDiv": "fd.ops.div({0}, {1})",
    "ceilDiv": "fd.ops.div(fd.ops.add({0}, fd.ops.sub({1}, 1)), {1})",
    "min": "fd.ops.minimum({0}, {1})",
    "max": "fd.ops.maximum({0}, {1})",
}


class SourceWriter:
    """The source needs only `FusionDefinition` and `DataType` in scope."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        # A size is a new Scalar each time it is asked for, so values are known by name and type.
        self._texts: dict[tuple[str, DataType], str] = {}
        self._sizes: dict[str, str] = {}
        self._loops: dict[TensorView, Loops] = {}
        self._counts: Counter[str] = Counter()

    def function(self) -> str:
        heading = "def nvfuser_fusion(fd : FusionDefinition) -> None :"
        is_needed = any("ParallelType." in line for line in self.lines)
        lines = ["from shardfuse import ParallelType"] * is_needed + self.lines
        return "\n".join([heading, *indented(lines or ["pass"], depth=2)])

    def write(self, call: RecordedCall | Rfactor) -> None:
        if isinstance(call, Rfactor):
            self._write_rfactor(call)
        else:
            self._write_call(call)

    def transform(self, tensor: TensorView, loops: Loops) -> None:
        """Takes the tensor from the loops that the source has given it so far to these."""
        self.lines += transform_lines(self.text(tensor), self._loops.get(tensor), loops)

    def knows(self, value: Val) -> bool:
        return (value.name, value.data_type) in self._texts

    def text(self, argument: object) -> str:
        if not isinstance(argument, Val):
            if isinstance(argument, list):
                return f"[{', '.join(map(self.text, argument))}]"
            return literal(argument)
        if self.knows(argument):
            return self._texts[argument.name, argument.data_type]
        if not isinstance(argument, Scalar) or argument.value is None:
            raise _foreign(argument)
        if isinstance(argument.value, Symbolic):
            return self._size(argument.value)
        if argument.data_type in PYTHON_TYPES:
            return literal(argument.value)
        return f"fd.define_scalar({literal(argument.value)}, dtype={argument.data_type})"

    def _write_rfactor(self, call: Rfactor) -> None:
        self.transform(call.tensor, call.loops)
        rfactor = f"{self.text(call.tensor)}.rfactor({call.axes})"
        self.lines.append(f"{self._new_name(call.producer)} = {rfactor}")
        left = tuple(axis for place, axis in enumerate(call.loops.axes) if place not in call.axes)
        self._loops[call.tensor] = replace(call.loops, axes=left)
        self._loops[call.producer] = call.producer_loops

    def _write_call(self, call: RecordedCall) -> None:
        named = (f"{key}={self.text(argument)}" for key, argument in call.named.items())
        line = f"fd.{call.method}({', '.join([*map(self.text, call.arguments), *named])})"
        results = values_in(call.result)
        new = [tensor for tensor in tensors(results) if not self.knows(tensor)]
        self.lines.append(f"{self._targets(call.result)} = {line}" if results else line)
        self._reach_back(results)
        for tensor in new:
            self.lines += commit_lines(self.text(tensor), tensor)

    def _name(self, value: Val, text: str) -> str:
        self._texts[value.name, value.data_type] = text
        if isinstance(value, TensorView):
            for axis, size in enumerate(value.extents):
                self._sizes.setdefault(str(size), f"{text}.size({axis})")
        else:
            self._sizes.setdefault(value.name, text)
        return text

    def _new_name(self, value: Val) -> str:
        prefix = "tv" if value.is_tensor() else "c"
        self._counts[prefix] += 1
        return self._name(value, f"{prefix}{self._counts[prefix] - 1}")

    def _targets(self, result: object, is_nested: bool = False) -> str:
        if not isinstance(result, list):
            return self._new_name(result) if isinstance(result, Val) else "_"
        targets = ", ".join(self._targets(item, is_nested=True) for item in result)
        return f"[{targets}]" if is_nested or len(result) == 1 else targets

    def _reach_back(self, results: Iterable[Val]) -> None:
        """Names what an op made on its way by the path that a user would walk to it."""
        pending = list(results)
        for value in pending:
            if (expr := value.producer) is None:
                continue
            for side, values in (("input", expr.inputs), ("output", expr.outputs)):
                for place, other in enumerate(values):
                    if other.producer is not None and not self.knows(other):
                        self._name(other, f"{self.text(value)}.definition().{side}({place})")
                        pending.append(other)

    def _size(self, size: Extent) -> str:
        """A size that no tensor has as such, like a split axis' extent, is computed again."""
        if isinstance(size, int):
            return str(size)
        if str(size) in self._sizes:
            return self._sizes[str(size)]
        terms = (
            _folded("mul", [*map(self._atom, atoms), *[str(count)] * (count != 1 or not atoms)])
            for atoms, count in size.terms
        )
        return _folded("add", terms)

    def _atom(self, atom: Atom) -> str:
        if atom.function is not None:
            return _SIZE_FUNCTIONS[atom.function].format(*map(self._size, atom.arguments))
        if atom.text not in self._sizes:
            raise _foreign(atom.text)
        return self._sizes[atom.text]


def literal(value: object) -> str:
    """Source for plain data. It is built from the value, never from a `repr` of the user's own."""
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, str):
        return str.__repr__(value)
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, Real):
        return _float_literal(float(value))
    if isinstance(value, Complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if hasattr(value, "tolist"):  # of numpy or torch
        return literal(value.tolist())
    if isinstance(value, Iterable):
        return f"[{', '.join(map(literal, value))}]"
    raise TypeError(f"a {type(value).__name__} cannot be written as source; pass plain numbers")


def _float_literal(number: float) -> str:
    if not math.isfinite(number):
        return f'float("{number}")'
    six_digits = f"{number:#.6g}"
    return six_digits if float(six_digits) == number else repr(number)


def _folded(op: str, operands: Iterable[str]) -> str:
    return reduce(lambda left, right: f"fd.ops.{op}({left}, {right})", operands)


def _foreign(value: object) -> DefinitionError:
    return DefinitionError(
        f"{value} was not made by this fusion's define_* calls or ops, so the fusion cannot be "
        "written as source; define it there"
    )
