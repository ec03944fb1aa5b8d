"""The loop-nest IR, which both printers read.

    for each row (the kept loops):
        for each pass:
            for each element (the reduced loops): accumulate reductions, store elements
        store the row's results

A pointwise kernel has rows alone. Values form a graph, and run wherever their loops are open.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from shardfuse.codegen.lowering.indexing import stride_along
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Number
from shardfuse.ir.extent import Extent, product, symbols_of
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Scalar
from shardfuse.ir.ops import Op


@dataclass(frozen=True)
class Loop:
    variable: str
    size: Extent


@dataclass(frozen=True)
class Pointer:
    buffer: TensorView
    offset: Extent


@dataclass(eq=False)
class Value:
    dtype: DataType
    operands: tuple[Value, ...]


@dataclass(eq=False)
class Constant(Value):
    number: Number


@dataclass(eq=False)
class Parameter(Value):
    """A scalar input, which arrives in the widest type of its kind."""

    scalar: Scalar


@dataclass(eq=False)
class Position(Value):
    """A formula over sizes, loop variables, and the `Lookup`s that are its operands."""

    formula: Extent


@dataclass(eq=False)
class InRange(Value):
    """Whether the operand, a Position, is in [0, size)."""

    size: Extent


@dataclass(eq=False)
class Lookup(Value):
    """An integer from a tensor, used as an index. Outside [0, size), it is -1 and the kernel fails.

    Operands: the integer, and perhaps a mask, where false excuses it.
    """

    size: Extent
    variable: str


@dataclass(eq=False)
class Check(Value):
    """Its first operand. Where the second is false, the kernel fails.

    A third is a mask, where false excuses it.
    """

    complaint: str
    is_made_on_gpu: bool


@dataclass(eq=False)
class Load(Value):
    """Operands: a Position, and perhaps a mask, where false gives zero and reads nothing."""

    pointer: Pointer

    @property
    def position(self) -> Position:
        assert isinstance(self.operands[0], Position)
        return self.operands[0]


@dataclass(eq=False)
class Apply(Value):
    op: Op


@dataclass(eq=False)
class Draw(Value):
    """Half of the 64 random bits of its operands: a seed, an offset and an index."""

    is_upper: bool


@dataclass(eq=False)
class Reduce(Value):
    """The operand, combined over the reduced loops."""

    op: Op


@dataclass(eq=False)
class OnlineReduce(Reduce):
    """`reducer` is a struct of scalar.h, whose running state is more than the result."""

    reducer: str


@dataclass(eq=False)
class Search(Value):
    """The last of `size` ascending integers, `stride` apart, that is at most the operand; or -1."""

    pointer: Pointer
    size: Extent
    stride: Extent


class Mode(Enum):
    WRITE = auto()
    UPDATE = auto()  # of an input, in place
    SUM = auto()  # added, over a worker's rows, into that worker's own row of the buffer
    # Where `mask` is true, at a place that other elements may go to too:
    SCATTER = auto()
    SCATTER_ADD = auto()


@dataclass(frozen=True, eq=False)
class Store:
    pointer: Pointer
    position: Position
    value: Value
    per_row: bool
    mode: Mode = Mode.WRITE
    mask: Value | None = None

    @property
    def is_sum(self) -> bool:
        return self.mode is Mode.SUM


@dataclass
class Pass:
    """One trip through the reduced loops."""

    reductions: list[Reduce] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def roots(self) -> list[Value]:
        return [*(reduction.operands[0] for reduction in self.reductions), *roots_of(self.stores)]


def is_costly(value: Value) -> bool:
    """Whether it is better kept than computed again."""
    costly = (*ops.FLOATING_UNARY, ops.POW, ops.ATAN2, ops.FMOD, ops.GCD)
    return isinstance(value, Draw) or (isinstance(value, Apply) and value.op in costly)


def roots_of(stores: Iterable[Store]) -> list[Value]:
    return [
        value for store in stores for value in (store.position, store.value, store.mask) if value
    ]


def reachable(roots: Iterable[Value], stop: Callable[[Value], bool]) -> list[Value]:
    """The values under the roots, operands first, looking no further than those that `stop`."""
    found: dict[Value, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready or stop(value):
            found[value] = None
        elif value not in found:
            pending += [(value, True), *((operand, False) for operand in reversed(value.operands))]
    return list(found)


def frontier(roots: Iterable[Value], stop: Callable[[Value], bool]) -> list[Value]:
    """The nearest values under the roots that `stop`."""
    return list(filter(stop, reachable(roots, stop)))


@dataclass(frozen=True)
class LoopNest:
    """Loops are outermost first. `vector` is the last of its kind, and the one along memory."""

    rows: tuple[Loop, ...]
    reduced: tuple[Loop, ...]
    vector: Loop
    stores: tuple[Store, ...]
    # The kernel's arguments, in order.
    pointers: tuple[Pointer, ...]
    parameters: tuple[Parameter, ...]

    @property
    def scheduler(self) -> str:
        if self.scatters:
            return "scatter"
        if not self.reduced:
            return "transpose" if self.transposed else "pointwise"
        return "normalization" if len(self.passes) > 1 else "reduction"

    @property
    def reduces_along_memory(self) -> bool:
        return self.vector in self.reduced

    @property
    def row_count(self) -> Extent:
        return product(loop.size for loop in self.rows)

    @property
    def row_length(self) -> Extent:
        return product(loop.size for loop in self.reduced)

    @cached_property
    def values(self) -> list[Value]:
        return reachable(roots_of(self.stores), lambda value: False)

    @cached_property
    def loads(self) -> list[Load]:
        return [value for value in self.values if isinstance(value, Load)]

    @cached_property
    def checks(self) -> list[Check]:
        return [value for value in self.values if isinstance(value, Check)]

    def failure_bit(self, check: Check) -> int:
        """Above those of cpu.h's Failure. The last bit of an int serves all that are left."""
        return 4 << min(self.checks.index(check), 28)

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [value for value in self.values if isinstance(value, Reduce)]

    @cached_property
    def variables(self) -> dict[Value, frozenset[str]]:
        """The loop variables that each value varies with."""
        rows = frozenset(loop.variable for loop in self.rows)
        loops = rows.union(loop.variable for loop in self.reduced)
        found: dict[Value, frozenset[str]] = {}
        for value in self.values:
            own = symbols_of(value.formula) & loops if isinstance(value, Position) else frozenset()
            inherited = own.union(*(found[operand] for operand in value.operands))
            found[value] = rows if isinstance(value, Reduce) else inherited
        return found

    def is_per_row(self, value: Value) -> bool:
        return all(loop.variable not in self.variables[value] for loop in self.reduced)

    def varies_with_every_loop(self, value: Value) -> bool:
        return len(self.variables[value]) == len(self.rows) + len(self.reduced)

    def varies_by_lane(self, value: Value) -> bool:
        return self.vector.variable in self.variables[value]

    @cached_property
    def shared_draws(self) -> dict[Draw, tuple[Position, bool]]:
        """The draws at neighbouring indices from lane to lane, so that four share a Philox block.

        With each: a position, and whether the index is its complement, which counts down.
        """
        found = {}
        for draw in (value for value in self.values if isinstance(value, Draw)):
            *stream, index = draw.operands
            is_complement = isinstance(index, Apply) and index.op is ops.BITWISE_NOT
            match index.operands[0] if is_complement else index:
                case Apply(op=ops.CAST, operands=(Position() as position,)):
                    if self.has_unit_stride(position) and not any(map(self.varies_by_lane, stream)):
                        found[draw] = position, is_complement
        return found

    def has_unit_stride(self, position: Value) -> bool:
        assert isinstance(position, Position)
        by_lane = any(map(self.varies_by_lane, position.operands))
        return not by_lane and stride_along(position.formula, self.vector.variable) == 1

    @cached_property
    def passes(self) -> list[Pass]:
        """Each reduction and element store is in the first pass that has all it needs."""
        needs: dict[Value, int] = {}
        passes: dict[int, Pass] = {}
        for value in self.values:
            needs[value] = max((needs[operand] for operand in value.operands), default=0)
            if isinstance(value, Reduce):
                passes.setdefault(needs[value], Pass()).reductions.append(value)
                needs[value] += 1
        for store in self.stores:
            if not store.per_row:
                passes.setdefault(needs[store.value], Pass()).stores.append(store)
        return [passes[number] for number in sorted(passes)]

    @property
    def sums(self) -> list[Store]:
        return [store for store in self.stores if store.is_sum]

    @property
    def scatters(self) -> bool:
        return any(store.mask is not None for store in self.stores)

    @property
    def parts(self) -> Extent | None:
        """If there are sums over rows, how many workers share the rows."""
        return self.sums[0].pointer.buffer.extents[0] if self.sums else None

    @cached_property
    def across(self) -> Loop | None:
        """In a pointwise nest, another loop than `vector` that some source lies along."""
        others = () if self.reduced else self.rows[:-1]
        return next((loop for loop in others if self._lying_along(loop)), None)

    @property
    def transposed(self) -> list[Load]:
        return [] if self.across is None else self._lying_along(self.across)

    def _lying_along(self, loop: Loop) -> list[Load]:
        return [
            load
            for load in self.loads
            if len(load.operands) == 1
            and not load.position.operands
            and stride_along(load.position.formula, loop.variable) == 1
            and stride_along(load.position.formula, self.vector.variable) not in (0, 1)
        ]

    @property
    def row_stores(self) -> list[Store]:
        return [store for store in self.stores if store.per_row]

    @property
    def stages(self) -> int:
        """Launches when a row is split between workers: each reducing pass ends one."""
        return 1 + sum(bool(step.reductions) for step in self.passes)

    def carried(self, worth_keeping: Callable[[Value], bool]) -> list[list[Value]]:
        """For each pass, the elements that it computes and a later pass could reuse."""
        made_in: dict[Value, int] = {}
        kept: list[dict[Value, None]] = [{} for _ in self.passes]

        def is_reused(value: Value) -> bool:
            return value in made_in and self.varies_by_lane(value) and worth_keeping(value)

        for number, step in enumerate(self.passes):
            used = reachable(step.roots, lambda value: self.is_per_row(value) or is_reused(value))
            for value in filter(is_reused, used):
                kept[made_in[value]][value] = None
            for value in used:
                if not self.is_per_row(value):
                    made_in.setdefault(value, number)
        return [list(values) for values in kept]
