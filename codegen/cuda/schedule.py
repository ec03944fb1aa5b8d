"""Chooses how a loop nest maps onto a GPU's threads, from its sizes and the device."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, chain

from shardfuse.codegen.lowering.indexing import by_variable_part
from shardfuse.codegen.lowering.nest import (
    InRange,
    Load,
    Lookup,
    Loop,
    LoopNest,
    Position,
    Store,
    Value,
    frontier,
    is_costly,
)
from shardfuse.codegen.lowering.online import online
from shardfuse.ir.extent import Atom, Extent, Sizes, ceil_div, evaluate, product

WARP = 32
BLOCK = 256
MAX_BLOCK = 512  # leaves each thread 128 registers
KEPT_REGISTERS = 64  # of those, for the row
WIDEST_ACCESS = 16
TILE = 64
SLOT_BYTES = 24  # sf::Slot
STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Gpu:
    """What the schedulers need to know of a device. The defaults are an A100's."""

    architecture: str = "sm_80"
    multiprocessors: int = 108
    threads_per_multiprocessor: int = 2048
    shared_bytes_per_block: int = 163 * 1024

    @property
    def threads(self) -> int:
        return self.multiprocessors * self.threads_per_multiprocessor


@dataclass(frozen=True)
class CudaVariant:
    """The part of a schedule that is in the source. All else is an argument or a launch size."""

    width: int  # elements that a thread handles at once, along memory
    wide_index: bool
    unroll: int = 0  # if not 0, each thread keeps this many vectors of its row in registers
    shared_row: bool = False  # the row is kept in shared memory
    shared_sums: bool = False  # so are the running sums over rows
    split: bool = False  # blocks share a row, and the kernel runs once for each stage
    tiled: bool = False
    shares_draws: bool = False  # lanes take their random words from common Philox blocks

    @property
    def keeps_row(self) -> bool:
        return bool(self.unroll) or self.shared_row


@dataclass(frozen=True)
class CudaLaunch:
    variant: CudaVariant
    blocks: int
    block: tuple[int, int]
    shared_bytes: int = 0
    splits: int = 1
    stages: int = 1


