"""How one logical axis is dealt out to ranks.

An axis starts as one run of elements, and each level, outermost first, cuts the runs that the one
above left. A rank's shard is what it keeps, laid end to end. For 12 elements on 2 ranks:

    MeshLevel(x, 2)                   000000111111   blocks
    LocalLevel(2), MeshLevel(x, 2)    010101010101   cyclic
    LocalLevel(4), MeshLevel(x, 2)    001100110011   three fused parts, each in blocks
    MeshLevel(x, 2, block=4)          000000001111   whole heads of 4
    Window(2, 16), MeshLevel(x, 2)    000000111111   elements 2 to 13 of 16 that are in blocks
    MeshLevel(x, 2), step 1 of 3      ..00....11..   one step of a stream; the rest is elsewhere
    RaggedLevel(x, 2)                 000111111111   where data says: the rows of a rank's experts
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from shardfuse.ir.extent import (
    Extent,
    Shape,
    Sizes,
    ceil_div,
    evaluate,
    evaluate_all,
    exact_quotient,
    floor_div,
    maximum,
    minimum,
    never_negative,
    product,
    symbol,
)
from shardfuse.ir.mesh import Coordinates, ParallelType


@dataclass(frozen=True)
class MeshLevel:
    """Cuts a run as `torch.chunk` does, in whole blocks; a rank keeps the piece at its place."""

    axis: ParallelType
    ways: int
    block: Extent = 1

    def piece(self, run: Extent) -> Extent:
        return ceil_div(ceil_div(run, self.block), self.ways) * self.block

    def place(self, at: Coordinates) -> Extent:
        return at[self.axis]

    def kept(self, run: Extent, at: Coordinates) -> tuple[Extent, Extent]:
        """The start and the length of a rank's piece."""
        piece = self.piece(run)
        start = piece * self.place(at)
        if piece * self.ways == run:
            return start, piece
        return minimum(start, run), maximum(minimum(run - start, piece), 0)


@dataclass(frozen=True)
class StreamLevel(MeshLevel):
    """Cuts as a mesh does, and every rank keeps the piece of one step.

    In a `ring`, which has a step for each rank along that mesh axis, a rank starts at its own.
    """

    step: Extent = 0  # inside a loop, a formula over its index
    ring: ParallelType | None = None

    def place(self, at: Coordinates) -> Extent:
        if self.ring is None:
            return self.step
        turns = self.step + at[self.ring]
        return turns - floor_div(turns, self.ways) * self.ways


@dataclass(frozen=True)
class RaggedLevel(MeshLevel):
    """Rows in groups, where a rank keeps those of the groups that a MeshLevel would give it.

    `grouping` says which offsets end the groups, and `block` counts groups. How many rows that
    makes is a symbol, which is only known once the program has computed the offsets.
    """

    grouping: int = 0
    above: tuple[MeshLevel, ...] = ()  # the cuts of the groups that this one cuts further

    @property
    def of_groups(self) -> MeshLevel:
        return MeshLevel(self.axis, self.ways, self.block)

    def row_counts(self, at: Coordinates) -> Shape:
        """Of the ranks along its axis, at the place `at` along those above."""
        name = f"load{self.grouping}"
        for level in self.above:
            name += f"_{level.axis.name}_{level.ways}_{level.block}_{at[level.axis]}"
        name += f"_{self.axis.name}_{self.ways}_{self.block}"
        return tuple(symbol(f"{name}_{place}") for place in range(self.ways))

    def piece(self, run: Extent) -> Extent:
        return run

    def kept(self, run: Extent, at: Coordinates) -> tuple[Extent, Extent]:
        *before, own = self.row_counts(at)[: at[self.axis] + 1]
        return sum(before), own


@dataclass(frozen=True)
class LocalLevel:
    """Cuts a run into pieces of `block` elements, the last perhaps short; a rank keeps them all."""

    block: Extent

    def piece(self, run: Extent) -> Extent:
        return self.block


@dataclass(frozen=True)
class Window:
    """The axis is a window of a longer one, from `start`, and the levels after this cut that one.

    It only ever comes first, and only between a slice or a cat and the `set` that evens it out.
    """

    start: Extent
    total: Extent


Level = MeshLevel | LocalLevel
Tiling = tuple[Level | Window, ...]


def has_window(levels: Tiling) -> bool:
    return bool(levels) and isinstance(levels[0], Window)


def cuts_of(levels: Tiling) -> tuple[Level, ...]:
    return tuple(level for level in levels if not isinstance(level, Window))


def is_ragged(levels: Tiling) -> bool:
    return any(isinstance(level, RaggedLevel) for level in levels)


