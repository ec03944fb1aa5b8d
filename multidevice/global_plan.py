"""The part of a plan that every rank shares: layouts, collectives and their order."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Concatenate, ParamSpec

from shardfuse.dump import NO_DUMPS, Dumper
from shardfuse.errors import ShardingError, VerificationError
from shardfuse.ir.extent import Requirement, Sizes
from shardfuse.ir.formats.printer import print_fusion, print_math
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.loops import Loop
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.ops import COUNT_ROWS
from shardfuse.ir.transforms.concretize import concretize
from shardfuse.ir.transforms.repeats import Repeat, unfold, written_out
from shardfuse.multidevice.decomposition.across_shards import summarize_shards
from shardfuse.multidevice.decomposition.attention_dropout import pin_dropout
from shardfuse.multidevice.decomposition.decompose import decompose
from shardfuse.multidevice.decomposition.equal_exprs import share_equal_exprs
from shardfuse.multidevice.decomposition.experts import (
    count_rows,
    number_groupings,
    with_plain_outputs,
)
from shardfuse.multidevice.decomposition.grouped_heads import share_key_heads
from shardfuse.multidevice.decomposition.rfactored_products import widen_rfactored_products
from shardfuse.multidevice.decomposition.routing import propagate_with_routing
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.multidevice.propagation.propagate import propagate, propagated_layouts
from shardfuse.multidevice.scheduling.buckets import bucket_all_reduces
from shardfuse.multidevice.scheduling.half_gathers import gather_as_halves
from shardfuse.multidevice.scheduling.overlap import loop_over_streams, overlap, stream_marks
from shardfuse.multidevice.scheduling.phases import in_their_order, layer_cuts, phases, updates_last
from shardfuse.multidevice.scheduling.prefetch import prefetch
from shardfuse.multidevice.scheduling.streams import indices_in
from shardfuse.multidevice.verify import (
    mixed_exprs,
    verify_decomposed,
    verify_ir,
    verify_propagated,
    verify_segments,
)
from shardfuse.segmenter import (
    SegmentCandidateFinder,
    SegmentCandidateFinderOptions,
    SegmentedFusion,
)
from shardfuse.segmenter.groups import COMMUNICATION

P = ParamSpec("P")


@dataclass(frozen=True, eq=False)
class GlobalPlan:
    segmented: SegmentedFusion
    guards: tuple[Requirement, ...]

    @staticmethod
    def make(
        fusion: Fusion,
        sizes: Sizes,
        options: PlanOptions,
        dump: Dumper = NO_DUMPS,
        verify: bool = False,
        repeats: Sequence[Repeat] = (),
    ) -> GlobalPlan:
        """With `repeats`, the Fusion is folded, and stays so until its collectives are chosen."""
        concrete, guards = concretize(fusion, sizes)
        dump("fusion_ir_concretized", partial(print_fusion, concrete))
        concrete.freeze()
        passes = _Passes(concrete, dump, verify)
        passes.run(verify_ir, widen_rfactored_products)
        passes.run(verify_ir, number_groupings)
        passes.run(verify_propagated, propagate_with_routing, sizes, guards)
        passes.run(verify_propagated, with_plain_outputs)
        propagated = passes.fusion
        dump("transform_propagator", partial(propagated_layouts, concrete, propagated))
        dump("fusion_ir", partial(print_fusion, propagated))
        dump("fusion_ir_math", partial(print_math, propagated))

        passes.run(verify_propagated, share_equal_exprs)
        passes.run(verify_propagated, summarize_shards, sizes, guards)
        passes.run(verify_propagated, pin_dropout)
        passes.run(verify_propagated, share_key_heads)
        passes.run(verify_decomposed, decompose, sizes, options, guards)

        cuts: list[set[str]] = []
        if repeats:
            if (unfolded := unfold(passes.fusion, repeats)) is None:
                return GlobalPlan.make(written_out(fusion, repeats), sizes, options, dump, verify)
            passes.take(verify_decomposed, "unfold", unfolded.fusion)
            cuts = list(map(layer_cuts, unfolded.periods))
        if marks := stream_marks(concrete, sizes):
            passes.run(verify_decomposed, loop_over_streams, marks, options)
        # The first step of a loop has the largest chunk.
        sizes = {**sizes, **dict.fromkeys(indices_in(passes.fusion), 0)}
        # A pass adds guards for the sizes at which its choice pays, and names in `placed` the
        # tensors that must be made where it has put them.
        placed = set[str]().union(*cuts)
        passes.run(verify_decomposed, overlap, options, sizes, guards)
        passes.run(verify_decomposed, gather_as_halves, sizes, guards, placed)
        passes.run(verify_decomposed, bucket_all_reduces, sizes, options.cluster)
        passes.run(verify_decomposed, prefetch, placed)
        passes.run(verify_decomposed, count_rows)
        passes.run(verify_decomposed, updates_last)
        dump("fusion_ir_preseg", partial(print_fusion, passes.fusion))

        first_cut = SegmentCandidateFinderOptions(only_segment_resharding_exprs=True)
        with dump.lines("segmenter_logging") as log:
            segmented = SegmentCandidateFinder.segment(
                passes.fusion,
                options=first_cut,
                log=log,
                phases=phases(passes.fusion, placed),
                ordered=in_their_order(passes.fusion, cuts),
            )
        verify_segments(segmented)  # always, as a collective that is missed gives a wrong result
        concrete.take_apart()
        return GlobalPlan(segmented, tuple(dict.fromkeys(guards)))

    @staticmethod
    def following(given: SegmentedFusion) -> GlobalPlan:
        """With groups that were chosen before. The Fusion's requirements stand in for guards."""
        fusion = given.fusion
        if all(tensor.mesh is None for tensor in fusion.tensors()):
            fusion = propagate(fusion)
        elif not all(tensor.mesh for tensor in fusion.tensors()) or mixed_exprs(fusion):
            raise ShardingError("this segmentation's shardings are not worked out; use fd.segment")
        became = {old: [new] for old, new in zip(given.fusion.exprs(), fusion.exprs(), strict=True)}
        parts, names = [g.part.mapped(became) for g in given.groups], iter(given.groups)
        segmented = SegmentedFusion(fusion, parts, lambda *_: next(names).scheduler, given.origin)
        try:
            verify_segments(segmented)
        except VerificationError as error:
            remedy = "segment it with only_segment_resharding_exprs=True"
            raise ShardingError(f"{error}; {remedy}") from None
        return GlobalPlan(segmented, ())

    def serves(self, sizes: Sizes) -> bool:
        return all(guard.holds(sizes) for guard in self.guards)

    @cached_property
    def returned(self) -> list[TensorView]:
        return self.segmented.fusion.returned()

    @cached_property
    def meshes(self) -> list[DeviceMesh]:
        return list(dict.fromkeys(x.mesh for x in self.segmented.fusion.tensors() if x.mesh))

    @cached_property
    def loops(self) -> list[Loop]:
        scopes = (group.exprs[0].scope for group in self.segmented.groups)
        return list(dict.fromkeys(task.loop for scope in scopes for task in scope))

    @cached_property
    def countings(self) -> list[Expr]:
        return [expr for expr in self.segmented.fusion.exprs() if expr.op is COUNT_ROWS]

    @cached_property
    def fingerprint(self) -> str:
        """Equal on two ranks if their collectives match, and the layouts of inputs and results."""
        ends = tensors([*self.segmented.fusion.inputs(), *self.returned])
        shared = [
            (expr.op, tensor.data_type, tensor.extents, layout_of(tensor))
            for group in self.segmented.groups
            if group.scheduler == COMMUNICATION
            for expr in group.exprs
            for tensor in (*group.inputs, *group.outputs)
        ]
        orders = [loop.order for loop in self.loops]
        return hashlib.sha256(repr([shared, *orders, *map(layout_of, ends)]).encode()).hexdigest()


class _Passes:
    """Runs passes in turn. Each returns a new Fusion, or the same one if it has nothing to do."""

    def __init__(self, fusion: Fusion, dump: Dumper, verify: bool) -> None:
        self.fusion = self._original = fusion
        self._dump, self._verify = dump, verify

    def run(
        self,
        verifier: Callable[[Fusion, Fusion], None],
        step: Callable[Concatenate[Fusion, P], Fusion],
        *arguments: P.args,
        **named: P.kwargs,
    ) -> None:
        if (result := step(self.fusion, *arguments, **named)) is not self.fusion:
            self.take(verifier, step.__name__, result)

    def take(self, verifier: Callable[[Fusion, Fusion], None], name: str, result: Fusion) -> None:
        if self.fusion is not self._original:
            self.fusion.take_apart()
        self.fusion = result
        self._dump("pre_segmenter_logging", lambda: f"After {name}:\n{print_math(result)}")
        try:
            if self._verify:
                verifier(result, self._original)
        except VerificationError as error:
            raise VerificationError(f"after {name}: {error}") from None
