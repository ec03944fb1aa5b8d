"""Cutting whole tensors into this rank's shards, and reading how an output is sharded."""

from dataclasses import dataclass, field

import torch

from shardfuse.errors import ShardingError
from shardfuse.ir import mesh
from shardfuse.ir.graph.layout import Layout, check_sharding, layout_at
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.mesh import ParallelType
from shardfuse.ir.tiling import MeshLevel, Tiling, mesh_axes
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.resharding.regions import Region


class DeviceMesh(mesh.DeviceMesh):
    def shard_tensor(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        """This rank's block of `axis`, cut as `torch.chunk` cuts it, by flat place in the mesh."""
        if not -tensor.ndim <= axis < tensor.ndim:
            raise ShardingError(
                f"a tensor of shape {list(tensor.shape)} has no axis {axis} to shard"
            )
        axes: list[Tiling] = [()] * tensor.ndim
        axes[axis] = (MeshLevel(ParallelType.mesh_x, self.size),)
        communicator = Communicator.instance()
        check_ranks(self, communicator.size(), "shard_tensor")
        return _cut(tensor, Layout(DeviceMesh(self.ranks), tuple(axes)), communicator.rank())


@dataclass(frozen=True)
class Sharding:
    _layout: Layout
    # On a mesh with dimensions of size 1, the layout that it would be if they had more ranks.
    _widened: Layout | None = field(default=None, compare=False, repr=False)

    @property
    def mesh(self) -> mesh.DeviceMesh:
        return self._layout.mesh

    def axis_sharded_on(self, parallel_type: ParallelType) -> int:
        """The logical axis that this mesh axis shards, or -1."""
        is_unit = parallel_type in self.mesh.axes and self.mesh.axis_size(parallel_type) == 1
        axes = enumerate((self._widened if is_unit and self._widened else self._layout).axes)
        return next((axis for axis, levels in axes if parallel_type in mesh_axes(levels)), -1)


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """This rank's part of a whole tensor, as the loop domain of `tv` says."""
    communicator = Communicator.instance()
    if tv.mesh is not None:
        check_ranks(tv.mesh, communicator.size(), tv.name)
    return shard_for_rank(tensor, tv, communicator.rank())


def shard_for_rank(tensor: torch.Tensor, tv: TensorView, rank: int) -> torch.Tensor:
    if tv.mesh is None:
        raise ShardingError(f"{tv} has no mesh to shard by; call set_device_mesh on it first")
    check_sharding(tv)
    pairs = zip(tv.extents, tensor.shape, strict=False)
    if tensor.ndim != tv.ndim or any(isinstance(n, int) and n != size for n, size in pairs):
        raise ShardingError(
            f"{tv.name} has the global shape {list(tv.extents)}, but the tensor to shard is "
            f"{list(tensor.shape)}; pass the whole tensor"
        )
    return _cut(tensor, layout_at(tv, tuple(tensor.shape)), rank)


def check_ranks(devices: mesh.DeviceMesh, job_size: int, subject: str) -> None:
    if (highest := max(devices.ranks)) >= job_size:
        raise ShardingError(
            f"{subject}: {devices} names rank {highest}, but the job has {job_size} rank(s); start "
            f"at least {highest + 1} (mpirun -n, torchrun --nproc-per-node), or use a smaller mesh"
        )


def _cut(tensor: torch.Tensor, layout: Layout, rank: int) -> torch.Tensor:
    part = tensor[Region.held(layout, tensor.shape, rank, {}).index(tensor.device)]
    # A view would keep the whole tensor alive.
    return part.clone(memory_format=torch.contiguous_format)
