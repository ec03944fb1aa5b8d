"""Views as arithmetic on indices, and where each tensor lies in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from shardfuse.ir import ops
from shardfuse.ir.extent import (
    Extent,
    Monomial,
    Shape,
    atom_symbols,
    dot,
    evaluate,
    floor_div,
    from_terms,
    never_negative,
    row_major_strides,
    split_multiples,
    substitute,
    symbol,
    symbols_of,
    terms_of,
)
from shardfuse.ir.graph.tensor_view import TensorView, operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops.attrs import POSITION, Attrs, AxesAttrs, FormulaAttrs, SliceAttrs
from shardfuse.ir.ops.shapes import reshape_groups

Index = tuple[Extent, ...]


@dataclass(frozen=True)
class Placement:
    """Element `index` is `offset + dot(index, strides)` elements into the memory of `buffer`."""

    buffer: TensorView
    strides: Shape
    offset: Extent = 0

    @staticmethod
    def dense(tensor: TensorView) -> Placement:
        return Placement(tensor, row_major_strides(tensor.extents))

    def is_row_major(self, shape: Shape) -> bool:
        axes = zip(shape, self.strides, row_major_strides(shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)


class Indexer:
    """Maps indices through views, knowing that each variable is below its entry in `ranges`."""

    def __init__(
        self,
        ranges: Mapping[str, Extent],
        on_division: Callable[[Extent, Extent], None] = lambda dividend, divisor: None,
    ) -> None:
        self._ranges = ranges
        self._on_division = on_division

    def operand_index(self, expr: Expr, index: Index) -> Index:
        """Which element of a view's operand is element `index` of its result."""
        source, result = operands(expr)[0].extents, results(expr)[0].extents
        return self.viewed_index(expr.op, expr.attrs, source, result, index)

    def viewed_index(
        self, op: ops.Op, attrs: Attrs, source: Shape, result: Shape, index: Index
    ) -> Index:
        match op, attrs:
            case ops.PERMUTE, AxesAttrs(axes):
                return tuple(index[axes.index(axis)] for axis in range(len(index)))
            case ops.SLICE, SliceAttrs(starts):
                return tuple(i + start for i, start in zip(index, starts, strict=True))
            case ops.PICK, FormulaAttrs(formulas):
                return at_positions(formulas, index)
            case ops.RESHAPE | ops.BROADCAST | ops.SQUEEZE, _:
                return self.reshaped(index, result, source)
        return unbroadcast(index, source)

    def reshaped(self, index: Index, shape: Shape, new_shape: Shape) -> Index:
        """The index in `new_shape` of the same place in row-major order."""
        if shape == new_shape:
            return unbroadcast(index, shape)
        new_index: list[Extent] = [0] * len(new_shape)
        for axes, new_axes in reshape_groups(shape, new_shape):
            strides = row_major_strides(tuple(shape[axis] for axis in axes))
            flat = dot((index[axis] for axis in axes), strides)
            for axis in reversed(new_axes[1:]):
                quotient = self._quotient(flat, new_shape[axis])
                flat, new_index[axis] = quotient, flat - quotient * new_shape[axis]
            if new_axes:
                new_index[new_axes[0]] = flat
        return tuple(new_index)

    def _quotient(self, dividend: Extent, divisor: Extent) -> Extent:
        quotient, rest = split_multiples(dividend, divisor)
        if not never_negative(rest):
            # C rounds towards zero, so only the whole, which is in range, may be divided.
            return floor_div(dividend, divisor)
        if affine_form(rest, self._ranges) is not None:
            highest = substitute(rest, {name: size - 1 for name, size in self._ranges.items()})
            if never_negative(divisor - 1 - highest):
                return quotient
            self._on_division(rest, divisor)
        return quotient + floor_div(rest, divisor)


def at_positions(formulas: Shape, index: Index) -> Index:
    pairs = zip(formulas, index, strict=True)
    return tuple(substitute(formula, {str(POSITION): i}) for formula, i in pairs)


def unbroadcast(index: Index, shape: Shape) -> Index:
    return tuple(0 if size == 1 else i for i, size in zip(index, shape, strict=True))


def by_variable_part(extent: Extent, variables: Collection[str]) -> Mapping[Monomial, Extent]:
    """Groups the terms by their factors that vary; the key () holds the invariant term."""
    return _by_variable_part(extent, symbols_of(extent).intersection(variables))


