"""Factor rules: which axes of an op's operands and results are the same loop.

`mk,nk->mn` has the factors m, n and k. An op can run on shards of any factor; an axis that is in
no factor must be whole.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardfuse.ir.extent import Extent, Shape, terms_of
from shardfuse.ir.ops.attention_roles import LAST_AXES, operand_roles, result_roles
from shardfuse.ir.ops.attrs import (
    AttentionAttrs,
    Attrs,
    AxesAttrs,
    AxisAttrs,
    ForeignAttrs,
    GroupedProductAttrs,
    SliceAttrs,
)
from shardfuse.ir.ops.shapes import reshape_groups
from shardfuse.ir.tiling import Window


@dataclass(frozen=True)
class Factor:
    """`axes` has an entry for each tensor operand, then each result: the axes that this factor is.

    Several axes stand for their row-major flattening. Reduced factors come in the order of the
    result's reduction axes.
    """

    axes: tuple[tuple[int, ...], ...]
    reduced: bool = False
    # If given, the factor is only the position within each run of that many elements.
    period: Extent | None = None
    # If given, each tensor has only a window of the factor, which starts there.
    windows: tuple[Window, ...] = ()
    # Each step needs those before it. The result keeps a sharding, but the op cannot run on shards.
    is_sequential: bool = False
    # For the groups of a grouped product: the slots in which the axis is of their rows, and the
    # `grouping` of those rows' RaggedLevel.
    ragged: tuple[int, ...] = ()
    grouping: int = 0


# Takes the shapes of the tensor operands, then of the results, and attrs of the op's own type.
FactorRule = Callable[[Sequence[Shape], Any], list[Factor]]


def pointwise(shapes: Sequence[Shape], attrs: Attrs) -> list[Factor]:
    result = shapes[-1]
    return _by_label([_operand_labels(shape, result, range(len(result))) for shape in shapes])


def whole(shapes: Sequence[Shape], attrs: Attrs) -> list[Factor]:
    return []


def reduction(shapes: Sequence[Shape], attrs: AxesAttrs) -> list[Factor]:
    axes = range(len(shapes[0]))
    return _by_label([axes, [axis for axis in axes if axis not in attrs.axes]], attrs.axes)


def permute(shapes: Sequence[Shape], attrs: AxesAttrs) -> list[Factor]:
    return _by_label([range(len(attrs.axes)), attrs.axes])


def reshape(shapes: Sequence[Shape], attrs: Attrs) -> list[Factor]:
    return [Factor(group) for group in reshape_groups(*shapes) if all(group)]


def resize(shapes: Sequence[Shape], attrs: SliceAttrs | AxisAttrs) -> list[Factor]:
    """slice and cat. A resized axis keeps a sharding that repeats with every size and offset.

    Under any other, a rank works on its shard of the longest tensor, and what falls within that.
    """
    factors = []
    for axis in range(len(shapes[0])):
        everywhere = ((axis,),) * len(shapes)
        sizes = [shape[axis] for shape in shapes]
        offset = attrs.starts[axis] if isinstance(attrs, SliceAttrs) else 0
        is_joined = attrs == AxisAttrs(axis)
        if not is_joined and offset == 0 and sizes[0] == sizes[-1]:
            factors.append(Factor(everywhere))
            continue
        period = math.gcd(*(scale for size in (*sizes, offset) for _, scale in terms_of(size)))
        if period > 1:
            factors.append(Factor(everywhere, period=period))
        if is_joined:
            starts = [*itertools.accumulate(sizes[:-2], initial=0), 0]
            windows = tuple(Window(start, sizes[-1]) for start in starts)
        else:
            windows = Window(0, sizes[0]), Window(offset, sizes[0])
        if windows[0].total != 0:
            factors.append(Factor(everywhere, windows=windows))
    return factors


def welford(shapes: Sequence[Shape], attrs: AxesAttrs) -> list[Factor]:
    axes = [None if axis in attrs.axes else axis for axis in range(len(shapes[0]))]
    kept = [axis for axis in axes if axis is not None]
    return _by_label([axes, kept, kept])


def ordered_copy(shapes: Sequence[Shape], attrs: Attrs) -> list[Factor]:
    result = shapes[-1]
    return _by_label(
        [[axis if n == result[axis] else None for axis, n in enumerate(shape)] for shape in shapes]
    )


def scan(shapes: Sequence[Shape], attrs: AxisAttrs) -> list[Factor]:
    along = (attrs.axis,)
    return [replace(f, is_sequential=f.axes[0] == along) for f in pointwise(shapes, attrs)]


def topk(shapes: Sequence[Shape], attrs: AxisAttrs) -> list[Factor]:
    return _by_label([_other_axes(shapes[0], attrs)] * 3)


def index_select(shapes: Sequence[Shape], attrs: AxisAttrs) -> list[Factor]:
    """The indexed axis is a reduced one: each rank gives the entries that it has, and zeros."""
    axis, axes = attrs.axis, range(len(shapes[1]))
    picks = [f"i{n}" for n in range(len(shapes[0]))]
    return _by_label([picks, axes, [*axes[:axis], *picks, *axes[axis + 1 :]]], [axis])


def gather(shapes: Sequence[Shape], attrs: AxisAttrs) -> list[Factor]:
    axes = range(len(shapes[0]))
    return _by_label([axes, _other_axes(shapes[1], attrs, "indexed"), axes], ["indexed"])


def scatter(shapes: Sequence[Shape], attrs: AxisAttrs) -> list[Factor]:
    """Each rank sees every update along the indexed axis, and applies those in its shard."""
    return _by_label([*[_other_axes(shapes[0], attrs)] * 2, *[range(len(shapes[0]))] * 2])


def one_hot(shapes: Sequence[Shape], attrs: Attrs) -> list[Factor]:
    axes = range(len(shapes[0]))
    return _by_label([axes, [*axes, None]])


def linear(shapes: Sequence[Shape], attrs: Attrs) -> list[Factor]:
    rows = range(len(shapes[0]) - 1)
    stack = "d" * (len(shapes[1]) - 2)
    bias = [[*stack, "n"]] * (len(shapes) - 3)
    return _by_label([[*rows, "k"], [*stack, "n", "k"], *bias, [*stack, *rows, "n"]], ["k"])


def matmul(shapes: Sequence[Shape], attrs: Attrs) -> list[Factor]:
    left, right, result = shapes
    rows, columns = "m" * (len(left) > 1), "n" * (len(right) > 1)
    batch = result[: len(result) - len(rows + columns)]
    labels = range(len(batch))
    return _by_label(
        [
            [*_operand_labels(left[:-2], batch, labels), *rows, "k"],
            [*_operand_labels(right[:-2], batch, labels), "k", *columns],
            [*labels, *rows, *columns],
        ],
        ["k"],
    )


def grouped_mm(shapes: Sequence[Shape], attrs: GroupedProductAttrs) -> list[Factor]:
    """A rank that has some of the groups takes their rows, however many those are."""
    rows, ragged = {
        (2, 3): (["gk", "gkn", "-", "gn"], (0, 3)),
        (3, 2): (["gmk", "kg", "-", "mg"], (1, 3)),
        (2, 2): (["mg", "gn", "-", "gmn"], (0, 1)),
    }[len(shapes[0]), len(shapes[1])]
    whole = "-" if attrs.grouping else "-g"
    labels = [[None if label in whole else label for label in row] for row in rows]
    groups = ((rows[0].index("g"),), (rows[1].index("g"),))
    return [
        replace(factor, ragged=ragged, grouping=attrs.grouping)
        if factor.axes[:2] == groups
        else factor
        for factor in _by_label(labels, ["k"])
    ]


def attention(shapes: Sequence[Shape], attrs: AttentionAttrs) -> list[Factor]:
    """A causal mask depends on a query's global position, so a shard of queries takes a ring."""
    *others, queries = _of_attention(shapes, attrs, is_backward=False)
    return [*others, replace(queries, is_sequential=attrs.causal)]


