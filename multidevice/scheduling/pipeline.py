"""Puts a stream's Exprs into one loop over microbatches, whose tasks keep every stage at work.

A stage is a mesh, and a task is what it can do for one microbatch between two transfers. Only
dependencies tell a forward from a backward, so any program gets a valid order. Where a microbatch
needs a sum over all of them, as in a batch norm, what leads to that sum is an earlier loop.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.loops import Loop
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results
from shardfuse.ir.graph.values import Expr, outermost_runs
from shardfuse.multidevice.plan_options import ZERO_BUBBLE, PlanOptions
from shardfuse.multidevice.scheduling.looping import Looper
from shardfuse.multidevice.scheduling.schedules import Slot, arrange
from shardfuse.multidevice.scheduling.streams import ChunkStrategy, Stream, new_index
from shardfuse.segmenter.regions import is_recomputed

Strategies = Mapping[Expr, ChunkStrategy]


@dataclass(eq=False)
class _Unit:
    """An Expr, or all those of an inner loop."""

    exprs: Sequence[Expr]
    varies: bool  # from one microbatch to the next
    # The units whose results it reads: those of its own microbatch, and those that must be whole.
    same_step: list["_Unit"] = field(default_factory=list)
    whole: list["_Unit"] = field(default_factory=list)
    # Until a microbatch's first call or transfer, its work is cheap, and waits until it is needed.
    has_begun: bool = False
    loop: int = 0  # the one that it is in, or else the first that it is before
    hops: int = 0  # between meshes, on the way to it

    def __post_init__(self) -> None:
        first = self.exprs[0]
        self.is_transfer = len(self.exprs) == 1 and is_transfer(first)
        self.calls = any(expr.op.kind is ops.OpKind.LIBRARY for expr in self.exprs)
        self.mesh = (operands if self.is_transfer else results)(first)[0].mesh

    def hops_to(self, reader: "_Unit") -> int:
        return self.is_transfer or self.mesh != reader.mesh


def is_transfer(expr: Expr) -> bool:
    return expr.op is ops.SET and len({x.mesh for x in involved(expr)}) > 1 and is_resharding(expr)


def loop_over_microbatches(fusion: Fusion, stream: Stream, options: PlanOptions) -> Fusion:
    """Takes and returns a decomposed Fusion. The loops that it has end up inside the new ones."""
    if not (strategies := stream.without_free_views()):
        return fusion
    returned, splits_backward = fusion.returned(), options.schedule == ZERO_BUBBLE
    delivered = {returned[place] for place in options.handoffs.in_terms}
    index, terms = new_index(fusion), _scattered_terms(fusion, strategies, delivered)
    looper = Looper(fusion, strategies, index, terms, delivered)
    count, units = looper.count(next(iter(strategies))), _units(fusion, strategies, terms)
    _choose_loops(units)
    for expr in (expr for expr in fusion.exprs() if expr.is_scalar):
        looper.keep(expr)
    by_loop: dict[int, list[_Unit]] = defaultdict(list)
    for unit in units:
        by_loop[unit.loop].append(unit)
    for _, own in sorted(by_loop.items()):
        for expr in (expr for unit in own if not unit.varies for expr in unit.exprs):
            looper.keep(expr)
        if body := [unit for unit in own if unit.varies]:
            late = _weight_gradients(body, strategies) if splits_backward else set()
            tasks = _tasks(body, late)
            slots, order = arrange(
                {slot: any(x.calls for x in tasks[slot]) for slot in tasks}, count
            )
            exprs = [[expr for unit in tasks[slot] for expr in unit.exprs] for slot in slots]
            looper.write(Loop(index, order, is_pipeline=True), exprs)
    return looper.finish()


def _scattered_terms(
    fusion: Fusion, strategies: Strategies, delivered: Collection[TensorView]
) -> set[TensorView]:
    """The sums over the batch that only go on to be reduce-scattered, as FSDP's gradients do.

    Each microbatch's part is scattered by itself, so that no rank holds the whole for long. A
    Courier does that for those that are `delivered`.
    """
    readers, sums = fusion.readers(), set[TensorView]()
    scatters = []
    for expr in fusion.exprs():
        given = operands(expr)
        if expr in strategies:
            is_term = strategies[expr][-1] is None and expr.op.combine == "sum"
        elif is_term := bool(given) and len(given) == len(expr.inputs) and sums.issuperset(given):
            scatters += [expr] * (_is_reduce_scatter(expr) or expr.outputs[0] in delivered)
            is_term = expr.op.is_linear and not is_resharding(expr)
        if is_term and len(readers[expr.outputs[0]]) == 1:
            sums.update(results(expr))
    terms = [tensor for expr in scatters for tensor in operands(expr)]
    for tensor in terms:
        if tensor.producer is not None and tensor.producer not in strategies:
            terms += operands(tensor.producer)
    return set(terms)


def _is_reduce_scatter(expr: Expr) -> bool:
    if expr.op is not ops.SUM or not is_resharding(expr):
        return False
    source, target = map(layout_of, involved(expr))
    return source.mesh == target.mesh and source.axes[len(expr.axes) :] != target.axes


def _units(fusion: Fusion, strategies: Strategies, terms: Collection[TensorView]) -> list[_Unit]:
    units: list[_Unit] = []
    makers: dict[TensorView, tuple[_Unit, Layout | None]] = {}
    for run in outermost_runs(expr for expr in fusion.exprs() if not expr.is_scalar):
        varies = any(e in strategies or any(x in terms for x in e.inputs) for e in run)
        units.append(unit := _Unit(run, varies))
        for expr in run:
            slots = iter(strategies.get(expr) or [None] * len(involved(expr)))
            for tensor, read in zip(operands(expr), slots, strict=False):
                maker, made = makers.get(tensor, (unit, None))
                if maker is not unit:
                    is_same_step = tensor in terms or (read is not None and read == made)
                    (unit.same_step if is_same_step else unit.whole).append(maker)
            makers |= {x: (unit, made) for x, made in zip(results(expr), slots, strict=True)}
        has_begun = unit.calls or unit.is_transfer or any(x.has_begun for x in unit.same_step)
        unit.has_begun = varies and has_begun
    return units


def _choose_loops(units: Sequence[_Unit]) -> None:
    """The last loop is 0. So counting the targets for a mean, which only the backward needs, is a
    small loop before it, and the forward and the backward still share one."""
    for unit in units:
        unit.loop = 0 if unit.varies else 1
    for unit in reversed(units):
        for maker in unit.same_step:
            maker.loop = min(maker.loop, unit.loop)
        for maker in unit.whole:
            maker.loop = min(maker.loop, unit.loop - maker.varies)
    # What has begun goes on as soon as it can, so that its operands are not held.
    ready: dict[_Unit, int] = {}
    earliest = min(unit.loop for unit in units)
    for unit in units:
        wholes = (x.loop + 1 if x.varies else ready[x] for x in unit.whole)
        ready[unit] = max([earliest, *wholes, *(x.loop for x in unit.same_step)])
        if any(x.has_begun for x in unit.same_step) and not is_recomputed(unit.exprs[0]):
            unit.loop = ready[unit]
    for unit in reversed(units):
        for maker in (x for x in unit.whole if not x.varies):
            maker.loop = min(maker.loop, unit.loop)


def _weight_gradients(body: Sequence[_Unit], strategies: Strategies) -> set[_Unit]:
    """The products that sum over the batch, and what follows them. No other stage needs those."""
    found: set[_Unit] = set()
    for unit in body:
        sums_steps = unit.calls and strategies.get(unit.exprs[0], [True])[-1] is None
        if sums_steps or not found.isdisjoint(unit.same_step):
            found.add(unit)
    return found


def _tasks(body: Sequence[_Unit], late: Collection[_Unit]) -> dict[Slot, list[_Unit]]:
    readers: dict[_Unit, list[_Unit]] = {unit: [] for unit in body}

    def makers(unit: _Unit) -> Iterator[_Unit]:
        return (maker for maker in unit.same_step if maker in readers)

    for unit in body:
        unit.hops = max((x.hops + x.hops_to(unit) for x in makers(unit)), default=0)
        for maker in makers(unit):
            readers[maker].append(unit)
    # What the program has after a task's last transfer is the backward's, even if the forward has
    # all that it reads. That too waits until it is needed.
    ends = {(x.hops, x.mesh): place for place, x in enumerate(body) if x.is_transfer}
    for place, unit in reversed(list(enumerate(body))):
        if not unit.has_begun or place > ends.get((unit.hops, unit.mesh), place):
            needed = (reader.hops - unit.hops_to(reader) for reader in readers[unit])
            unit.hops = min(needed, default=unit.hops)
    tasks: dict[Slot, list[_Unit]] = defaultdict(list)
    for unit in body:
        tasks[Slot(unit.hops, unit.mesh, unit in late)].append(unit)
    return tasks