def mesh_levels(levels: Iterable[Level | Window]) -> list[MeshLevel]:
    """Those that deal elements to ranks, rather than to steps."""
    return [
        level
        for level in levels
        if isinstance(level, MeshLevel) and not isinstance(level, StreamLevel)
    ]


def stream_levels(levels: Iterable[Level | Window]) -> list[StreamLevel]:
    return [level for level in levels if isinstance(level, StreamLevel)]


def in_blocks(levels: Tiling) -> Tiling:
    """Plain blocks over the same mesh axes."""
    return tuple(MeshLevel(level.axis, level.ways) for level in mesh_levels(levels))


def mesh_axes(levels: Iterable[Level | Window]) -> list[ParallelType]:
    return [level.axis for level in mesh_levels(levels)]


def varying_axes(levels: Tiling) -> list[ParallelType]:
    """The mesh axes along which ranks hold different elements."""
    return [
        *mesh_axes(levels),
        *(level.ring for level in stream_levels(levels) if level.ring is not None),
    ]


def ways(levels: Tiling) -> int:
    return math.prod(level.ways for level in mesh_levels(levels))


def at_rest(levels: Tiling) -> Tiling:
    """A ring's first step is the plain sharding."""
    return tuple(
        MeshLevel(level.ring, level.ways, level.block)
        if isinstance(level, StreamLevel) and level.ring is not None and level.step == 0
        else level
        for level in levels
    )


@lru_cache(maxsize=1 << 12)
def canonical(levels: Tiling, length: Extent) -> Tiling:
    """The one spelling of these levels on an axis of this length, as far as the form shows it."""
    if levels and isinstance(levels[0], Window):
        return _canonical_window(levels[0], canonical(levels[1:], levels[0].total), length)
    result: list[Level] = []
    longest, all_equal = length, True
    for level in _without_idle(levels):
        if isinstance(level, LocalLevel) and never_negative(level.block - longest):
            continue
        piece = level.piece(longest)
        all_equal = all_equal and not isinstance(level, RaggedLevel)
        if isinstance(level, MeshLevel) and all_equal:
            if piece == ceil_div(longest, level.ways):
                level = replace(level, block=1)
            elif isinstance(piece, int):
                level = replace(level, block=piece)
        if isinstance(level, RaggedLevel):
            above = (x.of_groups for x in result if isinstance(x, RaggedLevel))
            level = replace(level, above=tuple(above))
        result.append(level)
        all_equal = all_equal and exact_quotient(longest, piece) is not None
        longest = piece
    return tuple(result)


def _canonical_window(window: Window, cuts: Tiling, length: Extent) -> Tiling:
    if not cuts or length == 0:
        return ()
    if window == Window(0, length):
        return cuts
    first, *rest = cuts_of(cuts)
    if window.start == 0 and not rest and first.piece(length) == first.piece(window.total):
        return canonical(cuts, length)
    return (window, *cuts)


def _without_idle(levels: Tiling) -> list[Level]:
    """Drops the levels that change no owner: one-way ones, and local ones that cut nothing new."""
    kept: list[Level] = []
    for level in reversed(cuts_of(levels)):
        if isinstance(level, MeshLevel):
            idle = level.ways == 1
        else:
            idle = not kept or (
                isinstance(kept[-1], LocalLevel)
                and exact_quotient(level.block, kept[-1].block) is not None
            )
        if not idle:
            kept.append(level)
    return kept[::-1]


def local_length(levels: Tiling, length: Extent, at: Coordinates) -> Extent:
    if not levels or length == 0:
        return length
    level, rest = levels[0], levels[1:]
    if isinstance(level, Window):
        return held_before(levels, length, at, length)
    if isinstance(level, MeshLevel):
        return local_length(rest, level.kept(length, at)[1], at)
    whole_runs = floor_div(length, level.block)
    last_run = length - whole_runs * level.block
    return whole_runs * local_length(rest, level.block, at) + local_length(rest, last_run, at)


def held_before(levels: Tiling, length: Extent, at: Coordinates, position: Extent) -> Extent:
    """How many of the shard's elements lie before a global position, which is at most `length`."""
    if not levels or position == 0:
        return position
    level, rest = levels[0], levels[1:]
    if isinstance(level, Window):
        first, last = (held_before(rest, level.total, at, level.start + n) for n in (0, position))
        return last - first
    if isinstance(level, MeshLevel):
        start, kept = level.kept(length, at)
        return held_before(rest, kept, at, minimum(maximum(position - start, 0), kept))
    run = floor_div(position, level.block)
    run_length = level.block
    if exact_quotient(length, level.block) is None:
        run_length = minimum(level.block, length - run * level.block)
    within = held_before(rest, run_length, at, position - run * level.block)
    return run * local_length(rest, level.block, at) + within


