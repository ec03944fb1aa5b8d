"""Writes a tensor's loop transforms as the calls that make them."""

from __future__ import annotations

from dataclasses import dataclass

from shardfuse.ir.graph.domain import IterDomain, Merge, Split, Swizzle1D, Transform
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.mesh import ParallelType


@dataclass(frozen=True)
class Loops:
    """A loop domain at one moment, and the transforms that had led to it."""

    logical: tuple[IterDomain, ...]
    steps: tuple[Transform, ...]
    axes: tuple[IterDomain, ...]

    @staticmethod
    def of(tensor: TensorView) -> Loops:
        domain = tensor.domain()
        return Loops(domain.logical, tuple(domain.transforms), tuple(domain.loop))


def transform_lines(name: str, start: Loops | None, end: Loops) -> list[str]:
    """With no `start`, the loops are still the logical axes."""
    start = start or Loops(end.logical, (), end.logical)
    axes, lines = list(start.axes), []
    for step in end.steps:
        if step in start.steps:
            continue
        sources, made = step.ends
        places = list(map(axes.index, sources))
        lines += _step_lines(name, step, places)
        axes = [axis for axis in axes if axis not in sources]
        axes[min(places) : min(places)] = made
    moves = {old: new for old, axis in enumerate(axes) if (new := end.axes.index(axis)) != old}
    return [*lines, f"{name}.reorder({moves})"] if moves else lines


def commit_lines(name: str, tensor: TensorView) -> list[str]:
    """What gave a tensor a logical domain other than the one that its op did."""
    domain = tensor.domain()
    if domain.root is None:
        return []
    committed = Loops(domain.root, tuple(domain.root_transforms), domain.logical)
    lines = transform_lines(name, None, committed)
    return [*lines, f"{name}.commit_loop_to_logical()"]


def placement_lines(name: str, tensor: TensorView) -> list[str]:
    """The parallel types and the memory order, for a tensor that has its final loops."""
    domain = tensor.domain()
    lines = [
        f"{name}.axis({place}).parallelize({axis.parallel_type})"
        for place, axis in enumerate(domain.loop)
        if axis.parallel_type is not ParallelType.serial
    ]
    if domain.allocation is not None:
        order = [domain.logical.index(axis) for axis in domain.allocation if not axis.reduced]
        axes = f"[{name}.get_logical_domain()[axis] for axis in {order}]"
        lines.append(f"{name}.set_allocation_domain({axes}, True)")
    return lines


def _step_lines(name: str, step: Transform, places: list[int]) -> list[str]:
    if isinstance(step, Merge):
        return [f"{name}.merge({places[0]}, {places[1]})"]
    if isinstance(step, Swizzle1D):
        return [f"{name}.swizzle1d({places[0]}, {step.along})"]
    assert isinstance(step, Split), f"only passes make a {step}"
    kind, factor = ("inner", step.inner) if step.inner_split else ("outer", step.outer)
    return [f"{name}.{kind}_split({places[0]}, {factor.size})"]
