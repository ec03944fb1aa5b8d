"""Runs a definition on ShardedTensors, whose layouts and global sizes it takes as they are."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from shardfuse.errors import InputError
from shardfuse.frontend.pytorch.placed import Distribution, Placed
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, wrap
from shardfuse.ir.extent import evaluate_all
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_at, layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.transforms.rewrite import copy_fusion
from shardfuse.multidevice.execution.arguments import KnownSizes
from shardfuse.multidevice.execution.executor import Executor

Distributions = tuple[Distribution | None, ...]


def distributions_of(inputs: Sequence[object]) -> Distributions:
    return tuple(x._distribution if isinstance(x, ShardedTensor) else None for x in inputs)


def with_layouts(fusion: Fusion, distributions: Distributions) -> Fusion:
    """A copy in which each input that has no mesh is laid out as its argument is."""
    placed = copy_fusion(fusion)
    for value, where in zip(placed.inputs(), distributions, strict=False):
        if not isinstance(value, TensorView) or where is None:
            continue
        if value.mesh is None and value.ndim == len(where.layout.axes):
            set_layout(value, where.layout)
    return placed


def unwrapped(fusion: Fusion, inputs: Sequence[object]) -> tuple[list[object], KnownSizes]:
    shards = list(inputs)
    sizes: dict[str, int] = {}
    for position, (value, given) in enumerate(zip(fusion.inputs(), inputs, strict=False)):
        if not isinstance(value, TensorView) or not isinstance(given, ShardedTensor):
            continue
        subject, where = f"input {position} ({value.name})", given._distribution
        sizes |= global_sizes(value, given.shape, subject)
        if value.mesh and (defined := layout_at(value, tuple(given.shape))) != where.layout:
            raise InputError(
                f"{subject} is defined as {defined} on {defined.mesh}, but got {where.layout} on "
                f"{where.mesh}; reshard it, or give that input no mesh"
            )
        shards[position] = as_input(given._placed)
    return shards, tuple(sizes.items())


def global_sizes(value: TensorView, shape: Sequence[int], subject: str) -> dict[str, int]:
    """The values that an argument of this global shape gives to the input's symbols."""
    pairs = list(zip(value.extents, shape, strict=False))
    if value.ndim != len(shape) or any(isinstance(n, int) and n != size for n, size in pairs):
        raise InputError(
            f"{subject} has the global shape {list(value.extents)}, but got {list(shape)}; "
            "pass that shape, or define the sizes that vary as -1"
        )
    return {str(n): size for n, size in pairs if str(n).isidentifier()}


def as_input(tensor: Placed) -> torch.Tensor:
    """As in nvFuser, a rank outside the mesh passes a tensor of the first rank's shape."""
    local, shape, where = tensor
    if where is None or where.is_held():
        return local
    first = where.layout.local_shape(tuple(shape), where.mesh.ranks[0])
    return local.new_zeros(evaluate_all(first, {}))


def wrapped(executor: Executor, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The results of the executor's latest call."""
    assert executor.latest is not None
    sizes, results = executor.latest.binding.sizes, []
    for tensor, local in zip(executor.latest.plan.returned, outputs, strict=True):
        shape = evaluate_all(tensor.extents, sizes)
        where = Distribution.at_sizes(layout_of(tensor), shape, sizes)
        own = local if where.is_held() else local.new_empty(where.local_shape(shape))
        results.append(Placed(own, shape, where))
    return list(map(wrap, results))
