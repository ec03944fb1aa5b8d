"""How one logical axis is dealt out to ranks.

An axis starts as one run of elements, and each digit, outermost first, cuts the runs that the one
above left. A rank's shard is what it keeps, laid end to end. For 12 elements on 2 ranks:

    MeshDigit(x, 2)                   000000111111   blocks
    LocalDigit(2), MeshDigit(x, 2)    010101010101   cyclic
    LocalDigit(4), MeshDigit(x, 2)    001100110011   three fused parts, each in blocks
    MeshDigit(x, 2, block=4)          000000001111   whole heads of 4
    Window(2, 16), MeshDigit(x, 2)    000000111111   elements 2 to 13 of 16 that are in blocks
    MeshDigit(x, 2), step 1 of 3      ..00....11..   one step of a stream; the rest is elsewhere
    RaggedDigit(x, 2)                 000111111111   where data says: the rows of a rank's experts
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
class MeshDigit:
    """Cuts a run as `torch.chunk` does, in whole blocks; a rank keeps the piece at its place."""

    axis: ParallelType
    ways: int
    block: Extent = 1

    def piece(self, run: Extent) -> Extent:
        return ceil_div(ceil_div(run, self.block), self.ways) * self.block

    def place(self, at: Coordinates) -> int:
        return at[self.axis]

    def kept(self, run: Extent, at: Coordinates) -> tuple[Extent, Extent]:
        """The start and the length of a rank's piece."""
        piece = self.piece(run)
        start = piece * self.place(at)
        if piece * self.ways == run:
            return start, piece
        return minimum(start, run), maximum(minimum(run - start, piece), 0)


@dataclass(frozen=True)
class StreamDigit(MeshDigit):
    """Cuts as a mesh does, and every rank keeps the piece of one step.

    In a `ring`, which has a step for each rank along that mesh axis, a rank starts at its own.
    """

    step: int = 0
    ring: ParallelType | None = None

    def place(self, at: Coordinates) -> int:
        return self.step if self.ring is None else (self.step + at[self.ring]) % self.ways


@dataclass(frozen=True)
class RaggedDigit(MeshDigit):
    """Rows in groups, where a rank keeps those of the groups that a MeshDigit would give it.

    `grouping` says which offsets end the groups, and `block` counts groups. How many rows that
    makes is a symbol, which is only known once the program has computed the offsets.
    """

    grouping: int = 0

    @property
    def of_groups(self) -> MeshDigit:
        return MeshDigit(self.axis, self.ways, self.block)

    @property
    def loads(self) -> Shape:
        name = f"load{self.grouping}_{self.axis.name}_{self.ways}_{self.block}"
        return tuple(symbol(f"{name}_{place}") for place in range(self.ways))

    def piece(self, run: Extent) -> Extent:
        return run

    def kept(self, run: Extent, at: Coordinates) -> tuple[Extent, Extent]:
        *before, own = self.loads[: self.place(at) + 1]
        return sum(before), own


@dataclass(frozen=True)
class LocalDigit:
    """Cuts a run into pieces of `block` elements, the last perhaps short; a rank keeps them all."""

    block: Extent

    def piece(self, run: Extent) -> Extent:
        return self.block


@dataclass(frozen=True)
class Window:
    """The axis is a stretch of a longer one, from `start`, and the digits after this cut that one.

    It only ever comes first, and only between a slice or a cat and the `set` that evens it out.
    """

    start: Extent
    total: Extent


Digit = MeshDigit | LocalDigit
Digits = tuple[Digit | Window, ...]


def has_window(digits: Digits) -> bool:
    return bool(digits) and isinstance(digits[0], Window)


def cuts_of(digits: Digits) -> tuple[Digit, ...]:
    return tuple(digit for digit in digits if not isinstance(digit, Window))


def is_ragged(digits: Digits) -> bool:
    return any(isinstance(digit, RaggedDigit) for digit in digits)


def sharding_digits(digits: Iterable[Digit | Window]) -> list[MeshDigit]:
    """Those that deal elements to ranks, rather than to steps."""
    return [d for d in digits if isinstance(d, MeshDigit) and not isinstance(d, StreamDigit)]


