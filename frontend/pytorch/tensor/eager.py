"""ATen ops on ShardedTensors outside a compiled function, as optimizers run them.

An op that needs no other rank's data runs on the local tensors, through torch. Any other is
compiled as a function of that one op, or if that fails runs through torch on gathered operands.
Either way the result is one device's.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from shardfuse.errors import InputError
from shardfuse.frontend.pytorch.compiler.captured import Uncaptured
from shardfuse.frontend.pytorch.compiler.function import Function
from shardfuse.frontend.pytorch.graph.nodes import CaptureError, name_of
from shardfuse.frontend.pytorch.graph.trees import Flattener
from shardfuse.frontend.pytorch.placed import Distribution, Placed, is_dtensor, placed
from shardfuse.frontend.pytorch.tensor.initial import from_first
from shardfuse.frontend.pytorch.tensor.moves import moved
from shardfuse.frontend.pytorch.tensor.per_rank import PerRank
from shardfuse.frontend.pytorch.torch_private import schema_of
from shardfuse.ir.graph.layout import Layout
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.dry_run import DryRun
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.stack import calling_line

Wrap = Callable[[Placed], torch.Tensor]
# Elementwise, though torch does not tag them so.
_ELEMENTWISE = (
    *("detach", "alias", "clone", "_to_copy", "copy", "zero", "fill", "masked_fill"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
)
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_GIVE_NUMBERS = ("_local_scalar_dense", "item", "equal", "is_nonzero", "allclose")
# In training, these update the running statistics, though their schemas do not say so.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
_name = cache(name_of)
_WARNED_OF: set[str] = set()


def run_eagerly(op: Any, arguments: Sequence[Any], named: dict[str, Any], wrap: Wrap) -> Any:
    if _name(op) in _GIVE_NUMBERS:
        return op(*mapped(_whole, arguments), **named)
    if _name(op) == "copy_" and arguments[0].is_cuda and arguments[1].is_cpu:  # as in a load
        arguments = [arguments[0], arguments[1].to(arguments[0].device), *arguments[2:]]
    operands, targets = (
        list(map(placed, operands_of(arguments, named))),
        written(op, arguments, named),
    )
    if len(targets) == 1 and targets[0].is_meta and not isinstance(Communicator.instance(), DryRun):
        return targets[0]  # as in torch, initializing it does nothing
    if _has_generator(arguments, named):  # only torch's own kernel can draw from it
        return _run_gathered(op, arguments, named, wrap)
    needs_data = _has_shape_from_data(op, arguments)
    model = _local_model(op, operands, targets)
    if model is not None and (not needs_data or _where(model).is_everywhere()):
        return _run_locally(op, arguments, named, model, wrap)
    is_random = torch.Tag.nondeterministic_seeded in op.tags  # ranks must draw alike
    fills_plain = schema_of(op).is_mutable and not any(placed(x).distribution for x in targets)
    if fills_plain and not is_random:
        return _run_gathered(op, arguments, named, wrap)
    if not needs_data:
        try:
            return _run_compiled(op, arguments, named, wrap)
        except CaptureError:
            if is_random:
                raise
    result = _run_gathered(op, arguments, named, wrap)
    if _name(op) not in _WARNED_OF:
        _WARNED_OF.add(_name(op))
        warnings.warn(
            f"{op} at {calling_line()} has no generated kernel, so it runs through torch on whole "
            "operands",
            stacklevel=2,
        )
    return result


def operands_of(arguments: Sequence[Any], named: dict[str, Any]) -> list[torch.Tensor]:
    return _tensors([*arguments, *named.values()])


def written(op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> list[torch.Tensor]:
    if _name(op) in _BATCH_NORMS and not schema_of(op).is_mutable:
        return _tensors(arguments[3:5]) if arguments[5] else []
    places = _written_arguments(op)
    return _tensors([arguments[n] if n < len(arguments) else named.get(key) for n, key in places])


@cache
def is_elementwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or _name(op).removesuffix("_") in _ELEMENTWISE


def _has_generator(arguments: Sequence[Any], named: dict[str, Any]) -> bool:
    return torch.Generator in map(type, (*arguments, *named.values()))


def _has_shape_from_data(op: Any, arguments: Sequence[Any]) -> bool:
    if _name(op) == "index":
        return any(x.dtype in (torch.bool, torch.uint8) for x in _tensors(arguments[1:]))
    # An LSTM's workspace has a size that only its kernel knows.
    return torch.Tag.dynamic_output_shape in op.tags or _name(op).startswith("mkldnn_rnn")


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    declared = enumerate(schema_of(op).arguments)
    return [(n, a.name) for n, a in declared if a.alias_info and a.alias_info.is_write]


def _tensors(arguments: Sequence[Any]) -> list[torch.Tensor]:
    """An ATen op's tensors are arguments, or in lists that are. Walking a pytree is far slower."""
    listed = (x for given in arguments for x in (given if isinstance(given, list) else [given]))
    return [x for x in listed if isinstance(x, torch.Tensor)]


def mapped(change: Callable[[torch.Tensor], torch.Tensor], given: Any) -> Any:
    if type(given) in (list, tuple):
        return type(given)([mapped(change, x) for x in given])
    if type(given) is dict:
        return {key: mapped(change, x) for key, x in given.items()}
    return change(given) if isinstance(given, torch.Tensor) else given


