"""What must hold of one rank's local Fusions, and of its host program."""

from collections.abc import Iterable

from shardfuse.ir import ops
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Expr
from shardfuse.multidevice.host.host_ir import (
    Drain,
    Free,
    HostProgram,
    Post,
    Wait,
    allocated_by,
    walk,
)
from shardfuse.multidevice.verify import ensure, verify_ir
from shardfuse.runtime.scheduling.steps import View
from shardfuse.segmenter.segmented_fusion import SegmentedFusion


def verify_local(fusion: Fusion) -> None:
    """It is a program for one device, which knows nothing of the others."""
    for tensor in fusion.tensors():
        ensure(tensor.mesh is None, "{} still has a mesh", tensor)
    for expr in fusion.exprs():
        spans_shards = expr.op.is_on_shards and expr.op is not ops.PACK_SHARDS
        is_global = spans_shards or expr.partial_axes > 0
        ensure(not is_global, "{} has no meaning on one device", expr)
    verify_ir(fusion, fusion)


def verify_program(program: HostProgram, segmented: SegmentedFusion) -> None:
    """Collectives keep the global order, and no step touches memory that is not its to touch."""
    steps = [step for _, step in walk(program.steps)]
    drained = {
        x.post.communication.expr for x in steps if isinstance(x, Drain) and not x.keeps_results
    }
    posts = [step.communication.expr for step in steps if isinstance(step, Post)]
    order = iter(group.exprs[0] for group in segmented.groups)
    ensure(all(expr in order for expr in posts), "the collectives have left the global order")
    ready = {tensor.name for tensor in tensors(program.inputs)}
    in_flight: dict[Expr, Post] = {}
    for step in steps:
        if isinstance(step, Wait):
            was_posted = in_flight.pop(step.post.communication.expr, None) is not None
            ensure(was_posted, "{} has no collective in flight", step)
            ready |= _names(step.post.written)
            continue
        made = _names(allocated_by(step))
        ensure(_names(step.buffers) - made <= ready, "{} uses a buffer that is not there", step)
        changed = step.buffers if isinstance(step, Free) else getattr(step, "written", [])
        travelling = _names(buffer for post in in_flight.values() for buffer in post.buffers)
        ensure(travelling.isdisjoint(_names(changed)), "{} changes a buffer in flight", step)
        ready |= made
        ready -= _names(step.buffers if isinstance(step, Free) else [])
        if isinstance(step, Post) and step.communication.expr not in drained:
            in_flight[step.communication.expr] = step
    ensure(not in_flight, "a collective is never waited for")
    returned = _names(output.buffer for output in program.outputs if isinstance(output, View))
    ensure(returned <= ready, "the outputs {} are not there", returned - ready)


def _names(buffers: Iterable[TensorView]) -> set[str]:
    return {buffer.name for buffer in buffers}
