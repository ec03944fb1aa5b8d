"""The arguments of an Expr that are not values. Each op's row names the type that it takes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from shardfuse.ir.extent import Extent, Shape, Symbolic, symbol
from shardfuse.ir.tiling import RaggedLevel

# In a formula, the index along an axis.
POSITION = symbol("position")


@dataclass(frozen=True)
class Attrs:
    """Most ops have none."""

    @property
    def extents(self) -> Shape:
        return tuple(size for value in vars(self).values() for size in _extents_in(value))

    def resized(self, resize: Callable[[Extent], Extent]) -> Self:
        changes: dict[str, Any] = {
            name: tuple(map(resize, value)) if isinstance(value, tuple) else resize(value)
            for name, value in vars(self).items()
            if _extents_in(value)
        }
        return replace(self, **changes) if changes else self

    def describe(self) -> list[str]:
        shown = ((name, value) for name, value in vars(self).items() if value or name == "axis")
        return [f"{name} = {value}" for name, value in shown]


NO_ATTRS = Attrs()


def _extents_in(value: object) -> list[Symbolic]:
    """Only the symbolic ones."""
    entries = value if isinstance(value, tuple) else (value,)
    return [entry for entry in entries if isinstance(entry, Symbolic)]


@dataclass(frozen=True)
class AxisAttrs(Attrs):
    axis: int


@dataclass(frozen=True)
class AxesAttrs(Attrs):
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class PartialAttrs(Attrs):
    """Of the ops that can leave a partial result on each rank."""

    # How many leading axes of the result hold one partial result for each rank.
    partial_axes: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class ReductionAttrs(AxesAttrs, PartialAttrs):
    pass


@dataclass(frozen=True)
class SliceAttrs(Attrs):
    starts: Shape


@dataclass(frozen=True)
class FormulaAttrs(Attrs):
    """For each axis, a formula over POSITION: pick's source index, or a term of iota's value."""

    formulas: Shape = ()


@dataclass(frozen=True)
class IndexAttrs(AxisAttrs, PartialAttrs):
    # On a shard of the indexed axis: how many elements the shard holds before a global POSITION,
    # and the axis' global length.
    held_before: Extent | None = None
    length: Extent = 0
    # Whether the indices cannot be out of range, as when they only spell out a slice.
    is_in_range: bool = False


@dataclass(frozen=True)
class CheckAttrs(Attrs):
    complaint: str


@dataclass(frozen=True)
class TopKAttrs(AxisAttrs):
    count: Extent
    descending: bool = False


@dataclass(frozen=True)
class ProductAttrs(PartialAttrs):
    # Whether a product of halves stays in the type that it is summed in.
    widens: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class GroupedProductAttrs(ProductAttrs):
    # A number for its offsets, which is 0 until a plan gives it one.
    grouping: int = 0
    # On a shard of the groups: the first one, and the one after the last.
    own_groups: Shape = ()


@dataclass(frozen=True)
class AttentionAttrs(Attrs):
    causal: bool = False
    scale: float | None = None
    dropout: float = 0.0
    # Under a causal mask, query n sees the keys up to n plus this.
    diagonal: Extent = 0
    # Where a shard starts, which dropout depends on. The query's is a flat index over the heads.
    first_key: Extent = 0
    first_query: Extent = 0
    # On a shard in stripes, how many positions lie between two of its queries, or of its keys.
    skipped: int = 0


@dataclass(frozen=True)
class PackAttrs(Attrs):
    rooms: Shape  # the elements that each shard is given
    ndim: int  # of the result


@dataclass(frozen=True)
class RowCountAttrs(Attrs):
    level: RaggedLevel
    rows: Extent


@dataclass(frozen=True)
class SeedAttrs(Attrs):
    # From 1, which of a call's seeds that the host knows. 0 is the call's own, on the device.
    number: int = 0


class ForeignCall(Protocol):
    """A function that the IR knows only by its factors. `str()` gives its name."""

    @property
    def labels(self) -> Sequence[Sequence[Hashable]]:
        """A factor for each axis of each operand, then each result; None where it must be whole."""

    def __call__(self, operands: Sequence[Any], sizes: Sequence[int], /) -> Sequence[Any]: ...


@dataclass(frozen=True)
class ForeignAttrs(ProductAttrs):
    call: ForeignCall
    sizes: Shape
    can_fail: bool = False  # on its operands' values
