"""Gives every tensor a mesh and a sharding, from the few that the user set.

Forward, each open result follows its op's operands, and the first claim on a mesh axis wins.
Backward, open operands take on the mesh and the sharding that their consumers compute in.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, form_of, layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.ops.attrs import GroupedProductAttrs
from shardfuse.ir.tiling import (
    MeshLevel,
    RaggedLevel,
    Tiling,
    has_window,
    in_blocks,
    is_ragged,
    mesh_axes,
)
from shardfuse.ir.transforms.rewrite import copy_fusion
from shardfuse.multidevice.resharding.reshard import beyond_common

Layouts = dict[TensorView, Layout]

_ELEMENTWISE = (ops.OpKind.POINTWISE, ops.OpKind.VIEW)


def propagate(original: Fusion) -> Fusion:
    return lay_out(copy_fusion(original))


def lay_out(fusion: Fusion, moves: Mapping[str, DeviceMesh] | None = None) -> Fusion:
    """The same in place, for a pass that has just made the Fusion.

    `moves` names the results of `set`s that have a mesh, and a sharding that is still open.
    """
    meshed = {tensor: layout_of(tensor) for tensor in fusion.tensors() if tensor.mesh is not None}
    fixed = {tensor: layout for tensor, layout in meshed.items() if is_chosen(tensor)}
    default = next(iter(meshed.values())).mesh if meshed else DeviceMesh([0])
    layouts = _Propagation(fusion, pinned := meshed, default).run(moves or {})
    if len(fixed) < len(meshed):
        # In nvFuser an inherited mesh means "replicated". Only the outputs can show that.
        pinned = {**fixed, **{tensor: layouts[tensor] for tensor in fusion.outputs()}}
        layouts = _Propagation(fusion, pinned, default).run(moves or {})
    if ragged := {x: held for x, held in layouts.items() if any(map(is_ragged, held.axes))}:
        # Some became so on the way back, and their other readers should follow.
        layouts = _Propagation(fusion, ragged | pinned, default).run(moves or {})
    reductions = {}
    for expr in fusion.exprs():
        if expr.op.combine and expr.outputs[0] not in fixed:
            assignment, result = operand_assignment(expr, layouts), results(expr)[0]
            if assignment.mesh == layouts[result].mesh:
                reductions[result] = assignment.reductions
    for tensor, layout in layouts.items():
        if tensor not in fixed:
            set_layout(tensor, layout, reductions.get(tensor, ()))
    return fusion


def operand_assignment(
    expr: Expr,
    layouts: Mapping[TensorView, Layout],
    for_result: bool = False,
    weakest_first: bool = False,
) -> Assignment:
    """How the operands that have a layout would have the Expr run, after the user's own choice."""
    claims = by_priority(expr, layouts)
    result = results(expr)[0]
    chosen = form_of(result).reductions if is_chosen(result) else ()
    mesh = layouts[result].mesh if any(chosen) or not claims else claims[0][1].mesh
    assignment = Assignment.unsharded(expr, mesh).reducing(chosen)
    for slot, layout in claims[::-1] if weakest_first else claims:
        assignment = assignment.following(slot, layout, for_result)
    return assignment


_for_result = partial(operand_assignment, for_result=True)
_by_the_weakest = partial(_for_result, weakest_first=True)


def by_priority(expr: Expr, layouts: Mapping[TensorView, Layout]) -> list[tuple[int, Layout]]:
    """The slots and layouts of the operands that have one, in the order that they claim."""
    claims = [(slot, layouts[x]) for slot, x in enumerate(operands(expr)) if x in layouts]
    if len(claims) < 2:
        return claims
    if (priority := expr.op.priority) is not None:
        return sorted(claims, key=lambda claim: priority.index(claim[0]))

    def strength(layout: Layout) -> tuple[int, ...]:
        return len(layout.mesh_axes), len(layout.mesh.shape), any(map(is_ragged, layout.axes))

    return sorted(claims, key=lambda claim: strength(claim[1]), reverse=True)


def is_chosen(tensor: TensorView) -> bool:
    return tensor.mesh is not None and (not tensor.mesh_is_inherited or form_of(tensor).is_sharded)


