"""The ranks that share one batch, as a job of their own."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy

from shardfuse.errors import OptionError, ShardingError
from shardfuse.frontend.pytorch.placed import Distribution
from shardfuse.frontend.pytorch.tensor.replicas import within_replica
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.launch.communicator import Communicator


def with_data_parallel(mesh: DeviceMesh, names: str | Sequence[str] | None) -> DeviceMesh:
    """An equal mesh, on which these axes are the data-parallel ones."""
    names = () if names is None else [names] if isinstance(names, str) else names
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise OptionError(f"data_parallel is {names!r}; give a mesh axis' name, or a tuple of them")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"expected a shardfuse.DeviceMesh, not {mesh!r}")
    if unknown := [name for name in names if name not in mesh.names]:
        raise ShardingError(
            f"data_parallel names {unknown[0]!r}, but the axes of {mesh} are {mesh.names}; use one "
            "of those, or pass names= to DeviceMesh"
        )
    axes = tuple(mesh.axes[mesh.names.index(name)] for name in dict.fromkeys(names))
    marked = mesh if axes == mesh.data_parallel else copy.copy(mesh)
    marked.data_parallel = axes
    return marked


class Replica:
    """The ranks that have this one's place along the data-parallel axes, on any of the meshes."""

    def __init__(self, meshes: Sequence[DeviceMesh], name: str) -> None:
        self.job = job = Communicator.instance()
        self._numbers = numbers = _numbers_by_rank(meshes, job.size())
        self.number, self.count = numbers[job.rank()], max(numbers.values()) + 1
        self.ranks = sorted(rank for rank, number in numbers.items() if number == self.number)
        self.communicator = job.part(self.ranks, f"{name}/{self.number}", self.number)
        # The ranks that do to the model's tensors what this one does: its pipeline stage.
        self.stage = min((x.ranks for x in meshes if job.rank() in x), key=len)

    def fits(self, mesh: DeviceMesh) -> bool:
        """Whether it has the same replicas."""
        return bool(mesh.data_parallel) and all(
            _number(mesh, rank) == self._numbers[rank] for rank in mesh.ranks
        )

    def mesh(self, mesh: DeviceMesh) -> DeviceMesh:
        """Its part of one that fits, in its own numbering. The data-parallel axes have one rank."""
        members = [self.ranks.index(x) for x in mesh.ranks if self._numbers[x] == self.number]
        shape = [1 if axis in mesh.data_parallel else mesh.axis_size(axis) for axis in mesh.axes]
        return DeviceMesh(numpy.reshape(members, shape), mesh.names)

    def distribution(self, where: Distribution, shape: Sequence[int]) -> Distribution:
        """That of a tensor's gathered form, in its own numbering."""
        mesh = self.mesh(where.mesh)
        held, in_use = (within_replica(x, shape).axes for x in (where.layout, where.in_use))
        return Distribution.of(Layout(mesh, held), Layout(mesh, in_use))


def _number(mesh: DeviceMesh, rank: int) -> int:
    number, coordinates = 0, mesh.coordinates(rank)
    for axis in mesh.data_parallel:
        number = number * mesh.axis_size(axis) + coordinates[axis]
    return number


def _numbers_by_rank(meshes: Sequence[DeviceMesh], job_size: int) -> dict[int, int]:
    numbers: dict[int, int] = {}
    sizes = {tuple(map(mesh.axis_size, mesh.data_parallel)) for mesh in meshes}
    for mesh in meshes:
        for rank in mesh.ranks:
            number = _number(mesh, rank)
            if len(sizes) > 1 or numbers.setdefault(rank, number) != number:
                raise ShardingError(
                    f"the meshes {list(meshes)} differ along the data-parallel axes; give those "
                    "axes the same sizes in each, and each rank the same place along them"
                )
    if missing := [rank for rank in range(job_size) if rank not in numbers]:
        raise ShardingError(
            f"rank {missing[0]} is in no mesh, so it has no batch; under data_parallel, give a "
            f"mesh of all {job_size} ranks"
        )
    return numbers
