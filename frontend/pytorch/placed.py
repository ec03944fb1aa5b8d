"""One rank's part of a tensor, whichever class the user holds it in."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from shardfuse.errors import InputError
from shardfuse.frontend.pytorch.specs import P, layout_for
from shardfuse.frontend.pytorch.torch_private import local_tensor_of, storage_identity
from shardfuse.ir.extent import Sizes, evaluate, evaluate_all
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.mesh import DeviceMesh, ParallelType
from shardfuse.ir.tiling import LocalLevel, MeshLevel, Tiling, canonical, cuts_of
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.resharding.regions import Region
from shardfuse.runtime.torch_private import is_zerotensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# The mesh axes along which ranks hold partial results, each with how those are joined.
Partial = tuple[tuple[ParallelType, str], ...]


@dataclass(frozen=True, eq=False)
class Distribution:
    """Equal ones are one object, so that a warm call compares them by identity."""

    layout: Layout
    in_use: Layout  # differs for a tensor that is only stored in shards
    partial: Partial

    @staticmethod
    def of(layout: Layout, in_use: Layout | None = None, partial: Partial = ()) -> Distribution:
        key = (layout, in_use or layout, partial)
        labels = (layout.mesh.names, layout.mesh.data_parallel)
        return _DISTRIBUTIONS.setdefault((*key, labels), Distribution(*key))

    @staticmethod
    def of_spec(spec: P, mesh: DeviceMesh, shape: tuple[int, ...]) -> Distribution:
        return Distribution.of(layout_for(spec, mesh, shape), layout_for(spec, mesh, shape, True))

    @staticmethod
    def at_sizes(layout: Layout, shape: tuple[int, ...], sizes: Sizes) -> Distribution:
        def evaluated(levels: Tiling, length: int) -> Tiling:
            if not levels:
                return levels
            cuts = (
                replace(level, block=max(evaluate(level.block, sizes), 1))
                for level in cuts_of(levels)
            )
            return canonical(tuple(cuts), length)

        return Distribution.of(Layout(layout.mesh, tuple(map(evaluated, layout.axes, shape))))

    def __deepcopy__(self, memo: object) -> Distribution:
        return self

    @property
    def mesh(self) -> DeviceMesh:
        return self.layout.mesh

    @cached_property
    def is_replicated(self) -> bool:
        return not any(self.layout.axes) and not self.partial

    @cached_property
    def fixed_axes(self) -> tuple[bool, ...]:
        """Those whose cuts only mean the same at the same size."""
        return tuple(
            any(isinstance(level, LocalLevel) or level.block != 1 for level in cuts_of(levels))
            for levels in self.layout.axes
        )

    def is_held(self) -> bool:
        return Communicator.instance().rank() in self.mesh

    def is_everywhere(self) -> bool:
        """Whether every rank of the job has the whole tensor."""
        return self.is_replicated and self.mesh.size == Communicator.instance().size()

    def region(self, shape: tuple[int, ...]) -> Region:
        return Region.held(self.layout, shape, Communicator.instance().rank(), {})

    def local_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Outside the mesh, a shape with no elements."""
        if not self.is_held():
            return (0,) * max(len(shape), 1)
        return evaluate_all(self.layout.local_shape(shape, Communicator.instance().rank()), {})


_DISTRIBUTIONS: WeakValueDictionary[tuple[object, ...], Distribution] = WeakValueDictionary()


class Placed(NamedTuple):
    local: torch.Tensor
    shape: tuple[int, ...]
    distribution: Distribution | None  # None for a plain tensor, which every rank has whole


