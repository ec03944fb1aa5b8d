"""What a rank's host program does in what order, and holds meanwhile."""

from benchmarks.memory import microbatches, remote_blocks
from shardfuse.ir.graph.layout import layout_of
from shardfuse.multidevice.diagnostics.explain import describe
from shardfuse.multidevice.host.host_ir import Carry, Drain, Free, Post, Take, Wait, unrolled
from shardfuse.multidevice.host.variables import indexed_variables
from shardfuse.runtime.cuda.backend import gpu_of
from shardfuse.runtime.scheduling.steps import LibraryCall

PRODUCTS = ("linear", "matmul", "attention_block", "attention_block_backward", "grouped_mm")


def outline(plan):
    """`c` for a matrix product or attention, `(` for a post and `)` for a wait."""
    letters, in_flight = "", []
    for step, at in unrolled(plan._program.steps):
        if isinstance(step, LibraryCall):
            letters += "c" * (step.name in PRODUCTS)
        elif isinstance(step, Post) and not step.communication.is_idle(at):
            in_flight.append((step.communication.expr, at))
            letters += "("
        elif isinstance(step, Wait | Drain):
            own = step.post.communication.expr
            ends = [x for x in in_flight if x[0] is own and (type(step) is Drain or x[1] == at)]
            in_flight = [x for x in in_flight if x not in ends]
            letters += ")" * len(ends)
    return letters


def live_tensors(plan):
    """After each step, the global tensors of which the rank has made, and not freed, a shard.

    Each comes with its layout in the step that made it. One that is on its way counts.
    """
    named, live = {tensor.name: tensor for tensor in plan._fusion.tensors()}, {}
    indices = indexed_variables(plan._program.steps)
    for step, at in unrolled(plan._program.steps):
        gone = step.buffers if isinstance(step, Free) else []
        gone = [step.carried] if isinstance(step, Take) else gone
        gone = [step.view.buffer] if isinstance(step, Carry) else gone
        for buffer in (*gone, *getattr(step, "written", ())):
            key = buffer.name, *map(at.get, indices.get(buffer.name, ()))
            if buffer in gone:
                live.pop(key, None)
            elif tensor := named.get(buffer.name):
                live[key] = tensor, layout_of(tensor).at_steps(at)
        yield list(live.values())


def most_microbatches_live(plan):
    return max(map(microbatches, live_tensors(plan)))


def most_remote_blocks(plan):
    return max(map(remote_blocks, live_tensors(plan)))


def backward_plan(loss):
    """That of the latest backward through the compiled call that made this."""
    ((program, _),) = loss.grad_fn.prepared.variant._backwards.values()
    executor = program.executor
    bound, rank = executor.latest, executor._communicator.rank()
    fusion, host = bound.plan.segmented.fusion, bound.program.program
    return describe(fusion, host, rank, bound.binding.sizes, gpu_of(bound.binding.backend.device))
