"""The segmenter's passes, in order."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from shardfuse.errors import DefinitionError
from shardfuse.ir import ops
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Expr
from shardfuse.segmenter import merging
from shardfuse.segmenter.groups import COMPUTE, Part
from shardfuse.segmenter.options import CanMerge, Refusal, SegmentCandidateFinderOptions
from shardfuse.segmenter.recompute import recompute
from shardfuse.segmenter.rewrites import narrow_edges, translate_welfords
from shardfuse.segmenter.search import Log, Search
from shardfuse.segmenter.segmented_fusion import NameScheduler, SegmentedFusion


class SegmentCandidateFinder:
    @staticmethod
    def segment(
        fusion: Fusion,
        inputs: Sequence[object] | None = None,
        options: SegmentCandidateFinderOptions | None = None,
        *,
        can_merge: CanMerge | None = None,
        log: Log | None = None,
        phases: Mapping[Expr, int] | None = None,
        ordered: Collection[Expr] = (),
    ) -> SegmentedFusion:
        """`only_segment_resharding_exprs` cuts around reshardings and asks no scheduler. Else the
        cut is into what `can_merge` accepts, or with none, by any merge that makes no cycle.

        No merge crosses `phases`. Within one, neighbours that are `ordered` start as one group.

        Groups are chosen from symbolic sizes and hold for all inputs, so `inputs` may be None. The
        result's Fusion may be a rewritten copy of `fusion`.
        """
        options = options or SegmentCandidateFinderOptions()
        test = None if options.only_segment_resharding_exprs else can_merge
        searched = fusion if test is None else narrow_edges(fusion)
        search = Search(searched, options, test, log, phases or {}, ordered)
        _merge(search)
        parts = [Part(tuple(exprs)) for exprs in search.graph.sorted_groups()]
        if test is None:
            return SegmentedFusion(fusion, parts, search.role_of, origin=fusion)
        parts = recompute(search, parts)
        segmented = SegmentedFusion(search.fusion, parts, _scheduler_of(test), origin=fusion)
        if options.run_translate_welford:
            return _with_persistent_welfords_translated(segmented, test, log)
        return segmented


def _merge(search: Search) -> None:
    options = search.options
    # A rule that is off must hold even where a scheduler could take everything.
    if search.can_merge is not None and not options.rules_off and merging.merge_whole(search):
        return
    merging.keep_casts_close(search)
    if options.run_combine_reductions:
        merging.combine_reductions(search)
        merging.complete_normalizations(search)
    if options.run_herrmann_merge:
        merging.merge_by_levels(search)
    has_merged = True
    while has_merged:
        has_merged = options.run_final_merge and merging.merge_along_edges(search)
        has_merged = has_merged or merging.merge_siblings(search)


def _scheduler_of(test: CanMerge) -> NameScheduler:
    def name(exprs: Sequence[Expr], outputs: Sequence[TensorView]) -> str:
        if not (verdict := test(exprs, outputs)):
            reason = f": {verdict.reason}" if isinstance(verdict, Refusal) else ""
            raise DefinitionError(
                f"no scheduler takes {exprs[-1].op} at {exprs[-1].source}{reason}; split it up"
            )
        return verdict if isinstance(verdict, str) else COMPUTE

    return name


def _with_persistent_welfords_translated(
    segmented: SegmentedFusion, test: CanMerge, log: Log | None
) -> SegmentedFusion:
    """A normalization goes over its row again, so that is where the row is kept."""
    persistent = [
        group
        for group in segmented.groups
        if group.scheduler == "normalization" and any(e.op is ops.WELFORD for e in group.exprs)
    ]
    while persistent:
        chosen = {e for group in persistent for e in group.exprs if e.op is ops.WELFORD}
        fusion, became = translate_welfords(segmented.fusion, chosen)
        live = {expr for expr in fusion.exprs() if not expr.is_scalar}
        kept = {old: [e for e in new if e in live] for old, new in became.items()}
        parts = [group.part.mapped(kept) for group in segmented.groups]
        trial = SegmentedFusion(
            fusion, parts, lambda *group: str(test(*group) or ""), segmented.origin
        )
        if all(group.scheduler for group in trial.groups):
            if log is not None:
                log(f"translated {len(chosen)} welford(s) into two passes")
            return SegmentedFusion(fusion, parts, _scheduler_of(test), segmented.origin)
        persistent = [group for group in persistent if trial.groups[group.id].scheduler]
    return segmented