def placed(tensor: torch.Tensor) -> Placed:
    """Its present values. For a view across shards whose base has changed, ranks communicate."""
    own: Placed | None = getattr(tensor, "_placed", None)
    if own is not None:
        return own
    if is_dtensor(tensor):
        return _of_dtensor(tensor)
    if is_zerotensor(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return Placed(tensor, tensor.shape, None)


def distribution_of(tensor: torch.Tensor) -> Distribution | None:
    """Unlike `placed`, it never communicates."""
    return getattr(tensor, "_distribution", None) or placed(tensor).distribution


def named_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under every name that they have."""
    parameters = module.named_parameters(remove_duplicate=False)
    # Some models register their buffers in the order of a set, which differs between ranks.
    buffers = sorted(module.named_buffers(remove_duplicate=False), key=lambda named: named[0])
    return dict([*parameters, *buffers])


def after_update(*tensors: torch.Tensor) -> None:
    """Their local tensors have been written to. Tells autograd, and their bases and views.

    Pass all that one call wrote to at once, and read no `placed` in between.
    """
    torch.autograd.graph.increment_version(tensors)
    after_local_update(tensors)


def after_local_update(tensors: Sequence[torch.Tensor]) -> None:
    """The part of `after_update` that torch does not do for an op that it dispatches."""
    shards, by_memory = [], defaultdict(list)
    for tensor in tensors:
        alias = getattr(tensor, "_alias", None)  # see tensor/memory.py
        if own := alias.placed if alias else getattr(tensor, "_placed", None):
            shards.append(own.local)
        if alias and alias.memory.has_mirrors:
            by_memory[alias.memory].append(alias)
    # A compiled function saves local tensors, and its backward must see that they changed.
    torch.autograd.graph.increment_version(shards)
    for memory, aliases in by_memory.items():
        memory.note_updates(aliases)


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for two tensors that may share memory, on every rank alike, while both are alive."""
    alias = getattr(tensor, "_alias", None)
    return storage_identity((alias.memory.root if alias else placed(tensor)).local)


def is_dtensor(tensor: object) -> bool:
    """Importing that module takes most of a second, and there is no DTensor without it."""
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))  # another thread may be importing it


def nested_blocks(mesh: DeviceMesh, sharded: list[int], ndim: int) -> Layout:
    """As DTensor deals: each mesh dimension chunks what earlier ones left of its axis, or -1."""
    axes: list[Tiling] = [()] * ndim
    for along, ranks, axis in zip(mesh.axes, mesh.shape, sharded, strict=True):
        if axis >= 0 and ranks > 1:
            axes[axis] += (MeshLevel(along, ranks),)
    return Layout(mesh, tuple(axes))


def mesh_of(torch_mesh: Any) -> DeviceMesh:
    """The same ranks and names. Its process groups will carry our collectives."""
    if "_shardfuse_mesh" not in vars(torch_mesh):
        mesh = DeviceMesh(torch_mesh.mesh, torch_mesh.mesh_dim_names)
        for group in torch_mesh.get_all_groups() if torch_mesh.get_coordinate() else ():
            Communicator.instance().adopt(group)
        vars(torch_mesh)["_shardfuse_mesh"] = mesh
    found: DeviceMesh = vars(torch_mesh)["_shardfuse_mesh"]
    return found


def _of_dtensor(dtensor: Any) -> Placed:
    from torch.distributed.tensor import Partial, Shard

    mesh, sharded, partial = mesh_of(dtensor.device_mesh), [], []
    for placement, along, ranks in zip(dtensor.placements, mesh.axes, mesh.shape, strict=True):
        sharded.append(placement.dim % dtensor.ndim if type(placement) is Shard else -1)
        if type(placement) is Partial and ranks > 1:
            partial.append((along, placement.reduce_op))
        elif sharded[-1] < 0 and not placement.is_replicate() and ranks > 1:
            raise InputError(
                f"a DTensor is placed as {placement!r}; redistribute it to Shard, Replicate or "
                "Partial"
            )
    local = local_tensor_of(dtensor)
    # What `redistribute` returns may still be on its way.
    local = (local.wait() if hasattr(local, "wait") else local).detach()
    layout = nested_blocks(mesh, sharded, dtensor.ndim)
    return Placed(local, dtensor.shape, Distribution.of(layout, partial=tuple(partial)))


def to_dtensor(
    local: torch.Tensor, shape: Sequence[int], torch_mesh: Any, sharded: Sequence[int]
) -> DTensor:
    """With no copy. `sharded` is as in `nested_blocks`."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = [Replicate() if axis < 0 else Shard(axis) for axis in sharded]
    strides = _global_strides(local, shape) if shape else ()
    return DTensor.from_local(
        local, torch_mesh, placements, shape=torch.Size(shape), stride=strides
    )


def _global_strides(local: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Dense in the shard's memory order. An axis of one element ties with the next one out."""
    order = sorted(range(local.ndim), key=lambda n: (-local.stride()[n], local.shape[n] == 1))
    strides, step = [0] * local.ndim, 1
    for axis in reversed(order):
        if local.stride(axis) or not local.numel():
            strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)