class _Propagation:
    """One sweep forward and one back, from the layouts that are `fixed`."""

    def __init__(self, fusion: Fusion, fixed: Layouts, default: DeviceMesh) -> None:
        self._fusion, self._fixed, self._default = fusion, fixed, default
        self._exprs = [x for x in fusion.exprs() if not all(map(fixed.__contains__, involved(x)))]
        self._layouts, self._outputs = dict(fixed), set(fusion.outputs())
        self._requested_layouts: dict[TensorView, list[Layout]] = {}
        # With the layouts whose ids are in the key.
        self._assignments: dict[Hashable, tuple[Assignment, object]] = {}
        # Results of a collective, which can leave them sharded for less.
        self._joined: set[TensorView] = set()
        # Made from positions, as a one-hot is, so that a rank can make just its own part.
        self._generated: set[TensorView] = set()
        # Products whose operands would shard them differently, and their casts and views.
        self._contested: set[TensorView] = set()
        # By grouping, the Exprs that compute its offsets.
        self._before_offsets = {
            number: set(fusion.ancestors([product.inputs[2]]))
            for number, product in grouped_products(fusion.exprs()).items()
        }

    def run(self, moves: Mapping[str, DeviceMesh]) -> Layouts:
        for expr in self._exprs:
            self._follow_operands(expr, moves.get(expr.outputs[0].name))
        for expr in reversed(self._exprs):
            self._settle_results(expr)
            self._request_operands(expr)
        for tensor in self._fusion.tensors():
            if tensor.producer is None:
                self._settle(tensor)
        return self._layouts

    def _follow_operands(self, expr: Expr, destination: DeviceMesh | None) -> None:
        layouts, given, made = self._layouts, operands(expr), results(expr)
        spreads = expr.op.kind in _ELEMENTWISE and not self._generated.isdisjoint(given)
        if spreads or expr.op is ops.IOTA:
            self._generated.update(made)
        if destination and given[0] in layouts:
            layouts[made[0]] = layouts[given[0]].on(destination)
        elif not layouts.keys().isdisjoint(given):
            assignment = self._once(_for_result, expr)
            if made[0] not in self._fixed and self._is_contested(expr):
                self._contested.add(made[0])
            if assignment.partial_over or (self._joined.issuperset(given) and expr.op.is_linear):
                self._joined.update(made)
            for slot, tensor in enumerate(made, len(given)):
                layout = assignment.layout_without_windows(slot)
                layouts.setdefault(tensor, self._allowed(tensor, layout))

    def _once(self, assign: Callable[[Expr, Layouts], Assignment], expr: Expr) -> Assignment:
        """Layers repeat their ops, and mostly with the very same layouts."""
        if is_chosen(results(expr)[0]):
            return assign(expr, self._layouts)
        given = involved(expr)
        held = tuple(map(self._layouts.get, given))
        key = assign, expr.op, expr.attrs, *map(id, held), *[x.extents for x in given]
        if (known := self._assignments.get(key)) is None:
            known = self._assignments[key] = assign(expr, self._layouts), held
        return known[0]

    def _settle_results(self, expr: Expr) -> None:
        """Those that nothing is known of take the mesh of the others."""
        layouts, made = self._layouts, results(expr)
        if len(made) == 1:
            if made[0] in self._contested and made[0] in self._requested_layouts:
                self._reconsider(made[0])
            return self._settle(made[0])
        known = [x for x in made if x in layouts or x in self._requested_layouts] or made
        for tensor in known:
            self._settle(tensor)
        for tensor in (tensor for tensor in made if tensor not in layouts):
            layouts[tensor] = Layout.replicated(layouts[known[0]].mesh, tensor.ndim)

    def _is_contested(self, expr: Expr) -> bool:
        if expr.op in (ops.CAST, ops.PERMUTE, ops.RESHAPE):
            return operands(expr)[0] in self._contested
        if expr.op not in (ops.LINEAR, ops.MATMUL):
            return False
        return self._once(_for_result, expr) != self._once(_by_the_weakest, expr)

    def _reconsider(self, tensor: TensorView) -> None:
        """Where operands have claimed the same mesh axis, the readers have the last word."""
        layout, (wanted, *others) = self._layouts[tensor], self._requested_layouts[tensor]
        is_agreed = wanted.mesh == layout.mesh and all(other == wanted for other in others)
        if is_agreed and not layout.contains(wanted) and wanted.mesh_axes:
            self._layouts[tensor] = wanted

    def _settle(self, tensor: TensorView) -> None:
        requested = self._requested_layouts.get(tensor, [])
        mesh = requested[0].mesh if requested else self._default
        layout = self._layouts[tensor] = self._layouts.get(tensor) or Layout.replicated(
            mesh, tensor.ndim
        )
        if tensor not in self._fixed and tensor.producer is not None:
            self._layouts[tensor] = _refined(layout, requested, tensor not in self._outputs)

    def _request_operands(self, expr: Expr) -> None:
        assignment = self._once(result_assignment, expr)
        for slot, tensor in enumerate(operands(expr)):
            wanted = assignment.layout(slot)
            is_open = tensor in self._joined or tensor in self._generated
            is_reduced = is_open and expr.op.kind is ops.OpKind.REDUCTION
            if is_reduced and wanted == self._layouts.get(tensor):
                continue  # it would do as well with shards
            # What a cat takes of a piece is no layout to keep it in.
            allowed = self._allowed(tensor, _without_windows(wanted))
            self._requested_layouts.setdefault(tensor, []).append(allowed)

    def _allowed(self, tensor: TensorView, layout: Layout) -> Layout:
        """Rows cannot be ragged before their groups' offsets are known."""

        def allowed(levels: Tiling) -> Tiling:
            numbers = (level.grouping for level in levels if isinstance(level, RaggedLevel))
            is_early = any(tensor.producer in self._before_offsets[number] for number in numbers)
            return in_blocks(levels) if is_early else levels

        if not self._before_offsets:
            return layout
        return Layout(layout.mesh, tuple(map(allowed, layout.axes)))