@lru_cache(maxsize=1 << 12)
def _by_variable_part(extent: Extent, variables: frozenset[str]) -> Mapping[Monomial, Extent]:
    parts: dict[Monomial, Extent] = {}
    for monomial, coefficient in terms_of(extent):
        varying = tuple(a for a in monomial if any(name in variables for name in atom_symbols(a)))
        fixed = tuple(atom for atom in monomial if atom not in varying)
        parts[varying] = parts.get(varying, 0) + from_terms([(fixed, coefficient)])
    return parts


def affine_form(extent: Extent, variables: Collection[str]) -> dict[str, Extent] | None:
    """Each variable's coefficient, and the invariant term under ""; None if there is more to it."""
    parts = by_variable_part(extent, variables)
    if any(len(part) > 1 or (part and part[0].function) for part in parts):
        return None
    return {part[0].text if part else "": coefficient for part, coefficient in parts.items()}


def stride_along(extent: Extent, variable: str) -> Extent | None:
    form = affine_form(extent, [variable])
    return None if form is None else form.get(variable, 0)


class Placements:
    """Where each tensor lies, if it is ever needed in memory.

    A view shares its operand's buffer where strides can express it, and an update in place its
    target's. Attention keeps its query's order, an ordered copy has its own, and all else is
    row-major. Inputs go by name, which a rewritten Fusion keeps.
    """

    def __init__(self, inputs: Mapping[str, Placement]) -> None:
        self._inputs = inputs
        self._known: dict[TensorView, Placement] = {}

    def __getitem__(self, tensor: TensorView) -> Placement:
        if tensor in self._known:
            return self._known[tensor]
        chain = [tensor]
        while chain[-1] not in self._known and (source := _shares_memory_with(chain[-1])):
            chain.append(source)
        for link in reversed(chain):
            if link not in self._known:
                self._known[link] = self._place(link) or Placement.dense(link)
        return self._known[tensor]

    def _place(self, tensor: TensorView) -> Placement | None:
        if (expr := tensor.producer) is None:
            return self._inputs.get(tensor.name)
        if (source := _shares_memory_with(tensor)) is not None:
            placement = self._known[source]
            return placement if expr.op is ops.ASSIGN else _strided_view(expr, placement)
        if expr.op is ops.ORDERED_COPY:
            return _in_order(tensor, expr.axes or self._memory_order(operands(expr)[-1]))
        is_attention_output = expr.op is ops.ATTENTION and tensor is expr.outputs[0]
        if is_attention_output or expr.op is ops.ATTENTION_BACKWARD:
            return _in_order(tensor, self._memory_order(operands(expr)[0]))
        return None

    def _memory_order(self, tensor: TensorView) -> list[int]:
        """Outermost first, judged at large sizes. An axis that takes no step keeps its place."""
        strides = [
            evaluate(stride, dict.fromkeys(symbols_of(stride), 1 << 40))
            for stride in self[tensor].strides
        ]
        stepping = [a for a, size in enumerate(tensor.extents) if size != 1 and strides[a]]
        ordered = iter(sorted(stepping, key=lambda axis: -strides[axis]))
        return [next(ordered) if axis in stepping else axis for axis in range(tensor.ndim)]


def _shares_memory_with(tensor: TensorView) -> TensorView | None:
    expr = tensor.producer
    if expr is None or not (expr.op.kind is ops.OpKind.VIEW or expr.op is ops.ASSIGN):
        return None
    return operands(expr)[-1]


def _in_order(tensor: TensorView, order: Sequence[int]) -> Placement:
    strides = row_major_strides(tuple(tensor.extents[axis] for axis in order))
    return Placement(tensor, tuple(strides[order.index(axis)] for axis in range(tensor.ndim)))


def _strided_view(expr: Expr, source: Placement) -> Placement | None:
    shapes = operands(expr)[0].extents, results(expr)[0].extents
    found = _strides_of_view(expr.op, expr.attrs, *shapes, source.strides, source.offset)
    return found and Placement(source.buffer, *found)


@lru_cache(maxsize=1 << 12)
def _strides_of_view(
    op: ops.Op, attrs: Attrs, source: Shape, shape: Shape, given: Shape, offset: Extent
) -> tuple[Shape, Extent] | None:
    ranges = {f"axis{axis}": size for axis, size in enumerate(shape)}
    own = unbroadcast(tuple(map(symbol, ranges)), shape)
    index = Indexer(ranges).viewed_index(op, attrs, source, shape, own)
    form = affine_form(dot(index, given) + offset, ranges)
    if form is None:
        return None
    strides = (
        dense if size == 1 else form.get(name, 0)
        for (name, size), dense in zip(ranges.items(), row_major_strides(shape), strict=True)
    )
    return tuple(strides), form.get("", 0)
