"""Lowers a group of Exprs to one loop nest, or finds that it is not one.

Each stored tensor is asked for its element at the loop's index, and asks its operands in turn.
The group is one kernel if every reduction is only ever asked for the current row's result.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from shardfuse.codegen.lowering.indexing import (
    Index,
    Indexer,
    Placements,
    affine_form,
    at_positions,
    by_variable_part,
    unbroadcast,
)
from shardfuse.codegen.lowering.loop_order import arrange_loops
from shardfuse.codegen.lowering.nest import (
    Apply,
    Check,
    Constant,
    Draw,
    InRange,
    Load,
    Lookup,
    Loop,
    LoopNest,
    Mode,
    OnlineReduce,
    Parameter,
    Pointer,
    Position,
    Reduce,
    Search,
    Store,
    Value,
)
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Kind, Number
from shardfuse.ir.extent import (
    Extent,
    Shape,
    Symbolic,
    dot,
    exact_quotient,
    product,
    row_major_strides,
    symbol,
    symbols_of,
    terms_of,
)
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands
from shardfuse.ir.graph.values import Expr, Scalar, Val, scalar_ancestry
from shardfuse.ir.ops.attrs import POSITION, CheckAttrs, FormulaAttrs, IndexAttrs

# Slices and cats can ask for one tensor many times over.
MAX_VALUES = 2000
# A CUDA kernel takes at most 4 KB of arguments.
MAX_POINTERS = 64

_PASSED_AS = {Kind.FLOATING: DataType.Double, Kind.COMPLEX: DataType.ComplexDouble}
# x + -0.0 is x for every x.
_NOTHING = {Kind.FLOATING: -0.0, Kind.COMPLEX: complex(-0.0, -0.0)}

V = TypeVar("V", bound=Value)


class NotOneKernel(Exception):
    pass


@dataclass
class _SplitLoop(Exception):
    """Asks to start again with a loop split in two, which will spare a division."""

    variable: str
    outer_size: Extent
    inner_size: Extent


def stored_tensors(
    exprs: Sequence[Expr], outputs: Sequence[TensorView], placements: Placements
) -> list[TensorView]:
    """What the group must write. An output that is a view only needs its buffer."""
    inside = set(exprs)
    needed = (
        t if t.producer and t.producer.op is ops.ASSIGN else placements[t].buffer for t in outputs
    )
    return [tensor for tensor in dict.fromkeys(needed) if tensor.producer in inside]


def lower(exprs: Sequence[Expr], stored: Sequence[TensorView], placements: Placements) -> LoopNest:
    """Raises NotOneKernel, with the reason."""
    shape, reduced_axes = _iteration_space(exprs, stored)
    loop_sizes: list[list[Extent]] = [[] if size == 1 else [size] for size in shape]
    while True:
        lowering = _Lowering(exprs, placements, _Domain(shape, reduced_axes, loop_sizes))
        try:
            return lowering.nest(stored)
        except RecursionError:
            raise NotOneKernel("its chain of ops is too long") from None
        except _SplitLoop as request:
            axis, level = lowering.domain.origins[request.variable]
            loop_sizes[axis][level : level + 1] = request.outer_size, request.inner_size


def _iteration_space(
    exprs: Sequence[Expr], stored: Sequence[TensorView]
) -> tuple[Shape, tuple[int, ...]]:
    """The shape to loop over, and which of its axes are reduced."""
    for expr in exprs:
        if expr.op.kind is ops.OpKind.REDUCTION:
            return operands(expr)[0].extents, expr.axes
        if expr.op is ops.SUM_IN_PARTS:
            shape = operands(expr)[0].extents
            return shape, tuple(range(len(expr.axes), len(shape)))
    first = stored[0].producer
    is_scatter = first is not None and first.op in ops.SCATTERS
    return (operands(first)[0] if first and is_scatter else stored[0]).extents, ()


class _Domain:
    """The loops over one shape, and the index that they give each of its axes."""

    def __init__(
        self, shape: Shape, reduced_axes: Sequence[int], loop_sizes: Sequence[Sequence[Extent]]
    ) -> None:
        self.shape = shape
        self.rows: list[Loop] = []
        self.reduced: list[Loop] = []
        self.origins: dict[str, tuple[int, int]] = {}
        index = []
        for axis, sizes in enumerate(loop_sizes):
            loops = [Loop(f"j{axis}_{level}", size) for level, size in enumerate(sizes)]
            (self.reduced if axis in reduced_axes else self.rows).extend(loops)
            self.origins.update({loop.variable: (axis, level) for level, loop in enumerate(loops)})
            variables = (symbol(loop.variable) for loop in loops)
            index.append(dot(variables, row_major_strides(tuple(sizes))))
        self.index = tuple(index)
        kept = [axis for axis in range(len(shape)) if axis not in reduced_axes]
        self.row_shape, self.row_index = (_take(whole, kept) for whole in (shape, self.index))
        self.element_shape = _take(shape, reduced_axes)
        self.element_index = _take(self.index, reduced_axes)


class _Lowering:
    def __init__(self, exprs: Sequence[Expr], placements: Placements, domain: _Domain) -> None:
        self.domain = domain
        self._inside = set(exprs)
        self._placements = placements
        self._ranges = {loop.variable: loop.size for loop in (*domain.rows, *domain.reduced)}
        self._indexer = Indexer(self._ranges, self._split_to_avoid_division)
        self._lookups: dict[str, Lookup] = {}
        self._interned: dict[Hashable, Value] = {}
        self._scalars: dict[Val, Value] = {}
        self._elements: dict[tuple[TensorView, Index, Value | None], Value] = {}

    def nest(self, stored: Sequence[TensorView]) -> LoopNest:
        nest = arrange_loops(self.domain.rows, self.domain.reduced, list(map(self._store, stored)))
        if len(nest.pointers) > MAX_POINTERS:
            raise NotOneKernel(f"it would take more than {MAX_POINTERS} pointers")
        for store in nest.stores:
            if store.mode is Mode.UPDATE and not _reads_only_its_own(nest, store):
                raise NotOneKernel(f"{store.pointer.buffer.name} would be read after its update")
        return nest

    def _store(self, tensor: TensorView) -> Store:
        expr = tensor.producer
        assert expr is not None
        if expr.op is ops.SUM_IN_PARTS:
            return self._store_sum(tensor, operands(expr)[0])
        if expr.op in ops.SCATTERS:
            return self._scatter(expr)
        index, per_row = self._index_over(tensor)
        pointer, position = self._address(tensor, index)
        if expr.op is ops.ASSIGN:
            value = self._element(expr.inputs[0], index, None)
            return Store(pointer, position, value, per_row, Mode.UPDATE)
        return Store(pointer, position, self._compute(tensor, index, None), per_row)

    def _index_over(self, tensor: TensorView) -> tuple[Index, bool]:
        """The index that visits each element once, and whether that takes only the rows."""
        domain, count = self.domain, product(tensor.extents)
        per_row = count == product(domain.row_shape)
        if not per_row and count != product(domain.shape):
            raise NotOneKernel(f"{tensor.name} is not the size of the loops, {list(domain.shape)}")
        whole = (domain.row_index, domain.row_shape) if per_row else (domain.index, domain.shape)
        return self._indexer.reshaped(*whole, tensor.extents), per_row

    def _store_sum(self, parts: TensorView, source: TensorView) -> Store:
        domain = self.domain
        is_by_rows = domain.index == (*domain.row_index, *domain.element_index)
        fits = source.extents == domain.shape and parts.extents[1:] == domain.element_shape
        if not is_by_rows or not fits:
            raise NotOneKernel(f"{parts.name} is not a sum over these rows")
        pointer, position = self._address(parts, (0, *domain.element_index))
        value = self._cast(self._element(source, domain.index, None), parts.data_type)
        return Store(pointer, position, value, per_row=False, mode=Mode.SUM)

    def _scatter(self, expr: Expr) -> Store:
        """The result's buffer already holds the tensor that is updated."""
        (indices, updates, start, result), axis = involved(expr), expr.axis
        if self.domain.reduced or start.producer in self._inside:
            raise NotOneKernel(f"{result.name} must be filled before a plain loop updates it")
        index, _ = self._index_over(indices)
        given = self._element(indices, index, None)
        place, found = self._locate(expr, given, result.extents[axis], None)
        pointer, position = self._address(result, (*index[:axis], place, *index[axis + 1 :]))
        mode = Mode.SCATTER if expr.op is ops.SCATTER else Mode.SCATTER_ADD
        return Store(pointer, position, self._element(updates, index, None), True, mode, found)

    def _element(self, value: Val, index: Index, mask: Value | None) -> Value:
        """The value at an index. Where `mask` is false, the index may be out of range."""
        if isinstance(value, Scalar):
            if value not in self._scalars:
                self._scalars[value] = self._scalar(value)
            return self._scalars[value]
        assert isinstance(value, TensorView)
        index = unbroadcast(index, value.extents)
        if (key := (value, index, mask)) not in self._elements:
            is_computed = self._placements[value].buffer.producer in self._inside
            obtain = self._compute if is_computed else self._load
            self._elements[key] = obtain(value, index, mask)
        return self._elements[key]

    def _scalar(self, scalar: Scalar) -> Value:
        dtype = scalar.data_type
        if (expr := scalar.producer) is not None:
            # No limit on a group's ops bounds a chain of scalars, so it is done oldest first.
            earlier = [value for value in expr.inputs if value not in self._scalars]
            for value in scalar_ancestry(earlier):
                self._element(value, (), None)
            return self._pointwise(expr, (), None)
        if scalar.value is None:
            passed = _PASSED_AS.get(dtype.kind, DataType.Int)
            return self._cast(self._intern(Parameter(passed, (), scalar)), dtype)
        if isinstance(scalar.value, Symbolic) or dtype is DataType.Index:
            return self._index_as_data(cast(Extent, scalar.value), dtype)
        return self._cast(self._intern(Constant(dtype.widened, (), scalar.value)), dtype)

    def _compute(self, tensor: TensorView, index: Index, mask: Value | None) -> Value:
        expr = tensor.producer
        assert expr is not None
        if expr.op.kind is ops.OpKind.VIEW:
            return self._element(expr.inputs[0], self._indexer.operand_index(expr, index), mask)
        if expr.op.kind is ops.OpKind.REDUCTION:
            return self._reduce(expr, tensor, index)
        match expr.op:
            case ops.SUM_IN_PARTS | ops.SCATTER | ops.SCATTER_ADD:
                raise NotOneKernel(f"{tensor.name} is not complete until the kernel ends")
            case ops.IOTA:
                terms = at_positions(expr.attrs_as(FormulaAttrs).formulas or (POSITION,), index)
                return self._index_as_data(sum(terms), tensor.data_type)
            case ops.ORDERED_COPY:
                return self._element(expr.inputs[0], index, mask)
            case ops.CAT:
                return self._cat(expr, index, mask)
            case ops.INDEX_SELECT | ops.GATHER:
                return self._gather(expr, index, mask)
            case ops.ONE_HOT:
                hot = self._element(expr.inputs[0], index[:-1], mask)
                place, _ = self._lookup(hot, tensor.extents[-1], mask)
                gap = self._index_as_data(place - index[-1], DataType.Int)
                zero = self._intern(Constant(DataType.Int, (), 0))
                return self._cast(self._apply(ops.EQ, DataType.Bool, gap, zero), tensor.data_type)
            case ops.CSR_ROWS:
                return self._search(operands(expr)[0], index[0])
            case ops.CHECK:
                value, holds = (self._element(x, index, mask) for x in expr.inputs)
                complaint = f"{expr.attrs_as(CheckAttrs).complaint} (at {expr.source})"
                return self._check(value, holds, mask, complaint, is_made_on_gpu=True)
        return self._pointwise(expr, index, mask)

    def _pointwise(self, expr: Expr, index: Index, mask: Value | None) -> Value:
        arguments = [self._element(value, index, mask) for value in expr.inputs]
        if expr.may_divide_by_zero:  # as in torch, only a CPU objects
            divisor, holds = arguments[1], self._cast(arguments[1], DataType.Bool)
            complaint = (
                f"ZeroDivisionError: {expr.op} at {expr.source} divides an integer by 0; "
                "replace such divisors first, or divide floats"
            )
            arguments[1] = self._check(divisor, holds, mask, complaint, is_made_on_gpu=False)
        return self._apply(expr.op, expr.outputs[0].data_type, *arguments)

    def _check(
        self, value: Value, holds: Value, mask: Value | None, complaint: str, is_made_on_gpu: bool
    ) -> Value:
        inputs = (value, holds) if mask is None else (value, holds, mask)
        return self._intern(Check(value.dtype, inputs, complaint, is_made_on_gpu))

    def _reduce(self, expr: Expr, result: TensorView, index: Index) -> Value:
        domain, source = self.domain, operands(expr)[0]
        element_shape = _take(source.extents, expr.axes)
        same_rows = product(result.extents) == product(domain.row_shape) and (
            index == self._indexer.reshaped(domain.row_index, domain.row_shape, result.extents)
        )
        if not same_rows or product(element_shape) != product(domain.element_shape):
            raise NotOneKernel(f"{result.name} reduces other axes, or is read for another row")
        kept = iter(index)
        reduced = iter(
            self._indexer.reshaped(domain.element_index, domain.element_shape, element_shape)
        )
        full = tuple(next(reduced if axis in expr.axes else kept) for axis in range(source.ndim))
        element = self._cast(self._element(source, full, None), result.data_type.widened)
        dtype = element.dtype
        if expr.op is not ops.WELFORD:
            total: Value = self._intern(Reduce(dtype, (element,), expr.op))
        elif result is expr.outputs[0]:
            total = self._intern(Reduce(dtype, (element,), ops.SUM))
            count = self._index_as_data(product(element_shape), dtype)
            total = self._apply(ops.DIV, dtype, total, count)
        else:
            total = self._intern(OnlineReduce(dtype, (element,), ops.SUM, "sf::SumOfSquares"))
        return self._cast(total, result.data_type)

    def _cat(self, expr: Expr, index: Index, mask: Value | None) -> Value:
        axis = expr.axis
        start: Extent = 0
        chosen: Value | None = None
        for piece in operands(expr):
            size, position = piece.extents[axis], index[axis] - start
            start += size
            here = self._in_range(position, size)
            piece_index = (*index[:axis], position, *index[axis + 1 :])
            value = self._element(piece, piece_index, self._both(mask, here))
            if chosen is not None:
                value = self._apply(ops.WHERE, value.dtype, here, value, chosen)
            chosen = value
        assert chosen is not None
        return chosen

    def _gather(self, expr: Expr, index: Index, mask: Value | None) -> Value:
        (indices, table), axis = operands(expr), expr.axis
        end = axis + (1 if expr.op is ops.GATHER else indices.ndim)
        given = self._element(indices, index if expr.op is ops.GATHER else index[axis:end], mask)
        place, found = self._locate(expr, given, table.extents[axis], mask)
        value = self._element(table, (*index[:axis], place, *index[end:]), found)
        if expr.attrs_as(IndexAttrs).held_before is not None:  # the ranks' results are added up
            value = self._cast(value, value.dtype.widened)
            zero = self._intern(Constant(value.dtype, (), _NOTHING.get(value.dtype.kind, 0)))
            value = self._apply(ops.WHERE, value.dtype, found, value, zero)
        return self._cast(value, expr.outputs[0].data_type)

    def _locate(
        self, expr: Expr, given: Value, size: Extent, mask: Value | None
    ) -> tuple[Extent, Value]:
        """Where a global index lies in the operand, which may be a shard, and whether it does."""
        if (attrs := expr.attrs_as(IndexAttrs)).held_before is None:
            return self._lookup(given, size, mask)
        index, found = self._lookup(given, attrs.length, mask)
        before, through = at_positions((attrs.held_before,) * 2, (index, index + 1))
        return before, self._both(found, self._in_range(through - before - 1, 1))

    def _lookup(self, given: Value, size: Extent, mask: Value | None) -> tuple[Extent, Value]:
        """A checked integer, as a variable for index formulas, and whether it may be used."""
        inputs = (given,) if mask is None else (given, mask)
        key = (Lookup, inputs, size)
        if key not in self._interned:
            variable = f"g{len(self._lookups)}"
            self._lookups[variable] = Lookup(DataType.Index, inputs, size, variable)
            self._interned[key], self._ranges[variable] = self._lookups[variable], size
        place = symbol(cast(Lookup, self._interned[key]).variable)
        return place, self._both(mask, self._in_range(place, size))

    def _in_range(self, formula: Extent, size: Extent) -> Value:
        return self._intern(InRange(DataType.Bool, (self._position(formula),), size))

    def _both(self, mask: Value | None, test: Value) -> Value:
        return test if mask is None else self._apply(ops.BITWISE_AND, DataType.Bool, mask, test)

    def _search(self, ascending: TensorView, wanted: Extent) -> Value:
        placement = self._placements[ascending]
        if placement.buffer.producer in self._inside:
            raise NotOneKernel(f"{ascending.name} must be in memory to be searched")
        pointer, inputs = Pointer(placement.buffer, placement.offset), (self._position(wanted),)
        return self._intern(
            Search(DataType.Int, inputs, pointer, ascending.extents[0], placement.strides[0])
        )

    def _load(self, tensor: TensorView, index: Index, mask: Value | None) -> Value:
        pointer, position = self._address(tensor, index)
        inputs = (position,) if mask is None else (position, mask)
        return self._intern(Load(tensor.data_type, inputs, pointer))

    def _address(self, tensor: TensorView, index: Index) -> tuple[Pointer, Position]:
        """The invariant part goes into the pointer, so a shard's offset is not in the source."""
        placement = self._placements[tensor]
        offset = dot(index, placement.strides) + placement.offset
        invariant = by_variable_part(offset, self._ranges).get((), 0)
        return Pointer(placement.buffer, invariant), self._position(offset - invariant)

    def _position(self, formula: Extent) -> Position:
        used = symbols_of(formula)
        lookups = tuple(lookup for name, lookup in self._lookups.items() if name in used)
        return self._intern(Position(DataType.Index, lookups, formula))

    def _index_as_data(self, formula: Extent, dtype: DataType) -> Value:
        wide = self._intern(Apply(DataType.Int, (self._position(formula),), ops.CAST))
        return self._cast(wide, dtype)

    def _apply(self, op: ops.Op, dtype: DataType, *arguments: Value) -> Value:
        if op in (ops.CAST, ops.COPY, ops.FULL):
            return self._cast(arguments[0], dtype)
        if op in (ops.WHERE, ops.BITCAST):
            return self._intern(Apply(dtype, arguments, op))
        match op, arguments:
            case ops.PHILOX, _:
                halves = (self._intern(Draw(DataType.Int32, arguments, n)) for n in (False, True))
                return self._intern(Apply(dtype, tuple(halves), op))
            case ops.BITWISE_AND, (Apply(op=ops.PHILOX) as bits, Constant(number=int(mask))):
                if 0 <= mask < 2**31:  # so the upper half need not be drawn
                    narrow = bits.operands[0], self._intern(Constant(DataType.Int32, (), mask))
                    return self._cast(self._apply(op, DataType.Int32, *narrow), dtype)
        widened = tuple(self._cast(argument, argument.dtype.widened) for argument in arguments)
        return self._cast(self._intern(Apply(dtype.widened, widened, op)), dtype)

    def _cast(self, value: Value, dtype: DataType) -> Value:
        if value.dtype is dtype:
            return value
        # Half and 8-bit types convert to and from float alone.
        for step in (value.dtype.widened, dtype.widened, dtype):
            if value.dtype is not step:
                value = self._intern(Apply(step, (value,), ops.CAST))
        return value

    def _intern(self, value: V) -> V:
        # repr tells 0.0 from -0.0, and 1 from True.
        fields = (repr(f) if isinstance(f, Number) else f for f in vars(value).values())
        if len(self._interned) > MAX_VALUES and len(self._inside) > 1:
            raise NotOneKernel(f"it would compute more than {MAX_VALUES} values for each element")
        return cast(V, self._interned.setdefault((type(value).__name__, *fields), value))

    def _split_to_avoid_division(self, dividend: Extent, divisor: Extent) -> None:
        for variable, stride in (affine_form(dividend, self._ranges) or {}).items():
            inner = exact_quotient(divisor, stride) if variable in self.domain.origins else None
            if inner is not None and _is_proper(inner):
                outer = exact_quotient(self._ranges[variable], inner)
                if outer is not None and _is_proper(outer):
                    raise _SplitLoop(variable, outer, inner)


def _reads_only_its_own(nest: LoopNest, update: Store) -> bool:
    """Whether each old element is read only by the lane that replaces it, and before it does."""
    return all(
        isinstance(read, Load)
        and not nest.reduced
        and (read.pointer, read.position) == (update.pointer, update.position)
        for read in nest.values
        if isinstance(read, Load | Search) and read.pointer.buffer is update.pointer.buffer
    )


def _is_proper(factor: Extent) -> bool:
    return factor not in (0, 1) and any(scale > 0 for _, scale in terms_of(factor))


def _take(values: Shape, axes: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in axes)
