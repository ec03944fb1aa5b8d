"""What a rule has at hand while it turns one ATen op into ops of the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from shardfuse.frontend.ops.operators import Operators
from shardfuse.frontend.pytorch.graph.nodes import Node
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Kind
from shardfuse.ir.extent import Extent, Shape
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.graph.values import Scalar
from shardfuse.ir.ops.attrs import SeedAttrs

# Takes a Site, then the op's arguments: TensorViews for tensors, and Scalars for symbolic numbers.
# Its results are cast to the types that torch gives them.
Rule = Callable[..., Any]
_RESHAPES = (ops.RESHAPE, ops.BROADCAST, ops.SQUEEZE)


class Declined(Exception):
    """Leaves the op to torch. Anything else that a rule raises is an error."""


def decline_if(condition: object) -> None:
    if condition:
        raise Declined


def fitting(operand: Any, dtype: DataType) -> Any:
    """Declines a number that the type cannot hold, such as -1 for UInt8, which torch wraps."""
    decline_if(isinstance(operand, complex) and not dtype.is_complex and dtype is not DataType.Bool)
    decline_if(isinstance(operand, int) and operand > DataType.Int.limits[1])
    if isinstance(operand, int | float) and dtype.kind is Kind.INTEGER:
        decline_if(not dtype.limits[0] <= operand < dtype.limits[1] + 1)
    return operand


class Rules(dict[str, Rule]):
    def add(self, names: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names.split(), rule))
            return rule

        return register


@dataclass(slots=True)
class Site:
    """`shapes` and `dtypes` are those of the op's results."""

    ops: Operators
    node: Node
    shapes: Sequence[Shape]
    dtypes: Sequence[DataType]
    # The value that a symbolic number has in the call being captured.
    now: Callable[[Any], Any]
    microbatches: int
    seed: Sequence[TensorView]  # the node's

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> DataType:
        return self.dtypes[0]

    def cast(self, operand: Any, dtype: DataType) -> Any:
        if type(operand) is TensorView and operand.data_type is dtype:
            return operand
        return self.ops._cast(self.ops._value(fitting(operand, dtype)), dtype)

    def computed(self, operand: Any) -> Any:
        """In the type that torch computes the result in."""
        return self.cast(operand, self.dtype.widened)

    def scalar(self, size: Extent) -> Scalar:
        return Scalar.of_extent(self.ops._fusion.container, size)

    def host_seed(self) -> TensorView:
        """The op's own, or a new one. A library call can read it without waiting for the device."""
        if self.seed:  # an op that no kernel could draw after all has an offset too
            return self.ops._tensor(reduce(self.ops.add, self.seed))
        number = 1 + sum(expr.op is ops.SEED for expr in self.ops._fusion.recorded)
        return self.ops._tensor(self.ops._record(ops.SEED, [], DataType.Int, SeedAttrs(number), ()))

    def sizes(self, shape: Shape) -> list[Scalar]:
        return list(map(self.scalar, shape))

    def full(self, shape: Shape, value: Any, dtype: DataType) -> TensorView:
        return self.ops.full(self.sizes(shape), fitting(value, dtype), dtype)

    def reshape(self, tensor: TensorView, shape: Shape) -> TensorView:
        """torch reshapes around every matrix product. Reshapes in a row are one, or none."""
        if shape == tensor.extents:
            return tensor
        if shape == (source := unreshaped(tensor)).extents:
            return source
        return self.ops._record_tensor(ops.RESHAPE, source, shape=shape)

    def permute(self, tensor: TensorView, axes: Sequence[int]) -> TensorView:
        order = [axis % tensor.ndim for axis in axes]
        if (before := tensor.producer) is not None and before.op is ops.PERMUTE:
            tensor, order = operands(before)[0], [before.axes[axis] for axis in order]
        return tensor if order == sorted(order) else self.ops.permute(tensor, order)

    def expand(self, tensor: TensorView, shape: Shape) -> TensorView:
        return tensor if tensor.extents == shape else self.ops.expand(tensor, self.sizes(shape))

    def narrow(self, tensor: TensorView, axis: int, start: Extent, length: Extent) -> TensorView:
        if length == tensor.extents[axis]:
            return tensor
        return Builder(self.ops._fusion, self.node.source).narrow(tensor, axis, start, length)


def unreshaped(tensor: TensorView) -> TensorView:
    while tensor.producer is not None and tensor.producer.op in _RESHAPES:
        tensor = operands(tensor.producer)[0]
    return tensor
