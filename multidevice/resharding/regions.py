"""The elements of a tensor that a rank holds, at known sizes."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from shardfuse.ir.extent import Sizes
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.tiling import owned_ranges


@dataclass(frozen=True)
class Region:
    """For each axis, ascending ranges of positions, which do not interleave.

    The region is their Cartesian product.
    """

    axes: tuple[tuple[range, ...], ...]

    @staticmethod
    def held(
        layout: Layout, shape: Sequence[int], rank: int, sizes: Sizes, may_skip: bool = False
    ) -> Region:
        """Only if it `may_skip` can a range have another step than 1."""
        at = layout.coordinates(rank)
        axes = zip(layout.axes, shape, strict=True)
        return Region(tuple(tuple(owned_ranges(*axis, at, sizes, may_skip)) for axis in axes))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, ranges)) for ranges in self.axes)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def part_of(self, holder: Region) -> Region:
        """What this shares with `holder`, as positions in the holder's own, local tensor."""
        return Region(tuple(map(_local_overlap, self.axes, holder.axes)))

    def start_in(self, shape: Sequence[int]) -> int | None:
        """Where the region starts in a row-major tensor, if it is one unbroken run of memory."""
        start, may_be_wide = 0, True
        for ranges, size, length in zip(self.axes, shape, self.shape, strict=True):
            if len(ranges) != 1 or ranges[0].step != 1 or (not may_be_wide and length != size):
                return None
            start, may_be_wide = start * size + ranges[0].start, may_be_wide and length == 1
        return start

    def index(self, device: torch.device) -> tuple[slice, ...] | tuple[torch.Tensor, ...]:
        """Selects the region from a tensor: as a view, if it is a box."""
        if all(len(ranges) <= 1 for ranges in self.axes):
            return tuple(slice(r[0].start, r[0].stop) if r else slice(0) for r in self.axes)
        positions = (list(itertools.chain(*ranges)) for ranges in self.axes)
        return tuple(
            torch.tensor(along, dtype=torch.int64, device=device).view(-1, *[1] * trailing)
            for trailing, along in zip(reversed(range(len(self.axes))), positions, strict=True)
        )


def _local_overlap(wanted: Sequence[range], held: Sequence[range]) -> tuple[range, ...]:
    offsets = [0, *itertools.accumulate(map(len, held))]
    overlap: list[range] = []
    for span in wanted:
        first = bisect.bisect_right(held, span.start, key=lambda run: run.stop)
        last = bisect.bisect_left(held, span.stop, key=lambda run: run.start)
        for run, offset in zip(held[first:last], offsets[first:last], strict=True):
            if not (shared := _intersection(span, run)):
                continue
            start = run.index(shared.start) + offset
            step = shared.step // run.step if len(shared) > 1 else 1
            stop = start + step * (len(shared) - 1) + 1
            if overlap and overlap[-1].stop == start and overlap[-1].step == step == 1:
                start = overlap.pop().start
            overlap.append(range(start, stop, step))
    return tuple(overlap)


def _intersection(first: range, second: range) -> range:
    step, stop = math.lcm(first.step, second.step), min(first.stop, second.stop)
    candidates = first[bisect.bisect_left(first, second.start) :][: step // first.step]
    return range(next((x for x in candidates if x in second), stop), stop, step)
