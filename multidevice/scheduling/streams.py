"""Works out which Exprs of a decomposed Fusion a stream axis passes through, and how.

A stream cuts an axis as a mesh does, so it propagates by the same factor rules. Until it is
a loop, its level's step is OPEN. A collective passes it on if both of its sides can be cut into
the same elements, which for an all-gather of blocks means a piece of every rank's block:

    [x > step]   --all-gather-->   [each block > step]
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment, is_resharding, joins_parts
from shardfuse.ir.extent import Extent, Shape, exact_quotient
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, form_of, layout_of
from shardfuse.ir.graph.loops import RING_INDEX, index_name
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results
from shardfuse.ir.graph.values import Expr, outermost_runs
from shardfuse.ir.mesh import ParallelType
from shardfuse.ir.tiling import (
    Level,
    LocalLevel,
    MeshLevel,
    StreamLevel,
    Tiling,
    canonical,
    cuts_of,
    has_window,
    is_ragged,
    mesh_levels,
    stream_levels,
    varying_axes,
)

OPEN = -1

# For each operand and then each result, the layout of its chunks, or None if it stays whole.
ChunkStrategy = tuple[Layout | None, ...]
Seeds = Mapping[TensorView, Layout]
MayPass = Callable[[Expr], bool]


def open_level(chunks: Layout) -> tuple[int, StreamLevel]:
    """With its axis."""
    found = ((n, level) for n, cuts in enumerate(chunks.axes) for level in stream_levels(cuts))
    return next((axis, level) for axis, level in found if level.step == OPEN)


def at_step(chunks: Layout, step: Extent) -> Layout:
    return _at_step(chunks, step, id(chunks.mesh))


@lru_cache(maxsize=1 << 10)
def _at_step(chunks: Layout, step: Extent, identity: int) -> Layout:
    """`identity` is the mesh's, as equal meshes may differ in their names."""
    axis, level = open_level(chunks)
    levels = (replace(level, step=step) if other == level else other for other in chunks.axes[axis])
    return chunks.with_axis(axis, tuple(levels))


def cut(layout: Layout, shape: Shape, axis: int, count: int) -> Layout | None:
    """Each rank's shard in `count` chunks along an axis."""
    held = layout.axes[axis]
    if count < 2 or shape[axis] in (0, 1) or has_window(held) or is_ragged(held):
        return None
    levels = (*held, StreamLevel(ParallelType.stream, count, step=OPEN))
    return layout.with_axis(axis, canonical(levels, shape[axis]))


@dataclass
class Stream:
    strategies: dict[Expr, ChunkStrategy] = field(default_factory=dict)
    # Chunkings that would have passed a collective or a slice, with the length of their axis.
    missed: list[tuple[Extent, Tiling]] = field(default_factory=list)

    @property
    def collectives(self) -> list[Expr]:
        return list(filter(is_resharding, self.strategies))

    def without_free_views(self) -> dict[Expr, ChunkStrategy]:
        """A view of a whole tensor stays whole, and its readers cut what they need."""
        kept: dict[Expr, ChunkStrategy] = {}
        for expr in sorted(self.strategies, key=lambda expr: expr.number):
            if expr.op.kind is ops.OpKind.VIEW and not is_resharding(expr):
                source = expr.inputs[0].producer
                if source is None or kept.get(source, [None])[-1] is None:
                    continue
            kept[expr] = self.strategies[expr]
        return kept


def indices_in(fusion: Fusion) -> set[str]:
    return {task.loop.index for expr in fusion.exprs() for task in expr.scope}


def new_index(fusion: Fusion) -> str:
    taken = {RING_INDEX, *indices_in(fusion)}
    return next(name for name in map(index_name, itertools.count()) if name not in taken)


def follow_around_loops(fusion: Fusion, seeds: Seeds) -> Stream:
    """A stream whose loop will lie around others. It passes through each whole, or not at all."""
    loops = [run for run in outermost_runs(fusion.exprs()) if run[0].scope]
    closed: set[Expr] = set()
    while True:
        stream = follow(fusion, seeds, lambda expr: expr not in closed, is_outermost=True)
        strategies = stream.without_free_views()
        if not (broken := [run for run in loops if not _passes_whole(run, strategies)]):
            return stream
        closed.update(*broken)


def _passes_whole(loop: Sequence[Expr], strategies: Mapping[Expr, ChunkStrategy]) -> bool:
    if not any(expr in strategies for expr in loop):
        return True
    made: dict[TensorView, Layout | None] = {}
    for expr in loop:
        slots = iter(strategies.get(expr) or [None] * len(involved(expr)))
        if any(
            made.get(x) not in (None, read) for x, read in zip(operands(expr), slots, strict=False)
        ):
            return False
        made |= zip(results(expr), slots, strict=True)
        is_whole = made[results(expr)[0]] is None
        if is_whole and (expr in strategies or expr.op in ops.OF_LOOPS):
            return False
    return True


