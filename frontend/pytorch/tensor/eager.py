"""ATen ops on ShardedTensors outside a compiled function, as optimizers run them.

An op that needs no other rank's data runs on the local tensors, through torch. Any other is
compiled as a function of that one op. Either way the result is one device's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from shardfuse.frontend.pytorch.compiler.function import Function
from shardfuse.frontend.pytorch.graph.nodes import name_of
from shardfuse.frontend.pytorch.graph.trees import Flattener
from shardfuse.frontend.pytorch.placed import Distribution, Placed, placed
from shardfuse.frontend.pytorch.tensor.moves import moved
from shardfuse.frontend.pytorch.tensor.per_rank import PerRank
from shardfuse.frontend.pytorch.torch_private import schema_of
from shardfuse.multidevice.plan_options import PlanOptions

Wrap = Callable[[Placed], torch.Tensor]
# Elementwise, though torch does not tag them so.
_ELEMENTWISE = (
    *("detach", "alias", "clone", "_to_copy", "copy", "zero", "fill", "masked_fill"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
)
_GIVE_NUMBERS = ("_local_scalar_dense", "item", "equal", "is_nonzero", "allclose")
_name = cache(name_of)


def run_eagerly(op: Any, arguments: Sequence[Any], named: dict[str, Any], wrap: Wrap) -> Any:
    if _name(op) in _GIVE_NUMBERS:
        return op(*_mapped(lambda x: moved(placed(x), None).local, arguments), **named)
    operands = list(map(placed, _tensors([*arguments, *named.values()])))
    if (model := _local_model(op, operands, written(op, arguments, named))) is not None:
        return _run_locally(op, arguments, named, model, wrap)
    flattener = Flattener()
    structure = flattener.flatten((tuple(arguments), named))
    with torch.no_grad():  # autograd has seen the op already
        call = _function_of(op).own().prepare(flattener, structure, fixed=0, whole=False)
    return call.result(list(map(wrap, call.run())))


def written(op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> list[torch.Tensor]:
    places = _written_arguments(op)
    return _tensors([arguments[n] if n < len(arguments) else named.get(key) for n, key in places])


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    declared = enumerate(schema_of(op).arguments)
    return [(n, a.name) for n, a in declared if a.alias_info and a.alias_info.is_write]


def _tensors(arguments: Sequence[Any]) -> list[torch.Tensor]:
    """An ATen op's tensors are arguments, or in lists that are. Walking a pytree is far slower."""
    listed = (x for given in arguments for x in (given if isinstance(given, list) else [given]))
    return [x for x in listed if isinstance(x, torch.Tensor)]


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], given: Any) -> Any:
    if type(given) in (list, tuple):
        return type(given)([_mapped(change, x) for x in given])
    return change(given) if isinstance(given, torch.Tensor) else given


@cache
def _function_of(op: Any) -> PerRank[Function]:
    return PerRank(lambda: Function(op, None, PlanOptions(), may_warn=False))


def _local_model(op: Any, operands: Sequence[Placed], targets: Sequence[Any]) -> Placed | None:
    """If each rank can run the op alone, the operand that the results are sharded like."""
    spread = [x for x in operands if x.distribution is not None]
    model = next((x for x in spread if not _where(x).is_replicated), spread[0])
    where, tags = _where(model), op.tags
    if torch.Tag.nondeterministic_seeded in tags or torch.Tag.inplace_view in tags:
        return None
    if any(_where(x).mesh != where.mesh for x in spread):
        return None
    if where.is_replicated:
        return model if all(placed(x).distribution for x in targets) else None
    if torch.Tag.pointwise not in tags and _name(op).removesuffix("_") not in _ELEMENTWISE:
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

    arguments, named = _mapped(local, arguments), {k: _mapped(local, x) for k, x in named.items()}
    if not is_held and "device" in named:
        named["device"] = torch.device("meta")
    return _mapped(result, op(*arguments, **named))


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _where(tensor: Placed) -> Distribution:
    assert tensor.distribution is not None
    return tensor.distribution
