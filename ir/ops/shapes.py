"""Shape functions: from an op's tensor operands to its results' logical domains."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from shardfuse.ir.extent import Extent, Shape, product, symbol
from shardfuse.ir.ops.attention_roles import LAST_AXES, operand_roles


class ForeignCall(Protocol):
    """A function that the IR knows only by its factors. `str()` gives its name."""

    @property
    def labels(self) -> Sequence[Sequence[Hashable]]:
        """A factor for each axis of each operand, then each result; None where it must be whole."""

    def __call__(self, operands: Sequence[Any], sizes: Sequence[int], /) -> Sequence[Any]: ...


@dataclass(frozen=True)
class Attrs:
    """The arguments of an Expr that are not values. Each op reads those it needs."""

    axes: tuple[int, ...] = ()
    # slice: where each axis starts. The rest are formulas over POSITION, an axis' index:
    # pick: each axis' source index. iota: each axis' term of the value.
    # A gather or scatter on a shard: how many elements before a global index the shard holds.
    # grouped_mm on a shard: its first group, and the one after its last.
    # Attention with dropout on a shard: its first key, and the flat index of its first query.
    offsets: Shape = ()
    causal: bool = False
    scale: float | None = None
    # How many leading axes of the result hold one partial result for each rank.
    partial_axes: int = 0
    # topk: how many to take. A gather or scatter on a shard: the global size of its axis.
    # Causal attention on blocks: how far the first query is past the first key.
    # seed: which one of a call's seeds that the host knows, from 1.
    count: Extent = 0
    descending: bool = False
    # grouped_mm: a number for its offsets, which is 0 until a plan gives it one.
    grouping: int = 0
    # attention: the chance that a weight is dropped.
    dropout: float = 0.0
    # A matrix product of halves: whether its result stays in the type that it is summed in.
    widens: bool = False
    # torch: what to call. Its `sizes` are `offsets`.
    call: ForeignCall | None = None

    @property
    def extents(self) -> Shape:
        return (*self.offsets, self.count)

    def resized(self, resize: Callable[[Extent], Extent]) -> Attrs:
        if self.extents == (0,):
            return self
        return replace(self, offsets=tuple(map(resize, self.offsets)), count=resize(self.count))

    def describe(self) -> list[str]:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return [f"{name} = {value}" for name, value in values if value]


POSITION = symbol("position")


class Reduced(NamedTuple):
    """A reduction axis in a result's logical domain."""

    size: Extent


Domain = tuple[Extent | Reduced, ...]
# Demands that two extents be equal; the text says which they are.
RequireEqual = Callable[[Extent, Extent, str], None]
ShapeFunction = Callable[[Sequence[Shape], Attrs, RequireEqual], tuple[Domain, ...]]