def follow(
    fusion: Fusion, seeds: Seeds, may_pass: MayPass = lambda expr: True, is_outermost: bool = False
) -> Stream:
    """How chunks are cut changes no result, so the seeds' may give way to some that go further."""
    may_pass = may_pass if is_outermost else _inside_loops(may_pass)
    first = _follow(fusion, seeds, may_pass)
    if (others := {x: _adapted(x, seeds[x], first.missed) for x in seeds}) == seeds:
        return first
    second = _follow(fusion, others, may_pass)
    return max(first, second, key=lambda stream: (len(stream.collectives), len(stream.strategies)))


def as_ring(fusion: Fusion, stream: Stream, may_pass: MayPass = lambda expr: True) -> Stream:
    """With rings in the place of its all-gathers and sums, if any of them can be one."""
    found = (_ring_seed(expr, stream.strategies[expr]) for expr in stream.collectives)
    seeds = dict(filter(None, found))
    return _follow(fusion, seeds, _inside_loops(may_pass)) if seeds else stream


def _inside_loops(may_pass: MayPass) -> MayPass:
    return lambda expr: expr.op not in ops.OF_LOOPS and may_pass(expr)


def _follow(fusion: Fusion, seeds: Seeds, may_pass: MayPass) -> Stream:
    stream, outputs = Stream(), set(fusion.outputs())
    exprs = [expr for expr in fusion.exprs() if not expr.is_scalar]
    known: dict[Hashable, ChunkStrategy | None] = {}

    def take(expr: Expr, candidates: Sequence[tuple[int, Layout]]) -> None:
        """The first that passes through the Expr. Each is a slot, and that tensor's chunks."""
        keeps_order = expr.op.fixes_memory_order and expr.outputs[0] in outputs
        stays_whole = keeps_order or expr.op.updates is not None
        if not candidates or stays_whole or not may_pass(expr):
            return
        if (key := (expr.op, expr.attrs, *map(form_of, involved(expr)), *candidates)) not in known:
            strategies = (_through(expr, *candidate, stream.missed) for candidate in candidates)
            known[key] = None if _has_ragged_rows(expr) else next(filter(None, strategies), None)
        if strategy := known[key]:
            stream.strategies[expr] = strategy

    # Forward: what is made in chunks is read in them.
    made: dict[TensorView, Layout] = {}
    for expr in exprs:
        given = operands(expr)
        candidates = [(slot, made[x]) for slot, x in enumerate(given) if x in made]
        candidates += [(slot, seeds[x]) for slot, x in enumerate(involved(expr)) if x in seeds]
        take(expr, candidates)
        produced = zip(results(expr), stream.strategies.get(expr, ())[len(given) :], strict=False)
        made |= {tensor: chunks for tensor, chunks in produced if chunks is not None}

    # Backward: what is only ever read in one chunking is made in it.
    requested: dict[TensorView, set[Layout | None]] = {tensor: {None} for tensor in outputs}
    for expr in reversed(exprs):
        slots = enumerate(results(expr), len(operands(expr)))
        read = [(slot, requested[y]) for slot, y in slots if y in requested]
        is_agreed = all(len(wanted) == 1 and None not in wanted for _, wanted in read)
        if is_agreed and expr not in stream.strategies:
            take(expr, [(slot, chunks) for slot, (chunks,) in read if chunks is not None])
        strategy = stream.strategies.get(expr)
        for slot, tensor in enumerate(operands(expr)):
            requested.setdefault(tensor, set()).add(strategy[slot] if strategy else None)
    return stream


def _has_ragged_rows(expr: Expr) -> bool:
    """It must wait until the rows are counted, and the rest of a loop could not."""
    return any(is_ragged(levels) for x in involved(expr) for levels in layout_of(x).axes if levels)


def _through(
    expr: Expr, slot: int, chunks: Layout, missed: list[tuple[Extent, Tiling]]
) -> ChunkStrategy | None:
    if expr.op is ops.SET or (joins_parts(expr) and is_resharding(expr)):
        return _through_move(expr, slot, chunks, missed)
    if slot < (expr.op.accumulator or 0) and open_level(chunks)[0] == expr.axis:
        return chunks, chunks, None, None  # each step adds its updates to the last one's result
    parts = [0] * len(operands(expr)) + [expr.partial_axes] * len(results(expr))
    candidate = Layout(chunks.mesh, chunks.axes[parts[slot] :])
    assignment = Assignment.unsharded(expr, chunks.mesh).following(slot, candidate)
    strategy: list[Layout | None] = []
    for place, tensor in enumerate(involved(expr)):
        wanted = assignment.layout(place)
        if all(level.step != OPEN for level in wanted.streams):
            strategy.append(None)
            continue
        own, axis = layout_of(tensor), open_level(wanted)[0]
        levels, axis = wanted.axes[axis], axis + parts[place]
        if has_window(levels) or levels[: len(own.axes[axis])] != own.axes[axis]:
            return None
        strategy.append(own.with_axis(axis, levels))
    return tuple(strategy) if strategy[slot] == chunks else None