def _without_windows(layout: Layout) -> Layout:
    if not any(map(has_window, layout.axes)):
        return layout
    return Layout(
        layout.mesh, tuple(() if has_window(levels) else levels for levels in layout.axes)
    )


def grouped_products(exprs: Sequence[Expr]) -> dict[int, Expr]:
    """The first one of each grouping."""
    found = ((expr.attrs, expr) for expr in reversed(exprs))
    return {attrs.grouping: e for attrs, e in found if isinstance(attrs, GroupedProductAttrs)}


def result_assignment(
    expr: Expr, layouts: Mapping[TensorView, Layout], keeps_reductions: bool = True
) -> Assignment:
    """How the results would have the Expr run, after a reduction that its operands shard."""
    outputs = [(slot, layouts[y]) for slot, y in enumerate(results(expr), len(operands(expr)))]
    outputs.sort(key=lambda claim: -len(claim[1].mesh_axes))
    assignment = Assignment.unsharded(expr, outputs[0][1].mesh)
    reduces = keeps_reductions and expr.op.combine
    if reduces and (theirs := operand_assignment(expr, layouts)).partial_over:
        assignment = Assignment.unsharded(expr, theirs.mesh).reducing(theirs.reductions)
    for slot, layout in [*outputs, *by_priority(expr, layouts)]:
        if layout.mesh == assignment.mesh:
            assignment = assignment.following(slot, layout)
    return assignment


def _refined(layout: Layout, candidates: Sequence[Layout], unanimous: bool) -> Layout:
    """Adds the candidates' shardings. An axis that one consumer wants whole is best left so."""
    if all(candidate.axes in (layout.axes, ((),) * len(layout.axes)) for candidate in candidates):
        return layout
    axes = list(layout.axes)
    # Ragged rows are worth a move for the readers that would take blocks.
    for axis in range(len(axes)):
        rows = (candidate.axes[axis] for candidate in candidates if candidate.mesh == layout.mesh)
        if ragged := next(filter(is_ragged, rows), None):
            candidates = [o.with_axis(axis, _or_ragged(o.axes[axis], ragged)) for o in candidates]
            axes[axis] = _or_ragged(axes[axis], ragged)
    for candidate in candidates:
        for axis, levels in enumerate(candidate.axes if candidate.mesh == layout.mesh else ()):
            lost, added = beyond_common(axes[axis], levels)
            taken = Layout(layout.mesh, tuple(axes)).mesh_axes
            is_free = not lost and set(taken).isdisjoint(mesh_axes(added))
            agreed = all((o.mesh, o.axes[axis]) == (candidate.mesh, levels) for o in candidates)
            if is_free and (agreed or not unanimous):
                axes[axis] = levels
    return Layout(layout.mesh, tuple(axes))


def _or_ragged(levels: Tiling, ragged: Tiling) -> Tiling:
    are_blocks = all(isinstance(level, MeshLevel) for level in levels)
    return ragged if are_blocks and in_blocks(levels) == in_blocks(ragged) else levels


def propagated_layouts(before: Fusion, after: Fusion) -> str:
    given = {t.name: layout_of(t) for t in before.tensors() if t.mesh is not None}
    lines = []
    for tensor in after.tensors():
        layout, expr = layout_of(tensor), tensor.producer
        why = "given" if given.get(tensor.name) == layout else "inferred"
        made = "an input" if expr is None else f"{expr.op} at {expr.source}"
        lines.append(f"{tensor.name} {layout} on {layout.mesh}: {why}, for {made}")
    return "\n".join(lines)
