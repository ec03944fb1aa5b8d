"""ATen ops on ShardedTensors outside a compiled function, as optimizers run them.

An op that needs no other rank's data runs on the local tensors, through torch. Any other is
compiled as a function of that one op. Either way the result is one device's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shardfuse.frontend.pytorch.function import Function
from shardfuse.frontend.pytorch.moves import moved
from shardfuse.frontend.pytorch.per_rank import PerRank
from shardfuse.frontend.pytorch.placed import Distribution, Placed, placed
from shardfuse.frontend.pytorch.trace import name_of
from shardfuse.frontend.pytorch.trees import Flattener
from shardfuse.multidevice.plan_options import PlanOptions

Wrap = Callable[[Placed], torch.Tensor]
# Elementwise, though torch does not tag them so.
_ELEMENTWISE = (
    *("detach", "alias", "clone", "_to_copy", "copy", "zero", "fill", "masked_fill"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
)
_GIVE_NUMBERS = ("_local_scalar_dense", "item", "equal", "is_nonzero", "allclose")


def run_eagerly(op: Any, arguments: Sequence[Any], named: dict[str, Any], wrap: Wrap) -> Any:
    name = name_of(op)
    if name in _GIVE_NUMBERS:
        wholes = tree_map_only(torch.Tensor, lambda x: moved(placed(x), None).local, arguments)
        return op(*wholes, **named)
    flattener = Flattener()
    structure = flattener.flatten((tuple(arguments), named))
    operands = [placed(x) for x in flattener.leaves if isinstance(x, torch.Tensor)]
    if (model := _local_model(op, operands, written(op, arguments, named))) is not None:
        return _run_locally(op, arguments, named, model, wrap)
    with torch.no_grad():  # autograd has seen the op already
        call = _function_of(op).own().prepare(flattener, structure, fixed=0, whole=False)
    return call.result(list(map(wrap, call.run())))


def written(op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> list[torch.Tensor]:
    if not op._schema.is_mutable:
        return []
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), arguments, strict=False)) | named
    targets = (given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write)
    listed = (x for target in targets for x in (target if isinstance(target, list) else [target]))
    return [target for target in listed if isinstance(target, torch.Tensor)]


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
    if torch.Tag.pointwise not in tags and name_of(op).removesuffix("_") not in _ELEMENTWISE:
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
        if op._schema.is_mutable and id(own) in originals:
            return originals[id(own)]
        shape, cut = model.shape, where
        if where.is_replicated:
            shape, cut = own.shape, Distribution.of(where.layout.replicated(where.mesh, own.ndim))
        if not is_held:
            own = model.local.new_empty(cut.local_shape(shape), dtype=own.dtype, device=device)
        return wrap(Placed(own, shape, cut))

    arguments, named = tree_map_only(torch.Tensor, local, (arguments, named))
    if not is_held and "device" in named:
        named["device"] = torch.device("meta")
    return tree_map_only(torch.Tensor, result, op(*arguments, **named))


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _where(tensor: Placed) -> Distribution:
    assert tensor.distribution is not None
    return tensor.distribution
