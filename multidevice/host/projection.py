"""Projects the global order of groups onto one rank."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from shardfuse.codegen.lowering.indexing import Placement
from shardfuse.dump import NO_DUMPS, Dumper
from shardfuse.ir.extent import Shape, substitute
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.loops import Loop, loop_at
from shardfuse.ir.graph.tensor_view import TensorView, operands, results, tensors
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops import (
    ASSIGN,
    CARRY,
    COPY_CHUNKS,
    COUNT_ROWS,
    DELIVER_STEP,
    JOIN_STEP,
    NEXT,
    OF_LOOPS,
)
from shardfuse.multidevice.handoffs import Tag
from shardfuse.multidevice.host.compute import Computations
from shardfuse.multidevice.host.handing import (
    only_in_microbatches,
    with_fetches_in_tasks,
    with_handoffs,
)
from shardfuse.multidevice.host.host_ir import (
    Carry,
    CountRows,
    Deliver,
    Fetch,
    For,
    HostProgram,
    Post,
    Release,
    Step,
    Take,
    Verdict,
)
from shardfuse.multidevice.host.in_flight import with_waits
from shardfuse.multidevice.host.join import Join
from shardfuse.multidevice.host.lifetimes import with_frees
from shardfuse.multidevice.host.localize import Localizer
from shardfuse.multidevice.host.verify import verify_program
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.multidevice.resharding.communication import Communication
from shardfuse.runtime.scheduling.failures import can_fail, raises_on_host
from shardfuse.runtime.scheduling.schedule import Schedule
from shardfuse.runtime.scheduling.steps import Alloc, Launch, LibraryCall, View
from shardfuse.segmenter import SegmentCandidateFinderOptions, SegmentedFusion, SegmentedGroup
from shardfuse.segmenter.groups import COMMUNICATION
from shardfuse.segmenter.search import Log


def project(
    segmented: SegmentedFusion,
    rank: int,
    strides: Sequence[Shape | None],
    plan_options: PlanOptions,
    options: SegmentCandidateFinderOptions,
    log: Log | None,
    dump: Dumper = NO_DUMPS,
    verify: bool = False,
) -> HostProgram:
    """`strides` has an entry for each tensor input: None where it is row-major."""
    whole, asked = segmented.fusion, plan_options.handoffs
    returned = whole.returned()
    tags = {returned[place]: tag for place, tag in asked.delivered}
    projector = _Projector(whole, rank, tags, options, log, dump, verify)
    localizer, views = projector.localizer, projector.views
    inputs = [localizer.shard(v) if isinstance(v, TensorView) else v for v in whole.inputs()]
    for tensor, shard, given in zip(tensors(whole.inputs()), tensors(inputs), strides, strict=True):
        if localizer.holds(tensor):
            views[shard.name] = View(shard, _placement(shard, given))
    before_updates, at_end = _verdicts(segmented)
    steps = projector.block(segmented.groups, 0, before_updates)
    outputs: list[View | TensorView | None]
    outputs = [views.get(tensor.name) or localizer.shard(tensor) for tensor in returned]
    steps = with_waits(steps, plan_options.is_errand)
    fetches = [Fetch(tag, *tensors([inputs[place]])) for place, tag in asked.fetched]
    repeated = only_in_microbatches(steps, fetches)
    fetches = [fetch for fetch in fetches if fetch.buffer not in repeated]
    deliveries = []
    for place, tag in asked.delivered:
        output, outputs[place] = outputs[place], None
        if returned[place] in tags:
            deliveries.append(Deliver(tag, output if isinstance(output, View) else None))
    kept = {*tensors(inputs)} - {fetch.buffer for fetch in fetches}
    kept.update(output.buffer for output in outputs if isinstance(output, View))
    updated = (expr.inputs[1].name for expr in whole.exprs() if expr.op is ASSIGN)
    releases = map(Release, tensors(inputs[place] for place in plan_options.donated))
    steps = with_handoffs(steps, [*fetches, *deliveries, *releases])
    ordered = with_frees(with_fetches_in_tasks(steps, repeated), kept)
    program = HostProgram(
        tuple(inputs), (*ordered, *at_end), tuple(outputs), tuple(updated), bool(asked),
        plan_options.internal, plan_options.donated, projector.computations.sources,
    )  # fmt: skip
    if verify:
        verify_program(program, segmented)
    return program


Verdicts = Mapping[SegmentedGroup, Sequence[Verdict]]


class _Projector:
    """`tags` are those of the outputs that have yet to be delivered."""

    def __init__(
        self,
        whole: Fusion,
        rank: int,
        tags: dict[TensorView, Tag],
        options: SegmentCandidateFinderOptions,
        log: Log | None,
        dump: Dumper,
        verify: bool,
    ) -> None:
        self.localizer = Localizer(whole, rank)
        # By name, the shards that this rank has so far.
        self.views: dict[str, View] = {}
        self.computations = Computations(self.localizer, self.views, options, log, dump, verify)
        self._rank, self._tags = rank, tags

    def block(self, groups: Iterable[SegmentedGroup], depth: int, verdicts: Verdicts) -> list[Step]:
        """The steps of groups that lie in `depth` loops or more."""
        steps: list[Step] = []
        for loop, run in groupby(groups, lambda group: loop_at(group.exprs[0].scope, depth)):
            if loop is not None:
                steps += self._loop(loop, list(run), depth)
                continue
            for group in run:
                own = self._steps(group)
                place = next((n for n, step in enumerate(own) if _updates(step)), len(own))
                steps += [*own[:place], *verdicts.get(group, ()), *own[place:]]
        return steps

    def _loop(self, loop: Loop, groups: Sequence[SegmentedGroup], depth: int) -> list[Step]:
        """What outlasts the loop is there before it begins."""
        before: list[Step] = []
        for expr in (group.exprs[0] for group in groups):
            is_own = len(expr.scope) == depth + 1 and self.localizer.holds(expr.outputs[0])
            if is_own and expr.op is JOIN_STEP:
                before.append(Alloc(self._new_buffer(results(expr)[0])))
            elif is_own and expr.op is NEXT:
                carry = expr.inputs[0].producer
                assert carry is not None
                before += self._carried(self._new_buffer(results(expr)[0]), operands(carry)[0])
        by_task = groupby(groups, lambda group: group.exprs[0].scope[depth].number)
        tasks = ((n, tuple(self.block(own, depth + 1, {}))) for n, own in by_task)
        own = {number: steps for number, steps in tasks if steps}
        return [*before, For(loop, own)] if own else []

    def _steps(self, group: SegmentedGroup) -> Sequence[Step]:
        localizer, views, expr = self.localizer, self.views, group.exprs[0]
        if not any(map(localizer.holds, (*group.inputs, *group.outputs))):
            return []
        if expr.op is COUNT_ROWS:
            return [CountRows(expr, views[expr.inputs[0].name])]
        if expr.op in OF_LOOPS:
            return self._of_loop(expr) if localizer.holds(expr.outputs[0]) else []
        if group.scheduler != COMMUNICATION:
            return self._computing(self.computations.of_group(group))
        communication = Communication.of(expr, self._rank)
        if self._rank not in communication.team:
            return []
        (source, *others), (result,) = operands(expr), results(expr)
        target = self._new_buffer(result) if localizer.holds(result) else None
        read = tuple(views[tensor.name] for tensor in others)
        return [Post(communication, views.get(source.name), target, read)]

    def _of_loop(self, expr: Expr) -> Sequence[Step]:
        (result,), views = results(expr), self.views
        if expr.op is CARRY:
            (handing_on,) = (use for use in result.consumers if use.op is NEXT)
            return [Take(self._new_buffer(result), views[handing_on.outputs[0].name].buffer)]
        if expr.op is DELIVER_STEP:
            return [Deliver(self._tags.pop(result), views[expr.inputs[0].name])]
        if expr.op is NEXT:
            return self._carried(views[result.name].buffer, operands(expr)[1])
        copy = replace(expr, op=COPY_CHUNKS, attrs=Join(expr, self._rank).as_attrs())
        return [LibraryCall(copy, (views[result.name], views[expr.inputs[0].name]), ())]

    def _carried(self, buffer: TensorView, value: TensorView) -> list[Step]:
        view = self.views[value.name]
        if view.placement.is_row_major(view.tensor.extents):
            return [Carry(buffer, view)]
        copying = self.localizer.copying(value)
        steps = self._computing(self.computations.of_local(copying))
        return [*steps, Carry(buffer, self.views[copying.outputs()[0].name])]

    def _computing(self, schedule: Schedule) -> Sequence[Step]:
        steps, made = schedule
        self.views |= {view.tensor.name: view for view in made}
        return steps

    def _new_buffer(self, tensor: TensorView) -> TensorView:
        shard = self.localizer.shard(tensor)
        self.views[shard.name] = View(shard, Placement.dense(shard))
        return shard


def _verdicts(
    segmented: SegmentedFusion,
) -> tuple[dict[SegmentedGroup, list[Verdict]], list[Verdict]]:
    """The one before the first update of an input, by its group, and the one at the end.

    Each is left out if nothing may fail before it, and both are if there is no other rank.
    """
    groups, meshes = segmented.groups, {tensor.mesh for tensor in segmented.fusion.tensors()}
    if len({rank for mesh in meshes if mesh for rank in mesh.ranks}) < 2:
        return {}, []

    def after(earlier: Sequence[SegmentedGroup]) -> list[Verdict]:
        fallible = [expr for group in earlier for expr in group.exprs if can_fail(expr)]
        return [Verdict(any(map(raises_on_host, fallible)))] if fallible else []

    for place, group in enumerate(groups):
        if any(expr.op is ASSIGN for expr in group.exprs):
            return {group: after(groups[: place + 1])}, after(groups[place:])
    return {}, after(groups)


def _updates(step: Step) -> bool:
    return isinstance(step, Launch) and any(expr.op is ASSIGN for expr in step.kernel.exprs)


def _placement(shard: TensorView, strides: Shape | None) -> Placement:
    if strides is None:
        return Placement.dense(shard)
    sizes = {f"size{axis}": size for axis, size in enumerate(shard.extents)}
    return Placement(shard, tuple(substitute(stride, sizes) for stride in strides))
