"""Schedules a loop nest for CPU threads and prints it as C++.

Every innermost loop is a run of independent lanes under `omp simd`, so the compiler vectorises it
for whatever processor it targets, and a result does not depend on the vector width or on the
number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from shardfuse.codegen.lowering.indexing import stride_along
from shardfuse.codegen.lowering.nest import (
    Check,
    Lookup,
    Loop,
    LoopNest,
    Mode,
    Pass,
    Position,
    Reduce,
    Store,
    Value,
    is_costly,
    reachable,
    roots_of,
)
from shardfuse.codegen.printing.printer import Printer, Source
from shardfuse.codegen.printing.spelling import C_TYPES, spell_reducer, spell_result
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, Sizes, ceil_div, evaluate, product, substitute, symbol

LANES = 64  # accumulators along a row: enough vectors to hide an addition's latency
TILE = 2048  # elements between two flushes of the lanes into a wider total
COLUMNS = 512  # rows that reduce side by side when the reduced loops are the outer ones
ELEMENTS_PER_THREAD = 1 << 15  # less work than this does not repay waking a thread
TASKS_WANTED = 64
STREAMED_BYTES = 1 << 24  # a result of this size would leave the cache before it is read

_WIDE_SUMS = {DataType.Float: DataType.Double, DataType.ComplexFloat: DataType.ComplexDouble}


class CpuVariant(NamedTuple):
    """All that sizes decide of a kernel's source."""

    split: bool
    # Results go past the cache, which spares reading their memory before it is written.
    streams: bool


@dataclass(frozen=True)
class CpuLaunch:
    """Each task is one of `splits` shares of a unit: a row, or a run or a tile of rows."""

    tasks: int
    splits: int
    max_threads: int
    variant: CpuVariant


