"""Turns a compute group into the mesh-free Fusion that one rank runs on its shards."""

from dataclasses import replace

from shardfuse.codegen.lowering.indexing import at_positions
from shardfuse.ir import ops
from shardfuse.ir.extent import Extent, Shape, product, row_major_strides
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.fusion import NO_ATTRS, Fusion
from shardfuse.ir.graph.layout import layout_of, tilings_of
from shardfuse.ir.graph.tensor_view import TensorView, operands, results, tensors
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.shapes import POSITION, Attrs, Domain, Reduced
from shardfuse.ir.tiling import held_before, local_length, source_position
from shardfuse.ir.transforms.rewrite import copy_value
from shardfuse.multidevice.host.join import Join
from shardfuse.segmenter import SegmentedGroup


class Localizer:
    """A shard has its tensor's name. All of a rank's Fusions share a container."""

    def __init__(self, whole: Fusion, rank: int) -> None:
        self._rank = rank
        self._outputs = set(whole.outputs())
        self._updated = {expr.inputs[1] for expr in whole.exprs() if expr.op is ops.ASSIGN}
        self._boundary = Fusion(whole.container.fork())

    def holds(self, value: Val) -> bool:
        return not isinstance(value, TensorView) or self._rank in (value.mesh or ())

    def shard(self, tensor: TensorView, into: Fusion | None = None) -> TensorView:
        shard = (into or self._boundary).new_tensor(
            tensor.data_type, self._domain(tensor), tensor.name
        )
        shard.is_host_scalar = tensor.is_host_scalar
        return shard

    def localize(self, group: SegmentedGroup) -> Fusion:
        whole, fusion = group.as_fusion(), Fusion(self._boundary.container)
        local = {
            value: self.shard(value, fusion)
            if isinstance(value, TensorView)
            else copy_value(value, fusion)
            for value in filter(self.holds, whole.vals())
        }
        for value in filter(self.holds, whole.inputs()):
            fusion.add_input(local[value])
        for expr in whole.exprs():
            if self.holds(expr.outputs[0]):
                inputs, outputs = ([local[v] for v in side] for side in (expr.inputs, expr.outputs))
                self._append(fusion, expr, inputs, outputs)
        for shard in tensors([local[tensor] for tensor in filter(self.holds, group.outputs)]):
            fusion.add_output(shard)
        return fusion

    def _domain(self, tensor: TensorView) -> Domain:
        logical, at = tensor.domain().logical, layout_of(tensor).coordinates(self._rank)
        pairs = zip(logical, tilings_of(tensor, logical), strict=True)
        sizes = ((axis, local_length(levels, axis.size, at)) for axis, levels in pairs)
        return tuple(Reduced(size) if axis.reduced else size for axis, size in sizes)

    def _append(self, fusion: Fusion, expr: Expr, inputs: list[Val], outputs: list[Val]) -> None:
        op, attrs = expr.op, expr.attrs

        def then(next_op: ops.Op, domain: Domain) -> None:
            """Records the op so far into a temporary, which `next_op` will read."""
            nonlocal op, attrs, inputs
            temporary = fusion.new_tensor(outputs[0].data_type, domain)
            fusion.append(op, inputs, [temporary], attrs, expr.source)
            op, attrs, inputs = next_op, NO_ATTRS, [temporary]

        must_copy = False
        if op is ops.SET:
            formulas = self._picked_positions(expr)
            if is_cut := any(formula != POSITION for formula in formulas):
                op, attrs = ops.PICK, Attrs(offsets=formulas)
            # An output must not share the caller's memory, nor keep a larger buffer alive.
            must_copy = expr.outputs[0] in self._outputs and (is_cut or _is_view_of_input(expr))
        elif op is ops.UNPACK_SHARD:
            op = ops.SLICE
            then(ops.RESHAPE, (product(tensors(outputs)[0].extents),))
        elif op is ops.OWN_PART:
            op = ops.RESHAPE
        elif op is ops.JOIN_CHUNKS:
            attrs = Join.attrs_for(expr, self._rank)
        elif attrs.causal or attrs.dropout:
            attrs = self._attention_starts(expr)
        elif op is ops.GROUPED_MM:
            attrs = replace(attrs, offsets=self._own_groups(expr))
        elif op in (ops.STACK_SHARDS, ops.UNSTACK_SHARDS):
            op, attrs = ops.RESHAPE, NO_ATTRS
            inputs = [_restacked(Builder(fusion, expr.source), expr, inputs, tensors(outputs)[0])]
        elif op in (ops.SLICE, ops.IOTA, *ops.GATHERS, *ops.SCATTERS):
            attrs = self._in_shards_terms(expr)
        elif op.combine and op.kind is ops.OpKind.REDUCTION and _reduces_nothing(inputs[0], attrs):
            op, attrs = ops.RESHAPE, NO_ATTRS
            if inputs[0].data_type is not outputs[0].data_type:
                inputs = fusion.record(ops.CAST, inputs, [outputs[0].data_type], expr.source)
        if attrs.partial_axes:
            attrs = replace(attrs, partial_axes=0)
            then(ops.BROADCAST, self._domain(results(expr)[0])[expr.attrs.partial_axes :])
        # A view of an input that is updated would change under its readers.
        if must_copy or (op.kind is ops.OpKind.VIEW and expr.inputs[0] in self._updated):
            then(ops.COPY, tensors(outputs)[0].extents)
        fusion.append(op, inputs, outputs, attrs, expr.source)

    def _start(self, tensor: TensorView, axis: int) -> Extent:
        layout = layout_of(tensor)
        at = layout.coordinates(self._rank)
        return source_position(layout.axes[axis], 0, tensor.extents[axis], at, 0)

    def _attention_starts(self, expr: Expr) -> Attrs:
        attrs, (query, key, *_) = expr.attrs, operands(expr)
        starts = [self._start(query, axis) for axis in range(query.ndim - 1)]
        first_key, strides = self._start(key, -2), row_major_strides(query.extents[:-1])
        first_query = sum(start * stride for start, stride in zip(starts, strides, strict=True))
        return replace(
            attrs,
            count=starts[-1] - first_key if attrs.causal else 0,
            offsets=(first_key, first_query) if attrs.dropout else (),
        )

    def _own_groups(self, expr: Expr) -> Shape:
        """The first, and the one after the last; or nothing, if the rank has all."""
        stack = next(x for x in (*operands(expr), *results(expr)) if x.ndim == 3)
        if not layout_of(stack).axes[0]:
            return ()
        first = self._start(stack, 0)
        return first, first + layout_of(stack).local_shape(stack.extents, self._rank)[0]

    def _in_shards_terms(self, expr: Expr) -> Attrs:
        """For the ops that deal in global positions."""
        attrs = expr.attrs
        tensor = (results if expr.op is ops.IOTA else operands)(expr)[-1]
        layout = layout_of(tensor)
        at = layout.coordinates(self._rank)
        axes = list(zip(layout.axes, tensor.extents, strict=True))
        if expr.op is ops.IOTA:
            places = tuple(source_position(levels, 0, n, at, POSITION) for levels, n in axes)
            return replace(attrs, offsets=at_positions(attrs.offsets or (POSITION,), places))
        if expr.op is ops.SLICE:
            starts = zip(axes, attrs.offsets, strict=True)
            return replace(attrs, offsets=tuple(held_before(*axis, at, n) for axis, n in starts))
        levels, size = axes[attrs.axes[0]]
        if not levels:
            return attrs
        return replace(attrs, offsets=(held_before(levels, size, at, POSITION),), count=size)

    def _picked_positions(self, expr: Expr) -> Shape:
        source, target = layout_of(operands(expr)[0]), layout_of(results(expr)[0])
        at = target.coordinates(self._rank)
        axes = zip(source.axes, target.axes, results(expr)[0].extents, strict=True)
        return tuple(
            source_position(wanted, len(held), n, at, POSITION) for held, wanted, n in axes
        )


def _restacked(build: Builder, expr: Expr, inputs: list[Val], result: TensorView) -> TensorView:
    """The operand, padded or trimmed to as many elements as the result has."""
    source, (axis,) = tensors(inputs)[0], expr.attrs.axes
    if expr.op is ops.UNSTACK_SHARDS:
        return build.first(source, axis + 1, result.extents[axis])
    return build.padded(source, axis, 0, result.extents[axis + 1] - source.extents[axis], inputs[1])


def _reduces_nothing(source: Val, attrs: Attrs) -> bool:
    assert isinstance(source, TensorView)
    return all(source.extents[axis] == 1 for axis in attrs.axes)


def _is_view_of_input(expr: Expr | None) -> bool:
    while expr is not None and expr.op.kind is ops.OpKind.VIEW:
        expr = expr.inputs[0].producer
    return expr is None
