"""Turns the Nodes of a capture into Exprs."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from shardfuse.frontend.ops.operators import Operators
from shardfuse.frontend.ops.recorder import RECORDED_LINE
from shardfuse.frontend.pytorch.graph.nodes import CaptureError, Node, Value, is_pointwise
from shardfuse.frontend.pytorch.lowering.rules import RULES
from shardfuse.frontend.pytorch.lowering.site import Declined, Site
from shardfuse.frontend.pytorch.lowering.torch_calls import through_torch
from shardfuse.frontend.pytorch.specs import P
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, Shape, evaluate
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Scalar
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.runtime.torch_types import DATA_TYPES

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.graph.symbols import Extents, Numbers

_SCALAR_TYPES = {
    torch.SymInt: DataType.Int,
    torch.SymFloat: DataType.Double,
    torch.SymBool: DataType.Bool,
}
_FILLS = ("full", "full_like", "new_full", "scalar_tensor", "fill")


class Translation:
    """`numbers` are those of a call that it must serve. With no `extents`, sizes are fixed."""

    def __init__(self, extents: Extents | None, numbers: Numbers, microbatches: int) -> None:
        self.fusion = Fusion()
        self.ops = Operators(self.fusion)
        self.tensors: dict[Value, TensorView] = {}
        # By formula, the numbers that the host works out for each call.
        self.floats: dict[Any, Scalar] = {}
        self.constraints: dict[TensorView, tuple[P, DeviceMesh | None]] = {}
        # By the id of a Value's shape, which Values of one form share. Holding one keeps the id.
        self._shapes: dict[int, tuple[Shape, Value]] = {}
        self._extents = extents
        self._numbers = numbers
        self._microbatches = microbatches

    def shape(self, value: Value) -> Shape:
        if id(value.shape) not in self._shapes:
            self._shapes[id(value.shape)] = tuple(map(self._extent, value.shape)), value
        return self._shapes[id(value.shape)][0]

    @staticmethod
    def dtype(value: Value, source: str) -> DataType:
        if value.dtype not in DATA_TYPES:
            raise CaptureError(
                f"{source} has a tensor of {value.dtype}; use one of "
                f"{', '.join(map(str, DATA_TYPES))}"
            )
        return DATA_TYPES[value.dtype]

    def add(self, node: Node) -> None:
        values = [value for value in node.results if value is not None]
        dtypes = [self.dtype(value, node.source) for value in values]
        shapes = list(map(self.shape, values))
        seed = [self.tensors[value] for value in node.seed]
        at = Site(self.ops, node, shapes, dtypes, self._now, self._microbatches, seed)
        token = RECORDED_LINE.set(node.source)
        try:
            results = self._apply(at)
            results = results if isinstance(results, list | tuple) else [results]
            for value, result, shape, dtype in zip(values, results, at.shapes, dtypes, strict=True):
                self.tensors[value] = at.reshape(at.cast(result, dtype), shape)
        finally:
            RECORDED_LINE.reset(token)

    def _apply(self, at: Site) -> Any:
        node = at.node
        takes_elements = (is_pointwise(node.op) and node.name in RULES) or node.name in _FILLS
        arguments = [self._argument(argument, takes_elements) for argument in node.arguments]
        if node.op == "constrain":
            self.constraints[placed := self.ops.set(arguments[0])] = node.arguments[1:]
            return placed
        named = {key: self._argument(argument) for key, argument in node.named.items()}
        if node.name in RULES:
            with suppress(Declined):
                return RULES[node.name](at, *arguments, **named)
        return through_torch(at, *arguments, **named)

    def _argument(self, argument: Any, is_element: bool = False) -> Any:
        """An int that `is_element` is passed as a number, as a size costs more to change."""
        if isinstance(argument, Value):
            return self.tensors[argument]
        if type(argument) is int:
            return argument
        if isinstance(argument, (list, tuple)):
            return list(map(self._argument, argument))
        if isinstance(argument, torch.SymInt) and not (is_element and self._is_number(argument)):
            size = self._extent(argument)
            return size if isinstance(size, int) else Scalar.of_extent(self.fusion.container, size)
        if (dtype := _SCALAR_TYPES.get(type(argument))) is None:
            return argument
        if (formula := argument.node.expr).is_number:
            return float(formula)
        if formula not in self.floats:
            self.floats[formula] = self.fusion.adopt(Scalar(self.fusion.container, dtype))
        return self.floats[formula]

    def _is_number(self, symbol: torch.SymInt) -> bool:
        return self._extents is not None and not self._extents.symbols.is_of_sizes(symbol)

    def _extent(self, size: Any) -> Extent:
        return int(size) if self._extents is None else self._extents.of(size)

    def _now(self, number: Any) -> Any:
        if not isinstance(number, Scalar):
            return number
        known = () if self._extents is None else self._extents.known(self._numbers)
        return evaluate(self.ops._extent(number), dict(known))