def schedule_cpu(nest: LoopNest, sizes: Sizes) -> CpuLaunch:
    units = evaluate(_unit_count(nest), sizes)
    grains = evaluate(nest.row_count * nest.row_length, sizes) // ELEMENTS_PER_THREAD
    splits = 1
    if nest.reduced and not nest.sums and 0 < units < TASKS_WANTED // 4:
        splits = max(1, min(TASKS_WANTED, grains // 2) // units)
    threads = 1 if nest.scatters else max(1, min(units * splits, grains))
    width = sum(store.value.dtype.itemsize for store in nest.stores if _can_stream(nest, store))
    streams = grains * ELEMENTS_PER_THREAD * width >= STREAMED_BYTES
    streams = streams and evaluate(nest.vector.size, sizes) >= 4 * LANES
    return CpuLaunch(units * splits, splits, threads, CpuVariant(splits > 1, streams))


def print_cpu(nest: LoopNest, variant: CpuVariant) -> Source:
    """The entry takes ([tasks, splits, *sizes], threads, *pointers, *scalars)."""
    printer = _RowPrinter if nest.reduces_along_memory else _ColumnPrinter
    return printer(nest, variant).source()


def _runs_along_lanes(nest: LoopNest, position: Position) -> bool:
    is_plain = not position.operands and nest.varies_with_every_loop(position)
    return is_plain and stride_along(position.formula, nest.vector.variable) == 1


def _can_stream(nest: LoopNest, store: Store) -> bool:
    is_last = not nest.reduced or (
        nest.reduces_along_memory
        and not nest.passes[-1].reductions
        and store in nest.passes[-1].stores
    )
    return is_last and store.mode is Mode.WRITE and _runs_along_lanes(nest, store.position)


def _tile(nest: LoopNest) -> int:
    return COLUMNS if nest.reduced and not nest.reduces_along_memory else TILE


def _tiles(nest: LoopNest) -> Loop:
    return Loop("tile", ceil_div(nest.vector.size, _tile(nest)))


def _unit_count(nest: LoopNest) -> Extent:
    if nest.reduces_along_memory:
        return nest.row_count if nest.parts is None else nest.parts
    return product(loop.size for loop in (*nest.rows[:-1], _tiles(nest)))


class _CpuPrinter(Printer):
    """With `split`, the kernel runs once for each stage, and a stage ends at its reductions."""

    results_per_task = 1

    def __init__(self, nest: LoopNest, variant: CpuVariant) -> None:
        super().__init__(nest)
        self.split, self.streams = variant
        self.loop_names["tile"] = "tile"

    def source(self) -> Source:
        self.set_up()
        with self.block("for (i64 task = first; task < last; ++task)"):
            if self.split:
                self.line("const i64 unit = task / splits, share = task - unit * splits;")
            self.task("unit" if self.split else "task")
        parameters = "".join(f",\n    {kind} {name}" for kind, name in self.arguments())
        passed = "".join(f", {name}" for _, name in self.arguments())
        stages, slots = 1, "0"
        if self.split:
            stages = self.nest.stages
            slots = f"sizes[0] * {len(self.nest.reductions) * self.results_per_task}"
        kernel = [
            "static int run_tasks(",
            "    const i64* sizes, i64 first, i64 last, int stage,",
            f"    sf::Slot* partials{parameters}) {{",
            "  const i64 tasks = sizes[0], splits = sizes[1];",
            *(f"  const i64 n{n} = sizes[{n + 2}];" for n in range(len(self.sizes))),
            "  int failed = 0;",
            *self.lines,
            *["  sf::finish_streams();"] * self.streams,
            "  return failed;",
            "}",
            "",
            f'extern "C" int {self.entry}(const i64* sizes, int threads{parameters}) {{',
            "  const auto work = [=](i64 first, i64 last, int stage, sf::Slot* partials) {",
            f"    return run_tasks(sizes, first, last, stage, partials{passed});",
            "  };",
            f"  return sf::run(sizes[0], {stages}, {slots}, threads, work);",
            "}",
        ]
        return self.translation_unit("cpu.h", kernel)

    def reducer(self, reduction: Reduce) -> str:
        """Long float sums are totalled in double, so that error does not grow with length."""
        wide = _WIDE_SUMS.get(reduction.dtype) if reduction.op is ops.SUM else None
        return spell_reducer(reduction, wide)

    def set_up(self) -> None:
        """Prints what a thread does before its first task."""

    def task(self, unit: str) -> None:
        raise NotImplementedError

    def decode_tile(self, flat: str, outer: Sequence[Loop]) -> None:
        self.decode(flat, [*outer, _tiles(self.nest)])
        tile, size = _tile(self.nest), self.loop_size(self.nest.vector)
        self.line(f"const i64 begin = tile * {tile}, end = sf::min(begin + {tile}, {size});")

    def each_step(self, count: Extent) -> str:
        """The loop over this task's share of `count` steps."""
        steps = self.size(count, "steps")
        if not self.split:
            return f"for (i64 step = 0; step < {steps}; ++step)"
        first, last = f"{steps} * share / splits", f"{steps} * (share + 1) / splits"
        return f"for (i64 step = {first}, stop = {last}; step < stop; ++step)"

    @contextmanager
    def lanes(
        self, start: str, count: str, roots: Sequence[Value], stores: Sequence[Store] = ()
    ) -> Iterator[None]:
        """Opens a vector loop with lane `e`, and ends it with the stores."""
        self.hoist(roots, lambda value: not self.nest.varies_by_lane(value))
        computed = reachable(roots, self._is_named)
        can_fail = any(isinstance(v, Lookup | Check) and not self._is_named(v) for v in computed)
        variable = self.nest.vector.variable
        name, self.loop_names[variable] = self.loop_names[variable], start
        draws = self.draw_for_lanes(roots, count, TILE)
        self.loop_names[variable] = name
        if not self.nest.scatters:  # whose lanes may meet
            self.line("#pragma omp simd" + (" reduction(| : failed)" if can_fail else ""))
        with self.block(f"for (i64 e = 0; e < {count}; ++e)"):
            self.line(f"const i64 {name} = {start} + e;")
            self.names.update(draws)
            yield
            self.store(stores)

    def write_tile(self, stores: Sequence[Store]) -> None:
        """A pass over a tile that reduces nothing."""
        roots = roots_of(stores)
        streamed = [store for store in stores if self.streams and _can_stream(self.nest, store)]
        if streamed:
            self.hoist(roots, lambda value: not self.nest.varies_by_lane(value))
            self.line("i64 at = begin;")
            with self.block(f"for (; at + {LANES} <= end; at += {LANES})"):
                runs = {store: self.fresh("run") for store in streamed}
                for store, run in runs.items():
                    kind = C_TYPES[store.pointer.buffer.data_type]
                    self.line(f"alignas(64) {kind} {run}[{LANES}];")
                with self.lanes("at", str(LANES), roots, [s for s in stores if s not in runs]):
                    for store, run in runs.items():
                        self.line(f"{run}[e] = {self.value(store.value)};")
                self.line(f"const i64 {self.loop_names[self.nest.vector.variable]} = at;")
                for store, run in runs.items():
                    target = f"{self.pointer(store.pointer)} + {self.value(store.position)}"
                    self.line(f"sf::stream({target}, {run});")
        start = "at" if streamed else "begin"
        with self.lanes(start, f"end - {start}", roots, stores):
            pass

    def store(self, stores: Sequence[Store]) -> None:
        for store, value in self.stored_values(stores):
            start = self.own_sums(store) if store.is_sum else self.pointer(store.pointer)
            target = f"{start}[{self.value(store.position)}]"
            if store.mode in (Mode.SUM, Mode.SCATTER_ADD):
                value = f"sf::add({target}, {value})"
            condition = "" if store.mask is None else f"if ({self.value(store.mask)}) "
            self.line(f"{condition}{target} = {value};")

    def own_sums(self, store: Store) -> str:
        return f"({self.pointer(store.pointer)} + task * {self.row_length()})"

    @contextmanager
    def stage(self, number: int, totals: dict[Reduce, str], each_result: str) -> Iterator[None]:
        """A split kernel's pass: its own stage leaves partial totals, and later ones join them."""

        def slot(reduction: Reduce, task: str) -> str:
            width = self.results_per_task
            start = f"partials + tasks * {self.nest.reductions.index(reduction) * width}"
            index = task if width == 1 else f"({task}) * {width} + e"
            return f"sf::states<{self.reducer(reduction)}>({start})[{index}]"

        with self.block(f"if (stage == {number})"):
            yield
            for reduction, total in totals.items():
                self.line(f"{each_result}{slot(reduction, 'task')} = {total};")
            self.line("continue;")
        with self.block("for (i64 other = 0; other < splits; ++other)"):
            for reduction, total in totals.items():
                share = slot(reduction, "unit * splits + other")
                self.line(each_result + self.combine(reduction, total, share))


class _RowPrinter(_CpuPrinter):
    """The reduced loops run along memory. A task is a row, which stays in the cache."""

    def set_up(self) -> None:
        self._kept = self.nest.carried(lambda value: not self.split and is_costly(value))
        # The first pass reads the row and the last one writes it. Memory is idle in between.
        costly = (step for step, kept in zip(self.nest.passes, self._kept, strict=True) if kept)
        between = (step for step in self.nest.passes[1:] if step.reductions and not self.split)
        self._prefetching = next(costly, None) or next(between, None)
        self._caches = {value: self.fresh("cache") for values in self._kept for value in values}
        for value, cache in self._caches.items():
            self.line(f"const sf::Scratch<{C_TYPES[value.dtype]}> {cache}({self.row_length()});")
            self.line(f"if ({cache}.missing()) return sf::kOutOfMemory;")

    def task(self, unit: str) -> None:
        if not self.nest.sums:
            self._row(unit)
            return
        rows, length = self.row_count(), self.row_length()
        for store in self.nest.sums:
            self.line(f"for (i64 e = 0; e < {length}; ++e) {self.own_sums(store)}[e] = 0;")
        first, last = f"{rows} * task / tasks", f"{rows} * (task + 1) / tasks"
        with self.block(f"for (i64 row = {first}, rows_end = {last}; row < rows_end; ++row)"):
            self._row("row")

    def _row(self, row: str) -> None:
        self.decode(row, self.nest.rows)
        for number, step in enumerate(self.nest.passes):
            self.hoist(step.roots, self.nest.is_per_row)
            totals = self.start_totals(step)
            with self.stage(number, totals, "") if self.split and totals else nullcontext():
                self._sweep(step, self._kept[number], totals)
            for reduction, total in totals.items():
                self.names[reduction] = self.fresh("v")
                self.line(f"const auto {self.names[reduction]} = {spell_result(reduction, total)};")
            self.names.update({value: self._cached(value) for value in self._kept[number]})
        with self.block("if (share == 0)") if self.split else nullcontext():
            self.store(self.nest.row_stores)

    def _sweep(self, step: Pass, kept: Sequence[Value], totals: dict[Reduce, str]) -> None:
        outer = self.nest.reduced[:-1]
        with self.block(self.each_step(product(loop.size for loop in (*outer, _tiles(self.nest))))):
            self.decode_tile("step", outer)
            if self._caches:
                size = self.loop_size(self.nest.vector)
                line = f"step / {self.loop_size(_tiles(self.nest))} * {size}" if outer else "0"
                self.line(f"const i64 line = {line};")
            if not totals:
                self.write_tile(step.stores)  # only the last pass reduces nothing
                return
            lanes = {reduction: self.fresh("lanes") for reduction in totals}
            for reduction, name in lanes.items():
                reducer = spell_reducer(reduction)
                self.line(f"sf::state<{reducer}> {name}[{LANES}];")
                self.line(f"for (auto& lane : {name}) lane = {reducer}::identity();")
            self.line("i64 at = begin;")
            with self.block(f"for (; at + {LANES} <= end; at += {LANES})"):
                if step is self._prefetching:
                    self._prefetch()
                self._elements("at", str(LANES), step, kept, lanes)
            with self.block("if (at < end)"):
                self._elements("at", "end - at", step, kept, lanes)
            for reduction, total in totals.items():
                folded = f"sf::fold<{spell_reducer(reduction)}, {LANES}>({lanes[reduction]})"
                self.line(self.combine(reduction, total, folded))

    def _prefetch(self) -> None:
        """Fetches the next row, and this one's results."""
        nest, row = self.nest, self.nest.rows[-1:]
        ahead = {loop.variable: symbol(loop.variable) + 1 for loop in row}
        wanted = [(load.pointer, load.position, ahead) for load in nest.loads]
        if not self.streams:
            wanted += [(store.pointer, store.position, {}) for store in nest.passes[-1].stores]
        with self.block(""):
            self.line(f"const i64 {self.loop_names[nest.vector.variable]} = at;")
            for pointer, position, shift in wanted:
                if _runs_along_lanes(nest, position):
                    start = self.formula(substitute(position.formula, shift), (position, "ahead"))
                    self.line(f"sf::prefetch<{LANES}>({self.pointer(pointer)}, {start});")

    def _elements(
        self, start: str, count: str, step: Pass, kept: Sequence[Value], lanes: dict[Reduce, str]
    ) -> None:
        with self.lanes(start, count, step.roots, step.stores):
            self.accumulate({r: f"{name}[e]" for r, name in lanes.items()}, spell_reducer)
            for value in kept:
                self.line(f"{self._cached(value)} = {self.value(value)};")

    def _cached(self, value: Value) -> str:
        return f"{self._caches[value]}.data[line + {self.loop_names[self.nest.vector.variable]}]"


class _ColumnPrinter(_CpuPrinter):
    """The rows run along memory, so each lane is a row. A pointwise nest is this, with no pass."""

    results_per_task = COLUMNS

    def task(self, unit: str) -> None:
        nest, each_lane = self.nest, "for (i64 e = 0; e < end - begin; ++e) "
        self.decode_tile(unit, nest.rows[:-1])
        for number, step in enumerate(nest.passes):
            self.precompute_per_row(step, COLUMNS, partial(self.lanes, "begin", "end - begin"))
            totals = {}
            for reduction in step.reductions:
                name = self.fresh("totals")
                self.line(f"sf::state<{self.reducer(reduction)}> {name}[{COLUMNS}];")
                self.line(f"{each_lane}{name}[e] = {self.reducer(reduction)}::identity();")
                totals[reduction] = f"{name}[e]"
            with self.stage(number, totals, each_lane) if self.split and totals else nullcontext():
                self._sweep(step, totals)
            self.names.update({r: spell_result(r, total) for r, total in totals.items()})
        if nest.row_stores:
            with self.block("if (share == 0)") if self.split else nullcontext():
                self.write_tile(nest.row_stores)

    def _sweep(self, step: Pass, totals: dict[Reduce, str]) -> None:
        with self.block(self.each_step(self.nest.row_length)):
            self.decode("step", self.nest.reduced)
            with self.lanes("begin", "end - begin", step.roots, step.stores):
                self.accumulate(totals, self.reducer)
