"""CUDA kernels whose rows run along memory: pointwise, outer reductions and transposes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from shardfuse.codegen.cuda.printer import CudaPrinter
from shardfuse.codegen.cuda.schedule import BLOCK, TILE, tiled_loads
from shardfuse.codegen.lowering.nest import Loop, Reduce, roots_of
from shardfuse.codegen.printing.spelling import C_TYPES
from shardfuse.ir.extent import ceil_div


class ColumnPrinter(CudaPrinter):
    """x counts vectors of rows, and y shares them. A pointwise nest is this, with no pass."""

    team = "y"

    def body(self) -> None:
        nest, width = self.nest, self.variant.width
        self.line(
            f"const index_t wanted = ((index_t)blockIdx.x * blockDim.x + threadIdx.x) * {width};"
        )
        self.line(f"const bool active = wanted < {self.row_count()};")
        self.line("const index_t row = active ? wanted : 0;")
        self.decode("row", nest.rows)
        if nest.reduced:
            self.line(f"__shared__ sf::Slot threads[{BLOCK}];")
            self.line(f"const index_t steps = active ? {self.row_length()} : 0;")
        for number, step in enumerate(nest.passes):
            self.precompute_per_row(step, width, self.lanes)
            totals = {}
            for reduction in step.reductions:
                name = self.fresh("totals")
                self.line(f"sf::state<{self.reducer(reduction)}> {name}[{width}];")
                totals[reduction] = f"{name}[e]"
                with self.each_result():
                    self.line(f"{name}[e] = {self.reducer(reduction)}::identity();")
            with self.reducing(number, totals, "(row + e)"), self.each_step("steps"):
                self.decode("step", nest.reduced)
                with self.lanes(step.roots, step.stores):
                    self.accumulate(totals, self.reducer)
        if nest.row_stores:
            with self.once_per_row(), self.lanes(roots_of(nest.row_stores), nest.row_stores):
                pass

    def each_result(self) -> AbstractContextManager[None]:
        return self.unrolled("e", self.variant.width)

    def partial_index(self, row: str, split: str) -> str:
        return f"(i64){split} * {self.row_count()} + {row}"

    def shared(self, reduction: Reduce) -> str:
        return "threads"


class TransposePrinter(CudaPrinter):
    """A block reads a tile along the loop that its sources lie along, and writes it along ours."""

    def body(self) -> None:
        nest, across, along = self.nest, self.nest.across, self.nest.vector
        assert across is not None
        tiles = {load: self.fresh("tile") for load in tiled_loads(nest)}
        for load, name in tiles.items():
            self.line(f"__shared__ sf::Tile<{C_TYPES[load.dtype]}, {TILE}> {name};")
        counters = [
            Loop(f"{loop.variable}_tile", ceil_div(loop.size, TILE)) for loop in (across, along)
        ]
        self.loop_names |= {loop.variable: self.fresh("t") for loop in counters}
        others = [loop for loop in nest.rows if loop not in (across, along)]
        self.decode("(index_t)blockIdx.x", [*others, *counters])
        with self._each_vector(line=along, lanes=across):
            for load, name in tiles.items():
                self.line(f"const auto {name}_pack = {self.read_pack(load)};")
                with self.unrolled("e", self.variant.width):
                    self.line(f"{name}.at[line][first + e] = {name}_pack.at[e];")
        self.line("__syncthreads();")
        self.names.update({load: f"{name}.at[first + e][line]" for load, name in tiles.items()})
        roots = roots_of(nest.stores)
        with self._each_vector(line=across, lanes=along), self.lanes(roots, nest.stores):
            pass

    @contextmanager
    def _each_vector(self, line: Loop, lanes: Loop) -> Iterator[None]:
        width = self.variant.width
        with self.unrolled("u", TILE * TILE // width // BLOCK):
            self.line(f"const int at = (u * {BLOCK} + threadIdx.x) * {width};")
            self.line(f"const int line = at / {TILE}, first = at % {TILE};")
            for loop, offset in ((line, "line"), (lanes, "first")):
                name = self.loop_names[loop.variable]
                tile = self.loop_names[f"{loop.variable}_tile"]
                self.line(f"const index_t {name} = {tile} * {TILE} + {offset};")
                self.line(f"if ({name} >= {self.loop_size(loop)}) continue;")
            yield
