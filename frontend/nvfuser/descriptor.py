"""How nvFuser describes an input's memory: a contiguity for each axis, and their order."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from shardfuse.errors import DefinitionError
from shardfuse.frontend.ops.recorder import user_line


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The contiguity, outermost in memory first, and each axis' rank, the innermost being 0."""
    sizes, strides = (list(map(operator.index, given)) for given in (sizes, strides))
    _check_count("strides", strides, sizes)
    if min(strides, default=0) < 0:
        raise _error(f"the strides {strides} have a negative one; pass those of a torch tensor")
    strided = (axis for axis, stride in enumerate(strides) if stride)
    falling = iter(sorted(strided, key=lambda axis: -strides[axis]))
    order = [next(falling) if stride else axis for axis, stride in enumerate(strides)]
    contiguity: list[bool | None] = []
    dense_stride = 1
    for axis in reversed(order):
        if sizes[axis] == 1 or strides[axis] == 0:
            contiguity.append(None)
        else:
            contiguity.append(strides[axis] == dense_stride)
            dense_stride = strides[axis] * sizes[axis]
    return contiguity[::-1], [order[::-1].index(axis) for axis in range(len(order))]


@dataclass(frozen=True)
class Descriptor:
    shape: list[int]
    contiguity: list[bool | None]  # outermost in memory first
    stride_order: list[int]

    @staticmethod
    def declared(
        shape: Sequence[int], contiguity: bool | Sequence[int | None], stride_order: Sequence[int]
    ) -> Descriptor:
        shape, ranks = (list(map(operator.index, given)) for given in (shape, stride_order))
        if any(size < -1 for size in shape):
            raise _error(f"{shape} has a size below -1; use -1 for a size known at run time")
        flags = [contiguity] * len(shape) if isinstance(contiguity, bool) else contiguity
        _check_count("contiguity", flags, shape)
        if ranks and sorted(ranks) != list(range(len(shape))):
            raise _error(f"stride_order {ranks} must hold each of 0 to {len(shape) - 1} once")
        ranks = ranks or list(reversed(range(len(shape))))
        sizes = (shape[axis] for axis in _outermost_first(ranks))
        pairs = zip(flags, sizes, strict=True)
        return Descriptor(
            shape, [None if flag is None or n == 1 else bool(flag) for flag, n in pairs], ranks
        )

    @staticmethod
    def measured(sizes: Sequence[int], strides: Sequence[int], static_sizes: bool) -> Descriptor:
        shape = [size if static_sizes or size == 1 or size < 0 else -1 for size in sizes]
        return Descriptor.declared(shape, *compute_tensor_descriptor(sizes, strides))

    @property
    def is_row_major(self) -> bool:
        return self.stride_order == sorted(self.stride_order, reverse=True)

    @property
    def expanded_axes(self) -> list[int]:
        pairs = zip(_outermost_first(self.stride_order), self.contiguity, strict=True)
        return [axis for axis, flag in pairs if flag is None and self.shape[axis] != 1]


def _outermost_first(stride_order: Sequence[int]) -> list[int]:
    return sorted(range(len(stride_order)), key=lambda axis: -stride_order[axis])


def _check_count(name: str, entries: Sequence[object], shape: Sequence[int]) -> None:
    if len(entries) != len(shape):
        raise _error(f"{name} has {len(entries)} entries; give one for each axis of {shape}")


def _error(problem: str) -> DefinitionError:
    return DefinitionError(f"the tensor described at {user_line()}: {problem}")
