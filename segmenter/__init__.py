"""Cuts a Fusion into an acyclic graph of groups."""

from shardfuse.segmenter.finder import SegmentCandidateFinder
from shardfuse.segmenter.groups import SegmentedEdge, SegmentedGroup
from shardfuse.segmenter.options import SegmentCandidateFinderOptions
from shardfuse.segmenter.segmented_fusion import SegmentedFusion

__all__ = [
    "SegmentCandidateFinder",
    "SegmentCandidateFinderOptions",
    "SegmentedEdge",
    "SegmentedFusion",
    "SegmentedGroup",
]