def _run_compiled(op: Any, arguments: Sequence[Any], named: dict[str, Any], wrap: Wrap) -> Any:
    """On stand-ins that share the shards: autograd and the views are told of updates elsewhere."""

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if is_dtensor(tensor):
            return tensor
        return wrap(own) if (own := placed(tensor)).distribution else tensor.data

    tensors = {id(x): x for x in operands_of(arguments, named)}
    stand_ins = {key: stand_in(x) for key, x in tensors.items()}
    originals = {id(stand_ins[key]): x for key, x in tensors.items()}
    given, options = mapped(lambda x: stand_ins[id(x)], (tuple(arguments), named))
    with torch.no_grad():
        result = _call(op, given, options, wrap)
    return mapped(lambda x: originals.get(id(x), x), result)


def _call(op: Any, arguments: Sequence[Any], named: dict[str, Any], wrap: Wrap) -> Any:
    flattener = Flattener()
    structure = flattener.flatten((arguments, named))
    call = (function := _function_of(op).own()).prepare(flattener, structure, whole=False)
    if isinstance(call, Uncaptured):
        if isinstance(call.error, CaptureError):
            function.keep(call)
        raise call.error.with_traceback(None)
    return call.result(list(map(wrap, call.run())))


@cache
def _function_of(op: Any) -> PerRank[Function]:
    return PerRank(lambda: Function(op, None, PlanOptions(), is_one_op=True))


def _run_gathered(op: Any, arguments: Sequence[Any], named: dict[str, Any], wrap: Wrap) -> Any:
    """Every rank runs it whole. Results are replicated, on the first sharded operand's mesh."""
    tensors = {id(x): x for x in operands_of(arguments, named)}
    targets, is_drawn = written(op, arguments, named), _has_generator(arguments, named)
    # What is only filled may be uninitialized, and so differ between its replicas.
    is_fill = is_drawn and len(operands_of(arguments, named)) == len(targets)
    wholes = {key: _unfilled(x) if is_fill else _whole(x) for key, x in tensors.items()}
    originals = {id(wholes[key]): x for key, x in tensors.items()}
    mesh = next(where.mesh for *_, where in map(placed, tensors.values()) if where)
    given, options = mapped(lambda x: wholes[id(x)], (arguments, named))
    made = op(*given, **options)
    if is_drawn:  # the ranks' generators may differ, and the first one's counts
        job = tuple(range(Communicator.instance().size()))
        mapped(lambda drawn: drawn.copy_(from_first(drawn, job)), made)
    for target in targets:
        (local, shape, where), new = placed(target), wholes[id(target)]
        if new.shape != shape:
            raise InputError(
                f"{op} cannot resize a ShardedTensor of {list(shape)} to {list(new.shape)}; use "
                "the form that returns its result"
            )
        if where is not None:
            local.copy_(moved(Placed(new, shape, None), where).local)

    def result(whole: torch.Tensor) -> torch.Tensor:
        if id(whole) in originals:
            return originals[id(whole)]
        where = Distribution.of(Layout.replicated(mesh, whole.ndim))
        local = whole if where.is_held() else whole.new_empty(where.local_shape(whole.shape))
        return wrap(Placed(local, whole.shape, where))

    return mapped(cache(result), made)  # it may return one tensor twice


def _local_model(op: Any, operands: Sequence[Placed], targets: Sequence[Any]) -> Placed | None:
    """If each rank can run the op alone, the operand that the results are sharded like."""
    spread = [x for x in operands if x.distribution is not None]
    model = next((x for x in spread if not _where(x).is_replicated), spread[0])
    where, tags = _where(model), op.tags
    if torch.Tag.nondeterministic_seeded in tags or torch.Tag.inplace_view in tags:
        return None
    if any(_where(x).mesh != where.mesh for x in spread):
        return None
    # torch would resize a shard that is given as `out` and does not fit.
    if where.is_replicated and (not targets or _name(op).endswith(("_", *_BATCH_NORMS))):
        return model if all(placed(x).distribution for x in targets) else None
    # Compiled, an integer division by a 0 on one rank raises on all.
    is_division = _name(op).removesuffix("_") in _DIVISIONS
    is_integer = not any(x.local.is_floating_point() or x.local.is_complex() for x in operands)
    if not is_elementwise(op) or (is_division and is_integer):
        return None

    def is_alike(other: Placed) -> bool:
        is_cut_alike = other.distribution is not None and other.distribution.layout == where.layout
        return is_cut_alike and tuple(other.shape) == tuple(model.shape)

    def is_one_number(other: Placed) -> bool:
        return not other.shape and (other.distribution is None or other.distribution.is_replicated)

    fits = all(is_alike(x) or is_one_number(x) for x in operands)
    return model if fits and all(is_alike(placed(x)) for x in targets) else None


def _run_locally(
    op: Any, arguments: Sequence[Any], named: dict[str, Any], model: Placed, wrap: Wrap
) -> Any:
    where = _where(model)
    is_held, device, originals = where.is_held(), named.get("device"), {}

    def local(tensor: torch.Tensor) -> torch.Tensor:
        # A rank outside the mesh only needs the results' shapes and types.
        own = placed(tensor).local if is_held else _meta(tensor)
        originals[id(own)] = tensor
        return own

    def result(own: torch.Tensor) -> torch.Tensor:
        if schema_of(op).is_mutable and id(own) in originals:
            return originals[id(own)]
        shape, cut = model.shape, where
        if where.is_replicated:
            shape, cut = own.shape, Distribution.of(where.layout.replicated(where.mesh, own.ndim))
        if not is_held:
            own = model.local.new_empty(cut.local_shape(shape), dtype=own.dtype, device=device)
        return wrap(Placed(own, shape, cut))

    arguments, named = mapped(local, (arguments, named))
    if not is_held and "device" in named:
        named["device"] = torch.device("meta")
    return mapped(cache(result), op(*arguments, **named))


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return moved(placed(tensor), None).local


def _unfilled(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _where(tensor: Placed) -> Distribution:
    assert tensor.distribution is not None
    return tensor.distribution
