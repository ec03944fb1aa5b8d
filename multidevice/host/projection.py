"""Projects the global order of groups onto one rank."""

from collections.abc import Sequence
from functools import partial

from shardfuse.codegen.lowering.indexing import Placement
from shardfuse.dump import NO_DUMPS, Dumper
from shardfuse.ir.extent import Shape, substitute
from shardfuse.ir.formats.printer import print_math
from shardfuse.ir.graph.tensor_view import TensorView, operands, tensors
from shardfuse.ir.ops import ASSIGN, COUNT_ROWS
from shardfuse.multidevice.host.host_ir import (
    CountRows,
    Deliver,
    Fetch,
    Handoff,
    HostProgram,
    Post,
    Release,
    Verdict,
)
from shardfuse.multidevice.host.in_flight import Work, with_waits_and_frees
from shardfuse.multidevice.host.localize import Localizer
from shardfuse.multidevice.host.verify import verify_local, verify_program
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.multidevice.resharding.communication import Communication
from shardfuse.runtime.scheduling.failures import can_fail, raises_on_host
from shardfuse.runtime.scheduling.lowered import Lowered
from shardfuse.runtime.scheduling.schedule import schedule
from shardfuse.runtime.scheduling.steps import Launch, View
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
    whole = segmented.fusion
    localizer, lowered = Localizer(whole, rank), Lowered()
    inputs = [localizer.shard(v) if isinstance(v, TensorView) else v for v in whole.inputs()]
    # By name, the shards that this rank has so far.
    views: dict[str, View] = {}
    for tensor, shard, given in zip(tensors(whole.inputs()), tensors(inputs), strides, strict=True):
        if localizer.holds(tensor):
            views[shard.name] = View(shard, _placement(shard, given))
    steps: list[Work] = []
    before_updates, at_end = _verdicts(segmented)
    for group in segmented.groups:
        if not any(map(localizer.holds, (*group.inputs, *group.outputs))):
            steps += before_updates.get(group, ())
            continue
        if (expr := group.exprs[0]).op is COUNT_ROWS:
            steps.append(CountRows(expr, views[expr.inputs[0].name]))
            continue
        if group.scheduler != COMMUNICATION:
            local = localizer.localize(group)
            dump("fusion_ir_presched", partial(print_math, local))
            if verify:
                verify_local(local)
            placements = {x.name: views[x.name].placement for x in tensors(local.inputs())}
            local_steps, results = schedule(local, placements, options, log, lowered)
            views |= {view.tensor.name: view for view in results}
            place = next((n for n, s in enumerate(local_steps) if _updates(s)), len(local_steps))
            steps += [*local_steps[:place], *before_updates.get(group, ()), *local_steps[place:]]
            continue
        communication = Communication.of(expr, rank)
        if rank in communication.team:
            (source, *others), (result,) = operands(expr), group.outputs
            target = localizer.shard(result) if localizer.holds(result) else None
            read = tuple(views[tensor.name] for tensor in others)
            steps.append(Post(communication, views.get(source.name), target, read))
            if target is not None:
                views[target.name] = View(target, Placement.dense(target))
    outputs: list[View | TensorView | None]
    outputs = [views.get(tensor.name) or localizer.shard(tensor) for tensor in whole.returned()]
    asked = plan_options.handoffs
    fetches = [Fetch(tag, *tensors([inputs[place]])) for place, tag in asked.fetched]
    deliveries = []
    for place, tag in asked.delivered:
        output, outputs[place] = outputs[place], None
        deliveries.append(Deliver(tag, output if isinstance(output, View) else None))
    kept = {*tensors(inputs)} - {fetch.buffer for fetch in fetches}
    kept.update(output.buffer for output in outputs if isinstance(output, View))
    updated = (expr.inputs[1].name for expr in whole.exprs() if expr.op is ASSIGN)
    releases = map(Release, tensors(inputs[place] for place in plan_options.donated))
    handoffs: list[Handoff] = [*fetches, *deliveries, *releases]
    ordered = with_waits_and_frees(steps, kept, handoffs, plan_options.is_errand)
    program = HostProgram(
        tuple(inputs), (*ordered, *at_end), tuple(outputs), tuple(updated), bool(asked)
    )
    if verify:
        verify_program(program, segmented)
    return program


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


def _updates(step: Work) -> bool:
    return isinstance(step, Launch) and any(expr.op is ASSIGN for expr in step.kernel.exprs)


def _placement(shard: TensorView, strides: Shape | None) -> Placement:
    if strides is None:
        return Placement.dense(shard)
    sizes = {f"size{axis}": size for axis, size in enumerate(shard.extents)}
    return Placement(shard, tuple(substitute(stride, sizes) for stride in strides))
