"""Moves one tensor to another distribution, outside any compiled function."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from shardfuse.frontend.pytorch.compiler.ports import Ports, Want
from shardfuse.frontend.pytorch.compiler.program import Invocation, Program
from shardfuse.frontend.pytorch.graph.nodes import Value
from shardfuse.frontend.pytorch.placed import (
    Distribution,
    Placed,
    mesh_of,
    nested_blocks,
    to_dtensor,
)
from shardfuse.frontend.pytorch.tensor.per_rank import PerRank
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.tiling import mesh_axes
from shardfuse.launch.communicator import Communicator
from shardfuse.stack import calling_line


def _program(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    source: Distribution | None,
    target: Distribution | None,
) -> tuple[Program, Invocation]:
    value = Value(shape, dtype)
    ports = Ports({value: source}, [(value, target or Want.WHOLE)], {}, calling_line())
    return (program := Program([], ports)), program.invocation()


_programs = PerRank(lambda: lru_cache(maxsize=256)(_program))


def moved(tensor: Placed, target: Distribution | None) -> Placed:
    """A target of None is the whole tensor on every rank. One that is there already is kept."""
    local, shape, source = tensor
    if source is target:
        return tensor
    if target is None and source is not None and source.is_everywhere():
        return Placed(local.clone(), shape, None)  # so one rank may ask alone, to print a loss
    program, call = _programs.own()(tuple(shape), local.dtype, source, target)
    return program.run([local], call)[0]


# torch's mesh for each of ours, with the default group that it was made under.
_TORCH_MESHES: dict[tuple[DeviceMesh, tuple[str, ...], str], tuple[object, Any]] = {}


def remember_mesh(torch_mesh: Any) -> None:
    """Results on these ranks and names will be on this very mesh."""
    mesh = mesh_of(torch_mesh)
    key = (mesh, mesh.names, torch_mesh.device_type)
    _TORCH_MESHES[key] = torch.distributed.group.WORLD, torch_mesh


def as_dtensor(tensor: Placed) -> torch.Tensor:
    """With no copy, unless the layout is not one of DTensor's. Then it is cut in blocks first."""
    from torch.distributed.device_mesh import DeviceMesh as TorchMesh

    assert tensor.distribution is not None
    mesh, layout = tensor.distribution.mesh, tensor.distribution.layout
    cutting = {along: axis for axis, cuts in enumerate(layout.axes) for along in mesh_axes(cuts)}
    sharded = [cutting.get(along, -1) for along in mesh.axes]
    if (blocks := nested_blocks(mesh, sharded, len(tensor.shape))) != layout:
        tensor = moved(tensor, Distribution.of(blocks))
    key, group = (
        (mesh, mesh.names, tensor.local.device.type),
        Communicator.instance().process_group(),
    )
    if _TORCH_MESHES.get(key, (None,))[0] is not group:
        grid = torch.tensor(mesh.ranks).reshape(mesh.shape)
        remember_mesh(TorchMesh(key[2], grid, mesh_dim_names=mesh.names))
    return to_dtensor(tensor.local, tensor.shape, _TORCH_MESHES[key][1], sharded)
