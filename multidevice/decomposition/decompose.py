"""Rewrites a Fusion until no Expr both computes and communicates.

What is left to communicate is a `set`, or a reduction of axes that hold one partial result a rank:

    [t, r{h}]  ->  [x{4}, t, rx{4}, r{h/4}]  ->  [rx{4}, t]
                   one sum for each rank         all-reduce
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace

from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment
from shardfuse.ir.extent import Extent, Requirement, Sizes, exceeds
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, form_of, layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results, tensors
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.attrs import PartialAttrs, ProductAttrs, ReductionAttrs
from shardfuse.ir.ops.shapes import Reduced
from shardfuse.ir.tiling import MeshLevel
from shardfuse.ir.transforms.rewrite import copy_values
from shardfuse.multidevice.cost import cost_of_moving, cost_of_reducing
from shardfuse.multidevice.decomposition.addends import with_addend
from shardfuse.multidevice.decomposition.ordered_integers import as_carried, from_carried
from shardfuse.multidevice.decomposition.resharder import Resharder
from shardfuse.multidevice.decomposition.ring_attention import Ring, record_ring, ring_for
from shardfuse.multidevice.decomposition.routing import routed_form
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.multidevice.propagation.propagate import (
    is_chosen,
    operand_assignment,
    result_assignment,
)
from shardfuse.multidevice.resharding.reshard import after_reduction
from shardfuse.stack import with_note


def decompose(
    fusion: Fusion,
    sizes: Sizes,
    options: PlanOptions | None = None,
    guards: list[Requirement] | None = None,
) -> Fusion:
    """`sizes` only weigh one plan against another; the result is right for any. It adds `guards`
    for the sizes at which attention's ring and the experts' routing are cut as they are here.

    The ranks' parts of a half product are added in the options' `partial_dtype`. Those of any
    other reduction of halves are joined in float32, except in an errand.
    """
    is_long = functools.partial(exceeds, sizes=sizes, guards=[] if guards is None else guards)
    return _Decomposer(fusion, sizes, options or PlanOptions()).run(is_long)


def _form(expr: Expr) -> Hashable:
    return expr.op, expr.attrs, *map(form_of, involved(expr)), *map(is_chosen, results(expr)[:1])


class _Decomposer:
    _origin: Expr  # the one being rewritten
    _build: Builder

    def __init__(self, original: Fusion, sizes: Sizes, options: PlanOptions) -> None:
        self._original = original
        self._sizes, self._cluster = sizes, options.cluster
        self._partial_dtype, self._widens_sums = options.partial_dtype, not options.is_errand
        self._layouts = {tensor: layout_of(tensor) for tensor in original.tensors()}
        self._fusion, self._copies = copy_values(original)
        self._resharder = Resharder(sizes, options.cluster)
        # For each sum across ranks, what the ranks hold before it.
        self._summands: dict[TensorView, TensorView] = {}
        # By an Expr's form, how it runs, where there is nothing to weigh.
        self._only_options: dict[Hashable, Assignment] = {}
        self._local: set[Hashable] = set()  # those of them that need nothing moved
        self._readers = original.readers()

    def run(self, is_long: Callable[[Extent, int], bool]) -> Fusion:
        for expr in self._original.exprs():
            inputs = [self._copies[value] for value in expr.inputs]
            outputs = [self._copies[value] for value in expr.outputs]
            is_local = _form(expr) in self._local and self._summands.keys().isdisjoint(inputs)
            if is_local or expr.is_scalar or expr.op.is_on_shards:
                self._fusion.append_like(expr, inputs, outputs)
                continue
            source = with_note(expr.source, "" if expr.op is ops.SET else f" (for {expr.op})")
            self._origin, self._build = expr, Builder(self._fusion, source)
            if expr.op is ops.IOTA:  # its operand has done its part
                self._fusion.append_like(expr, [], outputs)
            elif expr.op is ops.SET:
                self._move_into(tensors(inputs)[0], tensors(outputs)[0])
            elif (ring := ring_for(expr, self._layouts, is_long)) is not None:
                self._attend_in_ring(expr, ring, tensors(inputs), tensors(outputs))
            elif (routed := routed_form(expr, self._layouts, is_long)) is not None:
                self._route(expr, *routed, tensors(outputs)[0])
            elif not self._adds_partial_sums(expr, inputs, tensors(outputs)[0]):
                self._compute(expr, inputs, tensors(outputs))
        return self._fusion

    def _cheapest(self, expr: Expr) -> Assignment:
        if (slot := -1 if expr.op.fixes_memory_order else expr.op.updates) is not None:
            # It runs where its target lies, or its result, as a collective would lose the order.
            target = self._layouts[involved(expr)[slot]]
            return Assignment.unsharded(expr, target.mesh).following(slot, target)
        if (known := self._only_options.get(key := _form(expr))) is not None:
            return known
        options = {result_assignment(expr, self._layouts): 1}  # each with its cost's weight
        if operands(expr):
            options[theirs := operand_assignment(expr, self._layouts)] = 1
            held = enumerate(self._layouts[tensor] for tensor in operands(expr))
            if expr.op.combine and not all(x.contains(theirs.layout(n)) for n, x in held):
                # An operand moves either way, and it may be cheaper to move another.
                options[result_assignment(expr, self._layouts, keeps_reductions=False)] = 1
                # This must save half, as what the others gather often serves two products.
                options.setdefault(operand_assignment(expr, self._layouts, weakest_first=True), 2)
        if len(options) == 1:
            return self._only_options.setdefault(key, next(iter(options)))
        return min(options, key=lambda option: options[option] * self._cost(expr, option))

    def _compute(self, expr: Expr, inputs: list[Val], outputs: list[TensorView]) -> None:
        assignment = self._cheapest(expr)
        if expr.op.updates is not None:
            set_layout(outputs[0], self._layouts[operands(expr)[expr.op.updates]])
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
        self._fusion.append_like(expr, placed, computed)
        if (placed, computed) == (inputs, outputs) and (form := _form(expr)) in self._only_options:
            self._local.add(form)
        for made, wanted in zip(computed, outputs, strict=True):
            if made is not wanted:
                self._move_into(made, wanted)

    def _attend_in_ring(
        self, expr: Expr, ring: Ring, inputs: list[TensorView], outputs: list[TensorView]
    ) -> None:
        placed = list(map(self._moved, inputs, ring.placed))
        for made, output in zip(record_ring(self._build, expr, ring, placed), outputs, strict=True):
            self._move_into(made, output)

    def _route(
        self, expr: Expr, given: list[tuple[TensorView, Layout]], layout: Layout, output: TensorView
    ) -> None:
        placed = [self._moved(tensors([self._copies[x]])[0], wanted) for x, wanted in given]
        op, dtype = ops.ROUTED[expr.op], output.data_type
        routed = self._build.record(op, *placed, dtype=dtype, shape=output.extents, layout=layout)
        self._move_into(routed, output)

    def _cost(self, expr: Expr, assignment: Assignment) -> float:
        given = tensors(self._copies[tensor] for tensor in operands(expr))
        total = sum(self._resharder.lacking(x, assignment.layout(n)) for n, x in enumerate(given))
        for slot, tensor in enumerate(results(expr), len(given)):
            made, wanted = assignment.layout(slot), self._layouts[tensor]
            if over := assignment.partial_over:
                partial, made = made, after_reduction(made, over, wanted)
                total += cost_of_reducing(tensor, partial, made, over, self._sizes, self._cluster)
            total += cost_of_moving(tensor, made, wanted, self._sizes, self._cluster)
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
        carried = wide if self._widens_sums else output.data_type
        carried = self._partial_dtype if is_half_product else carried
        widens = is_half_product and carried is not output.data_type
        domain, layout = (*counts, *output.logical_shape), Layout(mesh, (*parts, *result.axes))
        dtype = wide if widens else carried
        partial = self._build.tensor(dtype, domain, layout, assignment.reductions)
        for axis in partial.axes[: len(parts)]:
            axis.rfactored = True
        attrs = replace(expr.attrs_as(PartialAttrs), partial_axes=len(parts))
        if widens and isinstance(attrs, ProductAttrs):
            attrs = replace(attrs, widens=True)
        self._fusion.append(expr.op, placed, [partial], attrs, expr.source)
        partial = self._build.cast(partial, carried)
        joined = self._join(partial, expr.op.combiner, output)
        for addend in addends:
            joined = self._add_once(self._build.cast(joined, wide), addend, assignment, len(inputs))
        if expr.op.combiner is ops.SUM and not addends:
            self._summands[output] = partial
        self._move_into(joined, output)

    def _adds_partial_sums(self, expr: Expr, inputs: list[Val], output: TensorView) -> bool:
        """Adds sums that nothing else reads before they are joined, so that one collective does."""
        summands = [self._summands[x] for x in tensors(inputs) if x in self._summands]
        is_private = all(len(self._readers[value]) == 1 for value in expr.inputs)
        if not summands or len(summands) < len(inputs) or not is_private:
            return False
        if expr.op is ops.CAST and inputs[0].data_type.widened is output.data_type.widened:
            self._summands[output] = summands[0]
        if expr.op is not ops.ADD or len({(x.extents, layout_of(x)) for x in summands}) > 1:
            return False
        dtype = output.data_type.widened
        total = self._build.pointwise(ops.ADD, *(self._build.cast(x, dtype) for x in summands))
        if len({x.data_type for x in summands}) == 1:  # halves, if that was asked for
            total = self._build.cast(total, summands[0].data_type)
        self._summands[output] = total
        self._move_into(self._join(total, ops.SUM, output), output)
        return True

    def _join(self, partial: TensorView, combine: ops.Op, output: TensorView) -> TensorView:
        """Reduces the leading axes, which hold one result for each rank, towards `output`."""
        held, count = layout_of(partial), partial.ndim - output.ndim
        mesh, parts, counts = held.mesh, held.axes[:count], partial.extents[:count]
        result, shares = Layout(mesh, held.axes[count:]), as_carried(self._build, partial, combine)
        joined = self._fusion.new_tensor(shares.data_type, (*map(Reduced, counts), *output.extents))
        if combine is ops.PROD and shares.data_type.is_complex:  # which NCCL and Gloo cannot do
            shares = self._moved(shares, Layout(mesh, (*[()] * len(parts), *result.axes)))
            set_layout(joined, result)
        else:
            layout = after_reduction(result, Layout(mesh, parts).mesh_axes, layout_of(output))
            set_layout(joined, layout, parts if layout.mesh == mesh else ())
        source = self._origin.source if combine is self._origin.op else self._build.source
        attrs = ReductionAttrs(tuple(range(count)))
        self._fusion.append(combine, [shares], [joined], attrs, source)
        return from_carried(self._build, joined, combine, partial.data_type)

    def _add_once(
        self, total: TensorView, addend: TensorView, assignment: Assignment, slot: int
    ) -> TensorView:
        """Adds the op's last operand to its result, whose slot is `slot`."""
        axes = [f.axes[slot][0] for f in assignment.factors if f.axes[slot - 1]]
        return with_addend(self._build, total, addend, axes, self._moved)

    def _holder(self, tensor: TensorView, layout: Layout) -> TensorView:
        """A tensor for a local result: the user's own, if it is laid out so."""
        if layout_of(tensor) == layout and not any(form_of(tensor).reductions):
            return tensor
        return self._build.tensor(tensor.data_type, tensor.logical_shape, layout)

    def _moved(self, tensor: TensorView, layout: Layout) -> TensorView:
        return self._resharder.moved(self._build, tensor, layout)

    def _move_into(self, tensor: TensorView, output: TensorView) -> None:
        """Converts it too."""
        self._resharder.move_into(self._build, self._build.cast(tensor, output.data_type), output)
