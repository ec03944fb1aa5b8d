"""What a rank's host program does in what order, and holds meanwhile."""

from benchmarks.memory import microbatches, remote_blocks
from shardfuse.multidevice.diagnostics.explain import describe
from shardfuse.multidevice.host.host_ir import Free, Post, Wait
from shardfuse.runtime.cuda.backend import gpu_of
from shardfuse.runtime.scheduling.steps import LibraryCall

PRODUCTS = ("linear", "matmul", "attention_block", "attention_block_backward", "grouped_mm")


def outline(plan):
    """`c` for a matrix product or attention, `(` for a post and `)` for a wait."""

    def letter(step):
        if isinstance(step, LibraryCall):
            return "c" * (step.name in PRODUCTS)
        return "(" if isinstance(step, Post) else ")" * isinstance(step, Wait)

    return "".join(map(letter, plan._program.steps))


def live_tensors(plan):
    """After each step, the global tensors of which the rank has made, and not freed, a shard.

    One that is on its way counts.
    """
    named, live = {tensor.name: tensor for tensor in plan._fusion.tensors()}, set()
    for step in plan._program.steps:
        if isinstance(step, Free):
            live -= {buffer.name for buffer in step.buffers}
        live |= {buffer.name for buffer in getattr(step, "written", ())}
        yield [named[name] for name in live if name in named]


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
