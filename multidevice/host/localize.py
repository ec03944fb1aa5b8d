"""Turns a compute group into the mesh-free Fusion that one rank runs on its shards."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from shardfuse.codegen.lowering.indexing import at_positions
from shardfuse.ir import ops
from shardfuse.ir.extent import Extent, Shape, evaluate, floor_div, product, row_major_strides
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Form, form_of, layout_of
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results, tensors, viewed
from shardfuse.ir.graph.values import Expr, Scalar, Val
from shardfuse.ir.mesh import Coordinates
from shardfuse.ir.ops.attrs import (
    NO_ATTRS,
    POSITION,
    AttentionAttrs,
    Attrs,
    FormulaAttrs,
    GroupedProductAttrs,
    IndexAttrs,
    PartialAttrs,
    SliceAttrs,
)
from shardfuse.ir.ops.shapes import Domain, Reduced
from shardfuse.ir.tiling import LocalLevel, Tiling, held_before, local_length, source_position
from shardfuse.ir.transforms.rewrite import copy_value
from shardfuse.multidevice.host.join import Join
from shardfuse.runtime.scheduling.lowered import form_of_value, wiring
from shardfuse.segmenter import SegmentedGroup


class Localizer:
    """A shard has its tensor's name. All of a rank's Fusions share a container."""

    def __init__(self, whole: Fusion, rank: int) -> None:
        self._rank = rank
        self._outputs = set(whole.outputs())
        self._updated = {expr.inputs[1] for expr in whole.exprs() if expr.op is ops.ASSIGN}
        # By the tensor whose memory they have: the outputs, and how many there are.
        self._returned = {viewed(tensor): tensor for tensor in whole.returned()}
        self._sharers = Counter(map(viewed, dict.fromkeys(whole.returned())))
        self._boundary = Fusion(whole.container.fork())
        self._domains: dict[Form, Domain] = {}
        self._numbers: dict[Hashable, int] = {}  # the same for equal forms

    def holds(self, value: Val) -> bool:
        return not isinstance(value, TensorView) or self._rank in (value.mesh or ())

    def shard(self, tensor: TensorView, into: Fusion | None = None) -> TensorView:
        fusion = into or self._boundary
        shard = fusion.new_tensor(tensor.data_type, self._domain(tensor), tensor.name)
        shard.is_host_scalar = tensor.is_host_scalar
        return shard

    def another(self, shard: TensorView, name: str | None) -> TensorView:
        return self._boundary.new_tensor(shard.data_type, shard.extents, name)

    def form(self, group: SegmentedGroup) -> tuple[Hashable, list[TensorView]]:
        """All that `localize` reads of it but which tensors it has, and then those tensors."""
        uses = [value for expr in group.exprs for value in expr.inputs + expr.outputs]
        scalars = [(n, form_of_value(x)) for n, x in enumerate(uses) if type(x) is Scalar]
        links, own = wiring([*tensors(uses), *group.outputs])
        exprs = [(x.op, x.attrs, x.source, len(x.inputs)) for x in group.exprs]
        return (links, *exprs, *scalars, *map(self._form, own)), own

    def _form(self, tensor: TensorView) -> Hashable:
        if (number := self._numbers.get(form := form_of(tensor))) is None:
            parts = tensor.logical_shape, form.layout, form.reductions
            number = self._numbers[form] = self._numbers.setdefault(parts, len(self._numbers))
        if not tensor.is_global and tensor not in self._returned:
            return number, tensor.data_type
        holder, output = viewed(tensor), self._returned.get(tensor)
        is_shared = holder.producer is None or self._sharers[holder] > 1
        roles = tensor in self._updated, tensor in self._outputs, output and (output.pins_ops,)
        return number, tensor.data_type, tensor.is_host_scalar, is_shared, roles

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

    def copying(self, tensor: TensorView) -> Fusion:
        """A Fusion that makes a row-major copy of a shard."""
        fusion = Fusion(self._boundary.container)
        fusion.add_input(shard := self.shard(tensor, fusion))
        source = tensor.producer.source if tensor.producer else "an input"
        fusion.add_output(Builder(fusion, source).pointwise(ops.COPY, shard))
        return fusion

    def _domain(self, tensor: TensorView) -> Domain:
        if (form := form_of(tensor)) not in self._domains:
            at = form.layout.coordinates(self._rank)
            kept, reduced = iter(form.layout.axes), iter(form.reductions)
            self._domains[form] = tuple(
                Reduced(local_length(next(reduced), axis.size, at))
                if isinstance(axis, Reduced)
                else local_length(next(kept), axis, at)
                for axis in tensor.logical_shape
            )
        return self._domains[form]

    def _append(self, fusion: Fusion, expr: Expr, inputs: list[Val], outputs: list[Val]) -> None:
        build, result = Builder(fusion, expr.source), outputs[0]
        op, inputs, attrs = self._local_form(build, expr, inputs, result)
        if expr.partial_axes:
            shape = self._domain(results(expr)[0])[expr.partial_axes :]
            own = build.record(op, *inputs, attrs=attrs, dtype=result.data_type, shape=shape)
            op, inputs, attrs = ops.BROADCAST, [own], NO_ATTRS
        if op.kind is ops.OpKind.VIEW and self._must_copy(expr, op):
            shape = tensors(outputs)[0].extents
            view = build.record(op, *inputs, attrs=attrs, dtype=result.data_type, shape=shape)
            op, inputs, attrs = ops.COPY, [view], NO_ATTRS
        fusion.append(op, inputs, outputs, attrs, expr.source)

    def _must_copy(self, expr: Expr, view: ops.Op) -> bool:
        """A view of an input that is updated would change under its readers. An output must not
        share the caller's memory or another output's, nor keep a larger buffer alive."""
        result = results(expr)[0]
        if expr.inputs[0] in self._updated:
            return True
        if expr.op.kind is not ops.OpKind.VIEW:  # as a sum over one element is, on this rank
            # A gradient stays in its bucket, as under DDP.
            output = self._returned.get(result)
            return output is not None and not (expr.op is ops.UNPACK_SHARD and output.pins_ops)
        if expr.op not in (ops.SET, ops.SEGMENT_SET) or result not in self._outputs:
            return False
        holder = viewed(result)
        return view is ops.PICK or holder.producer is None or self._sharers[holder] > 1

    def _local_form(
        self, build: Builder, expr: Expr, inputs: list[Val], result: Val
    ) -> tuple[ops.Op, list[Val], Attrs]:
        """The op that gives a rank's result, less any axes of partial results."""
        given, shape = tensors(inputs), result.extents if isinstance(result, TensorView) else ()
        match expr.op:
            case ops.SET:
                formulas = self._picked_positions(expr)
                if shape != given[0].extents or any(formula != POSITION for formula in formulas):
                    return ops.PICK, inputs, FormulaAttrs(formulas)
            case ops.UNPACK_SHARD:
                (start,) = expr.attrs_as(SliceAttrs).starts
                return ops.RESHAPE, [build.narrow(given[0], 0, start, product(shape))], NO_ATTRS
            case ops.OWN_PART:
                return ops.RESHAPE, inputs, NO_ATTRS
            case ops.JOIN_CHUNKS:
                return ops.COPY_CHUNKS, inputs, Join(expr, self._rank).as_attrs()
            case ops.STACK_SHARDS:
                missing = shape[expr.axis + 1] - given[0].extents[expr.axis]
                padded = build.padded(given[0], expr.axis, 0, missing, inputs[1])
                return ops.RESHAPE, [padded], NO_ATTRS
            case ops.UNSTACK_SHARDS:
                trimmed = build.narrow(given[0], expr.axis + 1, 0, shape[expr.axis])
                return ops.RESHAPE, [trimmed], NO_ATTRS
            case op if op in ops.STEPS and all(given[0].extents[n] == 1 for n in expr.axes):
                return ops.RESHAPE, [build.cast(given[0], result.data_type)], NO_ATTRS
        return expr.op, inputs, self._local_attrs(expr)

    def _local_attrs(self, expr: Expr) -> Attrs:
        """Some attrs deal in global positions, or in axes of partial results."""
        attrs = expr.attrs
        if isinstance(attrs, PartialAttrs):
            attrs = replace(attrs, partial_axes=0)
        match attrs:
            case AttentionAttrs() if attrs.causal or attrs.dropout:
                return self._attention_starts(expr, attrs)
            case GroupedProductAttrs():
                return replace(attrs, own_groups=self._own_groups(expr))
            case FormulaAttrs(formulas):
                axes, at = self._axes_of(results(expr)[0])
                places = tuple(source_position(levels, 0, n, at, POSITION) for levels, n in axes)
                return FormulaAttrs(at_positions(formulas or (POSITION,), places))
            case SliceAttrs(starts):
                axes, at = self._axes_of(operands(expr)[0])
                pairs = zip(axes, starts, strict=True)
                return SliceAttrs(tuple(held_before(*axis, at, start) for axis, start in pairs))
            case IndexAttrs():
                axes, at = self._axes_of(operands(expr)[-1])
                levels, length = axes[attrs.axis]
                if levels:
                    before = held_before(levels, length, at, POSITION)
                    return replace(attrs, held_before=before, length=length)
        return attrs

    def _axes_of(self, tensor: TensorView) -> tuple[list[tuple[Tiling, Extent]], Coordinates]:
        layout = layout_of(tensor)
        return list(zip(layout.axes, tensor.extents, strict=True)), layout.coordinates(self._rank)

    def _start(self, tensor: TensorView, axis: int) -> Extent:
        layout = layout_of(tensor)
        at = layout.coordinates(self._rank)
        return source_position(layout.axes[axis], 0, tensor.extents[axis], at, 0)

    def _attention_starts(self, expr: Expr, attrs: AttentionAttrs) -> Attrs:
        query, key, *_ = operands(expr)
        starts = [self._start(query, axis) for axis in range(query.ndim - 1)]
        first_key, strides = self._start(key, -2), row_major_strides(query.extents[:-1])
        first_query = sum(start * stride for start, stride in zip(starts, strides, strict=True))
        if attrs.dropout:
            attrs = replace(attrs, first_key=first_key, first_query=first_query)
        rows = layout_of(query).axes[-2]
        apart = evaluate(rows[0].block, {}) if rows and isinstance(rows[0], LocalLevel) else 1
        diagonal = floor_div(starts[-1] - first_key, apart)
        return replace(attrs, diagonal=diagonal, skipped=apart - 1) if attrs.causal else attrs

    def _own_groups(self, expr: Expr) -> Shape:
        """The first, and the one after the last; or nothing, if the rank has all."""
        stack = next(x for x in involved(expr) if x.ndim == 3)
        if not layout_of(stack).axes[0]:
            return ()
        first = self._start(stack, 0)
        return first, first + layout_of(stack).local_shape(stack.extents, self._rank)[0]

    def _picked_positions(self, expr: Expr) -> Shape:
        source, target = layout_of(operands(expr)[0]), layout_of(results(expr)[0])
        at = target.coordinates(self._rank)
        axes = zip(source.axes, target.axes, results(expr)[0].extents, strict=True)
        return tuple(
            source_position(wanted, len(held), n, at, POSITION) for held, wanted, n in axes
        )
