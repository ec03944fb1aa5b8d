"""Works out which Exprs of a decomposed Fusion a stream axis passes through, and how.

A stream cuts an axis as a mesh does, so it propagates by the same factor rules. Until it is
unrolled, its digit's step is OPEN. A collective passes it on if both of its sides can be cut into
the same elements, which for an all-gather of blocks means a piece of every rank's block:

    [x > step]   --all-gather-->   [each block > step]
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment, is_resharding, joins_parts
from shardfuse.ir.digits import (
    Digit,
    Digits,
    LocalDigit,
    MeshDigit,
    StreamDigit,
    canonical,
    cuts_of,
    has_window,
    is_ragged,
    sharding_digits,
    stream_digits,
)
from shardfuse.ir.extent import Extent, Shape, exact_quotient
from shardfuse.ir.fusion import Fusion
from shardfuse.ir.layout import Layout, layout_of
from shardfuse.ir.mesh import ParallelType
from shardfuse.ir.tensor_view import TensorView, operands, results
from shardfuse.ir.values import Expr

OPEN = -1

# For each operand and then each result, the layout of its chunks, or None if it stays whole.
Way = tuple[Layout | None, ...]
Seeds = Mapping[TensorView, Layout]


def open_digit(chunks: Layout) -> tuple[int, StreamDigit]:
    """With its axis."""
    found = ((n, d) for n, cuts in enumerate(chunks.axes) for d in stream_digits(cuts))
    return next((axis, digit) for axis, digit in found if digit.step == OPEN)


def at_step(chunks: Layout, step: int) -> Layout:
    axis, digit = open_digit(chunks)
    digits = (replace(digit, step=step) if other == digit else other for other in chunks.axes[axis])
    return chunks.with_axis(axis, tuple(digits))


def cut(layout: Layout, shape: Shape, axis: int, count: int) -> Layout | None:
    """Each rank's shard in `count` chunks along an axis."""
    held = layout.axes[axis]
    if count < 2 or shape[axis] in (0, 1) or has_window(held) or is_ragged(held):
        return None
    digits = (*held, StreamDigit(ParallelType.stream, count, step=OPEN))
    return layout.with_axis(axis, canonical(digits, shape[axis]))


@dataclass
class Stream:
    ways: dict[Expr, Way] = field(default_factory=dict)
    # Chunkings that would have passed a collective or a slice, with the length of their axis.
    missed: list[tuple[Extent, Digits]] = field(default_factory=list)

    @property
    def collectives(self) -> list[Expr]:
        return list(filter(is_resharding, self.ways))


def follow(fusion: Fusion, seeds: Seeds, may_pass: Callable[[Expr], bool] | None = None) -> Stream:
    """How chunks are cut changes no result, so the seeds' may give way to some that go further."""
    first = _follow(fusion, seeds, may_pass)
    if (others := {x: _adapted(x, seeds[x], first.missed) for x in seeds}) == seeds:
        return first
    second = _follow(fusion, others, may_pass)
    return max(first, second, key=lambda stream: (len(stream.collectives), len(stream.ways)))


def as_ring(
    fusion: Fusion, stream: Stream, may_pass: Callable[[Expr], bool] | None = None
) -> Stream:
    """With rings in the place of its all-gathers and sums, if any of them can be one."""
    found = (_ring_seed(expr, stream.ways[expr]) for expr in stream.collectives)
    seeds = dict(filter(None, found))
    return _follow(fusion, seeds, may_pass) if seeds else stream


