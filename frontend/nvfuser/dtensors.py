"""Runs a definition on torch's DTensors. Neither inputs nor outputs are copied."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardfuse.errors import InputError, ShardingError
from shardfuse.frontend.nvfuser.definition import FusionDefinition
from shardfuse.frontend.nvfuser.executor_cache import flattened
from shardfuse.frontend.pytorch.placed import global_strides, nested_blocks
from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.graph.layout import Layout, check_sharding, layout_at
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.multidevice.execution.sharding import Sharding
from shardfuse.multidevice.resharding.regions import Region

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh as TorchMesh
    from torch.distributed.tensor import DTensor


def execute_with_dtensors(fd: FusionDefinition, in_dtensors: Iterable[object]) -> list[DTensor]:
    """The definition must shard its inputs as their placements do. Numbers pass as they are."""
    from torch.distributed.tensor import DTensor  # it takes most of a second to import

    fec, given = fd._executor_cache(), flattened(in_dtensors)
    declared = fec.fusion().inputs()
    if len(given) != len(declared):
        raise InputError(
            f"the fusion has {len(declared)} inputs, but {len(given)} were given; pass one for each"
        )
    meshes = _meshes_of([x for x in given if isinstance(x, DTensor)])
    sizes: dict[str, int] = {}
    for position, (value, argument) in enumerate(zip(declared, given, strict=True)):
        subject = f"input {position} ({value.name})"
        if isinstance(value, TensorView) and isinstance(argument, DTensor):
            layout = _checked_layout(value, argument, subject)
            pairs = zip(value.extents, argument.shape, strict=True)
            sizes.update((str(extent), n) for extent, n in pairs if not isinstance(extent, int))
            given[position] = _local_tensor(argument, layout)
        elif isinstance(argument, torch.Tensor) and argument.ndim and value.is_tensor():
            raise InputError(f"{subject} is a plain tensor; wrap it with DTensor.from_local")
    executor, tensors = fec._executor(), fec.fusion().returned()
    fec._latest = executor
    outputs = executor.run(given, known=tuple(sizes.items()))
    assert executor.latest is not None
    sizes = dict(executor.latest.binding.sizes)
    first = next(iter(meshes))
    shardings = fec.get_output_shardings() or [
        Sharding(Layout.replicated(first, tensor.ndim)) for tensor in tensors
    ]
    return [
        _wrapped(*output, meshes, sizes) for output in zip(outputs, tensors, shardings, strict=True)
    ]


def _meshes_of(dtensors: Sequence[DTensor]) -> dict[DeviceMesh, TorchMesh]:
    if not dtensors:
        raise InputError("no input is a DTensor, so the outputs have no mesh; use fd.execute")
    meshes = dict.fromkeys(dtensor.device_mesh for dtensor in dtensors)
    if len(names := dict.fromkeys(mesh.mesh_dim_names for mesh in meshes)) > 1:
        raise InputError(
            f"the inputs' meshes name their dimensions {' and '.join(map(str, names))}; "
            "put all inputs on meshes with the same mesh_dim_names"
        )
    return {DeviceMesh(mesh.mesh): mesh for mesh in meshes}


def _checked_layout(value: TensorView, dtensor: DTensor, subject: str) -> Layout:
    from torch.distributed.tensor import Shard

    mesh, shape = DeviceMesh(dtensor.device_mesh.mesh), tuple(dtensor.shape)
    pairs = zip(value.extents, shape, strict=False)
    if len(shape) != value.ndim or any(isinstance(n, int) and n != size for n, size in pairs):
        raise InputError(
            f"{subject} has the global shape {list(value.extents)}, but the DTensor's is "
            f"{list(shape)}; pass that shape, or define the sizes that vary as -1"
        )
    if value.mesh not in (None, mesh):
        raise InputError(
            f"{subject} is defined on {value.mesh}, but the DTensor is on {mesh}; "
            "give it DeviceMesh(dtensor.device_mesh.mesh)"
        )
    axes = []
    for placement, ranks in zip(dtensor.placements, mesh.shape, strict=True):
        if type(placement) is not Shard and not placement.is_replicate() and ranks > 1:
            raise InputError(
                f"{subject} is placed as {placement!r}; redistribute it to Shard or Replicate"
            )
        axes.append(placement.dim % value.ndim if type(placement) is Shard else -1)
    check_sharding(value)
    defined = layout_at(value, shape) if value.mesh else Layout.replicated(mesh, value.ndim)
    if not _deal_alike(defined, placed := nested_blocks(mesh, axes, value.ndim), shape, {}):
        raise InputError(
            f"{subject} is defined as {defined}, but the placements {dtensor.placements} mean "
            f"{placed}; redistribute the DTensor, or shard the definition as it is"
        )
    return placed


def _local_tensor(dtensor: DTensor, layout: Layout) -> torch.Tensor:
    with torch.no_grad():
        local: Any = dtensor.to_local()
    if dtensor.device_mesh.get_coordinate() is None:  # there torch holds nothing at all
        shape = layout.local_shape(tuple(dtensor.shape), layout.mesh.ranks[0])
        local = local.new_zeros(evaluate_all(shape, {}))
    # What `redistribute` returns may still be on its way.
    ready: torch.Tensor = local.wait() if hasattr(local, "wait") else local
    return ready


def _wrapped(
    local: torch.Tensor,
    tensor: TensorView,
    sharding: Sharding,
    meshes: dict[DeviceMesh, TorchMesh],
    sizes: Sizes,
) -> DTensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, shape = sharding.mesh, evaluate_all(tensor.extents, sizes)
    if mesh not in meshes:
        raise ShardingError(
            f"output {tensor.name} is on {mesh}, which no input is on; give it an input's mesh, "
            "or use fd.execute"
        )
    axes = list(map(sharding.axis_sharded_on, mesh.axes))
    if not _deal_alike(sharding._layout, nested_blocks(mesh, axes, tensor.ndim), shape, sizes):
        raise ShardingError(
            f"output {tensor.name} is sharded as {sharding._layout}, which Shard and Replicate "
            "cannot express; return an ops.set of it that is sharded in blocks, by earlier mesh "
            "dimensions first, or use fd.execute"
        )
    placements = [Replicate() if axis < 0 else Shard(axis) for axis in axes]
    strides = global_strides(local, shape)
    return DTensor.from_local(
        local, meshes[mesh], placements, shape=torch.Size(shape), stride=strides
    )


def _deal_alike(first: Layout, second: Layout, shape: Sequence[int], sizes: Sizes) -> bool:
    """Layouts that are spelled differently may still agree at these sizes."""
    return first == second or all(
        Region.held(first, shape, rank, sizes) == Region.held(second, shape, rank, sizes)
        for rank in first.mesh.ranks
    )