def attention_backward(shapes: Sequence[Shape], attrs: AttentionAttrs) -> list[Factor]:
    *others, sequence = _of_attention(shapes, attrs, is_backward=True)
    return [*others, replace(sequence, is_sequential=True)]


def _of_attention(
    shapes: Sequence[Shape], attrs: AttentionAttrs, is_backward: bool
) -> list[Factor]:
    """The heads, then the sequence. The heads that share a key head stay together."""
    made, (query, key, *_) = result_roles(is_backward), shapes
    roles = (*operand_roles(len(shapes) - len(made), is_backward, bool(attrs.dropout)), *made)
    heads = _operand_labels(key[:-2], query[:-2], range(len(query) - 2))

    def labels(shape: Shape, role: str) -> Sequence[Hashable]:
        if role == "mask":
            return _operand_labels(shape, query, [*heads, None if is_backward else "s", None])
        along = "qk" if is_backward else "q"
        return [*heads, *("s" if axis in along else None for axis in LAST_AXES[role])][: len(shape)]

    return _by_label(list(map(labels, shapes, roles)))


def heads(shapes: Sequence[Shape], attrs: Attrs) -> list[Factor]:
    """One step of a ring: the axes before the query's last two."""
    batch = shapes[0][:-2]
    return _by_label([_operand_labels(s[: len(batch)], batch, range(len(batch))) for s in shapes])


def restack(shapes: Sequence[Shape], attrs: AxisAttrs) -> list[Factor]:
    """One side has two axes in the place of one of the other's."""
    axis, rank = attrs.axis, min(map(len, shapes))
    return _by_label(
        [[*range(axis), *[None] * (len(s) - rank + 1), *range(axis + 1, rank)] for s in shapes]
    )


def foreign(shapes: Sequence[Shape], attrs: ForeignAttrs) -> list[Factor]:
    """A factor that the results lack is summed over."""
    labels = attrs.call.labels
    return _by_label(labels, [label for row in labels for label in row if label not in labels[-1]])


def _other_axes(shape: Shape, attrs: AxisAttrs, own: Hashable = None) -> list[Hashable]:
    return [own if axis == attrs.axis else axis for axis in range(len(shape))]


def _operand_labels(shape: Shape, full: Shape, labels: Sequence[Hashable]) -> list[Hashable]:
    """The labels of `full` for a shape that broadcasts to it, with None where it broadcasts."""
    skipped = len(full) - len(shape)
    aligned = zip(shape, full[skipped:], labels[skipped:], strict=True)
    return [None if size == 1 and target != 1 else label for size, target, label in aligned]


def _by_label(
    labels: Sequence[Sequence[Hashable]], reduced: Sequence[Hashable] = ()
) -> list[Factor]:
    distinct = dict.fromkeys(label for row in labels for label in row if label is not None)
    return [
        Factor(
            tuple((row.index(label),) if label in row else () for row in labels), label in reduced
        )
        for label in distinct
    ]