def schedule_cuda(nest: LoopNest, sizes: Sizes, gpu: Gpu, aligned: bool = True) -> CudaLaunch:
    """`aligned` says that every buffer starts on a multiple of 16 bytes."""
    sides = [loop for loop in (nest.across, nest.vector) if loop is not None]
    tiled = bool(tiled_loads(nest)) and all(evaluate(n.size, sizes) >= TILE // 4 for n in sides)
    width = _vector_width(nest, sizes, tiled) if aligned else 1
    is_wide, shares_draws = _largest_index(nest, sizes) >= 2**31, _shares_draws(nest, sizes, width)
    variant = CudaVariant(width, is_wide, tiled=tiled, shares_draws=shares_draws)
    rows, length = evaluate(nest.row_count, sizes), evaluate(nest.row_length, sizes)
    if tiled:
        counts = (ceil_div(loop.size, TILE) if loop in sides else loop.size for loop in nest.rows)
        return CudaLaunch(variant, evaluate(product(counts), sizes), (BLOCK, 1))
    if nest.reduces_along_memory:
        workers = rows if nest.parts is None else evaluate(nest.parts, sizes)
        launch = _along_rows(nest, variant, workers, length, gpu)
        steps = length // width // launch.block[0]
    else:
        across = min(_power_of_two(rows // width), WARP)
        down = min(BLOCK // across, _power_of_two(math.ceil(length / 4)))
        block = (BLOCK // down, down)
        launch = CudaLaunch(variant, math.ceil(rows / width / block[0]), block)
        steps = length // down
    # Split the rows until the device is full, but leave each thread enough to load.
    splits = min(gpu.threads // 2 // max(1, launch.blocks * math.prod(launch.block)), steps // 8)
    if splits < 2 or launch.variant.keeps_row or nest.sums:
        return launch
    variant = replace(variant, split=True)
    return replace(launch, variant=variant, splits=splits, stages=online(nest).stages)


def _along_rows(
    nest: LoopNest, variant: CudaVariant, workers: int, length: int, gpu: Gpu
) -> CudaLaunch:
    """Keeps the row in registers if it fits, else in shared memory, else nowhere."""
    vectors = length // variant.width
    unroll, lanes = _register_tiling(nest, vectors, variant.width)
    block = (lanes, BLOCK // 2 // lanes if lanes <= WARP else 1)
    room = gpu.shared_bytes_per_block - len(nest.reductions) * MAX_BLOCK // WARP * SLOT_BYTES

    def bytes_for(values: Iterable[Value]) -> int:
        return sum(math.ceil(length * block[1] * v.dtype.itemsize / 16) * 16 for v in values)

    in_shared = replace(variant, shared_row=True)
    row_bytes = 0 if unroll else bytes_for(chain(*kept_values(nest, in_shared)))
    row_bytes *= row_bytes <= room
    sum_bytes = bytes_for(store.value for store in nest.sums)
    sum_bytes *= row_bytes + sum_bytes <= room
    variant = replace(variant, unroll=unroll, shared_row=row_bytes > 0, shared_sums=sum_bytes > 0)
    return CudaLaunch(variant, math.ceil(workers / block[1]), block, row_bytes + sum_bytes)


def required_alignments(nest: LoopNest, variant: CudaVariant) -> dict[int, int]:
    """The multiple that an address must be of, by the pointer's position."""
    return {
        nest.pointers.index(access.pointer): min(variant.width * _itemsize(access), WIDEST_ACCESS)
        for access, _ in _vectorised(nest, variant.tiled)
    }


def tiled_loads(nest: LoopNest) -> list[Load]:
    """As many of a transpose's sources as have room for a tile."""
    totals = accumulate(TILE * (TILE + 1) * _itemsize(load) for load in nest.transposed)
    return nest.transposed[: sum(total <= STATIC_SHARED_BYTES for total in totals)]


def packed_accesses(nest: LoopNest) -> list[Load | Store]:
    """The accesses whose lanes are neighbours in memory, and all on or all off."""

    def is_packed(access: Load | Store) -> bool:
        bounds = _lane_bounds(nest, access)
        return nest.has_unit_stride(access.position) and all(
            nest.has_unit_stride(bound.operands[0]) for bound in bounds
        )

    stores = (store for store in nest.stores if store.mask is None)
    accesses: list[Load | Store] = [*nest.loads, *stores]
    return list(filter(is_packed, accesses))


def kept_values(nest: LoopNest, variant: CudaVariant) -> list[list[Value]]:
    """What each pass leaves for later ones: the row as read, and in registers, costly results."""

    def worth_keeping(value: Value) -> bool:
        if isinstance(value, Load):
            return variant.keeps_row and nest.varies_with_every_loop(value)
        return bool(variant.unroll) and is_costly(value)

    return nest.carried(worth_keeping)


def _itemsize(access: Load | Store) -> int:
    return access.pointer.buffer.data_type.itemsize


def _vectorised(nest: LoopNest, tiled: bool) -> list[tuple[Load | Store, Loop]]:
    """Each access that moves packs, with the loop that its lanes lie along."""
    accesses = [(access, nest.vector) for access in packed_accesses(nest)]
    if tiled and nest.across is not None:
        accesses += [(load, nest.across) for load in tiled_loads(nest)]
    return accesses


def _lane_bounds(nest: LoopNest, access: Load | Store) -> list[InRange]:
    mask = access.operands[1:] if isinstance(access, Load) else ()
    tests = frontier(mask, lambda value: isinstance(value, InRange))
    return [test for test in tests if isinstance(test, InRange) and nest.varies_by_lane(test)]


def _vector_width(nest: LoopNest, sizes: Sizes, tiled: bool) -> int:
    """The most lanes for which every pack is aligned and no bound falls inside one."""
    accesses = _vectorised(nest, tiled)
    multiples: list[Extent] = [nest.vector.size]
    for access, loop in accesses:
        bounds = _lane_bounds(nest, access)
        multiples += [loop.size, access.pointer.offset, *(bound.size for bound in bounds)]
        for position in (access.position, *(bound.operands[0] for bound in bounds)):
            assert isinstance(position, Position)
            multiples += _other_strides(nest, position, loop)
    narrowest = min((_itemsize(access) for access, _ in accesses), default=WIDEST_ACCESS)
    return math.gcd(WIDEST_ACCESS // narrowest, *(evaluate(n, sizes) for n in multiples))


def _other_strides(nest: LoopNest, position: Position, loop: Loop) -> list[Extent]:
    """Where the first lane lies is a sum of multiples of these, and of the width."""
    terms = by_variable_part(position.formula, _ranges(nest))
    return [n for part, n in terms.items() if part != (Atom(loop.variable),)]


def _shares_draws(nest: LoopNest, sizes: Sizes, width: int) -> bool:
    """Whether no thread's lanes start in the middle of a Philox block and run past its end."""
    positions = [position for position, _ in nest.shared_draws.values()]
    strides = (n for position in positions for n in _other_strides(nest, position, nest.vector))
    return bool(positions) and all(evaluate(n, sizes) % min(width, 4) == 0 for n in strides)


def _register_tiling(nest: LoopNest, vectors: int, width: int) -> tuple[int, int]:
    """Vectors for each thread, and threads for each row; 0 vectors if the row is not kept."""
    kept = list(chain(*kept_values(nest, CudaVariant(width, wide_index=False, unroll=1))))
    # A costly result usually takes the place of the load that it came from.
    loads, results = (
        sum(math.ceil(v.dtype.itemsize / 4) for v in kept if isinstance(v, Load) is is_load)
        for is_load in (True, False)
    )
    registers = max(loads, results) * width
    # Small blocks keep more rows in flight, until a thread's share crowds its registers.
    for lanes, elements in ((BLOCK // 2, 16), (BLOCK, 16), (MAX_BLOCK, 32)):
        unroll = _power_of_two(math.ceil(vectors / lanes))
        if registers and unroll * width <= elements and unroll * registers <= KEPT_REGISTERS:
            return unroll, _whole_warps(math.ceil(vectors / unroll))
    return 0, min(MAX_BLOCK if kept else BLOCK, _whole_warps(math.ceil(vectors / 4)))


def _ranges(nest: LoopNest) -> dict[str, Extent]:
    loops = {loop.variable: loop.size for loop in (*nest.rows, *nest.reduced)}
    return loops | {v.variable: v.size for v in nest.values if isinstance(v, Lookup)}


def _largest_index(nest: LoopNest, sizes: Sizes) -> int:
    """A bound on every index, and on every sum on the way to one."""
    ranges = _ranges(nest)

    def bound(formula: Extent) -> int:
        return sum(
            abs(evaluate(scale, sizes)) * math.prod(map(atom_bound, part))
            for part, scale in by_variable_part(formula, ranges).items()
        )

    def atom_bound(atom: Atom) -> int:
        if atom.function is None:
            return max(1, evaluate(ranges[atom.text], sizes))
        return sum(map(bound, atom.arguments))

    formulas = [value.formula for value in nest.values if isinstance(value, Position)]
    limits = [value.size for value in nest.values if isinstance(value, InRange)]
    counts = [nest.row_count * nest.row_length, nest.row_count, nest.row_length]
    # A thread's counter passes the end by up to one stride of the whole grid.
    return max(map(bound, [*formulas, *limits, *counts, *ranges.values()])) + (1 << 24)


def _power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def _whole_warps(threads: int) -> int:
    return _power_of_two(threads) if threads <= WARP else math.ceil(threads / WARP) * WARP
