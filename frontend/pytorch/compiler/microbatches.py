"""Makes the batch axis of a captured program's inputs a stream axis."""

from collections.abc import Sequence

from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, operands, results
from shardfuse.ir.mesh import ParallelType


def mark_batch(fusion: Fusion, candidates: Sequence[TensorView], count: int) -> None:
    """The batch is the first axis of the candidate that is computed with first, and of any other
    that is as long. A wrong guess costs time or memory, and changes no result."""
    sources = {tensor: tensor for tensor in candidates if tensor.ndim}
    for expr in fusion.exprs():
        if first := next((sources[x] for x in operands(expr) if x in sources), None):
            if not expr.op.passes_values_on:
                break
            sources |= dict.fromkeys(results(expr), first)
    else:
        return
    for tensor in candidates:
        if tensor.extents[:1] == first.extents[:1]:
            # The innermost loop of that axis: each rank cuts its own shard.
            domain = tensor.domain()
            loops = enumerate(domain.loop)
            at = max(n for n, loop in loops if tensor.axes[0] in domain.logical_ancestors(loop))
            if tensor.axis(at).parallel_type is ParallelType.serial:
                tensor.outer_split(at, count).axis(at).parallelize(ParallelType.stream)
                tensor.set_domain(domain)  # it is frozen, and would keep its old form
