"""What CUDA kernels share. A thread handles `width` neighbouring elements at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from shardfuse.codegen.cuda.schedule import BLOCK, CudaVariant, packed_accesses
from shardfuse.codegen.lowering.nest import (
    Check,
    Load,
    Lookup,
    LoopNest,
    Mode,
    Reduce,
    Store,
    Value,
    frontier,
)
from shardfuse.codegen.printing.printer import Printer, Source
from shardfuse.codegen.printing.spelling import C_TYPES, spell_result


class CudaPrinter(Printer):
    """Threads past the last row repeat the first, to reach every barrier, and are not `active`."""

    # The threads along this dimension of a block share a row.
    team = "x"

    def __init__(self, nest: LoopNest, variant: CudaVariant) -> None:
        super().__init__(nest)
        self.variant = variant
        self.packed = set(packed_accesses(nest))
        self.can_fail = any(isinstance(value, Lookup) for value in nest.values)
        self.can_fail |= any(check.is_made_on_gpu for check in nest.checks)

    def _expression(self, value: Value, operands: list[str]) -> str:
        is_skipped = isinstance(value, Check) and not value.is_made_on_gpu
        return operands[0] if is_skipped else super()._expression(value, operands)

    def source(self) -> Source:
        if self.can_fail:
            self.line("int failed = 0;")
        self.body()
        if self.can_fail:
            self.line("sf::stop_if(failed);")
        arguments = [f"{kind} {name}" for kind, name in self.arguments()]
        if self.variant.split:
            arguments += ["sf::Slot* partials", "int splits", "int stage"]
        kernel = [
            f"typedef {'i64' if self.variant.wide_index else 'int'} index_t;",
            f"struct Sizes {{ index_t n[{len(self.sizes)}]; }};",
            "",
            f'extern "C" __global__ void __launch_bounds__({self.launch_bounds}) {self.entry}(',
            ",\n".join(f"    {argument}" for argument in ["const Sizes sizes", *arguments]) + ") {",
            *(f"  const index_t n{n} = sizes.n[{n}];" for n in range(len(self.sizes))),
            *self.lines,
            "}",
        ]
        return self.translation_unit("cuda.cuh", kernel)

    @property
    def launch_bounds(self) -> str:
        return f"{BLOCK}"

    def body(self) -> None:
        raise NotImplementedError

    def unrolled(self, counter: str, count: int) -> AbstractContextManager[None]:
        self.line("#pragma unroll")
        return self.block(f"for (int {counter} = 0; {counter} < {count}; ++{counter})")

    def each_step(self, steps: str) -> AbstractContextManager[None]:
        """The loop over this thread's share of a row."""
        first, stride = f"threadIdx.{self.team}", f"blockDim.{self.team}"
        if self.variant.split:
            first, stride = f"blockIdx.y * {stride} + {first}", f"splits * {stride}"
        self.line("#pragma unroll 4")
        return self.block(f"for (index_t step = {first}; step < {steps}; step += {stride})")

    def pack_type(self, access: Load | Store) -> str:
        return f"sf::Pack<{C_TYPES[access.pointer.buffer.data_type]}, {self.variant.width}>"

    def packed_loads(self, roots: Sequence[Value]) -> list[Load]:
        found = frontier(roots, lambda value: value in self.names or value in self.packed)
        return [value for value in found if isinstance(value, Load) and value not in self.names]

    def read_pack(self, load: Load) -> str:
        """The expression for a whole pack. Its address and mask are those of its first lane."""
        self.hoist(load.operands, lambda value: not self.nest.varies_by_lane(value))
        with self.scope():
            position, *mask = map(self.value, load.operands)
        read = f"{self.pack_type(load)}::load({self.pointer(load.pointer)} + ({position}))"
        return f"{mask[0]} ? {read} : {self.pack_type(load)}{{}}" if mask else read

    @contextmanager
    def lanes(self, roots: Sequence[Value], stores: Sequence[Store] = ()) -> Iterator[None]:
        """Loads packs, opens the loop over their lanes `e`, and ends it with the stores."""
        variable = self.nest.vector.variable
        first = self.loop_names[variable]
        self.hoist(roots, lambda value: not self.nest.varies_by_lane(value))
        inputs = {}
        for load in self.packed_loads(roots):
            inputs[load] = self.fresh("in")
            self.line(f"const auto {inputs[load]} = {self.read_pack(load)};")
        outputs = {store: self.fresh("out") for store in stores if store in self.packed}
        for store, pack in outputs.items():
            self.line(f"{self.pack_type(store)} {pack};")
        width = self.variant.width
        draws = self.draw_for_lanes(roots, str(width), width) if self.variant.shares_draws else {}
        with self.unrolled("e", width):
            self.names.update(draws)
            self.names.update({load: f"{pack}.at[e]" for load, pack in inputs.items()})
            self.loop_names[variable] = f"({first} + e)"
            yield
            for store, value in self.stored_values(stores):
                target = f"{outputs[store]}.at[e]" if store in outputs else self.element(store)
                condition = "" if store.mask is None else f"if ({self.value(store.mask)}) "
                if store.mode is Mode.SCATTER_ADD:
                    self.line(f"{condition}sf::add_to(&{target}, {value});")
                else:
                    self.line(f"{condition}{target} = {value};")
            self.loop_names[variable] = first
        for store, pack in outputs.items():
            with self.scope():
                self.line(f"{pack}.store(&{self.element(store)});")

    def element(self, store: Store) -> str:
        return f"{self.pointer(store.pointer)}[{self.value(store.position)}]"

    def each_result(self) -> AbstractContextManager[None]:
        """The loop over the rows that one thread has."""
        return nullcontext()

    @contextmanager
    def reducing(self, number: int, totals: dict[Reduce, str], row: str) -> Iterator[None]:
        """Wraps a pass's sweep, and leaves each total complete in every thread of the row.

        In a split kernel, the pass's own stage leaves a total for each block and ends there;
        later stages join those, always in the same order.
        """

        def partial(reduction: Reduce, split: str) -> str:
            rows, index = self.row_count(), self.partial_index(row, split)
            start = f"partials + (i64){rows} * splits * {self.nest.reductions.index(reduction)}"
            return f"sf::states<{self.reducer(reduction)}>({start})[{index}]"

        is_split = self.variant.split and bool(totals)
        with self.block(f"if (stage == {number})") if is_split else nullcontext():
            yield
        if not totals:
            return
        if is_split:
            loop = f"for (int s = threadIdx.{self.team}; s < splits; s += blockDim.{self.team})"
            with self.block(f"else {loop}"), self.each_result():
                for reduction, total in totals.items():
                    self.line(self.combine(reduction, total, partial(reduction, "s")))
        with self.each_result():
            for reduction, total in totals.items():
                combined = f"sf::reduce_along_{self.team}<{self.reducer(reduction)}>"
                self.line(f"{total} = {combined}({total}, {self.shared(reduction)});")
        if is_split:
            with self.block(f"if (stage == {number})"):
                with self.block(f"if (active && threadIdx.{self.team} == 0)"), self.each_result():
                    for reduction, total in totals.items():
                        self.line(f"{partial(reduction, 'blockIdx.y')} = {total};")
                if self.can_fail:
                    self.line("sf::stop_if(failed);")
                self.line("return;")
        self.names.update({r: spell_result(r, total) for r, total in totals.items()})

    def partial_index(self, row: str, split: str) -> str:
        raise NotImplementedError

    def shared(self, reduction: Reduce) -> str:
        raise NotImplementedError

    def once_per_row(self) -> AbstractContextManager[None]:
        conditions = ["active"]
        conditions += [f"threadIdx.{self.team} == 0"] * bool(self.nest.reduced)
        conditions += ["blockIdx.y == 0"] * self.variant.split
        return self.block(f"if ({' && '.join(conditions)})")
