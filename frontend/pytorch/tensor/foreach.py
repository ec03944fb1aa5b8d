"""torch's ops over lists of tensors: the `_foreach_` ops, fused optimizers and unscaling.

A row is the entries at one place of an op's lists. Rows of alike shards need no other rank's data,
so they all go to torch in one call, as their local tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from shardfuse.frontend.pytorch.capture.foreach import is_foreach, on_row, stem_of
from shardfuse.frontend.pytorch.placed import (
    Distribution,
    Placed,
    is_dtensor,
    nested_blocks,
    placed,
)
from shardfuse.frontend.pytorch.tensor.moves import moved
from shardfuse.frontend.pytorch.torch_private import overload_of, schema_of
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.tiling import MeshLevel
from shardfuse.launch.communicator import Communicator

aten = torch.ops.aten
# Makes a result from its rank's part, and the operand that it is sharded like, if there is one.
Wrap = Callable[[Placed, torch.Tensor | None], torch.Tensor]
_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default


def is_over_lists(op: Any) -> bool:
    return is_foreach(op) or op.overloadpacket.__name__ in _FUSED or op is _UNSCALE


def run_row_by_row(op: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
    """For a `_foreach_` update in which a row must see what those before it wrote."""
    for place in _places(op, arguments):
        on_row(op, arguments, named, place)


def _places(op: Any, arguments: Sequence[Any]) -> range:
    lengths = {len(x) for x in arguments if isinstance(x, list)}
    if len(lengths) > 1:
        raise RuntimeError(f"{op} is given lists of {sorted(lengths)} entries; make them as long")
    return range(*lengths)


def run_over_lists(op: Any, arguments: Sequence[Any], named: Mapping[str, Any], wrap: Wrap) -> Any:
    if op is _UNSCALE:
        return _unscale(*arguments)
    # A tensor outside the lists is a factor or a rate, for rows on any mesh.
    arguments, named = list(map(_whole, arguments)), {key: _whole(x) for key, x in named.items()}
    if not is_foreach(op):
        return _fused_step(op, arguments, named)
    places = _places(op, arguments)
    results: dict[int, torch.Tensor | None] = {}
    if op is aten._foreach_norm.Scalar:
        results.update(_norms(wrap, *arguments, **named))
    elif _is_elementwise(op):
        results.update(_on_alike_rows(op, arguments, named, wrap))
    made = [results[n] if n in results else on_row(op, arguments, named, n) for n in places]
    return None if schema_of(op).is_mutable else made


@cache
def _is_elementwise(op: Any) -> bool:
    stem = stem_of(op)
    if stem in ("max", "min") or any(argument.is_out for argument in schema_of(op).arguments):
        return False  # torch.max is elementwise only with two operands
    plain = getattr(aten, stem, None)
    overloads = [getattr(plain, name) for name in plain.overloads()] if plain else []
    return stem in ("copy", "zero") or any(torch.Tag.pointwise in x.tags for x in overloads)


def _on_alike_rows(
    op: Any, arguments: Sequence[Any], named: Mapping[str, Any], wrap: Wrap
) -> dict[int, torch.Tensor | None]:
    """The results by place, for the rows that each rank can run alone."""
    slots = [n for n, x in enumerate(arguments) if isinstance(x, list) and torch.is_tensor(x[0])]
    rows = enumerate(zip(*(arguments[slot] for slot in slots), strict=True))
    alike = {place: own for place, row in rows if (own := _locals_if_alike(row)) is not None}
    if not alike:
        return {}
    given = [[x[place] for place in alike] if isinstance(x, list) else x for x in arguments]
    for slot, column in zip(slots, zip(*alike.values(), strict=True), strict=True):
        given[slot] = list(column)
    if stem_of(op) in ("addcmul", "addcdiv") and overload_of(op) == "Tensor":
        given[-1] = arguments[-1][list(alike)]  # one factor for each row
    made = op(*given, **named)
    if made is None:
        return dict.fromkeys(alike)
    results: dict[int, torch.Tensor | None] = {}
    for place, local in zip(alike, made, strict=True):
        _, shape, where = placed(first := arguments[slots[0]][place])
        results[place] = local if where is None else wrap(Placed(local, shape, where), first)
    return results


def _locals_if_alike(row: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    if any(map(is_dtensor, row)):
        return None
    (first, shape, where), *others = map(placed, row)
    if where is not None and not shape and not where.is_everywhere():
        return None  # outside its mesh it is not 0-d, which changes how its type is promoted
    found = [first]
    for local, other_shape, other in others:
        is_cut_alike = other is where or (other and where and other.layout == where.layout)
        is_number = other is None and not other_shape
        if not is_number and not (is_cut_alike and other_shape == shape):
            return None
        found.append(local)
    return found


def _norms(
    wrap: Wrap, tensors: Sequence[torch.Tensor], ord: float = 2, dtype: torch.dtype | None = None
) -> dict[int, torch.Tensor]:
    """A norm is the norm of its shards' norms. Those of all that are cut alike travel as one."""
    groups: dict[Any, dict[int, torch.Tensor]] = {}
    for place, tensor in enumerate(tensors):
        local, shape, where = placed(tensor)
        if not is_dtensor(tensor) and 0 not in shape:
            mesh, axes = (where.mesh, where.layout.mesh_axes) if where else (None, ())
            labels = mesh and (mesh.names, mesh.data_parallel)
            key = (mesh, labels, tuple(axes), local.dtype, local.device)
            groups.setdefault(key, {})[place] = local
    results: dict[int, torch.Tensor] = {}
    for (mesh, _, axes, given_dtype, _), group in groups.items():
        if mesh is None:
            results.update(
                zip(group, aten._foreach_norm([*group.values()], ord, dtype), strict=True)
            )
            continue
        levels = [MeshLevel(along, mesh.axis_size(along)) for along in axes]
        shape = (*(level.ways for level in levels), len(group))
        cut = Distribution.of(Layout(mesh, (*((level,) for level in levels), ())))
        own = _norms_of_shards([*group.values()], ord, dtype or given_dtype)
        own = own.view(cut.local_shape(shape)) if cut.is_held() else own[:0].view([0] * len(shape))
        parts = moved(Placed(own, shape, cut), Distribution.of(Layout.replicated(mesh, len(shape))))
        if cut.is_held():  # the "norm" of order 0 is a count
            joined = torch.linalg.vector_norm(parts.local.view(-1, len(group)), ord or 1, dim=0)
        else:
            joined = own.new_empty(len(group), 0)
        number = Distribution.of(Layout.replicated(mesh, 0))
        for place, norm in zip(group, joined.to((dtype or given_dtype).to_real()), strict=True):
            results[place] = wrap(Placed(norm, (), number), None)
    return results


