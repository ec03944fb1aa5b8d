"""Makes one reduction two, so that its partial results are a tensor that a user can shard.

    [m, r{d}, r{k/d}]   ->   [m, d, r{k/d}]   then   [m, r{d}]

The operands are reshaped to show the pieces of each split, after padding where it is uneven.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from shardfuse.errors import ShardingError
from shardfuse.ir import ops
from shardfuse.ir.extent import maximum, product
from shardfuse.ir.graph.builder import Builder, identity
from shardfuse.ir.graph.domain import IterDomain, Split
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops.attrs import ReductionAttrs
from shardfuse.ir.ops.shapes import with_size

if TYPE_CHECKING:
    from shardfuse.ir.graph.tensor_view import TensorView

Splits = Mapping[IterDomain, Split]


def rfactor(tensor: TensorView, chosen: Collection[IterDomain]) -> TensorView:
    """Returns the producer, which reduces the `chosen` loops."""
    expr, domain, fusion = _checked(tensor, chosen), tensor.domain(), tensor.fusion
    splits = {s.source: s for s in domain.transforms if isinstance(s, Split) and s.source.reduced}
    pieces = [piece for axis in domain.logical for piece in _leaves(axis, splits)]
    if expr.op is ops.LINEAR and expr.inputs[2:]:  # the bias needs a part, even where K is 0
        for piece in (piece for piece in pieces if piece.reduced and piece not in chosen):
            piece.size = maximum(piece.size, 1)
    producer = _producer(tensor, expr.op, pieces, chosen, splits)
    left = [piece for piece in pieces if piece not in chosen]
    build, operands = Builder(fusion, expr.source), cast("list[TensorView]", list(expr.inputs))
    with fusion.replacing(expr):
        if expr.op.kind is ops.OpKind.REDUCTION:
            source = operands[0]
            for position, axis in reversed(list(enumerate(domain.logical))):
                source = _split(build, source, position, axis, splits, expr.op)
            build.define(producer, expr.op, source, attrs=_reducing(producer.domain().logical))
        else:
            parts = _products(build, expr.op, operands, domain.logical[-1], splits, chosen)
            build.define(producer, ops.SET, build.reshape(parts, producer.extents))
        build.define(tensor, expr.op.combiner, producer, attrs=_reducing(left))
    domain.logical = tuple(left)
    domain.transforms = [step for step in domain.transforms if step not in splits.values()]
    domain.loop = [axis for axis in domain.loop if axis not in chosen]
    return producer


def _producer(
    tensor: TensorView,
    op: ops.Op,
    pieces: Sequence[IterDomain],
    chosen: Collection[IterDomain],
    splits: Splits,
) -> TensorView:
    """A copy of the tensor whose logical axes are the pieces, of which it reduces the chosen."""
    domain = tensor.domain()
    own = domain.copy(tensor.container, lambda size: size)
    axis_map = dict(zip(domain.all_axes(), own.all_axes(), strict=True))
    for axis, own_axis in axis_map.items():
        own_axis.number = tensor.container.next_number("axis")
        if axis.reduced and axis in pieces:
            own_axis.reduced, own_axis.rfactored = axis in chosen, True
    steps = zip(domain.transforms, own.transforms, strict=True)
    own.transforms = [own_step for step, own_step in steps if step not in splits.values()]
    own.logical, own.allocation = tuple(axis_map[piece] for piece in pieces), None
    dtype = tensor.data_type.widened if op.kind is ops.OpKind.REDUCTION else tensor.data_type
    producer = tensor.fusion.adopt(type(tensor)(tensor.container, dtype, own))
    producer.mesh, producer.mesh_is_inherited = tensor.mesh, tensor.mesh_is_inherited
    return producer


def _reducing(logical: Sequence[IterDomain]) -> ReductionAttrs:
    return ReductionAttrs(tuple(place for place, axis in enumerate(logical) if axis.reduced))


def _checked(tensor: TensorView, chosen: Collection[IterDomain]) -> Expr:
    expr, domain = tensor.producer, tensor.domain()
    if expr is None or expr.op not in (ops.SUM, ops.PROD, ops.MAX, ops.MIN, ops.LINEAR, ops.MATMUL):
        raise ShardingError(
            f"{tensor}: rfactor takes the result of sum, prod, max, min, linear or matmul; "
            "for another op, shard the operands' reduced axis instead"
        )
    if not chosen or not set(chosen) < {axis for axis in domain.loop if axis.reduced}:
        raise ShardingError(
            f"{tensor}: rfactor takes some of the reduction axes, and leaves at least one; "
            "split the reduction axis, then name one piece"
        )
    if any(step.ends[0][0].reduced and not isinstance(step, Split) for step in domain.transforms):
        raise ShardingError(
            f"{tensor}: rfactor cannot follow a merge or a swizzle of reduction axes; "
            "reshape the operand instead"
        )
    return expr


def _leaves(axis: IterDomain, splits: Splits) -> list[IterDomain]:
    if axis not in splits:
        return [axis]
    return [*_leaves(splits[axis].outer, splits), *_leaves(splits[axis].inner, splits)]


def _split(
    build: Builder, tensor: TensorView, at: int, axis: IterDomain, splits: Splits, op: ops.Op
) -> TensorView:
    """Gives the tensor the leaves of `axis` in the place of its own axis `at`."""
    if (split := splits.get(axis)) is None:
        return tensor
    outer, inner = split.outer.size, split.inner.size
    fill = build.constant(identity(op, tensor.data_type), tensor.data_type)
    padded = build.padded(tensor, at, 0, outer * inner - axis.size, fill)
    tensor = build.record(ops.RESHAPE, padded, shape=with_size(tensor.extents, at, outer, inner))
    tensor = _split(build, tensor, at + 1, split.inner, splits, op)
    return _split(build, tensor, at, split.outer, splits, op)


def _products(
    build: Builder,
    op: ops.Op,
    operands: Sequence[TensorView],
    contracted: IterDomain,
    splits: Splits,
    chosen: Collection[IterDomain],
) -> TensorView:
    """A batch of matrix products, one for each step of the pieces that stay, which come last."""
    left, right, *biases = operands
    if op is ops.LINEAR:
        stack, (columns, depth) = right.extents[:-2], right.extents[-2:]
        right = build.reshape(right, (*stack, *[1] * max(left.ndim - 2, 0), columns, depth))
    elif right.ndim > 1:
        right = build.permute(right, [*range(right.ndim - 2), right.ndim - 1, right.ndim - 2])
    rank, pieces = max(left.ndim, right.ndim, 2), _leaves(contracted, splits)
    kept, reduced = (
        [rank - 1 + n for n, piece in enumerate(pieces) if (piece in chosen) is is_chosen]
        for is_chosen in (False, True)
    )

    def batched(tensor: TensorView) -> TensorView:
        """From [..., rows, k] to [*kept, ..., rows, what is reduced of k]."""
        tensor = build.reshape(tensor, (1,) * (rank - tensor.ndim) + tensor.extents)
        tensor = _split(build, tensor, rank - 1, contracted, splits, ops.SUM)
        tensor = build.permute(tensor, [*kept, *range(rank - 1), *reduced])
        outer, inner = tensor.extents[: -len(reduced)], tensor.extents[-len(reduced) :]
        return build.reshape(tensor, (*outer, product(inner)))

    count = len(kept)
    transposed = [*range(count + rank - 2), count + rank - 1, count + rank - 2]
    parts = build.record(ops.MATMUL, batched(left), build.permute(batched(right), transposed))
    parts = build.permute(parts, [*range(count, count + rank), *range(count)])
    for bias in biases:  # only the first part has it
        ones = [1] * (rank - bias.ndim)
        bias = build.reshape(bias, (*bias.extents[:-1], *ones, bias.extents[-1], *[1] * count))
        for axis in range(rank, rank + count):
            zero = build.constant(0, bias.data_type)
            bias = build.padded(bias, axis, 0, parts.extents[axis] - 1, zero)
        parts = build.record(ops.ADD, parts, bias)
    return parts
