"""Chooses how a loop nest maps onto a GPU's threads, from its sizes and the device."""

from __future__ import annotations

import math
from dataclasses import dataclass

from shardfuse.codegen.indexing import by_variable_part, stride_along
from shardfuse.codegen.nest import (
    InRange,
    Load,
    Lookup,
    LoopNest,
    Position,
    Store,
    Value,
    frontier,
)
from shardfuse.ir.extent import Atom, Extent, Sizes, evaluate

WARP = 32
BLOCK = 256
MAX_BLOCK = 512  # leaves each thread 128 registers
CARRIED_REGISTERS = 64  # of those, for the row
WIDEST_ACCESS = 16


@dataclass(frozen=True)
class Gpu:
    """What the schedulers need to know of a device. The defaults are an H100's."""

    architecture: str = "sm_90"
    multiprocessors: int = 132
    threads_per_multiprocessor: int = 2048

    @property
    def threads(self) -> int:
        return self.multiprocessors * self.threads_per_multiprocessor


@dataclass(frozen=True)
class CudaVariant:
    """The part of a schedule that is in the source. All else is an argument or a launch size."""

    width: int  # elements that a thread handles at once, along memory
    wide_index: bool
    unroll: int = 0  # if not 0, each thread holds this many vectors of its row in registers
    split: bool = False  # rows are shared between blocks, and the kernel runs once for each stage


@dataclass(frozen=True)
class CudaLaunch:
    variant: CudaVariant
    blocks: int
    block: tuple[int, int]
    splits: int = 1


def schedule_cuda(nest: LoopNest, sizes: Sizes, gpu: Gpu, aligned: bool = True) -> CudaLaunch:
    """`aligned` says that every buffer starts on a multiple of 16 bytes."""
    width = _vector_width(nest, sizes) if aligned else 1
    wide_index = _largest_index(nest, sizes) >= 2**31
    rows, length = evaluate(nest.row_count, sizes), evaluate(nest.row_length, sizes)
    if nest.reduces_along_memory:
        vectors = length // width
        unroll, lanes = _register_tiling(nest, vectors, width)
        block = (lanes, BLOCK // 2 // lanes if lanes <= WARP else 1)
        blocks, steps = math.ceil(rows / block[1]), 0 if unroll else vectors // lanes
    else:
        unroll, columns = 0, rows // width
        across = min(_power_of_two(columns), WARP)
        down = min(BLOCK // across, _power_of_two(math.ceil(length / 4)))
        block = (BLOCK // down, down)
        blocks, steps = math.ceil(columns / block[0]), length // down
    # Split the rows until the device is full, but leave each thread enough to load.
    splits = max(1, min(gpu.threads // 2 // max(1, blocks * math.prod(block)), steps // 8))
    return CudaLaunch(CudaVariant(width, wide_index, unroll, splits > 1), blocks, block, splits)


def packed_accesses(nest: LoopNest) -> list[Load | Store]:
    """The accesses whose lanes are neighbours in memory, and all on or all off."""

    def has_unit_stride(position: Value) -> bool:
        assert isinstance(position, Position)
        by_lane = any(map(nest.varies_by_lane, position.operands))
        return not by_lane and stride_along(position.formula, nest.vector.variable) == 1

    def is_packed(access: Load | Store) -> bool:
        bounds = _lane_bounds(nest, access)
        return has_unit_stride(access.position) and all(
            has_unit_stride(bound.operands[0]) for bound in bounds
        )

    accesses: list[Load | Store] = [*nest.loads, *nest.stores]
    return list(filter(is_packed, accesses))


def carried_in_registers(nest: LoopNest) -> list[list[Value]]:
    """Whatever a later pass could only get by reading memory again."""
    from_memory: set[Value] = set()
    for value in nest.values:
        reads = isinstance(value, Load) or not from_memory.isdisjoint(value.operands)
        if reads and not nest.is_per_row(value) and not isinstance(value, Position | Lookup):
            from_memory.add(value)
    return nest.carried(from_memory.__contains__)


def _lane_bounds(nest: LoopNest, access: Load | Store) -> list[InRange]:
    mask = access.operands[1:] if isinstance(access, Load) else ()
    tests = frontier(mask, lambda value: isinstance(value, InRange))
    return [test for test in tests if isinstance(test, InRange) and nest.varies_by_lane(test)]


def _vector_width(nest: LoopNest, sizes: Sizes) -> int:
    """The most lanes for which every pack is aligned and no bound falls inside one."""
    accesses = packed_accesses(nest)
    multiples: list[Extent] = [nest.vector.size]
    for access in accesses:
        bounds = _lane_bounds(nest, access)
        multiples += [access.pointer.offset, *(bound.size for bound in bounds)]
        for position in (access.position, *(bound.operands[0] for bound in bounds)):
            assert isinstance(position, Position)
            terms = by_variable_part(position.formula, _ranges(nest))
            multiples += [n for part, n in terms.items() if part != (Atom(nest.vector.variable),)]
    narrowest = min((access.pointer.buffer.data_type.itemsize for access in accesses), default=16)
    return math.gcd(WIDEST_ACCESS // narrowest, *(evaluate(n, sizes) for n in multiples))


def _register_tiling(nest: LoopNest, vectors: int, width: int) -> tuple[int, int]:
    """Vectors for each thread, and threads for each row; 0 vectors if the row is not kept."""
    carried = (value for values in carried_in_registers(nest) for value in values)
    registers = sum(math.ceil(value.dtype.itemsize / 4) for value in carried) * width
    # Small blocks keep more rows in flight, until a thread's share crowds its registers.
    for lanes, elements in ((BLOCK // 2, 16), (BLOCK, 16), (MAX_BLOCK, 32)):
        unroll = _power_of_two(math.ceil(vectors / lanes))
        if registers and unroll * width <= elements and unroll * registers <= CARRIED_REGISTERS:
            return unroll, _whole_warps(math.ceil(vectors / unroll))
    return 0, min(BLOCK, _whole_warps(math.ceil(vectors / 4)))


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
