"""Tensors on a mesh with data-parallel axes, along which each *replica* has a batch of its own.

A ShardedTensor there is still one tensor for all ranks, but a plain tensor is a replica's own. So
an op that has both gives plain results, and a plain gradient of a ShardedTensor is averaged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from shardfuse.frontend.pytorch.placed import Distribution, Placed, distribution_of, placed
from shardfuse.frontend.pytorch.tensor.eager import mapped
from shardfuse.frontend.pytorch.tensor.initial import from_first
from shardfuse.frontend.pytorch.tensor.moves import moved
from shardfuse.frontend.pytorch.tensor.per_rank import PerRank
from shardfuse.frontend.pytorch.torch_private import current_autograd_node
from shardfuse.ir import ops
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.ops.attrs import ReductionAttrs
from shardfuse.ir.tiling import MeshLevel, Tiling, canonical, cuts_of
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.agreement import agree
from shardfuse.multidevice.execution.dry_run import DryRun
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.runtime.torch_types import DATA_TYPES

MAX_ERRANDS = 1024
_SOURCE = "data_parallel"


def within_replica(layout: Layout, shape: Sequence[int]) -> Layout:
    """Gathered along the data-parallel axes."""

    def kept(levels: Tiling, length: int) -> Tiling:
        along = layout.mesh.data_parallel
        cuts = (x for x in cuts_of(levels) if not (isinstance(x, MeshLevel) and x.axis in along))
        return canonical(tuple(cuts), length)

    return Layout(layout.mesh, tuple(map(kept, layout.axes, shape)))


def is_stored(layout: Layout) -> bool:
    """Whether a replica lacks a part of it."""
    return any(axis in layout.mesh.data_parallel for axis in layout.mesh_axes)


class Gradient(NamedTuple):
    """One replica's, which it holds as `held`, of a tensor that is laid out as `target`."""

    shape: tuple[int, ...]
    held: Layout
    target: Layout
    dtype: torch.dtype
    travels_as: torch.dtype
    given_as: torch.dtype  # no wider than `dtype`


def _gathering(shape: tuple[int, ...], dtype: torch.dtype, stored: Layout) -> Executor:
    build = Builder(fusion := Fusion(), _SOURCE)
    fusion.add_input(shard := build.tensor(DATA_TYPES[dtype], shape, stored))
    fusion.add_output(build.moved(shard, within_replica(stored, shape)))
    return _errand(fusion)


def _casting(
    shape: tuple[int, ...], dtype: torch.dtype, stored: Layout, to: torch.dtype
) -> Executor:
    build = Builder(fusion := Fusion(), _SOURCE)
    fusion.add_input(shard := build.tensor(DATA_TYPES[dtype], shape, stored))
    fusion.add_output(build.cast(shard, DATA_TYPES[to]))
    return _errand(fusion)


def _averaging(gradients: tuple[Gradient, ...]) -> Executor:
    """It takes each as `with_replica_axes` gives it. Small ones share their all-reduces."""
    build = Builder(fusion := Fusion(), _SOURCE)
    for gradient in gradients:
        fusion.add_output(_averaged(build, gradient))
    return _errand(fusion)


def _averaged(build: Builder, gradient: Gradient) -> TensorView:
    shape, held, target, _, _, given_as = gradient
    dtype, levels = DATA_TYPES[gradient.dtype], _replica_levels(held)
    counts = [level.ways for level in levels]
    by_replica = Layout(held.mesh, (*((level,) for level in levels), *held.axes))
    build.fusion.add_input(own := build.tensor(DATA_TYPES[given_as], (*counts, *shape), by_replica))
    # Divided first, so that a sum of halves overflows no sooner than their mean would.
    factor = build.constant(1 / math.prod(counts), dtype.widened)
    share = build.pointwise(ops.MUL, build.cast(own, dtype.widened), factor)
    if not levels:
        return build.moved(build.cast(share, dtype), target)
    share = build.cast(share, DATA_TYPES[gradient.travels_as])
    attrs = ReductionAttrs(tuple(range(len(levels))))
    return build.cast(build.record(ops.SUM, share, attrs=attrs, layout=target), dtype)


def with_replica_axes(local: torch.Tensor, layout: Layout) -> torch.Tensor:
    return local[(None,) * len(_replica_levels(layout))]


def _replica_levels(layout: Layout) -> list[MeshLevel]:
    sizes = {axis: layout.mesh.axis_size(axis) for axis in layout.mesh.data_parallel}
    return [MeshLevel(axis, size) for axis, size in sizes.items() if size > 1]


def _errand(fusion: Fusion) -> Executor:
    internal = tuple(range(len(fusion.outputs())))
    return Executor(fusion, plan_options=PlanOptions(is_errand=True, internal=internal))


class Errands:
    """The small programs that move tensors between replicas. Layers of one shape share them."""

    def __init__(self) -> None:
        cached: Callable[[Any], Callable[..., Executor]] = lru_cache(MAX_ERRANDS)
        self.gathering, self.casting = cached(_gathering), cached(_casting)
        self.averaging = cached(_averaging)


ERRANDS = PerRank(Errands)


def averaged(own: torch.Tensor, where: Distribution, identity: object) -> Placed:
    """Of the replicas' plain tensors. `identity` must be the same on all ranks."""
    job, shape = Communicator.instance(), tuple(own.shape)
    agree(job, "averaging a gradient", [f"it is {own.dtype} {shape}, for tensor {identity}"])
    if isinstance(job, DryRun) or not where.is_held():
        return Placed(own.new_empty(where.local_shape(shape)), shape, where)
    whole = Layout.replicated(where.mesh, len(shape))
    gradient = Gradient(shape, whole, where.layout, own.dtype, own.dtype, own.dtype)
    errand = ERRANDS.own().averaging((gradient,))
    return Placed(errand.start([with_replica_axes(own.detach(), whole)])()[0], shape, where)


def has_own_operand(
    op: Any, operands: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
) -> bool:
    """Whether an op's results are a replica's own.

    What is written into a ShardedTensor must be the same on all ranks, unless it is a batch norm's
    statistics. So must a 0-d tensor that only scales one, as an optimizer's count of steps does.
    """
    plain = [x for x in operands if distribution_of(x) is None]
    if not plain or (any(map(distribution_of, targets)) and "batch_norm" not in op.name()):
        return False
    if not any(where.mesh.data_parallel for x in operands if (where := distribution_of(x))):
        return False
    is_data = any(x.ndim or x.requires_grad for x in plain) or current_autograd_node() is not None
    return is_data or not any(x.ndim for x in operands)


def run_on_own(
    op: Any, arguments: Sequence[Any], named: dict[str, Any], targets: Sequence[torch.Tensor]
) -> Any:
    """The ShardedTensors that it updates get the first replica's values."""
    copies = {id(x): moved(placed(x), None).local for x in targets if distribution_of(x)}

    def whole(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in copies:
            return copies[id(tensor)]
        own = placed(tensor)
        is_here = own.distribution is None or own.distribution.is_everywhere()
        return own.local if is_here else moved(own, None).local

    given, options = mapped(whole, (arguments, named))
    result, everyone = op(*given, **options), tuple(range(Communicator.instance().size()))
    for target in (x for x in targets if id(x) in copies):
        target.data.copy_(from_first(copies[id(target)], everyone))
    return result
