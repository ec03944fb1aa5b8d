"""What must hold after each stage of planning. A failure is a bug in the pass before it."""

from collections import Counter
from collections.abc import Sequence

from shardfuse.errors import VerificationError
from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding, joins_parts
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.loops import Loop, Scope, indices_of, loop_at
from shardfuse.ir.graph.tensor_view import TensorView, operands, results, tensors
from shardfuse.ir.graph.values import Expr, Scalar
from shardfuse.ir.ops.attrs import GroupedProductAttrs
from shardfuse.ir.ops.shapes import Reduced
from shardfuse.multidevice.propagation.propagate import is_chosen
from shardfuse.multidevice.scheduling.streams import OPEN
from shardfuse.segmenter.groups import COMMUNICATION
from shardfuse.segmenter.segmented_fusion import SegmentedFusion


def verify_ir(fusion: Fusion, original: Fusion) -> None:
    """Each value is defined once before it is read, and the caller sees what it saw before."""
    defined = set(fusion.inputs())
    for expr in fusion.exprs():
        for value in expr.inputs:
            is_constant = isinstance(value, Scalar) and value.value is not None
            ensure(is_constant or value in defined, "{} is read before it is defined", value)
        for value in expr.outputs:
            ensure(value not in defined and value.producer is expr, "{} is defined twice", value)
        defined.update(expr.outputs)
        _verify_shapes(expr)
    for tensor in fusion.outputs():
        ensure(tensor in defined, "the output {} is never defined", tensor)
    for name, count in Counter(tensor.name for tensor in fusion.tensors()).items():
        ensure(count == 1, "two tensors are named {}", name)
    ensure(_signature(fusion) == _signature(original), "the inputs or the outputs have changed")


def _verify_shapes(expr: Expr) -> None:
    """Sizes that differ only in spelling are left to the Fusion's requirements."""
    has_some_groups = isinstance(expr.attrs, GroupedProductAttrs) and expr.attrs.own_groups
    if expr.op.shape is None or not operands(expr) or has_some_groups:
        return
    shapes = [tensor.extents for tensor in operands(expr)]
    domains = expr.op.shape(shapes, expr.attrs, lambda *_: None)
    for tensor, domain in zip(results(expr), domains, strict=True):
        given = tensor.extents[expr.partial_axes :]
        wanted = [size for size in domain if not isinstance(size, Reduced)]
        fixed = ((a, b) for a, b in zip(given, wanted, strict=False) if type(a) is type(b) is int)
        is_right = len(given) == len(wanted) and all(a == b for a, b in fixed)
        ensure(is_right, "{} should have the shape {}", tensor, wanted)


def _signature(fusion: Fusion) -> list[object]:
    ends = *fusion.inputs(), *fusion.returned()
    return [(x.data_type, x.extents if isinstance(x, TensorView) else None) for x in ends]


def verify_propagated(fusion: Fusion, original: Fusion) -> None:
    """Every tensor has a layout, and the inputs and outputs that the user laid out keep theirs."""
    verify_ir(fusion, original)
    for tensor in fusion.tensors():
        ensure(tensor.mesh is not None, "{} has no mesh", tensor)
        axes = (layout := layout_of(tensor)).mesh_axes
        ensure(len(set(axes)) == len(axes), "a mesh axis shards {} twice", tensor)
        ensure(all(level.step != OPEN for level in layout.streams), "{} is in no step", tensor)
    before, after = (tensors((*f.inputs(), *f.returned())) for f in (original, fusion))
    for old, new in zip(before, after, strict=True):
        is_kept = not is_chosen(old) or layout_of(old) == layout_of(new)
        ensure(is_kept, "{} has lost the layout that it was given", new)


def verify_decomposed(fusion: Fusion, original: Fusion) -> None:
    """No Expr both computes and communicates."""
    verify_propagated(fusion, original)
    mixed = mixed_exprs(fusion)
    ensure(not mixed, "{} compute, and need data from other ranks", mixed)
    verify_loops(fusion.exprs())


def verify_loops(exprs: Sequence[Expr]) -> None:
    """Each loop is in one piece, with its tasks in order, and no step's value leaves its steps."""
    if not any(expr.scope for expr in exprs):
        return
    latest: dict[Loop, int] = {}
    before: Scope = ()
    for expr in (expr for expr in exprs if not expr.is_scalar):
        for depth, (loop, number) in enumerate(expr.scope):
            is_open = loop not in latest or loop_at(before, depth) is loop
            ensure(is_open and number >= latest.get(loop, 0), "{} is apart from its task", expr)
            latest[loop] = number
        before, indices = expr.scope, indices_of(expr.scope)
        for maker in filter(None, (tensor.producer for tensor in operands(expr))):
            own = indices_of(maker.scope[: -1 if maker.op in (ops.NEXT, ops.JOIN_STEP) else None])
            ensure(indices[: len(own)] == own, "{} reads a step's value outside its loop", expr)


def verify_segments(segmented: SegmentedFusion) -> None:
    """Each resharding is a communication group of its own, and only those are."""
    segmented.validate()
    verify_loops([expr for group in segmented.groups for expr in group.exprs])
    for group in segmented.groups:
        moves = list(filter(is_resharding, group.exprs))
        is_collective = len(group.exprs) == 1 and bool(moves) and not any(map(_computes, moves))
        is_right = is_collective if group.scheduler == COMMUNICATION else not moves
        ensure(is_right, "{} does not part compute from communication", group)


def mixed_exprs(fusion: Fusion) -> list[Expr]:
    """Those that both compute and communicate."""
    return [expr for expr in fusion.exprs() if _computes(expr) and is_resharding(expr)]


def _computes(expr: Expr) -> bool:
    return expr.op is not ops.SET and not expr.op.is_routed and not joins_parts(expr)


def ensure(holds: bool, complaint: str, *subjects: object) -> None:
    if not holds:
        raise VerificationError(complaint.format(*subjects))
