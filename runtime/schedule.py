"""Cuts a mesh-free Fusion into kernels, library calls and views."""

from collections.abc import Sequence

from shardfuse.codegen.indexing import Placements
from shardfuse.codegen.lower import lower, stored_tensors
from shardfuse.codegen.nest import LoopNest
from shardfuse.errors import DefinitionError
from shardfuse.ir.fusion import Fusion
from shardfuse.ir.ops import OpKind
from shardfuse.ir.tensor_view import TensorView, operands, results
from shardfuse.ir.values import Expr
from shardfuse.runtime.kernel import Kernel
from shardfuse.runtime.steps import Alloc, Call, Launch, View
from shardfuse.segmenter import SegmentCandidateFinder, SegmentedFusion

LIBRARY, NOTHING_TO_RUN = "expr_eval", "no_op"


def schedule(
    fusion: Fusion, placements: Placements
) -> tuple[SegmentedFusion, list[Alloc | Launch | Call]]:
    nests: dict[tuple[Expr, ...], LoopNest | None] = {}

    def scheduler_for(exprs: Sequence[Expr], outputs: Sequence[TensorView]) -> str | None:
        if any(expr.op.kind is OpKind.LIBRARY for expr in exprs):
            return LIBRARY if len(exprs) == 1 else None
        stored = [t for t in stored_tensors(exprs, outputs, placements) if 0 not in t.extents]
        if not stored:
            return NOTHING_TO_RUN
        if (key := tuple(exprs)) not in nests:
            nests[key] = lower(exprs, stored, placements)
        if (nest := nests[key]) is None and len(exprs) == 1:
            raise DefinitionError(
                f"{exprs[0].op} at {exprs[0].source} is too large for one kernel; "
                "give it fewer operands, or a shorter chain of scalar ops"
            )
        return None if nest is None else nest.scheduler

    def views(tensors: Sequence[TensorView]) -> tuple[View, ...]:
        return tuple(View(tensor, placements[tensor]) for tensor in tensors)

    segmented = SegmentCandidateFinder.segment(fusion, can_merge=scheduler_for)
    steps: list[Alloc | Launch | Call] = []
    for group in segmented.groups:
        if group.scheduler == LIBRARY:
            (expr,) = group.exprs
            wanted = results(expr)[: results(expr).index(group.outputs[-1]) + 1]
            steps.append(Call(expr, views(operands(expr)), views(wanted)))
            continue
        steps += map(Alloc, stored_tensors(group.exprs, group.outputs, placements))
        if nest := nests.get(group.exprs):
            steps.append(Launch(Kernel(nest, group.exprs)))
    return segmented, steps
