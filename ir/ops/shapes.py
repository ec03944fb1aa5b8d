"""Shape functions: from an op's tensor operands to its results' logical domains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from shardfuse.ir.extent import Extent, Shape, product, symbol
from shardfuse.ir.ops.attention_roles import LAST_AXES, operand_roles
from shardfuse.ir.ops.attrs import AttentionAttrs, Attrs, AxesAttrs, AxisAttrs, TopKAttrs


class Reduced(NamedTuple):
    """A reduction axis in a result's logical domain."""

    size: Extent


Domain = tuple[Extent | Reduced, ...]
# Demands that two extents be equal; the text says which they are.
RequireEqual = Callable[[Extent, Extent, str], None]
# Takes the operands' shapes, and attrs of the op's own type.
ShapeFunction = Callable[[Sequence[Shape], Any, RequireEqual], tuple[Domain, ...]]


def pointwise(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return (_broadcast(shapes, equal),)


def reduction(shapes: Sequence[Shape], attrs: AxesAttrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return (tuple(Reduced(n) if axis in attrs.axes else n for axis, n in enumerate(shapes[0])),)


def permute(shapes: Sequence[Shape], attrs: AxesAttrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return (tuple(shapes[0][axis] for axis in attrs.axes),)


def cat(shapes: Sequence[Shape], attrs: AxisAttrs, equal: RequireEqual) -> tuple[Domain, ...]:
    result: list[Extent] = list(shapes[0])
    for shape in shapes[1:]:
        for axis, size in enumerate(shape):
            if axis == attrs.axis:
                result[axis] += size
            else:
                equal(result[axis], size, f"the sizes of axis {axis}")
    return (tuple(result),)


def welford(shapes: Sequence[Shape], attrs: AxesAttrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return reduction(shapes, attrs, equal) * 2


def assign(shapes: Sequence[Shape], attrs: Attrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return _like_the_last(shapes, None, equal)


def scatter(shapes: Sequence[Shape], attrs: AxisAttrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return _like_the_last(shapes, attrs.axis, equal)


def gather(shapes: Sequence[Shape], attrs: AxisAttrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return _like_the_last(shapes[::-1], attrs.axis, equal)


def _like_the_last(shapes: Sequence[Shape], but: int | None, equal: RequireEqual) -> tuple[Shape]:
    """The others match it, except along one axis. Nothing broadcasts."""
    for shape in shapes[:-1]:
        for axis, (size, last) in enumerate(zip(shape, shapes[-1], strict=True)):
            if axis != but:
                equal(size, last, f"the sizes of axis {axis}")
    return (shapes[-1],)


def index_select(
    shapes: Sequence[Shape], attrs: AxisAttrs, equal: RequireEqual
) -> tuple[Domain, ...]:
    (indices, table), axis = shapes, attrs.axis
    return ((*table[:axis], *indices, *table[axis + 1 :]),)


def topk(shapes: Sequence[Shape], attrs: TopKAttrs, equal: RequireEqual) -> tuple[Domain, ...]:
    return (with_size(shapes[0], attrs.axis, attrs.count),) * 2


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


def attention(
    shapes: Sequence[Shape], attrs: AttentionAttrs, equal: RequireEqual
) -> tuple[Domain, ...]:
    query, _, value, *_ = shapes
    _fit_attention(shapes, operand_roles(len(shapes), False, bool(attrs.dropout)), equal)
    return (*query[:-1], value[-1]), query[:-1]


def attention_backward(
    shapes: Sequence[Shape], attrs: AttentionAttrs, equal: RequireEqual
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
