"""The part of a plan that every rank shares: layouts, collectives and their order."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property, partial

from shardfuse.dump import NO_DUMPS, Dumper
from shardfuse.errors import ShardingError
from shardfuse.ir.assignment import is_resharding, joins_parts
from shardfuse.ir.extent import Sizes
from shardfuse.ir.formats.printer import print_fusion, print_math
from shardfuse.ir.graph.fusion import Fusion, Requirement
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops import COUNT_ROWS, ROUTED, SET
from shardfuse.ir.transforms.concretize import concretize
from shardfuse.multidevice.decomposition.across_shards import summarize_shards
from shardfuse.multidevice.decomposition.attention_dropout import pin_dropout
from shardfuse.multidevice.decomposition.decompose import decompose
from shardfuse.multidevice.decomposition.experts import (
    count_rows,
    number_groupings,
    with_plain_outputs,
)
from shardfuse.multidevice.decomposition.grouped_heads import share_key_heads
from shardfuse.multidevice.decomposition.rfactored_products import widen_rfactored_products
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.multidevice.propagation.propagate import propagate, propagated_layouts
from shardfuse.multidevice.propagation.stages import propagate_over_stages
from shardfuse.multidevice.scheduling.buckets import bucket_all_reduces
from shardfuse.multidevice.scheduling.half_gathers import gather_as_halves
from shardfuse.multidevice.scheduling.one_f_one_b import order_microbatches
from shardfuse.multidevice.scheduling.overlap import overlap, stream_marks, unroll_marks
from shardfuse.multidevice.scheduling.phases import phases
from shardfuse.multidevice.scheduling.prefetch import prefetch
from shardfuse.segmenter import (
    SegmentCandidateFinder,
    SegmentCandidateFinderOptions,
    SegmentedFusion,
)
from shardfuse.segmenter.groups import COMMUNICATION


@dataclass(frozen=True, eq=False)
class GlobalPlan:
    propagated: Fusion
    segmented: SegmentedFusion
    guards: tuple[Requirement, ...]

    @staticmethod
    def make(
        fusion: Fusion, sizes: Sizes, plan_options: PlanOptions, dump: Dumper = NO_DUMPS
    ) -> GlobalPlan:
        def after(name: str, result: Fusion) -> Fusion:
            dump("pre_segmenter_logging", lambda: f"After {name}:\n{print_math(result)}")
            return result

        concrete, guards = concretize(fusion, sizes)
        dump("fusion_ir_concretized", partial(print_fusion, concrete))
        propagated = propagate_over_stages(number_groupings(widen_rfactored_products(concrete)))
        propagated = after("propagate", with_plain_outputs(propagated))
        dump("transform_propagator", partial(propagated_layouts, concrete, propagated))
        dump("fusion_ir", partial(print_fusion, propagated))
        dump("fusion_ir_math", partial(print_math, propagated))
        summarized = after("summarize_shards", summarize_shards(propagated, sizes))
        summarized = share_key_heads(pin_dropout(summarized))
        decomposed = after("decompose", decompose(summarized, sizes, plan_options.partial_dtype))
        if marks := stream_marks(concrete, sizes):
            unrolled = unroll_marks(decomposed, marks)
            decomposed = after(
                "unroll_streams", order_microbatches(unrolled, plan_options.microbatches > 1)
            )
        overlapped, overlap_guards = overlap(decomposed, plan_options, sizes)
        decomposed = decomposed if overlapped is decomposed else after("overlap", overlapped)
        decomposed, halves, half_guards = gather_as_halves(decomposed, sizes)
        decomposed = after("bucket_all_reduces", bucket_all_reduces(decomposed, sizes))
        decomposed, prefetched = prefetch(decomposed)
        decomposed = count_rows(decomposed)
        dump("fusion_ir_preseg", partial(print_fusion, decomposed))
        assert not (mixed := _mixed_exprs(decomposed)), f"{mixed} need data from other ranks"
        options = SegmentCandidateFinderOptions(only_segment_resharding_exprs=True)
        with dump.lines("segmenter_logging") as log:
            segmented = SegmentCandidateFinder.segment(
                decomposed, options=options, log=log, phases=phases(decomposed, prefetched | halves)
            )
        return GlobalPlan(propagated, segmented, (*guards, *overlap_guards, *half_guards))

    @staticmethod
    def following(given: SegmentedFusion) -> GlobalPlan:
        """With groups that were chosen before. The Fusion's requirements stand in for guards."""
        fusion = given.fusion
        if all(tensor.mesh is None for tensor in fusion.tensors()):
            fusion = propagate(fusion)
        elif not all(tensor.mesh for tensor in fusion.tensors()) or _mixed_exprs(fusion):
            raise ShardingError("this segmentation's shardings are not worked out; use fd.segment")
        became = {old: [new] for old, new in zip(given.fusion.exprs(), fusion.exprs(), strict=True)}
        parts, names = [g.part.mapped(became) for g in given.groups], iter(given.groups)
        segmented = SegmentedFusion(fusion, parts, lambda *_: next(names).scheduler, given.origin)
        return GlobalPlan(fusion, segmented, ())

    def serves(self, sizes: Sizes) -> bool:
        return all(guard.holds(sizes) for guard in self.guards)

    @cached_property
    def countings(self) -> list[Expr]:
        return [expr for expr in self.segmented.fusion.exprs() if expr.op is COUNT_ROWS]

    @cached_property
    def fingerprint(self) -> str:
        """Equal on two ranks if their collectives match. Constants may differ between ranks."""
        shared = [
            (expr.op, tensor.data_type, tensor.extents, layout_of(tensor))
            for group in self.segmented.groups
            if group.scheduler == COMMUNICATION
            for expr in group.exprs
            for tensor in (*group.inputs, *group.outputs)
        ]
        return hashlib.sha256(repr(shared).encode()).hexdigest()


def _mixed_exprs(fusion: Fusion) -> list[Expr]:
    """Those that both compute and communicate. Decomposition leaves none."""
    resharding = filter(is_resharding, fusion.exprs())
    return [e for e in resharding if e.op not in (SET, *ROUTED.values()) and not joins_parts(e)]
