"""`ShardedTensor`: a torch.Tensor of a global shape, of which each rank holds its part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch.autograd.graph import increment_version

from shardfuse.errors import InputError, ShardfuseError
from shardfuse.frontend.pytorch.placed import Distribution, Placed, placed
from shardfuse.frontend.pytorch.specs import P, spec_for
from shardfuse.frontend.pytorch.tensor import distributed_checkpoint
from shardfuse.frontend.pytorch.tensor.eager import run_eagerly, written
from shardfuse.frontend.pytorch.tensor.foreach import is_over_lists, run_over_lists
from shardfuse.frontend.pytorch.tensor.moves import as_dtensor, moved
from shardfuse.frontend.pytorch.tensor.per_rank import in_callers_context, note_caller
from shardfuse.frontend.pytorch.torch_private import (
    PARAMETER_MARK,
    disabled_torch_function,
    foreach_types_for_clipping,
    foreach_types_for_optimizers,
    make_wrapper_subclass,
)
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.sharding import check_ranks

aten = torch.ops.aten


class ShardedTensor(torch.Tensor):
    """Made by `shard`, `from_local` and compiled functions. Every rank makes the same calls."""

    _placed: Placed
    # As the user wrote it. A mesh axis of one rank cuts nothing, so the layout would not show it.
    _spec: P | None = None
    # True for the result of a view op that had to copy, which an update could not go through.
    _stands_for_a_view = False

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, *arguments: object, **named: object) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with shardfuse.shard or shardfuse.from_local")

    @property
    def local(self) -> torch.Tensor:
        """This rank's part, outside autograd. It is empty on a rank that is not in the mesh."""
        return self._placed.local

    @property
    def mesh(self) -> DeviceMesh:
        return self._distribution.mesh

    @property
    def spec(self) -> P | None:
        """None for a layout that no P can say."""
        if self._spec is not None:
            return self._spec
        layout, in_use = self._distribution.layout, self._distribution.in_use
        spec = spec_for(layout, tuple(self.shape))
        stored = [layout.mesh.axis_name(a) for a in layout.mesh_axes if a not in in_use.mesh_axes]
        return spec and P(*spec.entries, stored=next(iter(stored), None))

    def full(self) -> torch.Tensor:
        """The whole tensor, on every rank of the job."""
        return _converted(self, lambda own: moved(own, None).local)

    def reshard(self, spec: P, mesh: DeviceMesh | None = None) -> ShardedTensor:
        target = _distribution_for(spec, mesh or self.mesh, tuple(self.shape))
        return cast(ShardedTensor, _converted(self, lambda own: wrap(moved(own, target), spec)))

    def to_dtensor(self) -> torch.Tensor:
        """It shares this one's memory, unless its layout is not one that DTensor has."""
        return _converted(self, as_dtensor)

    def tolist(self) -> Any:
        return self.full().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full().numpy(force=force)

    @property
    def data(self) -> torch.Tensor:
        return _alias(self, self.local.data)

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if (new.shape, new.dtype, new.device) != (self.shape, self.dtype, self.device):
            raise InputError(
                "a ShardedTensor's data keeps its shape, dtype and device; make a new one"
            )
        self._placed = moved(placed(new.detach()), self._distribution)

    @property
    def _distribution(self) -> Distribution:
        assert self._placed.distribution is not None
        return self._placed.distribution

    @property
    def _layout(self) -> Layout:
        return self._distribution.layout

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        cut = self.spec or self._distribution.layout
        return f"ShardedTensor({list(self.shape)}, {cut}, {self.mesh}, local={self.local})"

    def __format__(self, how: str) -> str:
        return format(self.item(), how) if how and not self.ndim else format(repr(self), how)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        copy = wrap(self._placed._replace(local=self.local.clone()), self._spec)
        vars(copy).update({k: v for k, v in vars(self).items() if k == PARAMETER_MARK})
        return cast(ShardedTensor, copy.requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise ShardfuseError(
            "a ShardedTensor is only this rank's part, so it is not pickled; save .full(), "
            "full_state_dict(module), or a torch.distributed.checkpoint"
        )

    # With these two, Module.to replaces a parameter whole, its local tensor included.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["local"], (self._distribution, self._spec)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> ShardedTensor:
        return wrap(Placed(inner["local"], shape, context[0]), context[1])

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        return distributed_checkpoint.write_items(name, self._placed)

    def __create_chunk_list__(self) -> list[Any]:
        return distributed_checkpoint.chunk_list(self._placed)

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return distributed_checkpoint.boxes(self._placed)[index.offset]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        named = kwargs or {}
        if op is aten.detach.default:  # with the same local tensor, for its version counter
            return _alias(args[0], args[0].local)
        if op is aten.new_empty_strided.default and tuple(args[1]) == args[0].shape:
            return aten.empty_like(args[0], **named)  # autograd makes a gradient's home so
        targets = written(op, args, named)
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise InputError(f"{op} cannot reshape a ShardedTensor in place; use the plain form")
        if any(getattr(target, "_stands_for_a_view", False) for target in targets):
            raise InputError(
                f"{op} would write through a view of a ShardedTensor, which is a copy; clone it, "
                "or make the update inside a compiled function"
            )
        # A compiled function saves local tensors, and its backward must see that they changed.
        increment_version([x.local for x in targets if isinstance(x, ShardedTensor)])
        if is_over_lists(op):
            increment_version(targets)  # torch leaves that to these ops' kernels
            return run_over_lists(op, args, named, _wrap_like)
        result = run_eagerly(op, args, named, wrap)
        for made in result if isinstance(result, list | tuple) else [result]:
            if isinstance(made, ShardedTensor) and isinstance(source := args[0], ShardedTensor):
                _inherit(made, source, op.is_view)
        return result


# With these, optimizers and gradient clipping choose ops over lists, as they do for plain tensors.
foreach_types_for_optimizers.append(ShardedTensor)
foreach_types_for_clipping.append(ShardedTensor)


def _alias(source: ShardedTensor, local: torch.Tensor) -> ShardedTensor:
    made = wrap(source._placed._replace(local=local), source._spec)
    made._stands_for_a_view = source._stands_for_a_view
    return made


def _wrap_like(tensor: Placed, source: torch.Tensor | None) -> ShardedTensor:
    return wrap(tensor, getattr(source, "_spec", None))


def _inherit(made: ShardedTensor, source: ShardedTensor, is_view: bool) -> None:
    if made._distribution is source._distribution and made.shape == source.shape:
        made._spec = made._spec or source._spec
        is_shared = made.local.data_ptr() == source.local.data_ptr()
    else:
        is_shared = source._distribution.is_replicated
    if is_view:
        made._stands_for_a_view = source._stands_for_a_view or not is_shared


def wrap(tensor: Placed, spec: P | None = None) -> ShardedTensor:
    local = tensor[0]
    # Named arguments cost half as much again.
    made = make_wrapper_subclass(
        ShardedTensor, tensor[1], None, None, None, local.dtype, torch.strided, local.device
    )
    made._placed = tensor
    if spec is not None:
        made._spec = spec
    return made


def shard(tensor: torch.Tensor, mesh: DeviceMesh, spec: P) -> ShardedTensor:
    """Copies this rank's part out of a tensor that every rank has. The result is a new leaf."""
    shape = tuple(_plain(tensor, "shard", "use .reshard").shape)
    where = _distribution_for(spec, mesh, shape)
    whole = tensor.detach()
    if where.is_held() and not whole.is_meta:
        part = whole[where.region(shape).index(whole.device)]
        local = part.clone(memory_format=torch.contiguous_format)
    else:
        local = whole.new_empty(where.local_shape(shape))
    made = wrap(Placed(local, shape, where), spec)
    return cast(ShardedTensor, made.requires_grad_(tensor.requires_grad))


def from_local(
    local: torch.Tensor, mesh: DeviceMesh, spec: P, shape: Sequence[int]
) -> ShardedTensor:
    """Wraps a part that this rank has, with no copy. `shape` is the whole tensor's."""
    whole = tuple(torch.Size(shape))
    where = _distribution_for(spec, mesh, whole)
    expected = where.local_shape(whole)
    if not where.is_held() and not _plain(local, "from_local", "pass its .local").numel():
        local = local.new_empty(expected)
    if tuple(_plain(local, "from_local", "pass its .local").shape) != expected:
        shown = mesh.ranks[:16]
        parts = ", ".join(str(list(where.layout.local_shape(whole, rank))) for rank in shown)
        raise InputError(
            f"under {spec}, rank {Communicator.instance().rank()} holds {list(expected)} of "
            f"{list(whole)}, but passed {list(local.shape)}. Ranks {list(shown)} hold {parts}; "
            "cut the whole tensor with shard"
        )
    return cast(ShardedTensor, _FromLocal.apply(local, Placed(local.detach(), whole, where), spec))


def _plain(tensor: torch.Tensor, function: str, remedy: str) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{function} takes a torch.Tensor, not a {type(tensor).__name__}")
    if placed(tensor).distribution is not None:
        raise InputError(f"{function} takes a plain tensor, and this one is sharded; {remedy}")
    return tensor


def _distribution_for(spec: P, mesh: DeviceMesh, shape: tuple[int, ...]) -> Distribution:
    distribution = Distribution.of_spec(spec, mesh, shape)
    check_ranks(mesh, Communicator.instance().size(), str(spec))
    return distribution


def _converted(tensor: ShardedTensor, convert: Callable[[Placed], torch.Tensor]) -> torch.Tensor:
    converted: torch.Tensor = _Convert.apply(tensor, convert)
    return converted


class _Convert(torch.autograd.Function):
    """The same values in another form. Their gradient goes back to where they were."""

    @staticmethod
    def forward(context: Any, tensor: ShardedTensor, convert: Any) -> Any:
        note_caller(context)
        context.distribution = tensor._distribution
        return convert(tensor._placed)

    @staticmethod
    @in_callers_context
    def backward(context: Any, *gradient: Any) -> Any:
        return wrap(moved(placed(gradient[0].detach()), context.distribution)), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: torch.Tensor, tensor: Placed, spec: P) -> Any:
        note_caller(context)
        context.distribution = tensor.distribution
        return wrap(tensor, spec)

    @staticmethod
    @in_callers_context
    def backward(context: Any, *gradient: Any) -> Any:
        return moved(placed(gradient[0].detach()), context.distribution).local, None, None