def _follow(fusion: Fusion, seeds: Seeds, may_pass: Callable[[Expr], bool] | None) -> Stream:
    stream, outputs = Stream(), set(fusion.outputs())
    exprs = [expr for expr in fusion.exprs() if not expr.is_scalar]

    def take(expr: Expr, offers: Sequence[tuple[int, Layout]]) -> None:
        keeps_order = expr.op is ops.ORDERED_COPY and expr.outputs[0] in outputs
        if not offers or expr.op is ops.ASSIGN or keeps_order or (may_pass and not may_pass(expr)):
            return
        ways = (_through(expr, *offer, stream.missed) for offer in offers)
        if way := next(filter(None, ways), None):
            stream.ways[expr] = way

    made: dict[TensorView, Layout] = {}
    for expr in exprs:
        given, involved = operands(expr), _involved(expr)
        offers = [(slot, made[x]) for slot, x in enumerate(given) if x in made]
        take(expr, offers + [(slot, seeds[x]) for slot, x in enumerate(involved) if x in seeds])
        produced = zip(results(expr), stream.ways.get(expr, ())[len(given) :], strict=False)
        made |= {tensor: chunks for tensor, chunks in produced if chunks is not None}

    # What is only ever read in one chunking is made in it.
    wishes: dict[TensorView, set[Layout | None]] = {tensor: {None} for tensor in outputs}
    for expr in reversed(exprs):
        if expr not in stream.ways:
            read = [(n, wishes[y]) for n, y in enumerate(results(expr)) if y in wishes]
            if all(len(wanted) == 1 and None not in wanted for _, wanted in read):
                first = len(operands(expr))
                take(expr, [(first + n, chunks) for n, (chunks,) in read if chunks is not None])
        for slot, tensor in enumerate(operands(expr)):
            way = stream.ways.get(expr)
            wishes.setdefault(tensor, set()).add(way[slot] if way else None)
    return stream


def _involved(expr: Expr) -> list[TensorView]:
    return [*operands(expr), *results(expr)]


def _through(
    expr: Expr, slot: int, chunks: Layout, missed: list[tuple[Extent, Digits]]
) -> Way | None:
    if expr.op is ops.SET or (joins_parts(expr) and is_resharding(expr)):
        return _through_move(expr, slot, chunks, missed)
    if expr.op is ops.SCATTER_ADD and slot < 2 and open_digit(chunks)[:1] == expr.attrs.axes:
        return chunks, chunks, None, None  # each step adds its updates to the last one's result
    parts = [0] * len(operands(expr)) + [expr.attrs.partial_axes] * len(results(expr))
    offer = Layout(chunks.mesh, chunks.axes[parts[slot] :])
    assignment = Assignment.unsharded(expr, chunks.mesh).following(slot, offer)
    way: list[Layout | None] = []
    for place, tensor in enumerate(_involved(expr)):
        wanted = assignment.layout(place)
        if all(digit.step != OPEN for digit in wanted.streams):
            way.append(None)
            continue
        own, axis = layout_of(tensor), open_digit(wanted)[0]
        digits, axis = wanted.axes[axis], axis + parts[place]
        if has_window(digits) or digits[: len(own.axes[axis])] != own.axes[axis]:
            return None
        way.append(own.with_axis(axis, digits))
    return tuple(way) if way[slot] == chunks else None


def _through_move(
    expr: Expr, slot: int, chunks: Layout, missed: list[tuple[Extent, Digits]]
) -> Way | None:
    """A `set`, or a collective that joins partial results."""
    sides, shape = list(map(layout_of, _involved(expr))), results(expr)[0].extents
    parts, (position, digit) = len(expr.attrs.axes), open_digit(chunks)
    if (axis := position - (parts if slot == 0 else 0)) < 0:
        return None
    there = axis + (parts if slot == 1 else 0)
    ours, theirs = sides[slot].axes[position], sides[1 - slot].axes[there]
    if digit.ring is not None and sides[0].mesh != sides[1].mesh:
        return None
    if digit.ring is not None and is_resharding(expr):
        way = (chunks, None) if slot == 0 else (None, chunks)
        if _ring_seed(expr, way) == (_involved(expr)[slot], chunks):
            return way
        if digit.ring in _changing_axes(*sides):
            return None
    digits = _same_elements(chunks.axes[position], ours, theirs, shape[axis])
    if digits is None:
        natural = (*theirs, replace(digit, block=1))
        if better := _same_elements(natural, theirs, ours, shape[axis]):
            missed.append((shape[axis], better))
        return None
    other = sides[1 - slot].with_axis(there, digits)
    return (chunks, other) if slot == 0 else (other, chunks)


