"""Gives every tensor a mesh and a sharding, from the few that the user set.

Forward, each open result follows its op's operands, and the first claim on a mesh axis wins.
Backward, open operands take on the mesh and the sharding that their consumers compute in.
"""

from collections.abc import Mapping, Sequence

from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout, tilings_of
from shardfuse.ir.graph.tensor_view import TensorView, operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import MESH_AXES, DeviceMesh
from shardfuse.ir.tiling import RaggedLevel, Tiling, has_window, in_blocks, is_ragged, mesh_axes
from shardfuse.ir.transforms.rewrite import copy_fusion

Layouts = dict[TensorView, Layout]


def propagate(original: Fusion, moves: Mapping[str, DeviceMesh] | None = None) -> Fusion:
    """`moves` names the results of `set`s that have a mesh, and a sharding that is still open."""
    fusion = copy_fusion(original)
    meshed = {tensor: layout_of(tensor) for tensor in fusion.tensors() if tensor.mesh is not None}
    fixed = {tensor: layout for tensor, layout in meshed.items() if is_chosen(tensor)}
    default = next(iter(meshed.values())).mesh if meshed else DeviceMesh([0])
    layouts = _spread(fusion, pinned := meshed, default, moves or {})
    if len(fixed) < len(meshed):
        # In nvFuser an inherited mesh means "replicated". Only the outputs can show that.
        pinned = {**fixed, **{tensor: layouts[tensor] for tensor in fusion.outputs()}}
        layouts = _spread(fusion, pinned, default, moves or {})
    if ragged := {x: held for x, held in layouts.items() if any(map(is_ragged, held.axes))}:
        # Some became so on the way back, and their other readers should follow.
        layouts = _spread(fusion, ragged | pinned, default, moves or {})
    reductions = {}
    for expr in fusion.exprs():
        if expr.op.combine:
            assignment, result = operand_assignment(expr, layouts), results(expr)[0]
            if assignment.mesh == layouts[result].mesh:
                reductions[result] = assignment.reductions
    for tensor, layout in layouts.items():
        if tensor not in fixed:
            set_layout(tensor, layout, reductions.get(tensor, ()))
    return fusion


def operand_assignment(
    expr: Expr, layouts: Mapping[TensorView, Layout], for_result: bool = False
) -> Assignment:
    """How the operands that have a layout would have the Expr run, after the user's own choice."""
    claims = by_priority(expr, layouts)
    result = results(expr)[0]
    chosen = tilings_of(result, result.reduction_axes) if is_chosen(result) else ()
    mesh = layouts[result].mesh if any(chosen) or not claims else claims[0][1].mesh
    assignment = Assignment.unsharded(expr, mesh).reducing(chosen)
    for slot, layout in claims:
        assignment = assignment.following(slot, layout, for_result)
    return assignment


def by_priority(expr: Expr, layouts: Mapping[TensorView, Layout]) -> list[tuple[int, Layout]]:
    """The slots and layouts of the operands that have one, in the order that they claim."""
    claims = [(slot, layouts[x]) for slot, x in enumerate(operands(expr)) if x in layouts]
    if (priority := expr.op.priority) is not None:
        return sorted(claims, key=lambda claim: priority.index(claim[0]))

    def strength(layout: Layout) -> tuple[int, ...]:
        return len(layout.mesh_axes), len(layout.mesh.shape), any(map(is_ragged, layout.axes))

    return sorted(claims, key=lambda claim: strength(claim[1]), reverse=True)


def is_chosen(tensor: TensorView) -> bool:
    is_sharded = any(axis.parallel_type in MESH_AXES for axis in tensor.domain().loop)
    return tensor.mesh is not None and (is_sharded or not tensor.mesh_is_inherited)


