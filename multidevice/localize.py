"""Turns a compute group into the mesh-free Fusion that one rank runs on its shards."""

from collections.abc import Sequence
from dataclasses import replace

from shardfuse.ir import ops
from shardfuse.ir.digits import local_length, source_position
from shardfuse.ir.extent import Shape
from shardfuse.ir.fusion import NO_ATTRS, Fusion
from shardfuse.ir.layout import digits_of, layout_of
from shardfuse.ir.shapes import POSITION, Attrs, Domain, Reduced
from shardfuse.ir.tensor_view import TensorView, operands, results
from shardfuse.ir.values import Expr, Val
from shardfuse.segmenter import SegmentedGroup


class Localizer:
    """A shard has its tensor's name, and is the same TensorView in every group."""

    def __init__(self, whole: Fusion, rank: int) -> None:
        self._rank = rank
        self._outputs = set(whole.outputs())
        self._names = Fusion(whole.container.fork())
        self._shards: dict[TensorView, TensorView] = {}

    def holds(self, tensor: TensorView) -> bool:
        return tensor.mesh is not None and self._rank in tensor.mesh

    def shard(self, tensor: TensorView) -> TensorView:
        if tensor not in self._shards:
            self._shards[tensor] = self._names.new_tensor(
                tensor.data_type, self._domain(tensor), tensor.name
            )
            self._shards[tensor].is_host_scalar = tensor.is_host_scalar
        return self._shards[tensor]

    def localize(self, group: SegmentedGroup) -> Fusion:
        fusion = Fusion(self._names.container)
        for tensor in filter(self.holds, group.inputs):
            fusion.add_input(self.shard(tensor))
        for expr in group.exprs:
            if self.holds(results(expr)[0]):
                self._append(fusion, expr)
        for tensor in filter(self.holds, group.outputs):
            fusion.add_output(self.shard(tensor))
        return fusion

    def _domain(self, tensor: TensorView) -> Domain:
        logical, at = tensor.domain().logical, layout_of(tensor).coordinates(self._rank)
        pairs = zip(logical, digits_of(tensor, logical), strict=True)
        sizes = ((axis, local_length(digits, axis.size, at)) for axis, digits in pairs)
        return tuple(Reduced(size) if axis.reduced else size for axis, size in sizes)

    def _append(self, fusion: Fusion, expr: Expr) -> None:
        inputs = [self.shard(v) if isinstance(v, TensorView) else v for v in expr.inputs]
        outputs = [self.shard(tensor) for tensor in results(expr)]
        op, attrs = expr.op, expr.attrs

        def then(next_op: ops.Op, domain: Domain) -> None:
            """Records the op so far into a temporary, which `next_op` will read."""
            nonlocal op, attrs, inputs
            temporary = fusion.new_tensor(outputs[0].data_type, domain)
            fusion.append(op, inputs, [temporary], attrs, expr.source)
            op, attrs, inputs = next_op, NO_ATTRS, [temporary]

        if op is ops.SET:
            formulas = self._picked_positions(expr)
            if is_cut := any(formula != POSITION for formula in formulas):
                op, attrs = ops.PICK, Attrs(offsets=formulas)
            # An output must not share the caller's memory, nor keep a larger buffer alive.
            if results(expr)[0] in self._outputs and (is_cut or _is_view_of_input(expr)):
                then(ops.COPY, outputs[0].extents)
        elif op is ops.SLICE:
            attrs = replace(attrs, offsets=self._slice_starts(expr))
        elif op.kind is ops.OpKind.REDUCTION and _reduces_nothing(inputs, attrs):
            op, attrs = ops.RESHAPE, NO_ATTRS
        if attrs.partial_axes:
            attrs = replace(attrs, partial_axes=0)
            then(ops.BROADCAST, self._domain(results(expr)[0])[expr.attrs.partial_axes :])
        fusion.append(op, inputs, outputs, attrs, expr.source)

    def _picked_positions(self, expr: Expr) -> Shape:
        source, target = layout_of(operands(expr)[0]), layout_of(results(expr)[0])
        at = target.coordinates(self._rank)
        return tuple(
            source_position(wanted, len(held), size, at, POSITION)
            for held, wanted, size in zip(
                source.axes, target.axes, results(expr)[0].extents, strict=True
            )
        )

    def _slice_starts(self, expr: Expr) -> Shape:
        """A sharded axis is cut between periods, so its start is the shard of what lies before."""
        layout = layout_of(operands(expr)[0])
        return layout.local_shape(expr.attrs.offsets, self._rank)


def _reduces_nothing(inputs: Sequence[Val], attrs: Attrs) -> bool:
    assert isinstance(inputs[0], TensorView)
    return all(inputs[0].extents[axis] == 1 for axis in attrs.axes)


def _is_view_of_input(expr: Expr | None) -> bool:
    while expr is not None and expr.op.kind is ops.OpKind.VIEW:
        expr = expr.inputs[0].producer
    return expr is None
