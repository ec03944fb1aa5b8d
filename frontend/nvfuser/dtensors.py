"""Runs a definition on torch's DTensors. Neither inputs nor outputs are copied."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from shardfuse.errors import InputError, ShardingError
from shardfuse.frontend.nvfuser.definition import FusionDefinition
from shardfuse.frontend.nvfuser.executor_cache import flattened
from shardfuse.frontend.nvfuser.sharded_inputs import as_input, global_sizes
from shardfuse.frontend.pytorch.placed import nested_blocks, placed, to_dtensor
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
            sizes |= global_sizes(value, argument.shape, subject)
            given[position] = _checked_shard(value, argument, subject)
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


def _checked_shard(value: TensorView, dtensor: DTensor, subject: str) -> torch.Tensor:
    _, shape, where = given = placed(dtensor)
    assert where is not None
    mesh, shape = where.mesh, tuple(shape)
    if value.mesh not in (None, mesh):
        raise InputError(
            f"{subject} is defined on {value.mesh}, but the DTensor is on {mesh}; "
            "give it DeviceMesh(dtensor.device_mesh.mesh)"
        )
    if where.partial:
        raise InputError(
            f"{subject} is placed as {dtensor.placements}; redistribute it to Shard or Replicate"
        )
    check_sharding(value)
    defined = layout_at(value, shape) if value.mesh else Layout.replicated(mesh, value.ndim)
    if not _same_shards(defined, where.layout, shape, {}):
        raise InputError(
            f"{subject} is defined as {defined}, but the placements {dtensor.placements} mean "
            f"{where.layout}; redistribute the DTensor, or shard the definition as it is"
        )
    return as_input(given)


def _wrapped(
    local: torch.Tensor,
    tensor: TensorView,
    sharding: Sharding,
    meshes: dict[DeviceMesh, TorchMesh],
    sizes: Sizes,
) -> DTensor:
    mesh, shape = sharding.mesh, evaluate_all(tensor.extents, sizes)
    if mesh not in meshes:
        raise ShardingError(
            f"output {tensor.name} is on {mesh}, which no input is on; give it an input's mesh, "
            "or use fd.execute"
        )
    axes = list(map(sharding.axis_sharded_on, mesh.axes))
    if not _same_shards(sharding._layout, nested_blocks(mesh, axes, tensor.ndim), shape, sizes):
        raise ShardingError(
            f"output {tensor.name} is sharded as {sharding._layout}, which Shard and Replicate "
            "cannot express; return an ops.set of it that is sharded in blocks, by earlier mesh "
            "dimensions first, or use fd.execute"
        )
    return to_dtensor(local, shape, meshes[mesh], axes)


def _same_shards(first: Layout, second: Layout, shape: Sequence[int], sizes: Sizes) -> bool:
    """Layouts that are spelled differently may still agree at these sizes."""
    return first == second or all(
        Region.held(first, shape, rank, sizes) == Region.held(second, shape, rank, sizes)
        for rank in first.mesh.ranks
    )