def stream_digits(digits: Iterable[Digit | Window]) -> list[StreamDigit]:
    return [digit for digit in digits if isinstance(digit, StreamDigit)]


def in_blocks(digits: Digits) -> Digits:
    """Plain blocks over the same mesh axes."""
    return tuple(MeshDigit(digit.axis, digit.ways) for digit in sharding_digits(digits))


def mesh_axes(digits: Iterable[Digit | Window]) -> list[ParallelType]:
    return [digit.axis for digit in sharding_digits(digits)]


def varying_axes(digits: Digits) -> list[ParallelType]:
    """The mesh axes along which ranks hold different elements."""
    return [*mesh_axes(digits), *(d.ring for d in stream_digits(digits) if d.ring is not None)]


def ways(digits: Digits) -> int:
    return math.prod(digit.ways for digit in sharding_digits(digits))


def at_rest(digits: Digits) -> Digits:
    """A ring's first step is the plain sharding."""
    return tuple(
        MeshDigit(d.ring, d.ways, d.block)
        if isinstance(d, StreamDigit) and d.ring is not None and d.step == 0
        else d
        for d in digits
    )


@lru_cache(maxsize=1 << 12)
def canonical(digits: Digits, length: Extent) -> Digits:
    """The one spelling of these digits on an axis of this length, as far as the form shows it."""
    if digits and isinstance(digits[0], Window):
        return _canonical_window(digits[0], canonical(digits[1:], digits[0].total), length)
    result: list[Digit] = []
    longest, all_equal = length, True
    for digit in _without_idle(digits):
        if isinstance(digit, LocalDigit) and never_negative(digit.block - longest):
            continue
        piece = digit.piece(longest)
        all_equal = all_equal and not isinstance(digit, RaggedDigit)
        if isinstance(digit, MeshDigit) and all_equal:
            if piece == ceil_div(longest, digit.ways):
                digit = replace(digit, block=1)
            elif isinstance(piece, int):
                digit = replace(digit, block=piece)
        result.append(digit)
        all_equal = all_equal and exact_quotient(longest, piece) is not None
        longest = piece
    return tuple(result)


def _canonical_window(window: Window, cuts: Digits, length: Extent) -> Digits:
    if not cuts or length == 0:
        return ()
    if window == Window(0, length):
        return cuts
    first, *rest = cuts_of(cuts)
    if window.start == 0 and not rest and first.piece(length) == first.piece(window.total):
        return canonical(cuts, length)
    return (window, *cuts)


def _without_idle(digits: Digits) -> list[Digit]:
    """Drops the digits that change no owner: one-way ones, and local ones that cut nothing new."""
    kept: list[Digit] = []
    for digit in reversed(cuts_of(digits)):
        if isinstance(digit, MeshDigit):
            idle = digit.ways == 1
        else:
            idle = not kept or (
                isinstance(kept[-1], LocalDigit)
                and exact_quotient(digit.block, kept[-1].block) is not None
            )
        if not idle:
            kept.append(digit)
    return kept[::-1]


def local_length(digits: Digits, length: Extent, at: Coordinates) -> Extent:
    if not digits or length == 0:
        return length
    digit, rest = digits[0], digits[1:]
    if isinstance(digit, Window):
        return held_before(digits, length, at, length)
    if isinstance(digit, MeshDigit):
        return local_length(rest, digit.kept(length, at)[1], at)
    whole_runs = floor_div(length, digit.block)
    last_run = length - whole_runs * digit.block
    return whole_runs * local_length(rest, digit.block, at) + local_length(rest, last_run, at)


def held_before(digits: Digits, length: Extent, at: Coordinates, position: Extent) -> Extent:
    """How many of the shard's elements lie before a global position, which is at most `length`."""
    if not digits or position == 0:
        return position
    digit, rest = digits[0], digits[1:]
    if isinstance(digit, Window):
        first, last = (held_before(rest, digit.total, at, digit.start + n) for n in (0, position))
        return last - first
    if isinstance(digit, MeshDigit):
        start, kept = digit.kept(length, at)
        return held_before(rest, kept, at, minimum(maximum(position - start, 0), kept))
    run = floor_div(position, digit.block)
    run_length = digit.block
    if exact_quotient(length, digit.block) is None:
        run_length = minimum(digit.block, length - run * digit.block)
    within = held_before(rest, run_length, at, position - run * digit.block)
    return run * local_length(rest, digit.block, at) + within


