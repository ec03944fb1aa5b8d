"""`ShardedTensor`: a torch.Tensor of a global shape, of which each rank holds its part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache
from operator import attrgetter
from typing import Any, NoReturn, cast

import torch
from torch.autograd.function import once_differentiable

from shardfuse.errors import InputError, ShardfuseError
from shardfuse.frontend.pytorch.graph.nodes import RECORDING
from shardfuse.frontend.pytorch.placed import (
    Distribution,
    Placed,
    after_update,
    distribution_of,
    is_dtensor,
    memory_of,
    placed,
)
from shardfuse.frontend.pytorch.specs import P, spec_for
from shardfuse.frontend.pytorch.tensor import distributed_checkpoint
from shardfuse.frontend.pytorch.tensor.alike import compare_op, compare_source
from shardfuse.frontend.pytorch.tensor.data_guard import refuse_as_data_of_others
from shardfuse.frontend.pytorch.tensor.eager import (
    is_elementwise,
    operands_of,
    run_eagerly,
    written,
)
from shardfuse.frontend.pytorch.tensor.foreach import is_over_lists, run_over_lists
from shardfuse.frontend.pytorch.tensor.gradients import settle_gradients
from shardfuse.frontend.pytorch.tensor.memory import Alias, Memory
from shardfuse.frontend.pytorch.tensor.moves import as_dtensor, moved
from shardfuse.frontend.pytorch.tensor.per_rank import in_callers_context, note_caller
from shardfuse.frontend.pytorch.tensor.pointwise import alike_shards, is_simple, run_on_shards
from shardfuse.frontend.pytorch.tensor.replicas import averaged, has_own_operand, run_on_own
from shardfuse.frontend.pytorch.tensor.strides import Geometry, result_strides, strides_like
from shardfuse.frontend.pytorch.tensor.updates import run_update
from shardfuse.frontend.pytorch.tensor.views import views_of
from shardfuse.frontend.pytorch.torch_private import (
    PARAMETER_MARK,
    composite_kernel,
    disabled_torch_function,
    foreach_types_for_clipping,
    foreach_types_for_optimizers,
    make_wrapper_subclass,
    overload_of,
    restride,
    schema_of,
    set_data,
    tracking_views,
)
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.agreement import serial_of
from shardfuse.multidevice.execution.replicas import has_copies, holders
from shardfuse.multidevice.execution.sharding import check_ranks

aten = torch.ops.aten
_SAME = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_RESHAPES_IN_PLACE = ("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_")
_LAYOUTS = {torch.strided, torch.sparse_coo}
_composite_kernel = cache(composite_kernel)


class _WhenRead:
    """The `_placed` of a view of a mirror, and of a `deferred` tensor. Others have their own."""

    def __get__(self, tensor: Any, owner: object = None) -> Any:
        if tensor is None or tensor._make_placed is None:
            return self if tensor is None else tensor._alias.read()
        tensor._placed, tensor._make_placed = tensor._make_placed(), None
        return tensor._placed


class ShardedTensor(torch.Tensor):
    """Made by `shard`, `from_local` and compiled functions. Every rank makes the same calls."""

    _placed = cast(Placed, _WhenRead())
    _make_placed: Callable[[], Placed] | None = None
    _alias: Alias | None = None  # None until it has a view, or is one
    # As the user wrote it. A mesh axis of one rank cuts nothing, so the layout would not show it.
    _spec: P | None = None

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, *arguments: object, **named: object) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with shardfuse.shard or shardfuse.from_local")

    @property
    def local(self) -> torch.Tensor:
        """This rank's part, outside autograd. It is empty on a rank that is not in the mesh."""
        local = self._placed.local
        if not self._is_mirrored:
            return local
        with torch.inference_mode():  # so that an update, which would be lost, is an error
            return local.clone()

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
        return _converted(self, lambda own: _copied(own, None))

    def reshard(self, spec: P, mesh: DeviceMesh | None = None) -> ShardedTensor:
        """A copy, even if the spec is the one that it has."""
        target = _distribution_for(spec, mesh or self.mesh, tuple(self.shape))
        return cast(ShardedTensor, _converted(self, lambda own: _copied(own, target, spec)))

    def to_dtensor(self) -> torch.Tensor:
        """It shares this one's memory, unless its layout is not one that DTensor has."""
        return _converted(self.clone() if self._is_mirrored else self, as_dtensor)

    def tolist(self) -> Any:
        return self.full().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy. It is read-only where torch's would share memory, as an update would be lost."""
        array = self.full().numpy(force=force)
        array.flags.writeable = force
        return array

    # `torch.tensor([x, y])` calls these where no op is dispatched.
    def __float__(self) -> float:
        return torch.Tensor.__float__(self._readable())

    def __int__(self) -> int:
        return torch.Tensor.__int__(self._readable())

    def __index__(self) -> int:
        return torch.Tensor.__index__(self._readable())

    def _readable(self) -> torch.Tensor:
        """A capture must see that a value is asked for."""
        return moved(self._placed, None).local if RECORDING.get() is None else self

    def _refuse_memory(self, *arguments: Any, **named: Any) -> NoReturn:
        raise InputError("a ShardedTensor has no memory of its own; use its .local, or .full()")

    data_ptr = const_data_ptr = share_memory_ = __dlpack__ = _refuse_memory

    @property
    def data(self) -> torch.Tensor:
        if (recording := RECORDING.get()) is not None:
            return cast(torch.Tensor, recording.fake(self).data)
        alias = _alias_of(self)
        unversioned = alias.placed._replace(local=alias.placed.local.data)
        return _view(self, alias._replace(placed=unversioned), Geometry.of(self))

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if (recording := RECORDING.get()) is not None:
            recording.fake(self).data = new
        if new is self:  # as in a Module.to that changes nothing
            return
        if new.shape != self.shape:
            raise InputError("a ShardedTensor's data keeps its shape; make a new one")
        shared = cast(ShardedTensor, _in_form(new.data, self._distribution, may_be_mirrored=True))
        set_data(self, shared)
        _hold(self, _alias_of(shared))

    @property
    def _is_mirrored(self) -> bool:
        return self._alias is not None and self._alias.mirror is not None

    @property
    def _distribution(self) -> Distribution:
        where = (self._alias.placed if self._alias else self._placed).distribution
        assert where is not None
        return where

    @property
    def _layout(self) -> Layout:
        return self._distribution.layout

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        # One rank may print alone, so this must not communicate.
        if self._make_placed is not None:
            return f"ShardedTensor({list(self.shape)}, <not yet averaged>)"
        cut = self.spec or self._distribution.layout
        is_stale = self._alias is not None and self._alias.is_stale
        local = "<not read since its base changed>" if is_stale else self._placed.local
        return f"ShardedTensor({list(self.shape)}, {cut}, {self.mesh}, local={local})"

    def __format__(self, how: str) -> str:
        return format(self.item(), how) if how and not self.ndim else format(repr(self), how)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        with torch.no_grad():
            alias = deepcopy(_alias_of(self), memo)  # views that are copied together stay views
        copy = _viewing(alias, Geometry.of(self), self._spec)
        if self.is_leaf and self.grad is not None:
            copy.grad = deepcopy(self.grad, memo)
        vars(copy).update({k: v for k, v in vars(self).items() if k == PARAMETER_MARK})
        return cast(ShardedTensor, copy.requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise ShardfuseError(
            "a ShardedTensor is only this rank's part, so it is not pickled; save .full(), "
            "full_state_dict(module), or a torch.distributed.checkpoint"
        )

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        return distributed_checkpoint.write_items(name, self._placed)

    def __create_chunk_list__(self) -> list[Any]:
        if self._is_mirrored:
            raise InputError(
                "a checkpoint cannot be loaded into a view that spans the shards of its base; "
                "load into a clone, and copy that to the view"
            )
        after_update(self)  # every rank asks this before a load, though not all then write
        return distributed_checkpoint.chunk_list(self._placed)

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return distributed_checkpoint.boxes(self._placed)[index.offset]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        named = kwargs or {}
        if is_simple(op) and (shards := alike_shards(args, named)):
            settle_gradients([x for x in args if type(x) is cls], _as_gradient)
            compare_op(op, args, named)
            return run_on_shards(op, args[0], shards, named, wrap)
        if op in _SAME:
            return _view(args[0], _alias_of(args[0]), Geometry.of(args[0]))
        if (kernel := _composite_kernel(op)) is not None:  # as in inference mode
            return kernel(*args, **named)
        if op is aten.is_set_to.default:
            return len({(memory_of(x), Geometry.of(x)) for x in args}) == 1
        if "c10d" in op.namespace:
            raise InputError(
                f"{op} is a collective of torch.distributed, and a ShardedTensor is already one "
                "tensor for all ranks; pass its .local, or use .full() or .reshard()"
            )
        if _makes_sparse(op):
            raise InputError(
                f"{op} makes a sparse tensor, and a ShardedTensor is dense; pass sparse=False to "
                "an embedding, or convert .full()"
            )
        operands = operands_of(args, named)
        if not _LAYOUTS.issuperset(map(attrgetter("layout"), operands)):
            raise InputError(f"{op} mixes a compressed tensor with a sharded one; pass .full()")
        settle_gradients(operands, _as_gradient)
        if op.is_view or op is aten._unsafe_view.default:
            return _run_view(op, args, named)
        if torch.Tag.inplace_view in op.tags:
            return _reshape_in_place(op, args, named)
        targets = written(op, args, named)
        if not is_over_lists(op) and has_own_operand(op, operands, targets):
            return run_on_own(op, args, named, targets)
        compare_op(op, args, named)
        if targets:
            return run_update(op, args, named, targets, _run)
        result = _run(op, args, named)
        is_plain = is_elementwise(op) and "memory_format" not in named
        is_plain = is_plain and all(x.is_contiguous() for x in operands)
        if is_plain or is_over_lists(op) or (op is aten.stack.default and result.ndim == 1):
            return result
        return _with_strides(result, result_strides(op, args, named))


# With these, optimizers and gradient clipping choose ops over lists, as they do for plain tensors.
foreach_types_for_optimizers.append(ShardedTensor)
foreach_types_for_clipping.append(ShardedTensor)
refuse_as_data_of_others(ShardedTensor)


@cache
def _makes_sparse(op: Any) -> bool:
    return bool(op.__name__.startswith(("_to_sparse", "_sparse_coo", "_sparse_compressed")))


def _run(op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    if is_over_lists(op):
        return run_over_lists(op, arguments, named, _wrap_like)
    source = arguments[0] if arguments else None
    if op is aten.new_empty_strided.default and tuple(arguments[1]) == arguments[0].shape:
        op, arguments = aten.empty_like.default, [source]  # autograd makes a gradient's home so
    return run_eagerly(op, arguments, named, lambda own: wrap(own, _inherited(own, source)))


def _run_view(op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    source, *rest = arguments
    with torch.inference_mode(source.is_inference()), tracking_views():
        views = views_of(op, _alias_of(source), Geometry.of(source), rest, named)
    made = [_view(source, *view) for view in views]
    return made if isinstance(schema_of(op).returns[0].type, torch.ListType) else made[0]


def _reshape_in_place(op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> torch.Tensor:
    target, name = arguments[0], op.overloadpacket.__name__
    if name == "detach_" or (name == "resize_" and tuple(arguments[1]) == target.shape):
        return cast(torch.Tensor, target)
    if name not in _RESHAPES_IN_PLACE:
        raise InputError(f"{op} cannot change a ShardedTensor's memory; make a new tensor")
    plain = getattr(getattr(aten, name[:-1]), overload_of(op) or "default")
    view: ShardedTensor = _run_view(plain, arguments, named)
    restride(target, *Geometry.of(view)[:3])
    _hold(target, _alias_of(view))
    target._spec = view._spec
    return cast(torch.Tensor, target)


def _with_strides(result: Any, strides: Sequence[tuple[int, ...]]) -> Any:
    """For an op's new tensors."""
    is_single = not isinstance(result, list | tuple)
    made = [result] if is_single else list(result)
    places = [n for n, x in enumerate(made) if isinstance(x, ShardedTensor)]
    for n, steps in zip(places, strides, strict=True) if len(places) == len(strides) else ():
        if steps != made[n].stride() and len(steps) == made[n].ndim:
            made[n] = wrap(made[n]._placed, made[n]._spec, steps)
    return made[0] if is_single else type(result)(made)


def _alias_of(tensor: ShardedTensor) -> Alias:
    if tensor._alias is None:
        tensor._alias = Alias(tensor._placed, Memory(tensor._placed, tensor.stride()))
    return tensor._alias


def _hold(tensor: ShardedTensor, alias: Alias) -> None:
    tensor._alias, tensor._placed = alias, alias.placed
    if alias.mirror is not None:
        del tensor._placed


def _view(source: ShardedTensor, alias: Alias, geometry: Geometry) -> ShardedTensor:
    spec = _inherited(alias.placed, source)
    if source.is_inference() == torch.is_inference_mode_enabled():
        return _viewing(alias, geometry, spec)
    with torch.inference_mode(source.is_inference()):  # a view is of its base's kind
        return _viewing(alias, geometry, spec)


def _viewing(alias: Alias, geometry: Geometry, spec: P | None) -> ShardedTensor:
    made = wrap(alias.placed, spec, geometry.strides, geometry.offset)
    _hold(made, alias)
    return made


def _inherited(tensor: Placed, source: object) -> P | None:
    if not isinstance(source, ShardedTensor) or source._distribution is not tensor.distribution:
        return None
    return source._spec if source.shape == tensor.shape else None


def _wrap_like(tensor: Placed, source: torch.Tensor | None) -> ShardedTensor:
    return (
        wrap(tensor)
        if source is None
        else wrap(tensor, _inherited(tensor, source), strides_like(source))
    )


def wrap(
    tensor: Placed,
    spec: P | None = None,
    strides: Sequence[int] | None = None,
    offset: int | None = None,
) -> ShardedTensor:
    """`strides` are those that it would have on one device, if it would not be contiguous."""
    local = tensor[0]
    # Named arguments cost half as much again.
    made = make_wrapper_subclass(
        ShardedTensor, tensor[1], strides, offset, None, local.dtype, torch.strided, local.device
    )
    made._placed = tensor
    if spec is not None:
        made._spec = spec
    return made


def user_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that a model has put on it, such as a mark against weight decay."""
    names = (x for x in vars(tensor) if x != PARAMETER_MARK and x not in vars(ShardedTensor))
    return {name: vars(tensor)[name] for name in names if not name.startswith("_shardfuse")}


def deferred(like: torch.Tensor, make: Callable[[], Placed]) -> ShardedTensor:
    """Its part is made when it is first read, which may communicate."""
    made = wrap(placed(like), getattr(like, "_spec", None))
    del made._placed
    made._make_placed = make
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
    compare_source("the tensor to shard", whole, mesh.ranks, Placed(local, shape, where))
    made = wrap(Placed(local, shape, where), spec, strides_like(tensor))
    _alias_of(made).memory.is_strict = True
    return cast(ShardedTensor, made.requires_grad_(tensor.requires_grad))


def from_local(
    local: torch.Tensor, mesh: DeviceMesh, spec: P, shape: Sequence[int]
) -> ShardedTensor:
    """Wraps a part that this rank has, with no copy. `shape` is the whole tensor's."""
    whole = tuple(torch.Size(shape))
    where = _distribution_for(spec, mesh, whole)
    expected = where.local_shape(whole)
    if not where.is_held() and not _plain(local, "from_local", "pass its .local").numel():
        local = local.view(expected)
    if tuple(_plain(local, "from_local", "pass its .local").shape) != expected:
        shown = mesh.ranks[:16]
        parts = ", ".join(str(list(where.layout.local_shape(whole, rank))) for rank in shown)
        raise InputError(
            f"under {spec}, rank {Communicator.instance().rank()} holds {list(expected)} of "
            f"{list(whole)}, but passed {list(local.shape)}. Ranks {list(shown)} hold {parts}; "
            "cut the whole tensor with shard"
        )
    own = Placed(local.detach(), whole, where)
    if has_copies(where.layout):
        team = holders(where.layout, Communicator.instance().rank())
        compare_source("the tensor given to from_local", own.local, team, own)
    return cast(ShardedTensor, _FromLocal.apply(local, own, spec))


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


def _copied(tensor: Placed, target: Distribution | None, spec: P | None = None) -> torch.Tensor:
    local = tensor.local.clone() if tensor.distribution is target else moved(tensor, target).local
    # Autograd forbids updating a view that a Function returns, and a gathered tensor may be one.
    return local.detach() if target is None else wrap(Placed(local, tensor.shape, target), spec)


def _in_form(
    tensor: torch.Tensor, where: Distribution | None, may_be_mirrored: bool = False
) -> torch.Tensor:
    """The tensor itself if it is so distributed, and else a differentiable copy that is."""
    if isinstance(tensor, ShardedTensor):
        fits = tensor._distribution is where and (may_be_mirrored or not tensor._is_mirrored)
    else:
        fits = where is None and not is_dtensor(tensor)
    return tensor if fits else _converted(tensor, lambda own: _copied(own, where))


def _as_gradient(tensor: torch.Tensor, where: Distribution | None, serial: int) -> torch.Tensor:
    """Of the tensor with this distribution and serial number."""
    if where is None or not where.mesh.data_parallel or distribution_of(tensor) is not None:
        return _in_form(tensor, where)
    return _converted(tensor, lambda own: wrap(averaged(own.local, where, serial)))


def _converted(tensor: torch.Tensor, convert: Callable[[Placed], torch.Tensor]) -> torch.Tensor:
    converted: torch.Tensor = _Convert.apply(tensor, convert)
    return converted


class _Convert(torch.autograd.Function):
    """The same values in another form. Their gradient goes back to where they were."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, convert: Any) -> Any:
        note_caller(context)
        own = placed(tensor)
        context.distribution, context.serial = own.distribution, serial_of(own.local)
        return convert(own)

    @staticmethod
    @in_callers_context
    def backward(context: Any, *gradient: Any) -> Any:
        return _as_gradient(gradient[0], context.distribution, context.serial), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: torch.Tensor, tensor: Placed, spec: P) -> Any:
        note_caller(context)
        context.distribution = tensor.distribution
        return wrap(tensor, spec)

    @staticmethod
    @in_callers_context
    @once_differentiable
    def backward(context: Any, *gradient: Any) -> Any:
        # A copy, as autograd takes a plain gradient for its own, and adds to it in place.
        return placed(_copied(placed(gradient[0]), context.distribution)).local, None, None
