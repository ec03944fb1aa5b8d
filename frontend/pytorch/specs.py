"""`P` and `Split`: shorthand for the loop transforms that shard a tensor."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from shardfuse.errors import ShardingError
from shardfuse.ir.extent import Extent, Shape, ceil_div, evaluate
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.tiling import LocalLevel, MeshLevel, Tiling, canonical


@dataclass(frozen=True)
class Split:
    """The axis is `parts` equal runs, each cut over mesh axis `name` in whole blocks of `block`."""

    name: str
    parts: int = 1
    block: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"Split takes the name of a mesh axis, not {self.name!r}")
        if min(operator.index(self.parts), operator.index(self.block)) < 1:
            raise ShardingError(f"{self} cuts nothing; give parts and block of 1 or more")


Entry = str | Split | tuple[str | Split, ...] | None


@dataclass(frozen=True, init=False, repr=False)
class P:
    """For each tensor axis, the mesh axes that shard it, outermost first. Missing ones are None.

    Over the mesh axis `stored`, the tensor is only kept: it is gathered for use.
    """

    entries: tuple[Entry, ...]
    stored: str | None

    def __init__(self, *entries: Entry, stored: str | None = None) -> None:
        plain = list(map(_plain, entries))
        while plain and plain[-1] is None:
            plain.pop()
        vars(self).update(entries=tuple(plain), stored=stored)
        names = [cut.name for entry in plain for cut in _cuts(entry)]
        if len(set(names)) < len(names):
            raise ShardingError(f"{self} uses a mesh axis twice; each can shard one tensor axis")
        if stored is not None and stored not in names:
            raise ShardingError(f"{self} is not sharded over {stored!r}; add it to an entry")

    def __repr__(self) -> str:
        stored = [] if self.stored is None else [f"stored={self.stored!r}"]
        return f"P({', '.join([*map(repr, self.entries), *stored])})"


def checked_spec(spec: object) -> P:
    if not isinstance(spec, P):
        raise TypeError(f"expected a spec such as P('tp', None), not {spec!r}")
    return spec


def layout_for(spec: P, mesh: DeviceMesh, shape: Shape, in_use: bool = False) -> Layout:
    """With `in_use`, the stored axis is gathered."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"expected a shardfuse.DeviceMesh, not {mesh!r}")
    if len(checked_spec(spec).entries) > len(shape):
        raise ShardingError(f"{spec} has more entries than the shape {list(shape)}; drop some")

    def levels(entry: Entry, length: Extent) -> Tiling:
        found: Tiling = ()
        run = length
        for cut in _cuts(entry):
            if in_use and cut.name == spec.stored:
                continue
            if isinstance(run, int) and run % cut.parts:
                raise ShardingError(
                    f"{cut} in {spec}: a size of {run} is not {cut.parts} equal parts; "
                    f"check the shape {list(shape)}"
                )
            along, part = _mesh_axis(mesh, cut), ceil_div(run, cut.parts)
            found += (LocalLevel(part), along) if part != 0 and cut.parts > 1 else (along,)
            run = along.piece(part)
        return canonical(found, length)

    entries = (*spec.entries, *[None] * (len(shape) - len(spec.entries)))
    return Layout(mesh, tuple(map(levels, entries, shape)))


def spec_for(layout: Layout, shape: tuple[int, ...]) -> P | None:
    """None for a layout that no P can say."""

    def entry(levels: Tiling, run: Extent) -> Entry:
        cuts, parts = [], 1
        for level in levels:
            if isinstance(level, LocalLevel):
                parts, run = max(evaluate(ceil_div(run, level.block), {}), 1), level.block
            elif isinstance(level, MeshLevel):
                cuts.append(
                    Split(layout.mesh.axis_name(level.axis), parts, evaluate(level.block, {}))
                )
                parts, run = 1, level.piece(run)
        return tuple(cuts)

    spec = P(*map(entry, layout.axes, shape))
    try:
        return spec if layout_for(spec, layout.mesh, shape) == layout else None
    except ShardingError:
        return None


def _mesh_axis(mesh: DeviceMesh, cut: Split) -> MeshLevel:
    for name, axis, size in zip(mesh.names, mesh.axes, mesh.shape, strict=True):
        if cut.name in (name, axis.name):
            return MeshLevel(axis, size, cut.block)
    raise ShardingError(
        f"{mesh} has no axis {cut.name!r}; use one of {mesh.names}, or pass names= to DeviceMesh"
    )


def _cuts(entry: Entry) -> list[Split]:
    given = entry if isinstance(entry, tuple | list) else () if entry is None else (entry,)
    if not all(isinstance(cut, str | Split) for cut in given):
        raise TypeError(f"an entry of P is None, a name, a Split or a tuple of them, not {entry!r}")
    return [Split(cut) if isinstance(cut, str) else cut for cut in given]


def _plain(entry: Entry) -> Entry:
    """One spelling, so that equal specs compare equal."""
    cuts = tuple(cut.name if cut == Split(cut.name) else cut for cut in _cuts(entry))
    return cuts[0] if len(cuts) == 1 else cuts or None
