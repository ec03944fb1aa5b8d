"""The part of a plan that every rank shares: layouts, collectives and their order."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.concretize import concretize
from shardfuse.ir.extent import Sizes
from shardfuse.ir.fusion import Fusion, Requirement
from shardfuse.ir.layout import layout_of
from shardfuse.ir.mesh import MESH_AXES
from shardfuse.ir.ops import SET, OpKind
from shardfuse.ir.tensor_view import operands
from shardfuse.multidevice.decompose import decompose
from shardfuse.multidevice.propagate import propagate
from shardfuse.segmenter import (
    SegmentCandidateFinder,
    SegmentCandidateFinderOptions,
    SegmentedFusion,
)


@dataclass(frozen=True, eq=False)
class GlobalPlan:
    propagated: Fusion
    segmented: SegmentedFusion
    guards: tuple[Requirement, ...]

    @staticmethod
    def make(fusion: Fusion, sizes: Sizes) -> GlobalPlan:
        concrete, guards = concretize(fusion, sizes)
        propagated = propagate(concrete)
        decomposed = decompose(propagated, sizes)
        verify_decomposed(decomposed)
        options = SegmentCandidateFinderOptions(only_segment_resharding_exprs=True)
        segmented = SegmentCandidateFinder.segment(decomposed, options=options)
        return GlobalPlan(propagated, segmented, tuple(guards))

    def serves(self, sizes: Sizes) -> bool:
        return all(guard.holds(sizes) for guard in self.guards)

    @cached_property
    def fingerprint(self) -> str:
        """Equal on two ranks if their collectives match. Constants may differ between ranks."""
        shared = [
            (expr.op, tensor.data_type, tensor.extents, layout_of(tensor))
            for group in self.segmented.groups
            if group.scheduler == "communication"
            for expr in group.exprs
            for tensor in (*group.inputs, *group.outputs)
        ]
        return hashlib.sha256(repr(shared).encode()).hexdigest()


def verify_decomposed(fusion: Fusion) -> None:
    """No Expr both computes and communicates."""
    for expr in filter(is_resharding, fusion.exprs()):
        joins_parts = expr.op.kind is OpKind.REDUCTION and all(
            operands(expr)[0].axes[axis].parallel_type in MESH_AXES for axis in expr.attrs.axes
        )
        assert expr.op is SET or joins_parts, f"{expr} still needs data from other ranks"
