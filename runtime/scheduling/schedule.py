"""Cuts a mesh-free Fusion into kernels, library calls and views."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from shardfuse.codegen.lowering.indexing import Placement, Placements
from shardfuse.codegen.lowering.lower import stored_tensors
from shardfuse.ir import ops
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results, tensors
from shardfuse.ir.graph.values import Expr
from shardfuse.runtime.scheduling.failures import can_fail
from shardfuse.runtime.scheduling.lowered import Lowered, Lowerer, form_of_expr, wiring
from shardfuse.runtime.scheduling.prepare import prepare
from shardfuse.runtime.scheduling.steps import Alloc, Launch, LibraryCall, View
from shardfuse.segmenter import SegmentCandidateFinder, SegmentCandidateFinderOptions
from shardfuse.segmenter.options import Refusal
from shardfuse.segmenter.search import Log

LIBRARY, NOTHING_TO_RUN = "expr_eval", "no_op"
# The steps, and where they leave each output.
Schedule = tuple[list[Alloc | Launch | LibraryCall], list[View]]


class Schedulers:
    """The segmenter's can-merge test. Inputs that `inputs` does not name are row-major."""

    def __init__(self, inputs: Mapping[str, Placement], lowered: Lowered | None = None) -> None:
        self.placements = Placements(inputs)
        self._lowerer = Lowerer(self.placements, lowered or Lowered())

    def __call__(self, exprs: Sequence[Expr], outputs: Sequence[TensorView]) -> str | Refusal:
        if any(expr.op.kind is ops.OpKind.LIBRARY for expr in exprs):
            return LIBRARY if len(exprs) == 1 else Refusal("a library call stays alone")
        if any(expr.op is ops.ASSIGN for expr in exprs) and any(map(can_fail, exprs)):
            return Refusal("an input is updated only once the ops that may fail have not")
        stored = self._stored(exprs, outputs)
        return self._lowerer.scheduler(exprs, stored) if stored else NOTHING_TO_RUN

    def launches(self, exprs: Sequence[Expr], outputs: Sequence[TensorView]) -> list[Launch]:
        """One, unless there is nothing to run."""
        stored = self._stored(exprs, outputs)
        return [self._lowerer.launch(exprs, stored)] if stored else []

    def _stored(self, exprs: Sequence[Expr], outputs: Sequence[TensorView]) -> list[TensorView]:
        return [t for t in stored_tensors(exprs, outputs, self.placements) if 0 not in t.extents]


def schedule(
    fusion: Fusion,
    inputs: Mapping[str, Placement],
    options: SegmentCandidateFinderOptions,
    log: Log | None,
    lowered: Lowered | None = None,
) -> Schedule:
    """A Fusion that is like an earlier one of `lowered` takes its steps, with its own tensors."""
    lowered, exprs = lowered or Lowered(), [x for x in fusion.exprs() if not x.is_scalar]
    given = [(x, inputs.get(x.name) or Placement.dense(x)) for x in tensors(fusion.inputs())]
    uses = [x for tensor, at in given for x in (tensor, at.buffer)]
    links, own = wiring([*uses, *(x for expr in exprs for x in involved(expr)), *fusion.outputs()])
    placed = ((at.strides, at.offset, at.buffer.data_type, at.buffer.extents) for _, at in given)
    key = links, *placed, *(lowered.number(form_of_expr(expr)) for expr in exprs)
    if key not in lowered.schedules or log is not None:
        lowered.schedules[key] = _schedule(fusion, inputs, options, log, lowered), own
        return cast(Schedule, lowered.schedules[key][0])
    (steps, outputs), first = lowered.schedules[key]
    counterparts = dict(zip(first, own, strict=True))
    names = {theirs.name: ours.name for theirs, ours in counterparts.items()}

    def renamed(tensor: TensorView) -> TensorView:
        """A rewrite may have copied the first one's tensors, or added some."""
        if tensor not in counterparts:
            made = fusion.new_tensor(tensor.data_type, tensor.extents, names.get(tensor.name))
            counterparts[tensor], names[tensor.name] = made, made.name
        return counterparts[tensor]

    return [step.renamed(renamed) for step in steps], [view.renamed(renamed) for view in outputs]


def _schedule(
    fusion: Fusion,
    inputs: Mapping[str, Placement],
    options: SegmentCandidateFinderOptions,
    log: Log | None,
    lowered: Lowered,
) -> Schedule:
    schedulers = Schedulers(inputs, lowered)
    placements = schedulers.placements

    def views(tensors: Sequence[TensorView]) -> list[View]:
        return [View(tensor, placements[tensor]) for tensor in tensors]

    options = replace(options, only_segment_resharding_exprs=False)  # that cut has been made
    segmented = SegmentCandidateFinder.segment(
        prepare(fusion), None, options, can_merge=schedulers, log=log
    )
    segmented.validate()
    steps: list[Alloc | Launch | LibraryCall] = []
    for group in segmented.groups:
        if group.scheduler == LIBRARY:
            (expr,) = group.exprs
            wanted = results(expr)[: results(expr).index(group.outputs[-1]) + 1]
            steps.append(LibraryCall(expr, tuple(views(operands(expr))), tuple(views(wanted))))
            continue
        for tensor in stored_tensors(group.exprs, group.outputs, placements):
            assert tensor.producer is not None
            if tensor.producer.op in ops.SCATTERS and 0 not in tensor.extents:
                steps.append(Alloc(tensor, reuse=operands(tensor.producer)[2]))
            elif tensor.producer.op is ops.ORDERED_COPY:
                steps.append(Alloc(tensor, strides=placements[tensor].strides))
            elif tensor.producer.op is not ops.ASSIGN:
                steps.append(Alloc(tensor))
        steps += schedulers.launches(group.exprs, group.outputs)
    return steps, views(segmented.fusion.outputs())