def _norms_of_shards(shards: list[torch.Tensor], ord: float, dtype: torch.dtype) -> torch.Tensor:
    """As one vector. Halves are widened, so that the whole norm is rounded once."""
    neutral = shards[0].new_full([1], math.inf if ord < 0 else 0)  # some norms refuse no elements
    wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    return torch.stack(aten._foreach_norm([x if x.numel() else neutral for x in shards], ord, wide))


def _fused_step(op: Any, lists: Sequence[Any], named: Mapping[str, Any]) -> None:
    """Its kernels walk memory, so each row must be dense, and sharded as its parameter is."""
    names = [argument.name for argument in schema_of(op).arguments]
    parameters = list(map(placed, lists[0]))
    has_elements = [bool(own.numel()) for own, _, _ in parameters]
    only_read = ["state_steps", *["grads"] * (named.get("grad_scale") is None)]
    given, copies = [], []
    for name, tensors in zip(names, lists, strict=False):
        if name == "state_steps" and all(type(x) is torch.Tensor for x in tensors):
            given.append([x for x, has in zip(tensors, has_elements, strict=True) if has])
            continue
        column = []
        # An option that is off has an empty list.
        rows = zip(tensors, parameters, has_elements, strict=True) if tensors else ()
        for tensor, (_, shape, where), has in rows:
            held, wanted = placed(tensor), None if name == "state_steps" else where
            local = held.local if held.distribution is wanted else moved(held, wanted).local
            local = local if wanted is None else local.contiguous()
            if local is not held.local and name not in only_read:
                copies.append((tensor, Placed(local, shape, where)))
            if has:
                column.append(local)
        given.append(column)
    if given[0]:
        op(*given, **named)
    for tensor, updated in copies:
        local, _, where = placed(tensor)
        local.copy_(moved(updated, where).local)


def _unscale(gradients: Sequence[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    """GradScaler's. Every rank must skip the step if any has a gradient that is not finite."""
    _UNSCALE([placed(x).local for x in gradients], own := _whole(found).clone(), _whole(factor))
    job = DeviceMesh(range(Communicator.instance().size()))
    by_rank = Distribution.of(nested_blocks(job, [0], 1))
    found.copy_(moved(Placed(own.view(1), (job.size,), by_rank), None).local.max())


def _whole(argument: Any) -> Any:
    return moved(placed(argument), None).local if isinstance(argument, torch.Tensor) else argument
