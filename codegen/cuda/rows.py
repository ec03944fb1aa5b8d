"""CUDA kernels whose reduced loops run along memory: x shares a row, and y counts rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardfuse.codegen.cuda.printer import CudaPrinter
from shardfuse.codegen.cuda.schedule import MAX_BLOCK, WARP, kept_values
from shardfuse.codegen.lowering.nest import Pass, Reduce, Store, Value
from shardfuse.codegen.printing.spelling import C_TYPES


class RowPrinter(CudaPrinter):
    """A thread only touches its own entries of what is kept, so those need no barrier."""

    @property
    def launch_bounds(self) -> str:
        # Aiming at two blocks, the compiler would rather spill than pass 64 registers.
        return f"{MAX_BLOCK}, 1" if self.nest.sums else f"{MAX_BLOCK}"

    def body(self) -> None:
        nest = self.nest
        rows, length = self.row_count(), self.row_length()
        if nest.reductions:
            self.line(f"__shared__ sf::Slot warps[{len(nest.reductions)}][{MAX_BLOCK // WARP}];")
        self.line("const index_t worker = (index_t)blockIdx.x * blockDim.y + threadIdx.y;")
        self.line(f"const index_t vectors = {length} / {self.variant.width};")
        self._kept = kept_values(nest, self.variant)
        self._shared = self._take_shared_memory(length)
        if nest.parts is None:
            self._row("worker", f"worker < {rows}")
            return
        parts = self.size(nest.parts, "parts")
        with self._each_sum(parts):
            for store in nest.sums:
                self.line(f"{self._sum(store)} = 0;")
        with self.block(f"for (index_t base = 0; base < {rows}; base += {parts})"):
            self._row("base + worker", f"worker < {parts} && base + worker < {rows}")
            self.line("__syncthreads();")  # before the next row reuses `warps`
        if self.variant.shared_sums:
            with self._each_sum(parts, stores=nest.sums):
                self.names.update({store.value: self._sum(store) for store in nest.sums})

    def _take_shared_memory(self, length: str) -> dict[Value | Store, str]:
        arrays: dict[Value | Store, str] = {}
        if self.variant.shared_row:
            arrays |= {value: C_TYPES[value.dtype] for values in self._kept for value in values}
        if self.variant.shared_sums:
            arrays |= {store: C_TYPES[store.value.dtype] for store in self.nest.sums}
        if arrays:
            self.line("extern __shared__ __align__(16) unsigned char dynamic_shared[];")
            self.line("u8* unused = dynamic_shared;")
        names = {key: self.fresh("shared") for key in arrays}
        for key, kind in arrays.items():
            self.line(f"{kind}* const {names[key]} = sf::take_row<{kind}>(unused, {length});")
        # Lanes are far apart, so that neighbouring threads use neighbouring banks.
        return {key: f"{name}[e * vectors + step]" for key, name in names.items()}

    def _row(self, wanted: str, is_active: str) -> None:
        nest, variant = self.nest, self.variant
        self.line(f"const bool active = {is_active};")
        self.line(f"const index_t row = active ? {wanted} : 0;")
        self.line("const index_t steps = active ? vectors : 0;")
        self.decode("row", nest.rows)
        for number, step in enumerate(nest.passes):
            self.hoist(step.roots, nest.is_per_row)
            totals = self.start_totals(step)
            kept = {
                value: self._shared.get(value) or self._registers(value)
                for value in self._kept[number]
            }
            with self.reducing(number, totals, "row"), self.scope():
                if variant.unroll and number == 0:
                    self._prefetch(step)
                stores = [store for store in step.stores if not store.is_sum]
                with self._each_vector("steps"), self.lanes(step.roots, stores):
                    self.accumulate(totals, self.reducer)
                    for value, place in kept.items():
                        self.line(f"{place} = {self.value(value)};")
                    for store in step.stores:
                        if store.is_sum:
                            self.line(f"{self._sum(store)} += {self.value(store.value)};")
            self.names.update(kept)
        if nest.row_stores:
            with self.once_per_row():
                for store in nest.row_stores:
                    self.line(f"{self.element(store)} = {self.value(store.value)};")

    def _registers(self, value: Value) -> str:
        """Zeroed, or entries past the row's end would hold their registers from row to row."""
        name, variant = self.fresh("kept"), self.variant
        self.line(f"{C_TYPES[value.dtype]} {name}[{variant.unroll}][{variant.width}] = {{}};")
        return f"{name}[u][e]"

    @contextmanager
    def _each_vector(self, steps: str) -> Iterator[None]:
        unroll, thread = self.variant.unroll, "threadIdx.x"
        if unroll and self.nest.sums:
            thread = self.fresh("thread")
            self.line(f"const int {thread} = sf::opaque(threadIdx.x);")
        with self.unrolled("u", unroll) if unroll else self.each_step(steps):
            if unroll:
                self.line(f"const index_t step = u * blockDim.x + {thread};")
                self.line(f"if (step >= {steps}) continue;")
            self.decode(f"step * {self.variant.width}", self.nest.reduced)
            yield

    @contextmanager
    def _each_sum(self, parts: str, stores: Sequence[Store] = ()) -> Iterator[None]:
        with self._each_vector(f"(worker < {parts} ? vectors : 0)"), self.lanes([], stores):
            yield

    def _sum(self, store: Store) -> str:
        return self._shared.get(store) or self.element(store)

    def element(self, store: Store) -> str:
        if not store.is_sum:
            return super().element(store)
        start = f"(i64)worker * {self.row_length()}"
        return f"{self.pointer(store.pointer)}[{start} + {self.value(store.position)}]"

    def _prefetch(self, step: Pass) -> None:
        """Starts all of the row's loads before anything waits for one."""
        loads = list(filter(self.nest.varies_with_every_loop, self.packed_loads(step.roots)))
        packs = {load: self.fresh("row") for load in loads}
        for load, name in packs.items():
            self.line(f"{self.pack_type(load)} {name}[{self.variant.unroll}] = {{}};")
        if packs:
            with self._each_vector("steps"):
                for load, name in packs.items():
                    self.line(f"{name}[u] = {self.read_pack(load)};")
        self.names.update({load: f"{name}[u].at[e]" for load, name in packs.items()})

    def partial_index(self, row: str, split: str) -> str:
        return f"(i64){row} * splits + {split}"

    def shared(self, reduction: Reduce) -> str:
        return f"warps[{self.nest.reductions.index(reduction)}]"
