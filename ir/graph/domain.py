"""A tensor's axes, and the transforms that turn its logical axes into loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from shardfuse.errors import ShardingError
from shardfuse.ir.extent import Extent, ceil_div
from shardfuse.ir.graph.container import IrContainer
from shardfuse.ir.graph.values import Scalar
from shardfuse.ir.mesh import MESH_AXES, ParallelType


@dataclass(eq=False, repr=False)
class IterDomain:
    container: IrContainer
    number: int
    size: Extent
    reduced: bool = False
    rfactored: bool = False
    parallel_type: ParallelType = ParallelType.serial
    # Known to repeat one element. Only the ops being recorded read this.
    expanded: bool = False
    # Of a stream axis that has become a loop, the one step that the tensor holds.
    step: Extent | None = None
    # Of a mesh axis whose shares are ragged, which offsets they follow. See RaggedLevel.
    grouping: int = 0

    def extent(self) -> Scalar:
        return Scalar.of_extent(self.container, self.size)

    def is_reduction(self) -> bool:
        return self.reduced

    def parallelize(self, parallel_type: ParallelType) -> None:
        if not isinstance(parallel_type, ParallelType):
            raise TypeError(f"parallelize takes a ParallelType, not {parallel_type!r}")
        if parallel_type not in (*MESH_AXES, ParallelType.stream, ParallelType.serial):
            raise ShardingError(
                f"{self}: {parallel_type} schedules one GPU by hand, which shardfuse does not "
                "offer; use a mesh type such as ParallelType.mesh_x"
            )
        self.parallel_type = parallel_type
        self.container.revision += 1

    def __repr__(self) -> str:
        kind = "r" if self.reduced else "b" if self.size == 1 or self.expanded else "i"
        plain = isinstance(self.size, int) or str(self.size).isidentifier()
        size = self.size if plain else f"( {self.size} )"
        size = f"1 ex {size}" if self.expanded else size
        suffix = "rf" if self.rfactored else ""
        suffix += "" if self.step is None else f"@{self.step}".replace(" ", "")
        suffix += f"~groups{self.grouping}" if self.grouping else ""
        return f"{kind}{self.parallel_type.value}{self.number}{{{size}}}{suffix}"


# The axes that a transform takes, and those that it makes.
Ends = tuple[tuple[IterDomain, ...], tuple[IterDomain, ...]]


@dataclass(frozen=True)
class Split:
    """`factor` is the inner size of an inner split, or the outer size of an outer one.

    An outer split cuts in whole runs of `block` elements.
    """

    source: IterDomain
    outer: IterDomain
    inner: IterDomain
    inner_split: bool
    block: Extent = 1

    @property
    def ends(self) -> Ends:
        return (self.source,), (self.outer, self.inner)

    def __str__(self) -> str:
        name, factor = ("Split", self.inner) if self.inner_split else ("Outer split", self.outer)
        blocks = "" if self.block == 1 else f" in blocks of {self.block}"
        return (
            f"{name}: {self.source} by factor {factor.size}{blocks} -> {self.outer}, {self.inner}"
        )


@dataclass(frozen=True)
class Merge:
    outer: IterDomain
    inner: IterDomain
    result: IterDomain

    @property
    def ends(self) -> Ends:
        return (self.outer, self.inner), (self.result,)

    def __str__(self) -> str:
        return f"Merge: {self.outer} and {self.inner} -> {self.result}"


@dataclass(frozen=True)
class Resize:
    """`source` is the window of `result` that begins at `start`."""

    source: IterDomain
    result: IterDomain
    start: Extent

    @property
    def ends(self) -> Ends:
        return (self.source,), (self.result,)

    def __str__(self) -> str:
        return f"Resize: {self.source} from {self.start} -> {self.result}"


@dataclass(frozen=True)
class Swizzle1D:
    """The rank at coordinate `c` of `along` takes the steps in the order c, c + 1, ..."""

    source: IterDomain
    result: IterDomain
    along: ParallelType

    @property
    def ends(self) -> Ends:
        return (self.source,), (self.result,)

    def __str__(self) -> str:
        return f"Swizzle1D: {self.source} by {self.along.value} -> {self.result}"


Transform = Split | Merge | Resize | Swizzle1D


def new_axis(
    container: IrContainer, size: Extent, reduced: bool = False, rfactored: bool = False
) -> IterDomain:
    return IterDomain(container, container.next_number("axis"), size, reduced, rfactored)


class TensorDomain:
    """Logical axes, reductions included, and the loops made from them. Positions are of loops."""

    def __init__(self, logical: Iterable[IterDomain]) -> None:
        self.logical = tuple(logical)
        self.loop = list(self.logical)
        self.transforms: list[Transform] = []
        # The producer's axes, where the logical ones were made from them.
        self.root: tuple[IterDomain, ...] | None = None
        self.root_transforms: list[Transform] = []
        # The logical axes in memory order, outermost first.
        self.allocation: tuple[IterDomain, ...] | None = None

    def split(self, position: int, factor: Extent, inner_split: bool, block: Extent = 1) -> None:
        source = self.loop[position]
        rest = _rest_of_split(source.size, factor, block)
        sizes = (rest, factor) if inner_split else (factor, rest)
        outer, inner = (new_axis(source.container, size, source.reduced) for size in sizes)
        self.transforms.append(Split(source, outer, inner, inner_split, block))
        self.loop[position : position + 1] = outer, inner

    def merge(self, outer_position: int, inner_position: int) -> None:
        outer, inner = self.loop[outer_position], self.loop[inner_position]
        result = new_axis(outer.container, outer.size * inner.size, outer.reduced)
        self.transforms.append(Merge(outer, inner, result))
        self.loop[min(outer_position, inner_position)] = result
        del self.loop[max(outer_position, inner_position)]

    def resize(self, position: int, start: Extent, total: Extent) -> None:
        source = self.loop[position]
        self.loop[position] = new_axis(source.container, total, source.reduced)
        self.transforms.append(Resize(source, self.loop[position], start))

    def swizzle(self, position: int, along: ParallelType) -> None:
        source = self.loop[position]
        self.loop[position] = new_axis(source.container, source.size, source.reduced)
        self.transforms.append(Swizzle1D(source, self.loop[position], along))

    def reorder(self, old_to_new: Mapping[int, int]) -> None:
        moved = {new: self.loop[old] for old, new in old_to_new.items()}
        others = (axis for old, axis in enumerate(self.loop) if old not in old_to_new)
        self.loop = [moved.get(new) or next(others) for new in range(len(self.loop))]

    def commit(self) -> None:
        """Makes the loop axes the logical ones."""
        self.root = self.root or self.logical
        self.root_transforms += self.transforms
        self.logical, self.transforms, self.allocation = tuple(self.loop), [], None

    def all_axes(self) -> list[IterDomain]:
        """The logical axes, then those that the transforms make."""
        return [*self.logical, *(axis for step in self.transforms for axis in step.ends[1])]

    def logical_ancestors(self, axis: IterDomain) -> list[IterDomain]:
        if axis in self.logical:
            return [axis]
        sources = next((step.ends[0] for step in self.transforms if axis in step.ends[1]), ())
        return [ancestor for source in sources for ancestor in self.logical_ancestors(source)]

    def reset(self) -> None:
        """Forgets every transform and parallel type."""
        self.loop, self.transforms = list(self.logical), []
        for axis in self.logical:
            axis.parallel_type, axis.step, axis.grouping = ParallelType.serial, None, 0

    def is_resized_by(self, resize: Callable[[Extent], Extent]) -> bool:
        sizes = [axis.size for axis in self.all_axes()]
        sizes += (step.block for step in self.transforms if isinstance(step, Split))
        is_rare = self.root is not None or any(type(step) is Resize for step in self.transforms)
        return is_rare or any(resize(size) != size for size in sizes)

    def copy(self, container: IrContainer, resize: Callable[[Extent], Extent]) -> TensorDomain:
        copies: dict[IterDomain, IterDomain] = {}

        def copied(axis: IterDomain) -> IterDomain:
            if axis not in copies:
                flags = (axis.reduced, axis.rfactored, axis.parallel_type, axis.expanded)
                copies[axis] = IterDomain(
                    container, axis.number, resize(axis.size), *flags, axis.step, axis.grouping
                )
            return copies[axis]

        def copied_step(step: Transform) -> Transform:
            axes = [copied(axis) for side in step.ends for axis in side]
            match step:
                case Split():
                    return Split(axes[0], axes[1], axes[2], step.inner_split, resize(step.block))
                case Merge():
                    return Merge(*axes)
                case Resize():
                    return Resize(axes[0], axes[1], resize(step.start))
                case Swizzle1D():
                    return Swizzle1D(axes[0], axes[1], step.along)

        domain = TensorDomain(map(copied, self.logical))
        domain.loop = list(map(copied, self.loop))
        domain.transforms = list(map(copied_step, self.transforms))
        domain.root = self.root and tuple(map(copied, self.root))
        domain.root_transforms = list(map(copied_step, self.root_transforms))
        domain.allocation = self.allocation and tuple(map(copied, self.allocation))
        return domain

    def at(self, shape: tuple[int, ...]) -> TensorDomain:
        """A copy in which the logical axes, reductions aside, have these sizes."""
        domain = self.copy(IrContainer(), lambda size: size)
        for axis, size in zip((a for a in domain.logical if not a.reduced), shape, strict=True):
            axis.size = size
        for step in domain.transforms:
            if isinstance(step, Split):
                factor, rest = (
                    (step.inner, step.outer) if step.inner_split else (step.outer, step.inner)
                )
                rest.size = _rest_of_split(step.source.size, factor.size, step.block)
            elif isinstance(step, Swizzle1D):
                step.result.size = step.source.size
        return domain

    def __repr__(self) -> str:
        return f"[{', '.join(map(str, self.loop))}]"


def _rest_of_split(size: Extent, factor: Extent, block: Extent) -> Extent:
    return ceil_div(ceil_div(size, block), factor) * block
