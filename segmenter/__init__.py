"""Cuts a Fusion into an acyclic graph of groups."""

from shardfuse.segmenter.finder import SegmentCandidateFinder, SegmentCandidateFinderOptions
from shardfuse.segmenter.segmented_fusion import SegmentedEdge, SegmentedFusion, SegmentedGroup

__all__ = [
    "SegmentCandidateFinder",
    "SegmentCandidateFinderOptions",
    "SegmentedEdge",
    "SegmentedFusion",
    "SegmentedGroup",
]