def pointwise(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return (_broadcast(shapes, equal),)


def reduction(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return (tuple(Reduced(n) if axis in attrs.axes else n for axis, n in enumerate(shapes[0])),)


def permute(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return (tuple(shapes[0][axis] for axis in attrs.axes),)


def cat(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    result: list[Extent] = list(shapes[0])
    for shape in shapes[1:]:
        for axis, size in enumerate(shape):
            if axis in attrs.axes:
                result[axis] += size
            else:
                equal(result[axis], size, f"the sizes of axis {axis}")
    return (tuple(result),)


def welford(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return reduction(shapes, attrs, equal) * 2


def same_shape(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    """The last operand's, which the others match but along `attrs.axes`. Nothing broadcasts."""
    for shape in shapes[:-1]:
        for axis, (size, last) in enumerate(zip(shape, shapes[-1], strict=True)):
            if axis not in attrs.axes:
                equal(size, last, f"the sizes of axis {axis}")
    return (shapes[-1],)


def gather(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return same_shape(shapes[::-1], attrs, equal)


def index_select(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    (indices, table), (axis,) = shapes, attrs.axes
    return ((*table[:axis], *indices, *table[axis + 1 :]),)


def topk(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return (with_size(shapes[0], attrs.axes[0], attrs.count),) * 2


def linear(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    rows, weight, *bias = shapes
    equal(rows[-1], weight[-1], "the last axes of the input and the weight")
    for bias_size, weight_size in zip(bias[0] if bias else (), weight, strict=False):
        equal(bias_size, weight_size, "the bias' size and the weight's output size")
    return ((*weight[:-2], *rows[:-1], weight[-2], Reduced(rows[-1])),)


def matmul(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    left, right = shapes
    equal(left[-1], right[-2 if len(right) > 1 else -1], "the contracted axes")
    columns = right[-1:] if len(right) > 1 else ()
    batch = _broadcast([left[:-2], right[:-2]], equal)
    return ((*batch, *left[-2:-1], *columns, Reduced(left[-1])),)


def grouped_mm(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    left, right, ends = shapes
    equal(left[-1], right[-2], "the contracted axes")
    for groups in (*left[:-2], *right[:-2]):
        equal(groups, ends[0], "the numbers of groups and of offsets")
    stack = ends if len(left) == len(right) else ()
    return ((*stack, left[-2], right[-1], Reduced(left[-1])),)


def attention(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    query, _, value, *_ = shapes
    _fit_attention(shapes, operand_roles(len(shapes), False, bool(attrs.dropout)), equal)
    return (*query[:-1], value[-1]), query[:-1]


def attention_backward(
    shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual
) -> tuple[Domain, ...]:
    _fit_attention(shapes, operand_roles(len(shapes), True, bool(attrs.dropout)), equal)
    return tuple(shapes[:3])


def _fit_attention(shapes: Sequence[Shape], roles: Sequence[str], equal: RequireEqual) -> None:
    query, key, value, *_ = shapes
    for other in (key, value):
        for axis in range(len(query) - 2):
            equal(query[axis], other[axis], f"the sizes of axis {axis}")
    equal(query[-1], key[-1], "the query's and the key's head sizes")
    equal(key[-2], value[-2], "the key's and the value's lengths")
    sizes = {"q": query[-2], "k": key[-2], "e": value[-1]}
    for shape, role in zip(shapes[3:], roles[3:], strict=True):
        full = (*query[:-2], *map(sizes.__getitem__, LAST_AXES[role]))
        for axis, (size, wanted) in enumerate(zip(shape, full, strict=role != "seed")):
            if size != 1 or role != "mask":
                like = "scores" if role == "mask" else "results"
                equal(size, wanted, f"axis {axis} of the {role} and of the {like}")


def with_size(shape: Shape, axis: int, *sizes: Extent) -> Shape:
    """The shape with these sizes in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@lru_cache(maxsize=1 << 12)
def reshape_groups(before: Shape, after: Shape) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Pairs the shortest runs of axes that hold the same elements. Axes of size 1 are in none."""
    # A zero would make every product equal, so it counts as an unknown.
    old, new = (
        {
            axis: symbol("zero") if size == 0 else size
            for axis, size in enumerate(shape)
            if size != 1
        }
        for shape in (before, after)
    )
    groups = []
    while old and new:
        old_count, new_count = _shortest_equal_runs(list(old.values()), list(new.values()))
        old_axes, new_axes = tuple(old)[:old_count], tuple(new)[:new_count]
        groups.append((old_axes, new_axes))
        old = {axis: size for axis, size in old.items() if axis not in old_axes}
        new = {axis: size for axis, size in new.items() if axis not in new_axes}
    return [*groups, (tuple(old), tuple(new))] if old or new else groups


def _shortest_equal_runs(old: list[Extent], new: list[Extent]) -> tuple[int, int]:
    for old_count in range(1, len(old) + 1):
        for new_count in range(1, len(new) + 1):
            if product(old[:old_count]) == product(new[:new_count]):
                return old_count, new_count
            rest = product(old[old_count:])
            # The totals are equal, so equal remainders prove it too, if they cannot be zero.
            if isinstance(rest, int) and rest == product(new[new_count:]):
                return old_count, new_count
    return len(old), len(new)


def _broadcast(shapes: Sequence[Shape], equal: RequireEqual) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Extent] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                equal(
                    result[axis], size, f"the sizes of axis {axis} (only a declared 1 broadcasts)"
                )
                result[axis] = size if isinstance(size, int) else result[axis]
    return tuple(result)
