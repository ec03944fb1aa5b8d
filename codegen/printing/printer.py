"""What the CUDA and C++ printers share: blocks, values and index formulas.

No size is ever written into the source. Each becomes an argument, listed in `Source.sizes`.
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import resources

from shardfuse.codegen.lowering.indexing import by_variable_part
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
    OnlineReduce,
    Pass,
    Pointer,
    Position,
    Reduce,
    Search,
    Store,
    Value,
    frontier,
    reachable,
    roots_of,
)
from shardfuse.codegen.printing.spelling import (
    C_TYPES,
    spell,
    spell_cast,
    spell_constant,
    spell_reducer,
)
from shardfuse.ir import ops
from shardfuse.ir.extent import Atom, Extent, Shape, maximum


@dataclass(frozen=True)
class Source:
    """A complete translation unit, its entry point, and what to pass as its sizes."""

    text: str
    entry: str
    sizes: Shape


@cache
def header_text(name: str) -> str:
    """A header of include/, with those that it includes written out."""
    text = resources.files("shardfuse.codegen").joinpath("include", name).read_text()
    return re.sub(r'#include "(.+)"\n', lambda match: header_text(match[1]), text)


class Printer:
    def __init__(self, nest: LoopNest) -> None:
        self.nest = nest
        self.entry = f"shardfuse_{nest.scheduler}"
        self.lines: list[str] = []
        self.sizes: list[Extent] = []
        self.names: ChainMap[Value, str] = ChainMap(
            {parameter: f"s{number}" for number, parameter in enumerate(nest.parameters)}
        )
        loops = (*nest.rows, *nest.reduced)
        self.loop_names = {loop.variable: f"j{number}" for number, loop in enumerate(loops)}
        self._lookups = {v.variable: v for v in nest.values if isinstance(v, Lookup)}
        self._size_names: dict[Hashable, str] = {}
        self._depth = 1
        self._variable_count = 0

    def translation_unit(self, support: str, kernel: Sequence[str]) -> Source:
        """The kernel after its headers. Those of the rarer types are only compiled if used."""
        headers = [support]
        if any(value.dtype.is_complex for value in self.nest.values):
            headers.append("complex.h")
        if any(value.dtype.is_float8 for value in self.nest.values):
            headers.append("float8.h")
        text = "\n".join([*map(header_text, headers), *kernel, ""])
        return Source(text, self.entry, tuple(self.sizes))

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") else "  " * self._depth + text)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Values named inside are forgotten afterwards."""
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{".strip())
        self._depth += 1
        with self.scope():
            yield
        self._depth -= 1
        self.line("}")

    def fresh(self, prefix: str) -> str:
        self._variable_count += 1
        return f"{prefix}{self._variable_count - 1}"

    def size(self, extent: Extent, role: Hashable) -> str:
        """The argument for a size. Sharing goes by role, as equal sizes are often a coincidence."""
        if role not in self._size_names:
            self._size_names[role] = f"n{len(self.sizes)}"
            self.sizes.append(extent)
        return self._size_names[role]

    def loop_size(self, loop: Loop) -> str:
        return self.size(loop.size, loop)

    def row_count(self) -> str:
        return self.size(self.nest.row_count, "rows")

    def row_length(self) -> str:
        return self.size(self.nest.row_length, "row length")

    def pointer(self, pointer: Pointer) -> str:
        return f"p{self.nest.pointers.index(pointer)}"

    def arguments(self) -> list[tuple[str, str]]:
        """The type and the name of each pointer, then of each scalar input."""
        written = {store.pointer for store in self.nest.stores}
        arguments = []
        for pointer in self.nest.pointers:
            const, kind = "" if pointer in written else "const ", C_TYPES[pointer.buffer.data_type]
            arguments.append((f"{const}{kind}* __restrict__", self.pointer(pointer)))
        return arguments + [(C_TYPES[p.dtype], self.names[p]) for p in self.nest.parameters]

    def decode(self, flat: str, loops: Sequence[Loop]) -> None:
        """Defines the variables of nested loops from their row-major position."""
        for loop in reversed(loops[1:]):
            rest, size = self.fresh("q"), self.loop_size(loop)
            self.line(f"const index_t {rest} = ({flat}) / {size};")
            self.line(f"const index_t {self.loop_names[loop.variable]} = {flat} - {rest} * {size};")
            flat = rest
        if loops:
            self.line(f"const index_t {self.loop_names[loops[0].variable]} = {flat};")

    def hoist(self, roots: Iterable[Value], invariant: Callable[[Value], bool]) -> None:
        """Computes here what the roots need and a loop about to open would not change."""
        for value in frontier(roots, lambda value: value in self.names or invariant(value)):
            self.value(value)

    def draw_for_lanes(self, roots: Iterable[Value], count: str, most: int) -> dict[Value, str]:
        """Makes the random words of all the lanes, while the vector's variable is the first's."""
        words: dict[Value, str] = {}
        for draw in reachable(roots, self._is_named):
            if isinstance(draw, Draw) and draw in self.nest.shared_draws and draw not in self.names:
                position, is_complement = self.nest.shared_draws[draw]
                first, lane = f"(i64)({self.formula(position.formula, position)})", "e"
                if is_complement:
                    first, lane = f"-({first} + ({count}))", f"{count} - 1 - e"
                name, (seed, offset) = self.fresh("draws"), map(self.value, draw.operands[:2])
                given = f"{seed}, {offset}, {first}, {int(draw.is_upper)}, {count}"
                self.line(f"const sf::Draws<{most}> {name}({given});")
                words[draw] = f"{name}.at[{lane}]"
        return words

    def precompute_per_row(
        self, step: Pass, length: int, lanes: Callable[[list[Value]], AbstractContextManager[None]]
    ) -> None:
        """Where each lane `e` is a row: computes once, into arrays, what a pass needs of it."""
        tables = {
            value: self.fresh("table")
            for value in frontier(step.roots, self.nest.is_per_row)
            if isinstance(value, Apply | Draw | Load)
            and value not in self.names
            and self.nest.varies_by_lane(value)
        }
        if not tables:
            return
        for value, table in tables.items():
            self.line(f"{C_TYPES[value.dtype]} {table}[{length}];")
        with lanes(list(tables)):
            for value, table in tables.items():
                self.line(f"{table}[e] = {self.value(value)};")
        self.names.update({value: f"{table}[e]" for value, table in tables.items()})

    def reducer(self, reduction: Reduce) -> str:
        """The struct that accumulates a reduction's total."""
        return spell_reducer(reduction)

    def start_totals(self, step: Pass) -> dict[Reduce, str]:
        """Declares a total for each of a pass's reductions, where the lanes share one row."""
        totals = {reduction: self.fresh("total") for reduction in step.reductions}
        for reduction, total in totals.items():
            self.line(f"auto {total} = {self.reducer(reduction)}::identity();")
        return totals

    def accumulate(self, totals: dict[Reduce, str], reducer_of: Callable[[Reduce], str]) -> None:
        """Takes the current element into each running total."""
        for reduction, total in totals.items():
            reducer, element = reducer_of(reduction), self.value(reduction.operands[0])
            state = f"{reducer}::of({element})" if isinstance(reduction, OnlineReduce) else element
            self.line(f"{total} = {reducer}::combine({total}, {state});")

    def combine(self, reduction: Reduce, total: str, partial: str) -> str:
        """The statement that takes a partial total into another."""
        return f"{total} = {self.reducer(reduction)}::combine({total}, {partial});"

    def stored_values(self, stores: Sequence[Store]) -> list[tuple[Store, str]]:
        """Computes all before the first is written, which may update what another reads."""
        for root in roots_of(stores):
            if not isinstance(root, Position) or root.operands:
                self.value(root)
        return [(store, self.value(store.value)) for store in stores]

    def value(self, value: Value) -> str:
        """The name of a value, which is computed here unless an open scope has it."""
        for needed in reachable([value], self._is_named):
            if not self._is_named(needed):
                text = self._expression(needed, list(map(self._name, needed.operands)))
                kind = "index_t" if isinstance(needed, Position | Lookup) else C_TYPES[needed.dtype]
                self.names[needed] = self.fresh("v")
                self.line(f"const {kind} {self.names[needed]} = {text};")
        return self._name(value)

    def _is_named(self, value: Value) -> bool:
        return isinstance(value, Constant) or value in self.names

    def _name(self, value: Value) -> str:
        if isinstance(value, Constant) and value not in self.names:
            return spell_constant(value.number, value.dtype)
        return self.names[value]

    def _expression(self, value: Value, operands: list[str]) -> str:
        match value:
            case Apply(op=ops.CAST):
                return spell_cast(value.operands[0].dtype, value.dtype, operands[0])
            case Apply():
                return spell(value.op, value.dtype, operands)
            case Draw():
                return f"sf::draw({', '.join(operands)}, {int(value.is_upper)})"
            case Position():
                return self.formula(value.formula, value)
            case InRange():
                return f"sf::in_range({operands[0]}, {self.size(value.size, value)})"
            case Lookup():
                mask = operands[1] if len(operands) > 1 else "true"
                size = self.size(value.size, value)
                return f"(index_t)sf::lookup({operands[0]}, {size}, {mask}, failed)"
            case Check():
                checked, holds, *masks = operands
                fails = " & ".join([f"!{holds}", *masks])
                return f"sf::check({checked}, {fails}, {self.nest.failure_bit(value)}, failed)"
            case Search():
                size = self.size(value.size, value)
                stride = self.size(value.stride, (value, "stride"))
                return f"sf::search({self.pointer(value.pointer)}, {size}, {stride}, {operands[0]})"
            case Load():
                read = f"{self.pointer(value.pointer)}[{operands[0]}]"
                return read if len(operands) == 1 else f"{operands[1]} ? {read} : 0"
        raise AssertionError(f"{value} is used before the pass that computes it")

    def formula(self, formula: Extent, role: Hashable) -> str:
        terms = []
        for part, scale in by_variable_part(formula, [*self.loop_names, *self._lookups]).items():
            factors = [self._atom(atom, role) for atom in part]
            if scale != 1 or not part:
                factors.append(self.size(scale, (role, formula, part)))
            terms.append(" * ".join(factors))
        return " + ".join(terms) or "0"

    def _atom(self, atom: Atom, role: Hashable) -> str:
        if atom.function is None:
            return self.loop_names.get(atom.text) or self.value(self._lookups[atom.text])
        first, second = atom.arguments
        if atom.function.endswith("Div"):
            second = maximum(second, 1)
        arguments = ", ".join(self.formula(argument, role) for argument in (first, second))
        return f"sf::{atom.function}<index_t>({arguments})"
