"""Tensors. Their loop transforms and mesh are the only record of how they are sharded."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, cast

from shardfuse.errors import ShardingError
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Shape
from shardfuse.ir.graph.container import IrContainer
from shardfuse.ir.graph.domain import IterDomain, TensorDomain
from shardfuse.ir.graph.layout import Form, new_domain
from shardfuse.ir.graph.rfactor import rfactor
from shardfuse.ir.graph.values import Expr, Scalar, Val
from shardfuse.ir.mesh import MESH_AXES, DeviceMesh, ParallelType
from shardfuse.ir.ops.shapes import Domain, Reduced

if TYPE_CHECKING:
    from shardfuse.ir.graph.fusion import Fusion

# `global` is a keyword, so it is reached as MemoryType["global"].
MemoryType = Enum("MemoryType", ["local", "shared", "global", "tensor", "symmetric"])

_HAVE_ROOTS = (ops.RESHAPE, ops.PERMUTE, ops.SLICE, ops.CAT)


class TensorView(Val):
    __slots__ = (
        *("_domain", "_numbers", "extents", "form", "fusion", "is_frozen", "is_global"),
        *("is_host_scalar", "logical_shape", "mesh", "mesh_is_inherited", "pins_ops"),
    )

    fusion: Fusion  # the one that made it
    form: Form | None

    def __init__(
        self,
        container: IrContainer,
        dtype: DataType,
        domain: TensorDomain | Domain,
        name: str | None = None,
    ) -> None:
        """Most tensors are never asked for their axes, so given sizes it only makes them then."""
        super().__init__(container, name or f"T{container.next_number('tensor')}", dtype)
        # A frozen tensor's loops only change through `set_layout`, so it can remember its `form`.
        self.is_frozen = False
        self._numbers: Sequence[int] = ()  # of the axes that `domain` will make
        if isinstance(domain, TensorDomain):
            self.set_domain(domain)
        else:
            self.set_shape(domain)
            self._numbers = container.next_numbers("axis", len(domain))
        self.mesh: DeviceMesh | None = None
        # True while the mesh is only an operand's, copied when the op was recorded.
        self.mesh_is_inherited = False
        self.is_global = False
        # A 0-d input that may be on the CPU when the others are on a GPU.
        self.is_host_scalar = False
        # Whether the op that reads this input, or makes this output, must run on its stage.
        # Unless a front end knows better, that holds for every input and for no output.
        self.pins_ops: bool | None = None

    def set_domain(self, domain: TensorDomain) -> None:
        self.set_shape(tuple(Reduced(a.size) if a.reduced else a.size for a in domain.logical))
        self._domain: TensorDomain | None = domain

    def set_shape(self, shape: Domain) -> None:
        """With no transforms."""
        self.logical_shape, self._domain, self.form = shape, None, None
        kept = tuple([size for size in shape if not isinstance(size, Reduced)])
        self.extents: Shape = cast(Shape, shape) if len(kept) == len(shape) else kept

    def set_form(self, form: Form) -> None:
        """Its transforms are then those that `set_layout` would write."""
        logical = self._numbers[: len(self.logical_shape)]
        if self._domain is not None:
            logical = [axis.number for axis in self._domain.logical]
        self._numbers = (*logical, *self.container.next_numbers("axis", form.added_axes))
        self.form, self._domain = form, None

    @property
    def is_bare(self) -> bool:
        """Whether nothing has looked at its axes or laid it out."""
        return self._domain is None and (self.form is None or not any(map(any, self.form.written)))

    def domain_to_read(self) -> TensorDomain:
        """Its own, or one just like it, which spares each of a model's weights making one."""
        return (self._domain is None and self.form and self.form.model) or self.domain()

    def domain(self) -> TensorDomain:
        if self._domain is None:
            self._domain = new_domain(self.logical_shape, *self.form.written if self.form else ())
            for axis, number in zip(self._domain.all_axes(), self._numbers, strict=False):
                axis.container, axis.number = self.container, number
        return self._domain

    @property
    def axes(self) -> tuple[IterDomain, ...]:
        return tuple([axis for axis in self.domain().logical if not axis.reduced])

    @property
    def reduction_axes(self) -> tuple[IterDomain, ...]:
        return tuple([axis for axis in self.domain().logical if axis.reduced])

    def twin(self, container: IrContainer) -> TensorView:
        """The same tensor with no definition and no uses. It shares the domain."""
        twin = object.__new__(TensorView)
        twin.container, twin.name, twin.data_type = container, self.name, self.data_type
        twin.producer, twin.consumers, twin.is_global = None, {}, False
        twin.logical_shape, twin.extents, twin.form = self.logical_shape, self.extents, self.form
        twin._domain, twin._numbers, twin.is_frozen = (
            self._domain,
            self._numbers,
            self.is_frozen,
        )
        twin.mesh, twin.mesh_is_inherited = self.mesh, self.mesh_is_inherited
        twin.is_host_scalar, twin.pins_ops = self.is_host_scalar, self.pins_ops
        return twin

    @property
    def ndim(self) -> int:
        return len(self.extents)

    def size(self, dim: int) -> Scalar:
        return Scalar.of_extent(self.container, self.extents[self._position(dim, self.ndim)])

    def shape(self) -> list[Scalar]:
        return [Scalar.of_extent(self.container, size) for size in self.extents]

    def get_logical_domain(self) -> list[IterDomain]:
        return list(self.domain().logical)

    def get_loop_domain(self) -> list[IterDomain]:
        return list(self.domain().loop)

    def has_root(self) -> bool:
        return bool(self.get_root_domain())

    def get_root_domain(self) -> list[IterDomain]:
        """The axes that the logical ones were made from, if an op or a transform changed them."""
        if (root := self.domain().root) is not None:
            return list(root)
        if self.producer is None or self.producer.op not in _HAVE_ROOTS:
            return []
        # Beside a pad's operand there are only constants.
        pieces = operands(self.producer)
        given = (x for x in pieces if x.producer is None or x.producer.op is not ops.FULL)
        return list(next(given, pieces[0]).axes)

    def axis(self, index: int) -> IterDomain:
        return self.domain().loop[self._loop_position(index)]

    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"{self.name}: set_device_mesh takes a DeviceMesh, not {mesh!r}")
        self.mesh, self.mesh_is_inherited = mesh, False
        self.container.revision += 1

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        if operator.index(factor) <= 0:
            raise ShardingError(f"{self}: cannot split by {factor}; use a positive factor")
        self.domain().split(self._serial_position(axis), operator.index(factor), inner_split)
        return self

    def inner_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, inner_split=True)

    def outer_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, inner_split=False)

    def merge(self, axis_o: int, axis_i: int) -> TensorView:
        outer, inner = self._serial_position(axis_o), self._serial_position(axis_i)
        if outer == inner or self.axis(outer).reduced != self.axis(inner).reduced:
            raise ShardingError(
                f"{self}: cannot merge axes {axis_o} and {axis_i}; pick two different axes that "
                "are both reductions or both not"
            )
        self.domain().merge(outer, inner)
        return self

    def reorder(self, old2new: Mapping[int, int]) -> TensorView:
        moves = {self._loop_position(old): self._loop_position(new) for old, new in old2new.items()}
        if len(set(moves.values())) != len(old2new):
            raise ShardingError(f"{self}: {old2new} names a position twice; name each one once")
        self.domain().reorder(moves)
        return self

    def swizzle1d(self, x: int, parallel_type: ParallelType) -> TensorView:
        """Each rank takes the steps of loop `x` starting from its own coordinate."""
        if parallel_type not in MESH_AXES:
            raise ShardingError(
                f"{self}: cannot swizzle by {parallel_type}; use a mesh type, such as mesh_x"
            )
        self.domain().swizzle(self._serial_position(x), parallel_type)
        return self

    def swizzle(self, x: int, y: int) -> TensorView:
        """Asks for an order of two loops within one GPU, which the schedulers choose themselves."""
        if self._serial_position(x) == self._serial_position(y):
            raise ShardingError(f"{self}: cannot swizzle axis {x} with itself; pick two axes")
        return self

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        """Returns a new producer that reduces only these loops. This tensor reduces the others."""
        producer = rfactor(self, {self.axis(index) for index in axes})
        self.set_domain(self.domain())
        return producer

    def set_memory_type(self, memory_type: MemoryType) -> None:
        """Where a tensor lives changes no value, and the schedulers choose that themselves."""
        if not isinstance(memory_type, MemoryType):
            raise TypeError(f"{self.name}: set_memory_type takes a MemoryType, not {memory_type!r}")

    def commit_loop_to_logical(self) -> None:
        """Makes the result of a `set` the reshape and permutation that its loop domain shows."""
        if self.producer is None or self.producer.op is not ops.SET or self.consumers:
            raise ShardingError(
                f"{self}: only the result of ops.set can change its logical domain, before its "
                "first use; make a new one"
            )
        self.domain().commit()
        self.set_domain(self.domain())
        self.container.revision += 1

    def set_allocation_domain(
        self, new_allocation_domain: Sequence[IterDomain], new_contiguity: bool
    ) -> None:
        """An output's memory order, outermost first. It is dense, whatever the contiguity."""
        ancestors = list(map(self.domain().logical_ancestors, new_allocation_domain))
        order = tuple(dict.fromkeys(axis for axes in ancestors for axis in axes))
        if not all(ancestors) or not set(self.axes) <= set(order):
            raise ShardingError(
                f"{self}: {list(new_allocation_domain)} is not an order of its axes; "
                "list all of its logical axes, or all of its loop axes"
            )
        self.domain().allocation = order
        self.container.revision += 1

    def _position(self, index: int, count: int) -> int:
        if not -count <= operator.index(index) < count:
            raise ShardingError(
                f"{self}: there is no axis {index} among these {count}; use {-count} to {count - 1}"
            )
        return operator.index(index) % count

    def _loop_position(self, index: int) -> int:
        return self._position(index, len(self.domain().loop))

    def _serial_position(self, index: int) -> int:
        if self.axis(index).parallel_type is not ParallelType.serial:
            raise ShardingError(
                f"{self}: axis {index} is already parallel; transform it before parallelize()"
            )
        return self._loop_position(index)

    def __repr__(self) -> str:
        memory = "g" if self.is_global else "l"
        mesh = "" if self.mesh is None else f" ({self.mesh})"
        return f"{self.name}_{memory}_{self.data_type.label}{self.domain()}{mesh}"


def tensors(values: Iterable[object]) -> list[TensorView]:
    return [value for value in values if isinstance(value, TensorView)]


def operands(expr: Expr) -> list[TensorView]:
    return [value for value in expr.inputs if isinstance(value, TensorView)]


def results(expr: Expr) -> list[TensorView]:
    return [value for value in expr.outputs if isinstance(value, TensorView)]


def before_sets(tensor: TensorView) -> TensorView:
    """The first tensor that had these values, before any were moved."""
    while tensor.producer is not None and tensor.producer.op is ops.SET:
        tensor = operands(tensor.producer)[0]
    return tensor


def viewed(tensor: TensorView) -> TensorView:
    """The tensor whose memory it may have."""
    while tensor.producer is not None and tensor.producer.op.kind is ops.OpKind.VIEW:
        tensor = operands(tensor.producer)[0]
    return tensor


def involved(expr: Expr) -> list[TensorView]:
    """The operands, then the results. A tensor's place in this list is its slot."""
    return [value for value in expr.inputs + expr.outputs if isinstance(value, TensorView)]