def source_position(
    levels: Tiling, applied: int, length: Extent, at: Coordinates, position: Extent
) -> Extent:
    """Where an element of the shard lies in the larger one that the first `applied` levels cut."""
    if len(levels) <= applied or not levels:
        return position
    level, rest = levels[0], levels[1:]
    if isinstance(level, Window):
        applied = max(applied - 1, 0)
        own, larger = (
            held_before(cuts, level.total, at, level.start) for cuts in (rest, rest[:applied])
        )
        return source_position(rest, applied, level.total, at, own + position) - larger
    if isinstance(level, MeshLevel):
        start, kept = level.kept(length, at)
        within = source_position(rest, applied - 1, kept, at, position)
        return within if applied > 0 else start + within
    per_run = local_length(rest, level.block, at)
    run, run_length = floor_div(position, per_run), level.block
    if exact_quotient(length, level.block) is None:
        # A rank may keep more of the short last run than of a whole one, of which it may keep none.
        whole_runs = floor_div(length, level.block)
        run = minimum(run + (1 - minimum(per_run, 1)) * whole_runs, whole_runs)
        run_length = minimum(level.block, length - run * level.block)
    run_start = run * local_length(levels[1 : max(applied, 1)], level.block, at)
    return run_start + source_position(rest, applied - 1, run_length, at, position - run * per_run)


def owned_ranges(
    levels: Tiling, length: int, at: Coordinates, sizes: Sizes, may_skip: bool = False
) -> list[range]:
    """The global positions of a rank's shard, in order, with no empty range.

    If it `may_skip`, elements that are dealt out in turn are one range with a step.
    """
    match levels:
        case LocalLevel(int(period)), MeshLevel(ways=ways, block=1) as turns if may_skip:
            if period == ways:
                return list(filter(None, [range(evaluate(turns.place(at), sizes), length, period)]))
    if levels and isinstance(levels[0], Window):
        first, total = evaluate(levels[0].start, sizes), evaluate(levels[0].total, sizes)
        shifted = (
            range(max(run.start - first, 0), min(run.stop - first, length))
            for run in owned_ranges(levels[1:], total, at, sizes)
        )
        return list(filter(None, shifted))
    runs = [range(length)] if length else []
    for level in cuts_of(levels):
        if (block := evaluate(level.block, sizes)) is not level.block:
            level = replace(level, block=block)
        if isinstance(level, StreamLevel):
            level = replace(level, step=evaluate(level.step, sizes))
        if isinstance(level, LocalLevel):
            runs = [
                run[start : start + block] for run in runs for start in range(0, len(run), block)
            ]
        else:
            pieces = (evaluate_all(level.kept(len(run), at), sizes) for run in runs)
            runs = [run[start:][:n] for run, (start, n) in zip(runs, pieces, strict=True) if n]
    return runs


def flatten(axes: Sequence[Tiling], shape: Shape) -> Tiling:
    """The levels of several axes seen as one, in row-major order."""
    if len(axes) == 1:
        return axes[0]
    levels: list[Level] = []
    for axis, axis_levels in enumerate(axes):
        stride = product(shape[axis + 1 :])
        levels += [replace(level, block=level.block * stride) for level in cuts_of(axis_levels)]
        levels.append(LocalLevel(stride))
    return canonical(tuple(levels), product(shape))


def unflatten(levels: Tiling, shape: Shape) -> tuple[Tiling, ...] | None:
    """The inverse of `flatten`, or None where a shard is not a box in this shape."""
    if len(shape) == 1:
        # The two sides of a factor may spell one size differently, and so its levels too.
        return (levels,) if canonical(levels, shape[0]) == levels else None
    if not levels:
        return ((),) * len(shape)
    if 0 in shape:
        return None
    axes: list[list[Level]] = [[] for _ in shape]
    axis, run = 0, product(shape)
    for level in cuts_of(levels):
        piece = level.piece(run)
        # The level belongs to the outermost axis that it cuts in whole rows.
        while True:
            stride = product(shape[axis + 1 :])
            block = exact_quotient(level.block, stride)
            if block is None:
                block = exact_quotient(piece, stride)
            if block is not None:
                break
            axis += 1
        axes[axis].append(replace(level, block=block))
        run = piece
    result = tuple(canonical(tuple(cuts), size) for cuts, size in zip(axes, shape, strict=True))
    return result if flatten(result, shape) == levels else None