def _through_move(
    expr: Expr, slot: int, chunks: Layout, missed: list[tuple[Extent, Tiling]]
) -> ChunkStrategy | None:
    """A `set`, or a collective that joins partial results."""
    sides, shape = list(map(layout_of, involved(expr))), results(expr)[0].extents
    parts, (position, level) = len(expr.axes), open_level(chunks)
    if (axis := position - (parts if slot == 0 else 0)) < 0:
        return None
    there = axis + (parts if slot == 1 else 0)
    ours, theirs = sides[slot].axes[position], sides[1 - slot].axes[there]
    if level.ring is not None and sides[0].mesh != sides[1].mesh:
        return None
    if level.ring is not None and is_resharding(expr):
        strategy = (chunks, None) if slot == 0 else (None, chunks)
        if _ring_seed(expr, strategy) == (involved(expr)[slot], chunks):
            return strategy
        if level.ring in _changing_axes(*sides):
            return None
    levels = _same_elements(chunks.axes[position], ours, theirs, shape[axis])
    if levels is None:
        natural = (*theirs, replace(level, block=1))
        if better := _same_elements(natural, theirs, ours, shape[axis]):
            missed.append((shape[axis], better))
        return None
    other = sides[1 - slot].with_axis(there, levels)
    return (chunks, other) if slot == 0 else (other, chunks)


def _changing_axes(source: Layout, target: Layout) -> set[ParallelType]:
    """The mesh axes along which elements move, from one step of a ring to the next too."""

    def places(layout: Layout) -> set[tuple[int, Tiling, ParallelType]]:
        """What a level keeps depends on all those above it."""
        return {
            (axis, cuts[: depth + 1], along)
            for axis, cuts in enumerate(reversed(layout.axes))
            for depth in range(len(cuts))
            for along in varying_axes(cuts[depth : depth + 1])
        }

    return {along for *_, along in places(source) ^ places(target)}


def _same_elements(chunks: Tiling, ours: Tiling, theirs: Tiling, length: Extent) -> Tiling | None:
    """`chunks` goes on from `ours`. The result goes on from `theirs`, and over all ranks each of
    its steps has the same elements."""
    tail = chunks[len(ours) :]
    if ours == theirs:
        return chunks
    erased = [_on_every_rank(levels, length) for levels in (ours, theirs)]
    if erased[0] is None or erased[1] is None:
        return None
    everywhere = canonical((*erased[0], *tail), length)
    for start in reversed(range(len(everywhere))):
        if canonical((*erased[1], *everywhere[start:]), length) == everywhere:
            levels = canonical((*theirs, *everywhere[start:]), length)
            return levels if levels[: len(theirs)] == theirs else None
    return None


def _on_every_rank(levels: Tiling, length: Extent) -> Tiling | None:
    """The same cuts, with every rank keeping all pieces. None where levels cannot say that."""
    has_ring = any(level.ring for level in stream_levels(levels))
    if has_ring or has_window(levels) or is_ragged(levels):
        return None
    local: list[Level] = []
    all_equal = True
    for level in cuts_of(levels):
        piece, is_sharding = level.piece(length), type(level) is MeshLevel
        if is_sharding and not all_equal:
            return None
        local.append(LocalLevel(piece) if is_sharding else level)
        all_equal, length = all_equal and exact_quotient(length, piece) is not None, piece
    return tuple(local)


def _adapted(tensor: TensorView, seed: Layout, missed: Sequence[tuple[Extent, Tiling]]) -> Layout:
    axis, _ = open_level(seed)
    held = layout_of(tensor).axes[axis]
    for length, levels in missed:
        tail = levels[len(held) :]
        is_local = not mesh_levels(tail) and len(stream_levels(tail)) == 1
        if length == tensor.extents[axis] and levels[: len(held)] == held and is_local:
            return seed.with_axis(axis, levels)
    return seed


def _ring_seed(expr: Expr, strategy: ChunkStrategy) -> tuple[TensorView, Layout] | None:
    """The side of a gather or a sum that is whole along the ring's mesh axis, in a ring's steps."""
    (source,), (result,) = operands(expr), results(expr)
    before, after = layout_of(source), layout_of(result)
    parts = len(expr.axes)
    if before.mesh != after.mesh or expr.op not in (ops.SET, ops.SUM) or parts > 1:
        return None
    tensor, whole, sharded = (source, before, after) if parts else (result, after, before)
    changed = [n for n, cuts in enumerate(sharded.axes) if cuts != whole.axes[n + parts]]
    if parts and not changed and strategy[0] is not None:  # an all-reduce scatters along the chunks
        axis = open_level(strategy[0])[0] - parts
        levels = canonical((*sharded.axes[axis], *before.axes[0]), result.extents[axis])
    elif len(changed) == 1:
        axis, levels = changed[0], sharded.axes[changed[0]]
    else:
        return None
    *above, last = levels or (None,)
    if type(last) is not MeshLevel or tuple(above) != whole.axes[axis + parts]:
        return None
    if has_window(levels) or is_ragged(levels) or (parts and last.axis not in before.mesh_axes[:1]):
        return None
    ring = StreamLevel(ParallelType.stream, last.ways, last.block, OPEN, last.axis)
    return tensor, whole.with_axis(axis + parts, (*whole.axes[axis + parts], ring))