def source_position(
    digits: Digits, applied: int, length: Extent, at: Coordinates, position: Extent
) -> Extent:
    """Where an element of the shard lies in the larger one that the first `applied` digits cut."""
    if len(digits) <= applied or not digits:
        return position
    digit, rest = digits[0], digits[1:]
    if isinstance(digit, Window):
        applied = max(applied - 1, 0)
        own, larger = (held_before(d, digit.total, at, digit.start) for d in (rest, rest[:applied]))
        return source_position(rest, applied, digit.total, at, own + position) - larger
    if isinstance(digit, MeshDigit):
        start, kept = digit.kept(length, at)
        return (0 if applied > 0 else start) + source_position(
            rest, applied - 1, kept, at, position
        )
    per_run = local_length(rest, digit.block, at)
    run, run_length = floor_div(position, per_run), digit.block
    if exact_quotient(length, digit.block) is None:
        # A rank may keep more of the short last run than of a whole one, of which it may keep none.
        whole_runs = floor_div(length, digit.block)
        run = minimum(run + (1 - minimum(per_run, 1)) * whole_runs, whole_runs)
        run_length = minimum(digit.block, length - run * digit.block)
    run_start = run * local_length(digits[1 : max(applied, 1)], digit.block, at)
    return run_start + source_position(rest, applied - 1, run_length, at, position - run * per_run)


def owned_ranges(digits: Digits, length: int, at: Coordinates, sizes: Sizes) -> list[range]:
    """The global positions of a rank's shard, in order, with no empty range."""
    if digits and isinstance(digits[0], Window):
        first, total = evaluate(digits[0].start, sizes), evaluate(digits[0].total, sizes)
        shifted = (
            range(max(run.start - first, 0), min(run.stop - first, length))
            for run in owned_ranges(digits[1:], total, at, sizes)
        )
        return list(filter(None, shifted))
    runs = [range(length)] if length else []
    for digit in cuts_of(digits):
        digit = replace(digit, block=(block := evaluate(digit.block, sizes)))
        if isinstance(digit, LocalDigit):
            runs = [
                run[start : start + block] for run in runs for start in range(0, len(run), block)
            ]
        else:
            pieces = (evaluate_all(digit.kept(len(run), at), sizes) for run in runs)
            runs = [run[start:][:n] for run, (start, n) in zip(runs, pieces, strict=True) if n]
    return runs


def flatten(axes: Sequence[Digits], shape: Shape) -> Digits:
    """The digits of several axes seen as one, in row-major order."""
    if len(axes) == 1:
        return axes[0]
    digits: list[Digit] = []
    for axis, axis_digits in enumerate(axes):
        stride = product(shape[axis + 1 :])
        digits += [replace(digit, block=digit.block * stride) for digit in cuts_of(axis_digits)]
        digits.append(LocalDigit(stride))
    return canonical(tuple(digits), product(shape))


def unflatten(digits: Digits, shape: Shape) -> tuple[Digits, ...] | None:
    """The inverse of `flatten`, or None where a shard is not a box in this shape."""
    if len(shape) == 1:
        # The two sides of a factor may spell one size differently, and so its digits too.
        return (digits,) if canonical(digits, shape[0]) == digits else None
    if not digits:
        return ((),) * len(shape)
    if 0 in shape:
        return None
    axes: list[list[Digit]] = [[] for _ in shape]
    axis, run = 0, product(shape)
    for digit in cuts_of(digits):
        piece = digit.piece(run)
        # The digit belongs to the outermost axis that it cuts in whole rows.
        while True:
            stride = product(shape[axis + 1 :])
            block = exact_quotient(digit.block, stride)
            if block is None:
                block = exact_quotient(piece, stride)
            if block is not None:
                break
            axis += 1
        axes[axis].append(replace(digit, block=block))
        run = piece
    result = tuple(canonical(tuple(cuts), size) for cuts, size in zip(axes, shape, strict=True))
    return result if flatten(result, shape) == digits else None
