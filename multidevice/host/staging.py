"""Copies between a local tensor and a collective's flat buffer.

On a GPU each copy is a launch, so their number must not grow with the team. Even shards are one
permuted copy, and uneven ones add another for the short shard.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from shardfuse.multidevice.resharding.communication import Pieces
from shardfuse.multidevice.resharding.regions import Region
from shardfuse.runtime.torch_types import DATA_TYPES, TORCH_DTYPES

_TENSOR, _BUFFER = 0, 1
_LAUNCHES_OF_INDEXED_COPY = 2

Pair = tuple[int, int]  # for the tensor, and for the buffer


def is_direct(pieces: Pieces, shape: Sequence[int] | None) -> bool:
    """Whether the buffer is simply the row-major local tensor."""
    if shape is None or sum(pieces.slots) != torch.Size(shape).numel():
        return not sum(pieces.slots)
    starts = itertools.accumulate(pieces.slots, initial=0)
    return all(
        not slot
        or (region is not None and region.count == slot and region.start_in(shape) == start)
        for region, slot, start in zip(pieces.regions, pieces.slots, starts, strict=False)
    )


class Staging:
    def __init__(self, pieces: Pieces, shape: Sequence[int] | None) -> None:
        self.count = sum(pieces.slots)
        self.is_direct = is_direct(pieces, shape) and self.count > 0
        self.has_padding = self.count > sum(region.count for region in pieces.regions if region)
        self._pieces = pieces
        self._shape = shape or ()
        self._copies: dict[tuple[int, ...], list[_Box | _Scattered]] = {}  # by the tensor's strides

    def pack(self, tensor: torch.Tensor, buffer: torch.Tensor) -> None:
        tensor, buffer = _bits(tensor).reshape(self._shape), _bits(buffer)
        for copy in self._copies_for(tensor):
            copy.run(tensor, _TENSOR, buffer, _BUFFER)

    def unpack(self, buffer: torch.Tensor, tensor: torch.Tensor) -> None:
        tensor, buffer = _bits(tensor), _bits(buffer)
        for copy in self._copies_for(tensor):
            copy.run(buffer, _BUFFER, tensor, _TENSOR)

    def _copies_for(self, tensor: torch.Tensor) -> list[_Box | _Scattered]:
        if (strides := tensor.stride()) not in self._copies:
            self._copies[strides] = list(_copies(self._pieces, strides, tensor.device))
        return self._copies[strides]


@dataclass(frozen=True)
class _Box:
    """The same elements, as a strided view of each side."""

    axes: tuple[tuple[int, Pair], ...]  # each one's size and strides
    start: Pair

    def view(self, memory: torch.Tensor, side: int) -> torch.Tensor:
        shape, strides = [size for size, _ in self.axes], [pair[side] for _, pair in self.axes]
        return memory.as_strided(shape, strides, memory.storage_offset() + self.start[side])

    def run(self, source: torch.Tensor, read: int, target: torch.Tensor, written: int) -> None:
        self.view(target, written).copy_(self.view(source, read))


class _Scattered:
    """Boxes of one shape that no stride steps through, as when a mesh is not in rank order."""

    def __init__(self, boxes: Sequence[_Box], device: torch.device) -> None:
        sides = list(zip(*(box.start for box in boxes), strict=True))
        self._starts = [torch.tensor(starts, device=device) for starts in sides]
        # A box at every offset, for the starts to pick from.
        self._all = [_Box(((max(x) + 1, (1, 1)), *boxes[0].axes), (0, 0)) for x in sides]

    def run(self, source: torch.Tensor, read: int, target: torch.Tensor, written: int) -> None:
        picked = self._all[read].view(source, read)[self._starts[read]]
        self._all[written].view(target, written)[self._starts[written]] = picked


def _copies(
    pieces: Pieces, strides: Sequence[int], device: torch.device
) -> Iterator[_Box | _Scattered]:
    starts = itertools.accumulate(pieces.slots, initial=0)
    boxes = (
        box
        for region, start in zip(pieces.regions, starts, strict=False)
        if region is not None and region.count
        for box in _boxes(region, strides, start)
    )
    for alike in _by_shape(boxes):
        joined = _joined(alike)
        is_few = len(joined) <= _LAUNCHES_OF_INDEXED_COPY
        yield from joined if is_few else [_Scattered(alike, device)]


def _boxes(region: Region, strides: Sequence[int], start: int) -> list[_Box]:
    """A region of the tensor, which lies row-major in the buffer from `start`."""
    boxes = [_Box((), (0, start))]
    for axis, (ranges, stride) in enumerate(zip(region.axes, strides, strict=True)):
        packed = math.prod(region.shape[axis + 1 :])
        places = itertools.accumulate(map(len, ranges), initial=0)
        runs = _joined(
            _Box(((len(run), (run.step * stride, packed)),), (run.start * stride, place * packed))
            for run, place in zip(ranges, places, strict=False)
        )
        boxes = [
            _Box(box.axes + run.axes, (box.start[0] + run.start[0], box.start[1] + run.start[1]))
            for box, run in itertools.product(boxes, runs)
        ]
    return boxes


def _joined(given: Iterable[_Box]) -> list[_Box]:
    """Evenly spaced boxes of one shape become one box with another axis, until none are left."""
    boxes = list(given)
    joined = [box for alike in _by_shape(boxes) for box in _evenly_spaced(alike)]
    return boxes if len(joined) == len(boxes) else _joined(joined)


def _evenly_spaced(boxes: Sequence[_Box]) -> Iterator[_Box]:
    steps = [
        (after.start[0] - box.start[0], after.start[1] - box.start[1])
        for box, after in itertools.pairwise(boxes)
    ]
    first = 0
    while first < len(boxes):
        last, box = first, boxes[first]
        while last < len(steps) and steps[last] == steps[first] and min(steps[last]) >= 0:
            last += 1
        count = last - first + 1
        yield replace(box, axes=((count, steps[first]), *box.axes)) if count > 1 else box
        first = last + 1


def _by_shape(boxes: Iterable[_Box]) -> Iterable[list[_Box]]:
    groups = defaultdict(list)
    for box in boxes:
        groups[box.axes].append(box)
    return groups.values()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """torch cannot index every type."""
    dtype = DATA_TYPES[tensor.dtype]
    return tensor if dtype.is_complex else tensor.view(TORCH_DTYPES[dtype.bits])