def _changing_axes(source: Layout, target: Layout) -> set[ParallelType]:
    def places(layout: Layout) -> set[tuple[int, Digits, MeshDigit]]:
        """What a digit keeps depends on all those above it."""
        axes = enumerate(reversed(layout.axes))
        return {(n, cuts[: cuts.index(d)], d) for n, cuts in axes for d in sharding_digits(cuts)}

    return {digit.axis for *_, digit in places(source) ^ places(target)}


def _same_elements(chunks: Digits, ours: Digits, theirs: Digits, length: Extent) -> Digits | None:
    """`chunks` goes on from `ours`. The result goes on from `theirs`, and over all ranks each of
    its steps has the same elements."""
    tail = chunks[len(ours) :]
    if ours == theirs:
        return chunks
    erased = [_on_every_rank(digits, length) for digits in (ours, theirs)]
    if erased[0] is None or erased[1] is None:
        return None
    everywhere = canonical((*erased[0], *tail), length)
    for start in reversed(range(len(everywhere))):
        if canonical((*erased[1], *everywhere[start:]), length) == everywhere:
            digits = canonical((*theirs, *everywhere[start:]), length)
            return digits if digits[: len(theirs)] == theirs else None
    return None


def _on_every_rank(digits: Digits, length: Extent) -> Digits | None:
    """The same cuts, with every rank keeping all pieces. None where digits cannot say that."""
    if has_window(digits) or is_ragged(digits) or any(d.ring for d in stream_digits(digits)):
        return None
    local: list[Digit] = []
    all_equal = True
    for digit in cuts_of(digits):
        piece, is_sharding = digit.piece(length), type(digit) is MeshDigit
        if is_sharding and not all_equal:
            return None
        local.append(LocalDigit(piece) if is_sharding else digit)
        all_equal, length = all_equal and exact_quotient(length, piece) is not None, piece
    return tuple(local)


def _adapted(tensor: TensorView, seed: Layout, missed: Sequence[tuple[Extent, Digits]]) -> Layout:
    axis, _ = open_digit(seed)
    held = layout_of(tensor).axes[axis]
    for length, digits in missed:
        tail = digits[len(held) :]
        is_local = not sharding_digits(tail) and len(stream_digits(tail)) == 1
        if length == tensor.extents[axis] and digits[: len(held)] == held and is_local:
            return seed.with_axis(axis, digits)
    return seed


def _ring_seed(expr: Expr, way: Way) -> tuple[TensorView, Layout] | None:
    """The side of a gather or a sum that is whole along the ring's mesh axis, in a ring's steps."""
    (source,), (result,) = operands(expr), results(expr)
    before, after = layout_of(source), layout_of(result)
    parts = len(expr.attrs.axes)
    if before.mesh != after.mesh or expr.op not in (ops.SET, ops.SUM) or parts > 1:
        return None
    tensor, whole, sharded = (source, before, after) if parts else (result, after, before)
    changed = [n for n, cuts in enumerate(sharded.axes) if cuts != whole.axes[n + parts]]
    if parts and not changed and way[0] is not None:  # an all-reduce scatters along the chunks
        axis = open_digit(way[0])[0] - parts
        digits = canonical((*sharded.axes[axis], *before.axes[0]), result.extents[axis])
    elif len(changed) == 1:
        axis, digits = changed[0], sharded.axes[changed[0]]
    else:
        return None
    *above, last = digits or (None,)
    if type(last) is not MeshDigit or tuple(above) != whole.axes[axis + parts]:
        return None
    if has_window(digits) or is_ragged(digits) or (parts and last.axis not in before.mesh_axes[:1]):
        return None
    ring = StreamDigit(ParallelType.stream, last.ways, last.block, OPEN, last.axis)
    return tensor, whole.with_axis(axis + parts, (*whole.axes[axis + parts], ring))