def _spread(
    fusion: Fusion, fixed: Layouts, default: DeviceMesh, moves: Mapping[str, DeviceMesh]
) -> Layouts:
    layouts, outputs = dict(fixed), set(fusion.outputs())
    # Rows cannot be ragged before their groups' offsets are known.
    offsets = {e.attrs.grouping: e.inputs[2] for e in fusion.exprs() if e.attrs.grouping}
    too_early = {number: set(fusion.ancestors([ends])) for number, ends in offsets.items()}

    def allowed(tensor: TensorView, layout: Layout) -> Layout:
        def is_fit(levels: Tiling) -> bool:
            numbers = (level.grouping for level in levels if isinstance(level, RaggedLevel))
            return not any(tensor.producer in too_early[number] for number in numbers)

        if not too_early:
            return layout
        return Layout(layout.mesh, tuple(d if is_fit(d) else in_blocks(d) for d in layout.axes))

    exprs = [expr for expr in fusion.exprs() if not expr.is_scalar]
    # Results of a collective, which can leave them sharded for less.
    joined: set[TensorView] = set()
    for expr in exprs:
        if (mesh := moves.get(expr.outputs[0].name)) and (held := layouts.get(operands(expr)[0])):
            layouts[results(expr)[0]] = held.on(mesh)
        elif any(tensor in layouts for tensor in operands(expr)):
            assignment = operand_assignment(expr, layouts, for_result=True)
            passes_on = expr.op.passes_values_on or expr.op is ops.ADD
            if assignment.partial_over or (passes_on and joined.issuperset(operands(expr))):
                joined.update(results(expr))
            for slot, tensor in enumerate(results(expr), len(operands(expr))):
                layouts.setdefault(tensor, allowed(tensor, assignment.layout_without_windows(slot)))

    requested_layouts: dict[TensorView, list[Layout]] = {}

    def settle(tensor: TensorView) -> None:
        candidates = requested_layouts.get(tensor, [])
        layouts.setdefault(
            tensor, Layout.replicated(candidates[0].mesh if candidates else default, tensor.ndim)
        )
        if tensor not in fixed and tensor.producer is not None:
            layouts[tensor] = _refined(layouts[tensor], candidates, unanimous=tensor not in outputs)

    for expr in reversed(exprs):
        known = [
            tensor for tensor in results(expr) if tensor in layouts or tensor in requested_layouts
        ]
        for tensor in known or results(expr):
            settle(tensor)
        mesh = layouts[(known or results(expr))[0]].mesh
        for tensor in results(expr):
            layouts.setdefault(tensor, Layout.replicated(mesh, tensor.ndim))
        assignment = result_assignment(expr, layouts)
        for slot, tensor in enumerate(operands(expr)):
            is_reduced = tensor in joined and expr.op.kind is ops.OpKind.REDUCTION
            if is_reduced and assignment.layout(slot) == layouts[tensor]:
                continue  # it would do as well with shards
            # What a cat takes of a piece is no layout to keep it in.
            axes = (() if has_window(levels) else levels for levels in assignment.layout(slot).axes)
            requested_layouts.setdefault(tensor, []).append(
                allowed(tensor, Layout(assignment.mesh, tuple(axes)))
            )
    for tensor in fusion.tensors():
        if tensor.producer is None:
            settle(tensor)
    return layouts


def result_assignment(
    expr: Expr, layouts: Mapping[TensorView, Layout], keeps_reductions: bool = True
) -> Assignment:
    """How the results would have the Expr run, after a reduction that its operands shard."""
    outputs = [(slot, layouts[y]) for slot, y in enumerate(results(expr), len(operands(expr)))]
    outputs.sort(key=lambda claim: -len(claim[1].mesh_axes))
    assignment = Assignment.unsharded(expr, outputs[0][1].mesh)
    inputs = by_priority(expr, layouts)
    if (
        keeps_reductions
        and expr.op.combine
        and (theirs := operand_assignment(expr, layouts)).partial_over
    ):
        assignment = Assignment.unsharded(expr, theirs.mesh).reducing(theirs.reductions)
    for slot, layout in [*outputs, *inputs]:
        if layout.mesh == assignment.mesh:
            assignment = assignment.following(slot, layout)
    return assignment


def _refined(layout: Layout, candidates: Sequence[Layout], unanimous: bool) -> Layout:
    """Adds the candidates' shardings. An axis that one consumer wants whole is best left so."""
    axes = list(layout.axes)
    # Ragged rows are worth a move for the readers that would take blocks.
    for axis in range(len(axes)):
        rows = (candidate.axes[axis] for candidate in candidates if candidate.mesh == layout.mesh)
        if ragged := next(filter(is_ragged, rows), None):
            blocks = in_blocks(ragged)
            candidates = [
                o.with_axis(axis, ragged) if o.axes[axis] == blocks else o for o in candidates
            ]
            axes[axis] = ragged if axes[axis] == blocks else axes[axis]
    for candidate in candidates:
        for axis, levels in enumerate(candidate.axes if candidate.mesh == layout.mesh else ()):
            held = len(axes[axis])
            taken = Layout(layout.mesh, tuple(axes)).mesh_axes
            agreed = all((o.mesh, o.axes[axis]) == (candidate.mesh, levels) for o in candidates)
            is_free = levels[:held] == axes[axis] and set(taken).isdisjoint(
                mesh_axes(levels[held:])
            )
            if is_free and (agreed or not unanimous):
                axes[axis] = levels
    return Layout(layout.mesh, tuple(axes))


def propagated_layouts(before: Fusion, after: Fusion) -> str:
    given = {t.name: layout_of(t) for t in before.tensors() if t.mesh is not None}
    lines = []
    for tensor in after.tensors():
        layout, expr = layout_of(tensor), tensor.producer
        why = "given" if given.get(tensor.name) == layout else "inferred"
        made = "an input" if expr is None else f"{expr.op} at {expr.source}"
        lines.append(f"{tensor.name} {layout} on {layout.mesh}: {why}, for {made}")
    return "\n".join(lines)
