"""Cuts a mesh-free Fusion into kernels, library calls and views."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardfuse.codegen.lowering.indexing import Placement, Placements
from shardfuse.codegen.lowering.lower import stored_tensors
from shardfuse.ir import ops
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.runtime.scheduling.failures import can_fail
from shardfuse.runtime.scheduling.lowered import Lowered, Lowerer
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
