"""Device meshes: rank numbers in a grid. A mesh knows nothing of the running job."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Sequence, Sized
from enum import Enum
from typing import Any

from shardfuse.errors import ShardingError
from shardfuse.limits import check_mesh_size


class ParallelType(Enum):
    """Who takes the steps of a loop. A value is the printed name."""

    serial = "S"
    mesh_x = "deviceIdx.x"
    mesh_y = "deviceIdx.y"
    mesh_z = "deviceIdx.z"
    mesh_w = "deviceIdx.w"
    stream = "streamIdx"
    grid_x = "blockIdx.x"
    grid_y = "blockIdx.y"
    grid_z = "blockIdx.z"
    block_x = "threadIdx.x"
    block_y = "threadIdx.y"
    block_z = "threadIdx.z"
    vectorize = "V"
    unroll = "UR"
    unswitch = "US"
    mma = "MMA"
    tma = "Bulk"

    __hash__ = object.__hash__  # Enum's own is Python, and layouts are hashed all the time


# From the last dimension of a mesh to the first.
MESH_AXES = (ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.mesh_z, ParallelType.mesh_w)

Coordinates = dict[ParallelType, int]


class DeviceMesh:
    """Distinct ranks in a grid of one to four dimensions, from nested lists or a tensor."""

    # The axes along which each rank has a batch of its own. Like names, they do not count in ==.
    data_parallel: tuple[ParallelType, ...] = ()

    def __init__(self, devices: Iterable[Any], names: Sequence[str] | None = None) -> None:
        self.shape, self.ranks = _read_grid(devices)
        if not 1 <= len(self.shape) <= len(MESH_AXES) or not self.ranks:
            raise ShardingError(
                f"a mesh has 1 to {len(MESH_AXES)} dimensions and at least one rank, but this "
                f"one's shape is {list(self.shape)}; pass a list such as [0, 1]"
            )
        self._positions = {rank: position for position, rank in enumerate(self.ranks)}
        if len(self._positions) != len(self.ranks) or min(self.ranks) < 0:
            raise ShardingError(f"{self} repeats a rank or has a negative one; name each rank once")
        self.axes = MESH_AXES[: len(self.shape)][::-1]
        given = (names,) if isinstance(names, str) else names
        self.names = tuple(axis.name for axis in self.axes) if given is None else tuple(given)
        if not len(self.names) == len(set(self.names)) == len(self.shape):
            raise ShardingError(
                f"{self} has {len(self.shape)} dimensions, but its names are {self.names}; "
                "give each dimension one name of its own"
            )

    @property
    def size(self) -> int:
        return len(self.ranks)

    def axis_size(self, axis: str | ParallelType) -> int:
        for name, parallel_type, size in zip(self.names, self.axes, self.shape, strict=True):
            if axis in (name, parallel_type):
                return size
        raise ShardingError(f"{self} has no axis {axis!r}; use one of {self.names}")

    def axis_name(self, axis: ParallelType) -> str:
        return self.names[self.axes.index(axis)]

    def coordinates(self, rank: int) -> Coordinates:
        position = self._positions[rank]
        coordinates = {}
        for axis, size in zip(MESH_AXES, self.shape[::-1], strict=False):
            position, coordinates[axis] = divmod(position, size)
        return coordinates

    def team(self, rank: int, axes: Collection[ParallelType]) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, in the mesh's order."""
        coordinates = self.coordinates(rank)
        positions = [0]
        for axis, size in zip(self.axes, self.shape, strict=True):
            steps = range(size) if axis in axes else [coordinates[axis]]
            positions = [position * size + step for position in positions for step in steps]
        return tuple(self.ranks[position] for position in positions)

    def __contains__(self, rank: int) -> bool:
        return rank in self._positions

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DeviceMesh):
            return NotImplemented
        return self is other or (self.shape, self.ranks) == (other.shape, other.ranks)

    def __hash__(self) -> int:
        return self.ranks[0] + (self.ranks[-1] << 20)

    def __repr__(self) -> str:
        rows, separator = [str(rank) for rank in self.ranks], " "
        for size in self.shape[::-1]:
            starts = range(0, len(rows), size)
            rows = ["{" + separator.join(rows[start : start + size]) + "}" for start in starts]
            separator = ""
        return f"DeviceMesh{rows[0]}"


def _read_grid(devices: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    def plain(entry: Any) -> Any:
        return entry.tolist() if hasattr(entry, "tolist") else entry

    shape: list[int] = []
    level = [plain(devices)]
    while level and all(
        isinstance(entry, Iterable) and not isinstance(entry, str) for entry in level
    ):
        check_mesh_size(sum(len(entry) for entry in level if isinstance(entry, Sized)))
        rows = [list(entry) for entry in level]
        if any(len(row) != len(rows[0]) for row in rows):
            raise ShardingError(f"the rows of mesh {devices} differ in length; make them equal")
        shape.append(len(rows[0]))
        level = [plain(entry) for row in rows for entry in row]
    assert len(level) == math.prod(shape)
    try:
        return tuple(shape), tuple(map(operator.index, level))
    except TypeError:
        raise TypeError(f"a mesh is a grid of integer ranks, not {devices!r}") from None
