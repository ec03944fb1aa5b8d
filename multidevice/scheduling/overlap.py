"""Chooses what is cut into chunks: where a stream axis says so, and where overlap would pay."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment, is_resharding
from shardfuse.ir.extent import Extent, Requirement, Sizes, evaluate, product
from shardfuse.ir.graph.domain import Swizzle1D
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView, operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import DeviceMesh, ParallelType
from shardfuse.ir.ops.attrs import ProductAttrs
from shardfuse.launch.transport import Kind
from shardfuse.limits import MAX_CHUNKS
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.cost import largest_shard, seconds_hidden
from shardfuse.multidevice.plan_options import AUTO, RING, PlanOptions
from shardfuse.multidevice.resharding.communication import Communication
from shardfuse.multidevice.scheduling.chunks import loop_over_chunks
from shardfuse.multidevice.scheduling.pipeline import is_transfer, loop_over_microbatches
from shardfuse.multidevice.scheduling.streams import as_ring, cut, follow, follow_around_loops

_COUNTS = (2, 4, 8)
# A choice holds until the work has grown or shrunk this many times.
_GUARD_FACTOR = 4


@dataclass(frozen=True)
class Mark:
    """A user's stream axis. Passes keep a tensor's name, and not its transforms."""

    tensor: str
    axis: int
    count: int
    is_ring: bool


def stream_marks(fusion: Fusion, sizes: Sizes) -> list[Mark]:
    marks = []
    for tensor in (tensor for tensor in fusion.tensors() if not tensor.is_bare):
        if all(x.parallel_type is not ParallelType.stream for x in tensor.domain_to_read().loop):
            continue
        domain = tensor.domain()
        swizzled = [step.result for step in domain.transforms if isinstance(step, Swizzle1D)]
        for loop in (axis for axis in domain.loop if axis.parallel_type is ParallelType.stream):
            marked, logical = tensor, domain.logical_ancestors(loop)[0]
            if not logical.reduced:
                axis = tensor.axes.index(logical)
            elif (found := _reduced_axis(tensor, tensor.reduction_axes.index(logical))) is not None:
                marked, axis = found
            else:
                continue
            count = min(evaluate(loop.size, sizes), MAX_CHUNKS)
            marks.append(Mark(marked.name, axis, count, loop in swizzled))
    return marks


def _reduced_axis(result: TensorView, number: int) -> tuple[TensorView, int] | None:
    """An operand, and its axis that is this reduction axis of the result."""
    if (expr := result.producer) is None or expr.op.combine is None:
        return None
    factors = Assignment.unsharded(expr, DeviceMesh([0])).factors
    reduced = [factor for factor in factors if factor.reduced][number : number + 1]
    places = (pair for f in reduced for pair in zip(operands(expr), f.axes, strict=False))
    return next(((tensor, axes[0]) for tensor, axes in places if axes), None)


def loop_over_streams(fusion: Fusion, marks: Sequence[Mark], options: PlanOptions) -> Fusion:
    """Takes and returns a decomposed Fusion. Marks of one count and form are one stream.

    The first is a pipeline's if it is a batch's, or if it leads from one stage to another.
    """
    forms = sorted(dict.fromkeys((x.count, x.is_ring) for x in marks), key=lambda form: form[1])
    for form in forms:
        named = {tensor.name: tensor for tensor in fusion.tensors()}
        seeds: dict[TensorView, Layout] = {}
        for mark in (mark for mark in marks if (mark.count, mark.is_ring) == form):
            tensor = named.get(mark.tensor)
            if tensor and (chunks := cut(layout_of(tensor), tensor.extents, mark.axis, mark.count)):
                seeds.setdefault(tensor, chunks)
        if form == forms[0] and not form[1]:
            stream = follow_around_loops(fusion, seeds)
            if options.microbatches > 1 or any(map(is_transfer, stream.strategies)):
                fusion = loop_over_microbatches(fusion, stream, options)
                continue
        stream = follow(fusion, seeds)
        fusion = loop_over_chunks(fusion, as_ring(fusion, stream) if form[1] else stream)
    return fusion


@dataclass(frozen=True)
class _Pair:
    """A collective, and the matrix products that read what it gathers or make what it sums."""

    collective: Communication
    products: list[Expr]

    @property
    def work(self) -> Extent:
        return product(results(self.collective.expr)[0].extents)

    def saving(self, count: int, cluster: Cluster, sizes: Sizes) -> float:
        return seconds_hidden(self.collective, self.products, count, cluster, sizes)

    def seed(self, count: int, sizes: Sizes) -> tuple[TensorView, Layout] | None:
        """On the sharded side, along the axis that is gathered or scattered, or else the rows."""
        collective, expr = self.collective, self.collective.expr
        tensor = (operands if collective.kind is Kind.all_gather else results)(expr)[0]
        layout, shape = layout_of(tensor), largest_shard(tensor, sizes)
        pairs = enumerate(zip(collective.source.axes, collective.target.axes, strict=True))
        axes = [axis for axis, (before, after) in pairs if before != after]
        axes += [axis for axis, size in enumerate(shape) if size >= count]
        chunks = cut(layout, tensor.extents, axes[0], count) if axes else None
        return (tensor, chunks) if chunks else None


def overlap(
    fusion: Fusion, plan_options: PlanOptions, sizes: Sizes, guards: list[Requirement]
) -> Fusion:
    """Takes a decomposed Fusion. Adds guards for the sizes at which the choice is a good one."""
    wanted, cluster = plan_options.overlap, plan_options.cluster
    has_no_link = cluster.devices <= (1 if cluster.is_gpu else cluster.devices_per_host)
    if wanted == 1 or (wanted == AUTO and has_no_link):
        return fusion
    pairs = list(_pairs(fusion))
    count = wanted if isinstance(wanted, int) else 2
    if wanted == AUTO:
        for work in dict.fromkeys(pair.work for pair in pairs if not isinstance(pair.work, int)):
            now = evaluate(work, sizes)
            guards += [Requirement(now // _GUARD_FACTOR, work, False)]
            guards += [Requirement(work, now * _GUARD_FACTOR, False)]
        count = max(_COUNTS, key=lambda n: sum(pair.saving(n, cluster, sizes) for pair in pairs))
        pairs = [pair for pair in pairs if pair.saving(count, cluster, sizes)]
    chosen = {expr for pair in pairs for expr in (pair.collective.expr, *pair.products)}

    def may_pass(expr: Expr) -> bool:
        return expr in chosen or not (expr.op.kind is ops.OpKind.LIBRARY or is_resharding(expr))

    seeds = dict(filter(None, (pair.seed(count, sizes) for pair in pairs)))
    stream = follow(fusion, seeds, may_pass)
    stream = as_ring(fusion, stream, may_pass) if wanted == RING else stream
    return loop_over_chunks(fusion, stream)


def _pairs(fusion: Fusion) -> Iterator[_Pair]:
    live = set(exprs := fusion.exprs())
    for expr in filter(is_resharding, exprs):
        layout = layout_of(operands(expr)[0])
        collective = Communication.of(expr, layout.mesh.ranks[0])
        if collective.kind is Kind.all_gather:
            products = _reading(results(expr)[0], live)
        elif collective.kind in (Kind.all_reduce, Kind.reduce_scatter):
            products = _making(operands(expr)[0])
        else:
            continue
        if products:
            yield _Pair(collective, products)


def _reading(tensor: TensorView, live: set[Expr]) -> list[Expr]:
    """The products whose rows these are."""
    found, pending = [], [tensor]
    for value in pending:
        for use in filter(live.__contains__, value.consumers):
            if use.op.passes_values_on and not is_resharding(use):
                pending += results(use)
            elif use.op.attrs is ProductAttrs and use.inputs[0] is value:
                found.append(use)
    return found


def _making(tensor: TensorView) -> list[Expr]:
    found, pending = [], [tensor]
    for value in pending:
        if (expr := value.producer) is not None and expr.op.attrs is ProductAttrs:
            found.append(expr)
        elif expr is not None and expr.op.is_linear and not is_resharding(expr):
            pending += (x for x in operands(expr) if x not in pending)
    return found
