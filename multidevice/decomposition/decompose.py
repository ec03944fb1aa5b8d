"""Rewrites a Fusion until no Expr both computes and communicates.

What is left to communicate is a `set`, or a reduction of axes that hold one partial result a rank:

    [t, r{h}]  ->  [x{4}, t, rx{4}, r{h/4}]  ->  [rx{4}, t]
                   one sum for each rank         all-reduce
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.graph.fusion import NO_ATTRS, Fusion
from shardfuse.ir.graph.laid_out import LaidOut
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout, tilings_of
from shardfuse.ir.graph.tensor_view import TensorView, operands, results, tensors
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.shapes import Attrs, Reduced
from shardfuse.ir.tiling import MeshLevel, has_window, is_ragged
from shardfuse.ir.transforms.rewrite import copy_value
from shardfuse.multidevice.decomposition.experts import routing
from shardfuse.multidevice.decomposition.ring_attention import Ring, record_ring, ring_for
from shardfuse.multidevice.propagation.propagate import operand_assignment, result_assignment
from shardfuse.multidevice.resharding.reshard import (
    after_reduction,
    elements_received,
    elements_reduced,
    route,
)

# These show every element of their operand.
_WHOLE_VIEWS = (ops.RESHAPE, ops.PERMUTE, ops.BROADCAST, ops.SQUEEZE, ops.EXPAND)


def decompose(fusion: Fusion, sizes: Sizes, partial_dtype: DataType = DataType.Float) -> Fusion:
    """`sizes` only weigh one plan against another; the result is right for any.

    The ranks' parts of a half product are added in `partial_dtype`.
    """
    return _Decomposer(fusion, sizes, partial_dtype).run()


def _joined_as(dtype: DataType) -> DataType:
    """Not every library has every integer."""
    if dtype.is_small_integer:
        return DataType.Int32
    return DataType.Int if dtype is DataType.UInt64 else dtype


class _Decomposer:
    _origin: Expr  # the one being rewritten

    def __init__(self, original: Fusion, sizes: Sizes, partial_dtype: DataType) -> None:
        self._original = original
        self._sizes = sizes
        self._partial_dtype = partial_dtype
        self._layouts = {tensor: layout_of(tensor) for tensor in original.tensors()}
        self._fusion = Fusion(original.container.fork())
        self._fusion.requirements = dict(original.requirements)
        self._copies = {value: copy_value(value, self._fusion) for value in original.vals()}
        # For each tensor, the ones with the same values: a resharding is done once and shared.
        self._resharded_copies: dict[TensorView, dict[Layout, TensorView]] = {}
        # For each sum across ranks, what the ranks hold before it.
        self._summands: dict[TensorView, TensorView] = {}
        read = (value for expr in original.exprs() for value in expr.inputs)
        self._readers = Counter([*read, *original.outputs()])

    def run(self) -> Fusion:
        for value in self._original.inputs():
            self._fusion.add_input(self._copies[value])
        for expr in self._original.exprs():
            self._origin = expr
            inputs = [self._copies[value] for value in expr.inputs]
            outputs = [self._copies[value] for value in expr.outputs]
            if expr.is_scalar or expr.op in ops.ON_SHARDS:
                self._append(expr.op, inputs, outputs, expr.attrs)
            elif expr.op is ops.IOTA:  # its operand has done its part
                self._append(expr.op, [], outputs, expr.attrs)
            elif expr.op is ops.SET:
                self._move_into(tensors(inputs)[0], tensors(outputs)[0])
            elif (ring := ring_for(expr, self._layouts)) is not None:
                self._attend_in_ring(expr, ring, tensors(inputs), tensors(outputs))
            elif (routed := routing(expr, self._layouts)) is not None:
                self._route(expr, *routed, tensors(outputs)[0])
            elif not self._adds_partial_sums(expr, inputs, tensors(outputs)[0]):
                self._compute(expr, inputs, tensors(outputs))
        for tensor in tensors([self._copies[output] for output in self._original.outputs()]):
            self._fusion.add_output(tensor)
        return self._fusion

    def _compute(self, expr: Expr, inputs: list[Val], outputs: list[TensorView]) -> None:
        options = [result_assignment(expr, self._layouts)]
        if operands(expr):
            options.append(theirs := operand_assignment(expr, self._layouts))
            held = enumerate(self._layouts[tensor] for tensor in operands(expr))
            if theirs.partial_over and not all(x.contains(theirs.layout(n)) for n, x in held):
                # An operand moves either way, and moving another may spare the partial results.
                options.append(result_assignment(expr, self._layouts, keeps_reductions=False))
        if expr.op is ops.ASSIGN:  # it must run where its target lies
            target = self._layouts[operands(expr)[1]]
            options = [Assignment.unsharded(expr, target.mesh).following(1, target)]
            set_layout(outputs[0], target)
        if expr.op is ops.ORDERED_COPY:  # a collective after it would lose the order
            target = self._layouts[results(expr)[0]]
            options = [Assignment.unsharded(expr, target.mesh).following(-1, target)]
        assignment = options[0]
        if any(option != assignment for option in options):
            assignment = min(options, key=lambda option: self._cost(expr, option))
        if assignment.partial_over:
            self._compute_in_parts(expr, assignment, tensors(inputs), outputs[0])
            return
        slots = iter(range(len(inputs)))
        placed = [
            self._moved(value, assignment.layout(next(slots)))
            if isinstance(value, TensorView)
            else value
            for value in inputs
        ]
        computed = [
            self._holder(tensor, assignment.layout(slot))
            for slot, tensor in enumerate(outputs, len(operands(expr)))
        ]
        self._append(expr.op, placed, computed, expr.attrs)
        for made, wanted in zip(computed, outputs, strict=True):
            if made is not wanted:
                self._move_into(made, wanted)

    def _attend_in_ring(
        self, expr: Expr, ring: Ring, inputs: list[TensorView], outputs: list[TensorView]
    ) -> None:
        placed = list(map(self._moved, inputs, ring.placed))
        for made, output in zip(record_ring(self._build, expr, ring, placed), outputs, strict=True):
            self._move_into(self._build.cast(made, output.data_type), output)

    def _route(
        self, expr: Expr, given: list[tuple[TensorView, Layout]], layout: Layout, output: TensorView
    ) -> None:
        placed = [self._moved(tensors([self._copies[x]])[0], wanted) for x, wanted in given]
        op, dtype = ops.ROUTED[expr.op], output.data_type
        self._move_into(self._build.record(op, placed, layout, dtype, output.extents), output)

    def _cost(self, expr: Expr, assignment: Assignment) -> float:
        total = 0.0
        for slot, tensor in enumerate([*operands(expr), *results(expr)]):
            held, used = self._layouts[tensor], assignment.layout(slot)
            shape = evaluate_all(tensor.extents, self._sizes)
            if tensor.producer is expr:
                if assignment.partial_over:
                    partial, used = used, after_reduction(used, assignment.partial_over, held)
                    joining = elements_reduced(partial, assignment.partial_over, used, shape)
                    total += joining * tensor.data_type.itemsize
                total += elements_received(used, held, shape) * tensor.data_type.itemsize
            else:
                lacking = self._lacking(tensors([self._copies[tensor]])[0], used)
                total += lacking * tensor.data_type.itemsize
        return total

    def _compute_in_parts(
        self, expr: Expr, assignment: Assignment, inputs: list[TensorView], output: TensorView
    ) -> None:
        """Each rank reduces its own share, and one collective joins the shares."""
        mesh, result = assignment.mesh, assignment.layout(len(inputs))
        addends = inputs[expr.op.addend :] if expr.op.addend is not None else []
        placed = [
            self._moved(tensor, assignment.layout(slot))
            for slot, tensor in enumerate(inputs[: len(inputs) - len(addends)])
        ]
        parts = [(MeshLevel(axis, mesh.axis_size(axis)),) for axis in assignment.partial_over]
        counts = [level.ways for (level,) in parts]
        is_half_product = expr.op.kind is ops.OpKind.LIBRARY and output.data_type.is_half
        wide = output.data_type.widened
        carried = self._partial_dtype if is_half_product else wide
        widens = is_half_product and carried is not output.data_type
        dtype = wide if widens else carried
        partial = self._fusion.new_tensor(dtype, (*counts, *output.logical_shape))
        for axis in partial.axes[: len(parts)]:
            axis.rfactored = True
        set_layout(partial, Layout(mesh, (*parts, *result.axes)), assignment.reductions)
        attrs = replace(expr.attrs, partial_axes=len(parts), widens=widens or expr.attrs.widens)
        self._append(expr.op, placed, [partial], attrs)
        partial = self._build.cast(partial, carried)
        assert expr.op.combine is not None
        joined = self._join(partial, ops.BY_NAME[expr.op.combine], output)
        for addend in addends:
            joined = self._add_once(self._build.cast(joined, wide), addend, assignment, len(inputs))
        if expr.op.combine == ops.SUM.name and not addends:
            self._summands[output] = partial
        self._move_into(self._build.cast(joined, output.data_type), output)

    def _adds_partial_sums(self, expr: Expr, inputs: list[Val], output: TensorView) -> bool:
        """Adds sums that nothing else reads before they are joined, so that one collective does."""
        summands = [self._summands[x] for x in tensors(inputs) if x in self._summands]
        is_private = all(self._readers[value] == 1 for value in expr.inputs)
        if not summands or len(summands) < len(inputs) or not is_private:
            return False
        if expr.op is ops.CAST and inputs[0].data_type.widened is output.data_type.widened:
            self._summands[output] = summands[0]
        if expr.op is not ops.ADD or len({(x.extents, layout_of(x)) for x in summands}) > 1:
            return False
        dtype = output.data_type.widened
        total = self._pointwise(ops.ADD, dtype, [self._build.cast(x, dtype) for x in summands])
        if len({x.data_type for x in summands}) == 1:  # halves, if that was asked for
            total = self._build.cast(total, summands[0].data_type)
        self._summands[output] = total
        self._move_into(
            self._build.cast(self._join(total, ops.SUM, output), output.data_type), output
        )
        return True

    def _join(self, partial: TensorView, combine: ops.Op, output: TensorView) -> TensorView:
        """Reduces the leading axes, which hold one result for each rank, towards `output`."""
        dtype, held, count = partial.data_type, layout_of(partial), partial.ndim - output.ndim
        mesh, parts, counts = held.mesh, held.axes[:count], partial.extents[:count]
        result = Layout(mesh, held.axes[count:])
        shares = self._build.cast(partial, _joined_as(dtype))
        is_extreme = combine in (ops.MAX, ops.MIN)
        is_ordered = is_extreme and dtype.is_floating
        is_offset = is_extreme and dtype is DataType.UInt64
        if is_ordered:
            shares = self._as_ordered_integers(shares, combine)
        if is_offset:
            shares = self._flip_sign_bit(shares)
        joined = self._fusion.new_tensor(shares.data_type, (*map(Reduced, counts), *output.extents))
        if combine is ops.PROD and dtype.is_complex:  # which neither NCCL nor Gloo can multiply
            shares = self._moved(shares, Layout(mesh, (*[()] * len(parts), *result.axes)))
            set_layout(joined, result)
        else:
            layout = after_reduction(result, Layout(mesh, parts).mesh_axes, layout_of(output))
            set_layout(joined, layout, parts if layout.mesh == mesh else ())
        self._append(combine, [shares], [joined], Attrs(axes=tuple(range(len(parts)))))
        if is_ordered:
            flipped = self._flip_negatives(joined)
            joined = self._pointwise(ops.BITCAST, partial.data_type, [flipped])
        return self._flip_sign_bit(joined) if is_offset else joined

    def _add_once(
        self, total: TensorView, addend: TensorView, assignment: Assignment, slot: int
    ) -> TensorView:
        """Adds the op's last operand to its result, whose slot is `slot`."""
        factors = assignment.factors
        axes = [f.axes[slot][0] for f in factors if f.axes[slot - 1]]
        layout = layout_of(total)
        shape = tuple(size if axis in axes else 1 for axis, size in enumerate(total.extents))
        # An axis of size 1 cannot stay sharded through a broadcast, so it is cut afterwards.
        kept = [
            () if size == 1 else levels for size, levels in zip(shape, layout.axes, strict=True)
        ]
        placed = self._moved(addend, Layout(layout.mesh, tuple(kept[a] for a in sorted(axes))))
        spread = self._fusion.new_tensor(addend.data_type, shape)
        set_layout(spread, Layout(layout.mesh, tuple(kept)))
        self._append(ops.BROADCAST, [placed], [spread])
        matching = zip(shape, total.extents, layout.axes, strict=True)
        cut = tuple(levels if size == whole else () for size, whole, levels in matching)
        widened = self._build.cast(self._moved(spread, Layout(layout.mesh, cut)), total.data_type)
        return self._pointwise(ops.ADD, total.data_type, [total, widened])

    def _as_ordered_integers(self, floats: TensorView, combine: ops.Op) -> TensorView:
        """Integers in the floats' order, where NaN wins: MPI and Gloo drop a floating NaN."""
        dtype = floats.data_type.bits
        ordered = self._flip_negatives(self._pointwise(ops.BITCAST, dtype, [floats]))
        is_nan = self._pointwise(ops.NE, DataType.Bool, [floats, floats])
        winning = self._fusion.constant(dtype, dtype.limits[combine is ops.MAX])
        return self._pointwise(ops.WHERE, dtype, [is_nan, winning, ordered])

    def _flip_negatives(self, bits: TensorView) -> TensorView:
        """Between sign-and-magnitude order and two's complement, either way."""
        dtype = bits.data_type
        zero, magnitude = (self._fusion.constant(dtype, n) for n in (0, dtype.limits[1]))
        negative = self._pointwise(ops.LT, DataType.Bool, [bits, zero])
        flipped = self._pointwise(ops.BITWISE_XOR, dtype, [bits, magnitude])
        return self._pointwise(ops.WHERE, dtype, [negative, flipped, bits])

    def _flip_sign_bit(self, bits: TensorView) -> TensorView:
        """Between unsigned order and signed, either way."""
        sign = self._fusion.constant(bits.data_type, bits.data_type.limits[0])
        return self._pointwise(ops.BITWISE_XOR, bits.data_type, [bits, sign])

    @property
    def _build(self) -> LaidOut:
        return LaidOut(self._fusion, f"{self._origin.source} (for {self._origin.op})")

    def _pointwise(self, op: ops.Op, dtype: DataType, inputs: list[Val]) -> TensorView:
        return self._build.pointwise(op, *inputs, dtype=dtype)

    def _holder(self, tensor: TensorView, layout: Layout) -> TensorView:
        """A tensor for a local result: the user's own, if it is laid out so."""
        if layout_of(tensor) == layout and not any(tilings_of(tensor, tensor.reduction_axes)):
            return tensor
        holder = self._fusion.new_tensor(tensor.data_type, tensor.logical_shape)
        set_layout(holder, layout)
        return holder

    def _copies_of(self, tensor: TensorView) -> dict[Layout, TensorView]:
        return self._resharded_copies.setdefault(tensor, {layout_of(tensor): tensor})

    def _lacking(self, tensor: TensorView, layout: Layout) -> float:
        while (behind := self._behind_view(tensor, layout)) is not None:
            tensor, layout = behind
        shape = evaluate_all(tensor.extents, self._sizes)
        return min(elements_received(held, layout, shape) for held in self._copies_of(tensor))

    def _behind_view(self, tensor: TensorView, layout: Layout) -> tuple[TensorView, Layout] | None:
        """What to move in the place of a view, so that all views of one tensor share the move."""
        view = tensor.producer
        if view is None or view.op not in _WHOLE_VIEWS or any(map(has_window, layout.axes)):
            return None
        if any(held.contains(layout) for held in self._copies_of(tensor)):
            return None
        assignment = Assignment.unsharded(view, layout.mesh).following(1, layout)
        return (operands(view)[0], assignment.layout(0)) if assignment.layout(1) == layout else None

    def _moved(self, tensor: TensorView, layout: Layout) -> TensorView:
        """The same values in this layout."""
        views = []
        while (behind := self._behind_view(tensor, layout)) is not None:
            views.append((tensor, layout))
            tensor, layout = behind
        moved = self._from_nearest_copy(tensor, layout)
        for viewed, layout in reversed(views):
            source, moved = moved, self._fusion.new_tensor(viewed.data_type, viewed.extents)
            set_layout(moved, layout)
            view = viewed.producer
            assert view is not None
            self._append(view.op, [source], [moved], view.attrs)
            self._copies_of(viewed)[layout] = moved
        return moved

    def _from_nearest_copy(self, tensor: TensorView, layout: Layout) -> TensorView:
        copies = self._copies_of(tensor)
        if layout not in copies:
            shape = evaluate_all(tensor.extents, self._sizes)
            nearest = min(
                copies,
                key=lambda held: (
                    not held.contains(layout),
                    any(map(is_ragged, held.axes)),  # or the offsets might come to need it
                    elements_received(held, layout, shape),
                ),
            )
            previous = copies[nearest]
            for step in route(nearest, layout):
                if step not in copies:
                    copies[step] = self._fusion.new_tensor(tensor.data_type, tensor.extents)
                    set_layout(copies[step], step)
                    self._append(ops.SET, [previous], [copies[step]])
                previous = copies[step]
        return copies[layout]

    def _move_into(self, tensor: TensorView, output: TensorView) -> None:
        layout, copies = layout_of(output), self._copies_of(tensor)
        holds_it = next((held for held in reversed(copies) if held.contains(layout)), None)
        before_last = holds_it or [layout_of(tensor), *route(layout_of(tensor), layout)][-2]
        # The reduction is done, so its axes no longer say anything.
        if output.reduction_axes:
            set_layout(output, layout)
        self._append(ops.SET, [self._moved(tensor, before_last)], [output])
        copies.setdefault(layout, output)
        self._resharded_copies[output] = copies

    def _append(
        self, op: ops.Op, inputs: Sequence[Val], outputs: Sequence[Val], attrs: Attrs = NO_ATTRS
    ) -> None:
        origin = self._origin
        source = origin.source if op is origin.op else f"{origin.source} (for {origin.op})"
        self._fusion.append(op, inputs, outputs, attrs, source)
